"""The `arith`, `math`, `complex` and `affine` dialects. Converters are called as described in `node`."""

import math
import operator
from collections.abc import Sequence
from functools import reduce

from tilecast import ops
from tilecast.errors import UnsupportedError
from tilecast.frontends.mlir.affine import affine_map
from tilecast.frontends.mlir.node import Node, mapped, mapping
from tilecast.frontends.mlir.syntax import DYNAMIC, Keyword
from tilecast.frontends.mlir.values import scalar
from tilecast.frontends.program import Converter, Converters
from tilecast.ir.expr import FALSE, TRUE, Expr, as_index, complex_numbers, index
from tilecast.ir.expr.scalar import multiply_add
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops import complex_formulas as c
from tilecast.ops import formulas as f
from tilecast.support import dtypes
from tilecast.support.dtypes import BOOL, F32, F64, I8, I32, I64, INDEX, DType


def as_unsigned(x: Expr) -> Expr:
    """MLIR's integers have no sign; ours count as signed."""
    source = x.args[0] if x.op == "cast" else x
    is_small = source.dtype is INDEX and source.low >= 0  # It stays an index, then.
    return x if is_small or x.dtype.kind != "signed" else x.to(dtypes.unsigned(x.dtype.bits))


def unsigned(formula: f.Formula) -> f.Formula:
    def apply(*values: Expr) -> Expr:
        is_plain = all(as_unsigned(x) is x or (x.value or -1) > 0 for x in values)
        result = formula(*(x if is_plain else x.to(dtypes.unsigned(x.dtype.bits)) for x in values))
        return result if result.dtype is BOOL else result.to(values[0].dtype)

    return apply


def _signed(x: Expr) -> Expr:
    return -x.to(I8) if x.dtype is BOOL else x


def _ceil_divide(a: Expr, b: Expr) -> Expr:
    return f.floored_divide(a, b) + f.truncated_remainder(a, b).ne(0).to(a.dtype)


def max_number(a: Expr, b: Expr) -> Expr:
    return f.select(f.is_nan(a), b, f.select(f.is_nan(b), a, f.maximum(a, b)))


def min_number(a: Expr, b: Expr) -> Expr:
    return f.select(f.is_nan(a), b, f.select(f.is_nan(b), a, f.minimum(a, b)))


def _each(names: str, formula: f.Formula) -> dict[str, f.Formula]:
    return dict.fromkeys(names.split(), formula)


_ARITH: dict[str, f.Formula] = {
    **_each("addf addi", operator.add),
    **_each("subf subi", lambda a, b: a ^ b if a.dtype is BOOL else a - b),
    **_each("mulf muli", operator.mul),
    **_each("divf divsi", f.divide),
    **_each("remf remsi", f.truncated_remainder),
    **_each("maximumf maxf maxsi", f.maximum),
    **_each("minimumf minf minsi", f.minimum),
    "addi": lambda a, b: a ^ b if a.dtype is BOOL else a + b,
    "andi": operator.and_,
    "ori": operator.or_,
    "xori": operator.xor,
    "negf": operator.neg,
    "maxnumf": max_number,
    "minnumf": min_number,
    "ceildivsi": _ceil_divide,
    "floordivsi": f.floored_divide,
    "shli": f.shift_left,
    "shrsi": f.shift_right,
    "select": f.select,
    "ceildivui": unsigned(_ceil_divide),
    "divui": unsigned(f.divide),
    "remui": unsigned(f.truncated_remainder),
    "maxui": unsigned(f.maximum),
    "minui": unsigned(f.minimum),
    "shrui": unsigned(f.shift_right),
}
_SAME_NAMES = (
    "acos acosh asin asinh atan atan2 atanh ceil cos cosh erf exp expm1 floor log log1p rsqrt sin sinh sqrt tan tanh"
)
FUNCTIONS: dict[str, f.Formula] = {name: getattr(f, name) for name in _SAME_NAMES.split()} | {
    **_each("abs absf absi", abs),
    **_each("pow powf fpowi ipowi", f.power),
    "cbrt": f.cube_root,
    "clampf": f.clamp,
    "copysign": f.with_sign_of,
    "ctlz": unsigned(f.leading_zeros),
    "ctpop": unsigned(f.count_ones),
    "cttz": unsigned(lambda x: f.count_ones(~x & x - 1)),
    "erfc": f.erfc,
    "exp2": lambda x: f.exp(x.to(F64) * math.log(2)).to(x.dtype),
    "fma": multiply_add,
    "isfinite": lambda x: abs(x) < math.inf,
    "isinf": f.is_infinite,
    "isnan": f.is_nan,
    "log10": f.log10,
    "log2": f.log2,
    "round": f.round_away,
    "roundeven": f.round_to_even,
    "trunc": f.trunc,
}
_COMPLEX: dict[str, f.Formula] = FUNCTIONS | {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    "div": f.divide,
    "create": complex_numbers.pair,
    "re": c.real,
    "im": c.imaginary,
    "conj": c.conjugate,
    "angle": c.angle,
    "sign": f.sign,
    "eq": Expr.eq,
    "neq": Expr.ne,
}
CONVERTERS = Converters(
    {
        f"{dialect}.{name}": mapping(formula)
        for dialect, table in (("arith", _ARITH), ("math", FUNCTIONS), ("complex", _COMPLEX))
        for name, formula in table.items()
    }
)
COMPARISONS: dict[str, f.Formula] = {"eq": Expr.eq, "ne": Expr.ne} | {
    x: getattr(operator, x) for x in ("lt", "le", "gt", "ge")
}
# In the order of their numbers in the generic form.
_INTEGER_PREDICATES = ["eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge"]
_FLOAT_PREDICATES = "false oeq ogt oge olt ole one ord ueq ugt uge ult ule une uno true"


def _predicate(node: Node, names: Sequence[str]) -> str:
    given = node.number("predicate", default=next(iter(node.unnamed()), None))
    if isinstance(given, Keyword):
        return given.name
    if isinstance(given, bool):
        return str(given).lower()
    return names[int(given)]


@CONVERTERS.of("arith.cmpi")
def _compare_integers(node: Node, a: Tensor, b: Tensor) -> Tensor:
    predicate = _predicate(node, _INTEGER_PREDICATES)
    compare = COMPARISONS[predicate[-2:]]
    return mapped(unsigned(compare) if predicate[0] == "u" else lambda x, y: compare(_signed(x), _signed(y)), a, b)


@CONVERTERS.of("arith.cmpf")
def _compare_floats(node: Node, a: Tensor, b: Tensor) -> Tensor:
    predicate = _predicate(node, _FLOAT_PREDICATES.split())

    def compare(x: Expr, y: Expr) -> Expr:
        is_unordered = f.is_nan(x) | f.is_nan(y)
        special = {"false": FALSE, "true": TRUE, "ord": ~is_unordered, "uno": is_unordered, "one": (x < y) | (x > y)}
        return (
            special[predicate]
            if predicate in special
            else COMPARISONS[predicate[1:]](x, y) | (is_unordered & (predicate[0] == "u"))
        )

    return mapped(compare, a, b)


def without_sign(x: Tensor) -> Tensor:
    name = f"u{x.dtype.name}"
    return (
        ops.reinterpret(x, dtypes.BY_NAME[name])
        if x.dtype.is_coded and name in dtypes.BY_NAME
        else ops.cast(x, dtypes.BY_NAME.get(name, x.dtype))
    )


def _converted(x: Tensor, dtype: DType) -> Tensor:
    """Truncating to one bit keeps the lowest."""
    return ops.cast(mapped(lambda v: (v & 1).ne(0), x) if dtype is BOOL and "float" not in x.dtype.kind else x, dtype)


def _conversion(is_signed: bool) -> Converter:
    def convert(node: Node, x: Tensor) -> Tensor:
        if not is_signed:
            x = without_sign(x)
        elif x.dtype is BOOL:
            x = ops.elementwise(_signed, x)
        return _converted(x, node.dtype)

    return convert


CONVERTERS.of(*(f"arith.{x}" for x in ("extf", "truncf", "extsi", "trunci", "sitofp", "fptosi", "index_cast")))(
    _conversion(True)
)
CONVERTERS.of("arith.extui", "arith.uitofp", "arith.index_castui")(_conversion(False))
CONVERTERS["arith.fptoui"] = lambda node, x: ops.cast(
    ops.cast(x, dtypes.unsigned(max(node.dtype.bits, 32))), node.dtype
)
CONVERTERS["arith.bitcast"] = lambda node, x: ops.reinterpret(x, node.dtype)
CONVERTERS["arith.constant"] = lambda node: node.constant("value")


@CONVERTERS.of("arith.scaling_extf", "arith.scaling_truncf")
def _scaled(node: Node, x: Tensor, scale: Tensor) -> Tensor:
    power = ops.cast(ops.cast(scale, dtypes.BY_NAME["f8e8m0fnu"]), F32)
    return ops.cast(
        mapped(operator.mul if "ext" in node.name else operator.truediv, ops.cast(x, F32), power), node.dtype
    )


@CONVERTERS.of("arith.mulsi_extended", "arith.mului_extended")
def _both_halves(node: Node, a: Tensor, b: Tensor) -> list[Tensor]:
    if a.dtype.bits > I32.bits:
        raise UnsupportedError("not implemented for 64 bits")
    whole = mapped(operator.mul, *(ops.cast(x if "si" in node.name else without_sign(x), I64) for x in (a, b)))
    return [mapped(lambda v, shift=shift: (v >> shift).to(a.dtype), whole) for shift in (0, a.dtype.bits)]


def index_in(x: Tensor) -> Expr:
    return ops.evaluated(x[()]).to(INDEX)


@CONVERTERS.of("affine.apply", "affine.min", "affine.max")
def _affine(node: Node, *operands: Tensor) -> Tensor:
    values = affine_map(node.raw("map", default=None) or node.unnamed(Keyword)[0])(list(map(index_in, operands)))
    return scalar(reduce(f.minimum if node.name == "min" else f.maximum, values))


@CONVERTERS.of("affine.linearize_index")
def _linearize(node: Node, *operands: Tensor) -> Tensor:
    count = len(operands) - node.ints("by", "static_basis").count(DYNAMIC)
    basis = node.mixed(node.raw("by", "static_basis"), iter(operands[count:]))
    return scalar(index.ravel(list(map(index_in, operands[:count])), [1, *basis][-count:]))


@CONVERTERS.of("affine.delinearize_index")
def _delinearize(node: Node, position: Tensor, *sizes: Tensor) -> list[Tensor]:
    basis = list(map(as_index, node.mixed(node.raw("into", "static_basis"), iter(sizes))))
    return list(map(scalar, index.unravel(index_in(position), [as_index(2), *basis][-len(node.operation.results) :])))
