"""TFLite's arithmetic and reductions, on real numbers. Converters are called as described in `node`."""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np

from tilecast import ops
from tilecast.frontends.program import Converter, Converters
from tilecast.frontends.tflite.node import Node, mapping
from tilecast.ir.expr import Expr, const
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops import formulas as f
from tilecast.ops import positions
from tilecast.support.dtypes import F32, I32, I64

_FORMULAS: dict[str, f.Formula] = {
    "ABS": abs,
    "ADD": operator.add,
    "ADD_N": lambda *values: reduce(operator.add, values),
    "ATAN2": f.atan2,
    "BITWISE_XOR": operator.xor,
    "CEIL": f.ceil,
    "COMPLEX_ABS": abs,
    "COS": f.cos,
    "ELU": f.elu,
    "EQUAL": Expr.eq,
    "EXP": f.exp,
    "FLOOR": f.floor,
    "GREATER": operator.gt,
    "GREATER_EQUAL": operator.ge,
    "HARD_SWISH": f.hard_swish,
    "LESS": operator.lt,
    "LESS_EQUAL": operator.le,
    "LOG": f.log,
    "LOGICAL_AND": operator.and_,
    "LOGICAL_NOT": operator.invert,
    "LOGICAL_OR": operator.or_,
    "LOGISTIC": f.sigmoid,
    "MAXIMUM": f.maximum,
    "MINIMUM": f.minimum,
    "MUL": operator.mul,
    "NEG": operator.neg,
    "NOT_EQUAL": Expr.ne,
    "POW": f.power,
    "PRELU": f.leaky_relu,
    "RELU": f.relu,
    "RELU6": lambda x: f.clamp(x, 0, 6),
    "RELU_0_TO_1": lambda x: f.clamp(x, 0, 1),
    "RELU_N1_TO_1": lambda x: f.clamp(x, -1, 1),
    "RIGHT_SHIFT": lambda x, count: f.shift_right(x, f.clamp(count, 0, x.dtype.bits - 1)),
    "ROUND": f.round_to_even,
    "RSQRT": f.rsqrt,
    "SIGN": f.sign,
    "SIN": f.sin,
    "SQRT": f.sqrt,
    "SQUARE": lambda x: x * x,
    "SQUARED_DIFFERENCE": lambda a, b: (a - b) * (a - b),
    "SUB": operator.sub,
    "TANH": f.tanh,
}


def _dividing(formula: f.Formula) -> Converter:
    def convert(a: Tensor, b: Tensor) -> Tensor:
        ops.require_divisor(b)
        return ops.elementwise(formula, a, b)

    return convert


def _floored_divide(a: Expr, b: Expr) -> Expr:
    """The floor is of the rounded quotient, unlike Python's."""
    return f.floor(a / b) if a.dtype.is_float else f.floored_divide(a, b)


def _reducing(reduction: Callable[..., Tensor]) -> Converter:
    return lambda x, axes, keep_dims=False: reduction(x, ops.known_values(axes, "the axes"), keep_dims)


def _mean(x: Tensor, axes: Sequence[int], keep_dims: bool) -> Tensor:
    return ops.cast(ops.mean(ops.cast(x, I64) if x.dtype.is_integer else x, axes, keep_dims), x.dtype)


def _arg_extreme(reducer: str) -> Converter:
    def convert(x: Tensor, axis: Tensor, *, node: Node) -> Tensor:
        return ops.cast(ops.arg_extreme(reducer, x, *ops.known_values(axis, "the axis")), node.dtype())

    return convert


def _part(number: int) -> Converter:
    return lambda z: ops.pick(ops.as_real(z), -1, number)


def _drawn(draw: Callable[..., Tensor]) -> Converter:
    def convert(shape: Tensor, *, seed: int = 0, seed2: int = 0, node: Node) -> Tensor:
        return draw(ops.sizes_in(shape, "the shape"), node.dtype(), seed ^ seed2 << 32 or None)

    return convert


CONVERTERS = Converters({name: mapping(formula) for name, formula in _FORMULAS.items()})
CONVERTERS.update(
    DIV=_dividing(f.divide),
    FLOOR_DIV=_dividing(_floored_divide),
    FLOOR_MOD=_dividing(f.floored_remainder),
    GELU=lambda x, approximate=False: ops.elementwise(lambda v: f.gelu(v, "tanh" if approximate else "none"), x),
    LEAKY_RELU=lambda x, alpha=0.0: ops.elementwise(lambda v: f.leaky_relu(v, alpha), x),
    QUANTIZE=lambda x: ops.cast(x, F32),
    DEQUANTIZE=lambda x, *, node: ops.cast(x, node.dtype()),
    REAL=_part(0),
    IMAG=_part(1),
    SUM=_reducing(partial(ops.reduce, "sum")),
    MEAN=_reducing(_mean),
    REDUCE_PROD=_reducing(partial(ops.reduce, "product")),
    REDUCE_MAX=_reducing(partial(ops.reduce, "max")),
    REDUCE_ANY=_reducing(partial(ops.reduce, "max")),
    REDUCE_MIN=_reducing(partial(ops.reduce, "min")),
    REDUCE_ALL=_reducing(partial(ops.reduce, "min")),
    ARG_MAX=_arg_extreme("max"),
    ARG_MIN=_arg_extreme("min"),
    CUMSUM=lambda x, axis, exclusive=False, reverse=False: positions.directed_cumulative(
        "sum", x, ops.known_values(axis, "the axis")[0], exclusive, reverse
    ),
    LOG_SOFTMAX=lambda x: ops.log_softmax(x, -1),
    RANDOM_UNIFORM=_drawn(ops.uniform),
    RANDOM_STANDARD_NORMAL=_drawn(ops.normal),
)


@CONVERTERS.of("SOFTMAX")
def _softmax(x: Tensor, *, beta: float) -> Tensor:
    return ops.softmax(x if beta == 1 else ops.elementwise(lambda v: v * beta, x), -1)


@CONVERTERS.of("L2_NORMALIZATION")
def _unit_length(x: Tensor) -> Tensor:
    return ops.elementwise(lambda v, length: v / f.maximum(length, 1e-6), x, ops.vector_norm(x, 2, [-1], True))


@CONVERTERS.of("BUCKETIZE")
def _bucketize(x: Tensor, *, boundaries: Sequence[float]) -> Tensor:
    return ops.elementwise(lambda v: sum(((f.as_float(v) >= end).to(I32) for end in boundaries), const(0, I32)), x)


@CONVERTERS.of("FAKE_QUANT")
def _fake_quantize(x: Tensor, *, min: float, max: float, num_bits: int) -> Tensor:
    """The range is moved so that 0 is one of its steps."""
    last = np.float32(2.0**num_bits - 1)
    step = (np.float32(max) - np.float32(min)) / last
    zero = np.clip(np.floor(-np.float32(min) / step + 0.5), 0, last)
    low, high = float(-zero * step), float((last - zero) * step)
    return ops.elementwise(
        lambda v: f.round_away((f.clamp(v, low, high) - low) * float(1 / step)) * float(step) + low, x
    )


@CONVERTERS.of("RFFT2D")
def _real_fft(x: Tensor, lengths: Tensor) -> Tensor:
    height, width = ops.sizes_in(lengths, "the lengths")
    return ops.fft(ops.fft(x, -1, width, onesided=True), -2, height)
