"""ONNX's arithmetic, reductions and shape operations.

A converter takes a node's inputs by position and its attributes by name, so a parameter such as `axes`,
which later opsets turned from an attribute into an input, is one parameter here. A converter that has a
parameter `opset` or `outputs` is given the opset's version or the node's number of outputs, one with `is_output`
whether the node gives an output of the model, and one with `vocabulary` the model's strings.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from tilecast import ops
from tilecast.errors import InputError, UnsupportedError
from tilecast.frontends.onnx.tensors import element_type
from tilecast.frontends.onnx.values import Strings, Vocabulary
from tilecast.frontends.program import Converter, Converters
from tilecast.ir.expr import FALSE, Expr
from tilecast.ir.expr.scalar import bitcast
from tilecast.ir.graph.recording import compute
from tilecast.ir.graph.tensors import MOST_ELEMENTS, Constant, Tensor
from tilecast.ops import formulas as f
from tilecast.ops import matrices, positions
from tilecast.ops.reductions import Axes, count
from tilecast.support.dtypes import BOOL, F32, F64, I32, I64, INDEX, U32, U64, DType

CONVERTERS = Converters()
Values = Tensor | Sequence[Any] | None  # An input or an attribute.


def known(values: Values, purpose: str) -> list[Any]:
    """Whole numbers. Those that the compiler cannot know are sizes."""
    return ops.sizes_in(values, purpose) if isinstance(values, Tensor) else list(values or ())


def numbers(values: Values, purpose: str) -> list[Any]:
    """Python's numbers where they are constant, and otherwise expressions."""
    if not isinstance(values, Tensor):
        return list(values or ())
    return [x if x.value is None else x.value for x in ops.elements_of(values, purpose)]


def fixed(values: Values, purpose: str) -> list[Any]:
    """Numbers that the structure of the code depends on."""
    constants = ops.known_values(values, purpose) if isinstance(values, Tensor) else list(values or ())
    if any(isinstance(number, Expr) for number in constants):
        raise UnsupportedError(f"{purpose} cannot depend on dynamic dimensions")
    return constants


def one_of(value: str, choices: Sequence[str], name: str) -> Any:
    if value not in choices:
        raise UnsupportedError(f"the {name} '{value}' is not implemented")
    return value


def _mapping(formula: f.Formula) -> Converter:
    return lambda *inputs: ops.elementwise(formula, *inputs)


def _chained(combine: f.Formula) -> f.Formula:
    return lambda *values: reduce(combine, values)


FORMULAS: dict[str, f.Formula] = {
    "Abs": abs,
    "Acos": f.acos,
    "Acosh": f.acosh,
    "Add": operator.add,
    "And": operator.and_,
    "Asin": f.asin,
    "Asinh": f.asinh,
    "Atan": f.atan,
    "Atanh": f.atanh,
    "BitwiseAnd": operator.and_,
    "BitwiseNot": operator.invert,
    "BitwiseOr": operator.or_,
    "BitwiseXor": operator.xor,
    "Ceil": f.ceil,
    "Cos": f.cos,
    "Cosh": f.cosh,
    "Equal": Expr.eq,
    "Erf": lambda x: f.erf(f.as_float(x)).to(x.dtype),
    "Exp": f.exp,
    "Expm1": f.expm1,
    "Floor": f.floor,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "HardSwish": f.hard_swish,
    "IsNaN": f.is_nan,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Log": f.log,
    "Log1p": f.log1p,
    "Max": _chained(f.maximum),
    "Mean": lambda *values: reduce(operator.add, values) / len(values),
    "Min": _chained(f.minimum),
    "Mish": f.mish,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Not": operator.invert,
    "Or": operator.or_,
    "PRelu": f.leaky_relu,
    "Reciprocal": f.reciprocal,
    "Relu": f.relu,
    "Round": f.round_to_even,
    "Sigmoid": f.sigmoid,
    "Sign": lambda x: f.select(f.is_nan(x), x, f.sign(x)),
    "Sin": f.sin,
    "Sinh": f.sinh,
    "Softplus": f.softplus,
    "Sqrt": f.sqrt,
    "Sub": operator.sub,
    "Sum": _chained(operator.add),
    "Tan": f.tan,
    "Tanh": f.tanh,
    "Where": f.select,
    "Xor": operator.xor,
}
CONVERTERS.update({name: _mapping(formula) for name, formula in FORMULAS.items()})
CONVERTERS.update(
    Det=matrices.determinant,
    Div=lambda a, b: _dividing(f.divide, a, b),
    Identity=lambda x: x,
    Pow=lambda x, y: ops.cast(ops.elementwise(f.power, x, ops.cast(y, y.dtype.widened)), x.dtype),
    Mod=lambda a, b, fmod=0: _dividing(f.truncated_remainder if fmod else f.floored_remainder, a, b),
    BitCast=lambda x, to: _reinterpreted(x, element_type(to)),
    BitShift=lambda x, count, direction: ops.elementwise(
        f.shift_left if one_of(direction, ("LEFT", "RIGHT"), "direction") == "LEFT" else f.shift_right, x, count
    ),
    Elu=lambda x, alpha=1.0: ops.elementwise(lambda v: f.elu(v, alpha), x),
    Gelu=lambda x, approximate="none": ops.elementwise(lambda v: f.gelu(v, approximate), x),
    HardSigmoid=lambda x, alpha=0.2, beta=0.5: ops.elementwise(lambda v: f.hard_sigmoid(v, alpha, beta), x),
    LeakyRelu=lambda x, alpha=0.01: ops.elementwise(lambda v: f.leaky_relu(v, alpha), x),
    Cast=lambda x, to, saturate=1, round_mode="up": _cast(x, element_type(to), saturate, round_mode),
    CastLike=lambda x, like, saturate=1, round_mode="up": _cast(x, like.dtype, saturate, round_mode),
    Shape=lambda x, start=0, end=None: ops.from_sizes(x.shape[start:end]),
    Size=lambda x: ops.full([], x.size, I64),
    Transpose=lambda x, perm=None: ops.transpose(x, range(x.rank)[::-1] if perm is None else perm),
    Unsqueeze=lambda x, axes: ops.unsqueeze(x, *fixed(axes, "the axes")),
    Tile=lambda x, repeats: ops.tile(x, known(repeats, "the repeats")),
    Gather=lambda x, indices, axis=0: ops.take(x, indices, axis),
    GatherElements=lambda x, indices, axis=0: ops.gather(x, ops.along_axis(x, indices, axis)),
    TopK=lambda x, k, axis=-1, largest=1, sorted=1: ops.sort(
        x, axis, bool(largest), *([k] if isinstance(k, int) else known(ops.reshape(k, []), "the count"))
    ),
    ArgMax=lambda x, axis=0, keepdims=1, select_last_index=0: ops.arg_extreme(
        "max", x, axis, keepdims, select_last_index
    ),
    ArgMin=lambda x, axis=0, keepdims=1, select_last_index=0: ops.arg_extreme(
        "min", x, axis, keepdims, select_last_index
    ),
)


def single(x: Tensor) -> Expr:
    return ops.reshape(x, [])[()]


def _dividing(formula: f.Formula, a: Tensor, b: Tensor) -> Tensor:
    ops.require_divisor(b)
    return ops.elementwise(formula, a, b)


def _cast(x: Tensor, dtype: DType, saturates: int, rounding: str) -> Tensor:
    if dtype.name == "f8e8m0fnu" and one_of(rounding, ("up", "down", "nearest"), "rounding mode") != "nearest":
        spare = 2**23 - 1  # It has no mantissa.
        x = ops.elementwise(
            lambda v: f.select(f.is_nan(v), v, bitcast(bitcast(v, I32) + spare * (rounding == "up") & ~spare, F32)),
            ops.cast(x, F32),
        )
    if saturates and dtype.kind == "coded float" and x.dtype is not dtype:
        x = ops.elementwise(lambda v: f.clamp(v, *dtype.limits), ops.cast(x, F32))
    if x.dtype.is_float and dtype.kind == "coded integer":  # Unlike the wider integers, these are rounded.
        x = ops.elementwise(f.round_away, x)
    if x.dtype.is_float and dtype in (U32, U64):  # Negative numbers wrap, as they do for the narrower types.
        return ops.elementwise(lambda v: f.select(v < 0, v.to(I64).to(dtype), v.to(dtype)), x)
    return ops.cast(x, dtype)


def _reinterpreted(x: Tensor, dtype: DType) -> Tensor:
    if dtype.bits != x.dtype.bits:
        raise InputError(f"{x.dtype} and {dtype} differ in width")
    return ops.cast(x, dtype) if BOOL in (x.dtype, dtype) else ops.reinterpret(x, dtype)


@CONVERTERS.of("EyeLike")
def _eye_like(x: Tensor, dtype: int = 0, k: int = 0) -> Tensor:
    ops.require_rank(x, 2, "the input")
    return compute(x.shape, lambda row, column: column.eq(row + k).to(element_type(dtype) if dtype else x.dtype))


@CONVERTERS.of("Trilu")
def _triangle(x: Tensor, k: Tensor | None = None, upper: int = 1) -> Tensor:
    diagonal = 0 if k is None else f.clamp(single(k).to(INDEX), -MOST_ELEMENTS, MOST_ELEMENTS)
    return ops.triangle(x, diagonal, bool(upper))


@CONVERTERS.of("OneHot")
def _one_hot(indices: Tensor, depth: Tensor, values: Tensor, axis: int = -1) -> Tensor:
    (classes,) = known(ops.cast(depth, I64), "the depth")
    off, on = (single(ops.pick(values, 0, n)) for n in range(2))
    return positions.one_hot(indices, classes, axis, on, off)


@CONVERTERS.of("ReverseSequence")
def _reverse_sequence(x: Tensor, lengths: Tensor, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    return positions.reversed_sequences(x, lengths, batch_axis, time_axis)


@CONVERTERS.of("TensorScatter")
def _write_to_cache(
    cache: Tensor, update: Tensor, starts: Tensor | None = None, axis: int = -2, mode: str = "linear"
) -> Tensor:
    def place(*i: Expr) -> Expr:
        position = i[axis].to(I64) + (ops.broadcast_to(starts, update.shape[:1])[i[0]] if starts else 0)
        return f.floored_remainder(position, cache.shape[axis].to(I64)) if mode == "circular" else position

    ops.normalize_axis(axis, update.rank)
    return ops.scatter(cache, ops.along_axis(cache, compute(update.shape, place), axis, negative_wraps=False), update)


@CONVERTERS.of("IsInf")
def _is_inf(x: Tensor, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return ops.elementwise(lambda v: (v.eq(-math.inf) & detect_negative) | (v.eq(math.inf) & detect_positive), x)


@CONVERTERS.of("Clip")
def _clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    """A bound that is absent is the type's last finite number."""
    lowest, highest = positions.finite_limits(x.dtype)

    def bound(given: Tensor | float | None, default: float) -> Tensor:
        if isinstance(given, Tensor):
            return ops.reshape(given, [])
        return ops.full([], default if given is None else given, x.dtype)

    return ops.elementwise(f.clamp, x, bound(min, lowest), bound(max, highest))


@CONVERTERS.of("Dropout")
def _dropout(
    x: Tensor, ratio: object = None, training_mode: Tensor | None = None, seed: int | None = None, *, opset: int
) -> list[Tensor]:
    def drop() -> list[Tensor]:
        share = single(ratio).to(F32) if isinstance(ratio, Tensor) else ops.as_value(0.5, F32)
        kept = ops.elementwise(lambda v: v >= share, ops.uniform(x.shape, F32, seed))
        return [ops.elementwise(lambda v, keep: f.select(keep, v / (1 - share).to(v.dtype), 0), x, kept), kept]

    everywhere = ops.full(x.shape, True, BOOL if opset >= 10 else x.dtype)
    return ops.branch(training_mode or ops.full([], False, BOOL), drop, lambda: [x, everywhere])


@CONVERTERS.of("Constant")
def _constant(
    value: Tensor | Strings | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
    value_string: str | None = None,
    value_strings: list[bytes] | None = None,
    *,
    vocabulary: Vocabulary,
) -> Tensor | Strings:
    if value is not None:
        return value
    if value_string is not None:
        return Strings(Constant(vocabulary.codes([value_string]).reshape([])))
    if value_strings is not None:
        return Strings(Constant(vocabulary.codes(value_strings)))
    for numbers, dtype in ((value_float, F32), (value_floats, F32), (value_int, I64), (value_ints, I64)):
        if numbers is not None:
            return Constant(np.array(numbers, dtype.numpy))
    raise InputError("it has no value")


@CONVERTERS.of("ConstantOfShape")
def _constant_of_shape(shape: Tensor, value: Tensor | None = None) -> Tensor:
    return ops.full(known(shape, "the shape"), single(value) if value else 0.0, value.dtype if value else F32)


@CONVERTERS.of("Range")
def _range(start: Tensor, limit: Tensor, delta: Tensor, stash_type: int = 1) -> Tensor:
    read = numbers if start.dtype.is_float else known
    first, stop, step = (read(ops.reshape(x, []), "a range's bounds")[0] for x in (start, limit, delta))
    if isinstance(step, Expr) and step.dtype is INDEX:  # The least i64 has no magnitude.
        step = ops.read_size(f.clamp(step, -(2**62), 2**62))
    return ops.arange(first, stop, step, start.dtype)


def _scatter(x: Tensor, selection: ops.Selection, updates: Tensor, reduction: str) -> Tensor:
    if reduction == "mean":
        return ops.scatter_mean(x, selection, updates)
    combiners = {"none": "replace", "add": "sum", "mul": "product", "max": "max", "min": "min"}
    return ops.scatter(x, selection, updates, combiners[one_of(reduction, list(combiners), "reduction")])


@CONVERTERS.of("ScatterElements", "Scatter")
def _scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, reduction: str = "none") -> Tensor:
    return _scatter(x, ops.along_axis(x, indices, axis), updates, reduction)


CONVERTERS.update(
    GatherND=lambda x, indices, batch_dims=0: ops.gather(x, positions.by_tuples(x, indices, batch_dims)),
    ScatterND=lambda x, indices, updates, reduction="none": _scatter(
        x, positions.by_tuples(x, indices), updates, reduction
    ),
)


def _running(reducer: str) -> Converter:
    def convert(x: Tensor, axis: Tensor, exclusive: int = 0, reverse: int = 0) -> Tensor:
        return positions.directed_cumulative(reducer, x, fixed(axis, "the axis")[0], bool(exclusive), bool(reverse))

    return convert


def _reducing(reduction: Callable[..., Tensor]) -> Converter:
    def convert(x: Tensor, axes: Values = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        chosen = fixed(axes, "the axes") or ([] if noop_with_empty_axes else None)
        return reduction(x, axes=chosen, keepdims=bool(keepdims))

    return convert


def _mean(x: Tensor, axes: Axes, keepdims: bool) -> Tensor:
    """As in ONNX Runtime, the mean of nothing is 0."""
    is_narrow = x.dtype.is_integer and x.dtype.bits < 64  # Then the sum may wrap where the mean does not.
    means = ops.cast(ops.mean(ops.cast(x, I64) if is_narrow else x, axes, keepdims), x.dtype)
    is_empty = count(x, axes).eq(0)
    return means if is_empty is FALSE else ops.elementwise(lambda v: f.select(is_empty, 0, v), means)


def _through_floats(reduction: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def convert(x: Tensor, **options: Any) -> Tensor:
        working: DType = x.dtype if x.dtype.is_float else F64
        return ops.saturating_cast(reduction(ops.cast(x, working), **options), x.dtype)

    return convert


CONVERTERS.update(
    CumSum=_running("sum"),
    CumProd=_running("product"),
    ReduceSum=_reducing(partial(ops.reduce, "sum")),
    ReduceProd=_reducing(partial(ops.reduce, "product")),
    ReduceMax=_reducing(partial(ops.reduce, "max")),
    ReduceMin=_reducing(partial(ops.reduce, "min")),
    ReduceMean=_reducing(_mean),
    ReduceL1=_reducing(lambda x, **how: ops.reduce("sum", ops.elementwise(abs, x), **how)),
    ReduceL2=_reducing(_through_floats(partial(ops.vector_norm, order=2))),
    ReduceSumSquare=_reducing(lambda x, **how: ops.reduce("sum", ops.elementwise(lambda v: v * v, x), **how)),
    ReduceLogSum=_reducing(_through_floats(lambda x, **how: ops.elementwise(f.log, ops.reduce("sum", x, **how)))),
    ReduceLogSumExp=_reducing(_through_floats(ops.log_sum_exp)),
)
