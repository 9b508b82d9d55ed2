"""Arithmetic on dynamic sizes, and export's checks on them. Converters are called as described in `operators`."""

import operator
from functools import partial
from typing import Any

from tilecast import ops
from tilecast.frontends.program import Converter, Converters
from tilecast.frontends.torch.operators import COMPARISONS
from tilecast.ir.expr import TRUE, Expr
from tilecast.ir.graph.recording import literally, require
from tilecast.ops import formulas as f
from tilecast.support.dtypes import BOOL, F64, I64, INDEX

CONVERTERS = Converters()


def _on_numbers(formula: f.Formula, as_floats: bool = False) -> Converter:
    def convert(*numbers: Any) -> Expr:
        kinds = {x.dtype if isinstance(x, Expr) else F64 if isinstance(x, float) else None for x in numbers} - {None}
        if as_floats or F64 in kinds:
            dtype = F64
        elif kinds == {BOOL}:
            dtype = BOOL
        else:
            dtype = INDEX
        return formula(*(ops.as_value(x, dtype) for x in numbers))

    return convert


def _divide_sizes(on_sizes: f.Formula, in_general: f.Formula) -> f.Formula:
    def divide(a: Expr, b: Expr) -> Expr:
        if a.dtype is not INDEX:
            return in_general(a, b)
        if (b < 0) is TRUE:
            return in_general(a.to(I64), b.to(I64)).to(INDEX)
        require(b > 0, "a size is divided by {}", b)
        return on_sizes(a, b)

    return divide


def _round(number: Expr, digits: int | None = None) -> Expr:
    if digits is None:
        return f.round_to_even(number).to(INDEX)
    return f.round_to_even(number.to(F64) * 10.0**digits) / 10.0**digits


_ON_NUMBERS: dict[str, f.Formula] = {
    **COMPARISONS,
    "abs": abs,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "pow": lambda x, y: f.power(x.to(I64), y.to(I64)).to(INDEX) if x.dtype is INDEX else f.power(x, y),
    "floordiv": _divide_sizes(operator.floordiv, f.floored_divide),
    "mod": _divide_sizes(operator.mod, f.floored_remainder),
    "and_": operator.and_,
    "or_": operator.or_,
    "sym_not": operator.invert,
    "sym_max": f.maximum,
    "sym_min": f.minimum,
    "sym_float": lambda x: x.to(F64),
    "sym_int": lambda x: x.to(INDEX),
    "trunc": lambda x: x.to(INDEX),
    "floor": lambda x: f.floor(x).to(INDEX),
    "ceil": lambda x: f.ceil(x).to(INDEX),
}
CONVERTERS.update({f"python.{name}": _on_numbers(formula) for name, formula in _ON_NUMBERS.items()})
CONVERTERS.update(
    {
        "python.truediv": _on_numbers(operator.truediv, as_floats=True),
        "python._sym_sqrt": _on_numbers(f.sqrt, as_floats=True),
        "python.sym_ite": lambda condition, a, b: _on_numbers(partial(f.select, ops.as_value(condition, BOOL)))(a, b),
        "python.round": _round,
        "python.log2": _on_numbers(f.log2, as_floats=True),
        "python.getitem": lambda items, position: items[position],
        "sym_size": lambda x, dim: x.shape[dim],
        "sym_numel": lambda x: x.size,
        "_assert_scalar": lambda holds, text: require(ops.as_value(holds, BOOL), literally(text)),
        "sym_constrain_range_for_size": lambda size, min=None, max=None: None,
        "_assert_async": lambda holds, text="an assertion failed": require(ops.truth(holds), literally(text)),
        "_assert_tensor_metadata": lambda *_, size=None, stride=None: None,
    }
)
