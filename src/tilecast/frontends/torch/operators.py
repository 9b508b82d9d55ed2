"""ATen's arithmetic.

A converter serves all overloads of an op and takes its arguments as the op's schema lists them. Dynamic sizes
arrive as index expressions. A converter with a parameter `node` is given the graph node, which records types.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from tilecast import ops
from tilecast.errors import UnsupportedError
from tilecast.frontends.program import Converter, Converters
from tilecast.frontends.torch.nodes import example_of, is_in_place
from tilecast.ir.expr import ONE, Expr, const
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops import formulas as f
from tilecast.ops import special
from tilecast.support import dtypes
from tilecast.support.dtypes import BOOL, DType

CONVERTERS = Converters()
Dims = int | Sequence[int] | None


def element_type(dtype: torch.dtype) -> DType:
    if (ours := dtypes.from_numpy_name(str(dtype).removeprefix("torch."))).is_coded:
        raise UnsupportedError(f"the element type {dtype} is not supported in PyTorch models")
    return ours


def result_type(node: Node) -> DType:
    example = node.meta["val"]
    return element_type((example[0] if isinstance(example, list | tuple) else example).dtype)


def as_operand(x: Any, dtype: DType) -> Tensor:
    """Numbers keep the precision that arithmetic runs in."""
    return ops.cast(x, dtype) if isinstance(x, Tensor) else ops.full([], x, dtype.widened)


def dimensions(dims: Dims) -> list[int] | None:
    """None for all dimensions, which an empty list means too."""
    return [dims] if isinstance(dims, int) else list(dims or ()) or None


def common_type(*arguments: Any) -> DType:
    """That of an operation on two of a node's arguments, by torch's rules for numbers and tensors of rank 0."""
    stand_ins = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}
    first, second = (stand_ins.get(type(x), x) for x in map(example_of, arguments))
    return element_type(torch.result_type(first, second))


def _working_type(node: Node) -> DType:
    """An in-place op works in the type that its twin would, and only then converts to that of its target."""
    if is_in_place(node) and node.args[1:] and isinstance(node.args[1], Node):
        return common_type(*node.args[:2])
    return result_type(node)


def promoted(formula: f.Formula, node: Node, *operands: Any) -> Tensor:
    """Map `formula` over operands that have been converted to the type that the node works in."""
    return ops.elementwise(formula, *(as_operand(x, _working_type(node)) for x in operands))


def _binary(formula: f.Formula, node: Node, a: Any, b: Any) -> Tensor:
    """Products and quotients take a second operand of one element as it is. Other ops round it to their type first."""
    dtype = _working_type(node)
    is_number = formula in _SCALINGS and (not isinstance(b, Tensor) or b.size is ONE)
    second = converted(b, dtype.widened if is_number else dtype)
    if formula in _INTEGER_DIVISIONS:
        ops.require_divisor(second)
    return ops.elementwise(formula, converted(a, dtype), second)


def converted(x: Any, dtype: DType) -> Tensor:
    return ops.cast(as_operand(x, dtype), dtype)


def _arithmetic(formula: f.Formula) -> Converter:
    if formula in _SCALINGS | _INTEGER_DIVISIONS | {f.power}:
        return lambda a, b, *, node: _binary(formula, node, a, b)
    return lambda *operands, node: promoted(formula, node, *operands)


def _times(x: Expr, scale: Expr) -> Expr:
    """A complex product with 1 would turn an infinity into NaN."""
    return x if scale is const(1, scale.dtype) else x * scale


def _adding(formula: f.Formula) -> Converter:
    def convert(a: Any, b: Any, alpha: Any = 1, *, node: Node) -> Tensor:
        return ops.elementwise(formula, *(converted(x, _working_type(node)) for x in (a, b, alpha)))

    return convert


def _comparison(formula: f.Formula) -> Converter:
    def convert(a: Tensor, b: Any, *, node: Node) -> Tensor:
        common = common_type(*node.args)
        return ops.elementwise(formula, *(converted(x, common) for x in (a, b)))

    return convert


def _logic(formula: f.Formula) -> Converter:
    return lambda *operands: ops.elementwise(formula, *(ops.cast(x, BOOL) for x in operands))


_SCALINGS = {operator.mul, operator.truediv, f.truncated_divide, f.floored_divide}
_INTEGER_DIVISIONS = {f.truncated_divide, f.floored_divide, f.truncated_remainder, f.floored_remainder}
ARITHMETIC: dict[str, f.Formula] = {
    "__and__": operator.and_,
    "__or__": operator.or_,
    "__xor__": operator.xor,
    "__lshift__": f.shift_left,
    "__rshift__": f.shift_right,
    "acos": f.acos,
    "acosh": f.acosh,
    "asin": f.asin,
    "asinh": f.asinh,
    "atan": f.atan,
    "atan2": f.atan2,
    "atanh": f.atanh,
    "bitwise_and": operator.and_,
    "bitwise_left_shift": f.shift_left,
    "bitwise_not": operator.invert,
    "bitwise_or": operator.or_,
    "bitwise_right_shift": f.shift_right,
    "bitwise_xor": operator.xor,
    "ceil": f.ceil,
    "clamp_max": f.minimum,
    "clamp_min": f.maximum,
    "copysign": f.with_sign_of,
    "cos": f.cos,
    "cosh": f.cosh,
    "erf": f.erf,
    "erfc": f.erfc,
    "erfinv": special.inverse_erf,
    "digamma": special.digamma,
    "lgamma": special.log_gamma,
    "exp": f.exp,
    "expm1": f.expm1,
    "floor": f.floor,
    "floor_divide": f.floored_divide,
    "fmod": f.truncated_remainder,
    "hardsigmoid": f.hard_sigmoid,
    "hardswish": f.hard_swish,
    "leaky_relu": lambda x, slope=0.01: f.leaky_relu(x, slope),
    "log": f.log,
    "log10": f.log10,
    "log1p": f.log1p,
    "log2": f.log2,
    "maximum": f.maximum,
    "minimum": f.minimum,
    "mish": f.mish,
    "mul": operator.mul,
    "neg": operator.neg,
    "pow": f.power,
    "reciprocal": f.reciprocal,
    "relu": f.relu,
    "relu6": lambda x: f.clamp(x, 0, 6),
    "remainder": f.floored_remainder,
    "rsqrt": f.rsqrt,
    "sigmoid": f.sigmoid,
    "sign": f.sign,
    "silu": f.silu,
    "sin": f.sin,
    "sinh": f.sinh,
    "sqrt": f.sqrt,
    "square": lambda x: x * x,
    "tan": f.tan,
    "tanh": f.tanh,
    "trunc": f.trunc,
}
COMPARISONS: dict[str, f.Formula] = {
    "eq": Expr.eq,
    "ne": Expr.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
}
_DIVISIONS = {None: operator.truediv, "trunc": f.truncated_divide, "floor": f.floored_divide}

CONVERTERS.update({name: _arithmetic(formula) for name, formula in ARITHMETIC.items()})
CONVERTERS.update({name: _comparison(formula) for name, formula in COMPARISONS.items()})
CONVERTERS.update(
    logical_and=_logic(operator.and_),
    logical_not=_logic(operator.invert),
    logical_or=_logic(operator.or_),
    logical_xor=_logic(operator.xor),
    add=_adding(lambda x, y, scale: x + _times(y, scale)),
    sub=_adding(lambda x, y, scale: x - _times(y, scale)),
    rsub=_adding(lambda x, y, scale: y - _times(x, scale)),
    div=lambda a, b, rounding_mode=None, *, node: _binary(_DIVISIONS[rounding_mode], node, a, b),
    abs=lambda x: ops.elementwise(abs, x),
    round=lambda x: ops.elementwise(f.round_to_even, x),
    gelu=lambda x, approximate="none": ops.elementwise(lambda v: f.gelu(v, approximate), x),
    elu=lambda x, *settings: ops.elementwise(lambda v: f.elu(v, *settings), x),
    isnan=lambda x: ops.elementwise(f.is_nan, x),
    signbit=lambda x: ops.elementwise(f.is_negative, x),
    isinf=lambda x: ops.elementwise(f.is_infinite, x),
)


@CONVERTERS.of("where")
def _where(condition: Tensor, *choices: Any, node: Node) -> Any:
    if not choices:
        found = ops.nonzero(condition)
        return [ops.pick(found, 1, axis) for axis in range(condition.rank)]
    return ops.elementwise(f.select, ops.cast(condition, BOOL), *(as_operand(x, result_type(node)) for x in choices))


@CONVERTERS.of("masked_fill")
def _masked_fill(x: Tensor, mask: Tensor, value: Any, *, node: Node) -> Any:
    return _where(mask, value, x, node=node)


@CONVERTERS.of("clamp")
def _clamp(x: Tensor, low: Any = None, high: Any = None, *, node: Node) -> Tensor:
    for limit, formula in ((low, f.maximum), (high, f.minimum)):
        if isinstance(limit, int | float) and result_type(node).is_integer:  # It must not wrap around.
            least, greatest = result_type(node).limits
            limit = min(max(limit, least), greatest)
        x = x if limit is None else promoted(formula, node, x, limit)
    return x


@CONVERTERS.of("hardtanh")
def _hardtanh(x: Tensor, low: float = -1, high: float = 1, *, node: Node) -> Tensor:
    return _clamp(x, low, high, node=node)
