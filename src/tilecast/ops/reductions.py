"""Reductions, and the operations that are made of a few of them: softmax and the norms."""

import math
from collections.abc import Callable, Sequence

from tilecast.errors import InputError
from tilecast.ir.expr import ONE, Expr, as_index, const, index, reduction
from tilecast.ir.expr.scalar import is_nan, multiply_add, select
from tilecast.ir.graph.recording import compute, require
from tilecast.ir.graph.tensors import Tensor, axes_for
from tilecast.ops import formulas
from tilecast.ops.core import cast, elementwise, normalize_axis
from tilecast.ops.views import replaced, reshape, unsqueeze
from tilecast.support.dtypes import BOOL, F64, I64, DType

Axes = Sequence[int] | None  # None is all of them.


def _normalized(x: Tensor, axes: Axes) -> list[int]:
    return list(range(x.rank)) if axes is None or not x.rank else sorted({normalize_axis(a, x.rank) for a in axes})


def widened(x: Tensor) -> Tensor:
    return cast(x, x.dtype.widened)


def _accumulated_in(reducer: str, x: Tensor, terms: Expr) -> DType:
    """Kernels keep the digits of a long sum. In a product every rounding counts, in any order, so it takes f64."""
    is_long_product = reducer == "product" and x.dtype.is_float and terms.high > reduction.LONGEST_RUN
    return F64 if is_long_product else x.dtype.widened


def _reduced(
    x: Tensor, axes: Axes, keepdims: bool, formula: Callable[[list[Expr], Callable[..., Expr]], Expr]
) -> Tensor:
    """`formula` takes the extents of the reduced axes, and the element at a position along them."""
    reduced = _normalized(x, axes)
    shown = [axis for axis in range(x.rank) if keepdims or axis not in reduced]

    def element(*outer: Expr) -> Expr:
        def term(*inner: Expr) -> Expr:
            positions = dict(zip(shown, outer, strict=True)) | dict(zip(reduced, inner, strict=True))
            return x[[positions[axis] for axis in range(x.rank)]]

        return formula([x.shape[axis] for axis in reduced], term)

    return compute([ONE if axis in reduced else x.shape[axis] for axis in shown], element)


def reduce(reducer: str, x: Tensor, axes: Axes = None, keepdims: bool = False) -> Tensor:
    """`reducer` is "sum", "product", "max" or "min"."""
    wide = _accumulated_in(reducer, x, count(x, axes))

    def formula(extents: list[Expr], term: Callable[..., Expr]) -> Expr:
        return reduction.reduce(reducer, extents, lambda *i: term(*i).to(wide)).to(x.dtype)

    return _reduced(x, axes, keepdims, formula)


def count(x: Tensor, axes: Axes) -> Expr:
    return index.product(x.shape[axis] for axis in _normalized(x, axes))


def mean(x: Tensor, axes: Axes = None, keepdims: bool = False) -> Tensor:
    totals = reduce("sum", widened(x), axes, keepdims)
    n = count(x, axes)
    return cast(elementwise(lambda total: formulas.divide(total, n.to(total.dtype)), totals), x.dtype)


def variance(x: Tensor, axes: Axes = None, keepdims: bool = False, correction: float = 0) -> Tensor:
    """Taken about the mean, which keeps its digits when the mean is large and the spread small."""
    wide = widened(x)
    squares = elementwise(lambda v, centre: (v - centre) * (v - centre), wide, mean(wide, axes, True))
    freedom = formulas.relu(count(x, axes).to(wide.dtype) - correction)
    return cast(elementwise(lambda total: total / freedom, reduce("sum", squares, axes, keepdims)), x.dtype)


def vector_norm(x: Tensor, order: float, axes: Axes = None, keepdims: bool = False) -> Tensor:
    if math.isinf(order):
        return reduce("max" if order > 0 else "min", elementwise(abs, x), axes, keepdims)
    if order == 0:
        return reduce("sum", cast(cast(x, BOOL), x.dtype), axes, keepdims)

    def raised(v: Expr, exponent: float) -> Expr:
        v = formulas.as_float(v)
        return formulas.power(abs(v), const(exponent, v.dtype))

    total = reduce("sum", elementwise(lambda v: raised(v, order), widened(x)), axes, keepdims)
    return cast(elementwise(lambda v: raised(v, 1 / order), total), x.dtype)


def arg_extreme(reducer: str, x: Tensor, axis: int, keepdims: bool = False, last: bool = False) -> Tensor:
    """The position of the "max" or the "min". NaN counts as both."""
    if not x.rank:
        raise InputError(f"a scalar has no axis to find the {reducer} along")
    axis = normalize_axis(axis, x.rank)
    require(x.shape[axis] > 0, f"an empty dimension has no {reducer}")
    best = reduce(reducer, x, [axis], keepdims=True)
    chooser = "max" if last else "min"

    def candidate(*indices: Expr) -> Expr:
        wins = x[indices].eq(best[indices]) | is_nan(x[indices])
        return select(wins, indices[axis].to(I64), reduction.REDUCERS[chooser].start(I64))

    return reduce(chooser, compute(x.shape, candidate), [axis], keepdims)


def cumulative(reducer: str, x: Tensor, axis: int) -> Tensor:
    axis = normalize_axis(axis, x.rank)
    if not x.rank or x.shape[axis] is ONE:
        return x
    along = axes_for(x.shape)[axis]
    wide = _accumulated_in(reducer, x, along.extent)
    running = compute(x.shape, lambda *i: reduction.scan(reducer, x[i].to(wide), along))
    return cast(running, x.dtype)


def softmax(x: Tensor, axis: int, zero_if_masked: bool = False) -> Tensor:
    """With `zero_if_masked`, a row that is -inf throughout gives zeros instead of NaN."""
    wide = widened(x)
    peak = reduce("max", wide, [axis], keepdims=True)
    weights = elementwise(lambda v, top: formulas.exp(v - top), wide, peak)  # Shifted so that exp cannot overflow.
    shares = elementwise(lambda weight, total: weight / total, weights, reduce("sum", weights, [axis], keepdims=True))
    if zero_if_masked:
        shares = elementwise(lambda share, top: select(top.eq(-math.inf), 0, share), shares, peak)
    return cast(shares, x.dtype)


def log_softmax(x: Tensor, axis: int) -> Tensor:
    wide = widened(x)
    shifted = elementwise(lambda v, top: v - top, wide, reduce("max", wide, [axis], keepdims=True))
    # The peak's 1 is kept out of the sum, or else it would round away the log-probability of a near certainty.
    peaks = reduce("sum", elementwise(lambda v: v.eq(0).to(v.dtype), shifted), [axis], keepdims=True)
    rest = reduce("sum", elementwise(lambda v: select(v.eq(0), 0, formulas.exp(v)), shifted), [axis], keepdims=True)
    offset = elementwise(lambda ties, others: formulas.log1p(ties - 1 + others), peaks, rest)
    return cast(elementwise(lambda v, by: v - by, shifted, offset), x.dtype)


def log_sum_exp_formula(extents: Sequence[Expr], term: Callable[..., Expr]) -> Expr:
    top = reduction.reduce("max", extents, term)
    shift = select(formulas.is_infinite(top), 0, top)
    return formulas.log(reduction.reduce("sum", extents, lambda *i: formulas.exp(term(*i) - shift))) + shift


def log_sum_exp(x: Tensor, axes: Axes = None, keepdims: bool = False) -> Tensor:
    """One formula, so that it shares nothing with a softmax of the same scores. Attention then takes both."""
    wide = widened(x)
    return _reduced(wide, axes, keepdims, lambda extents, term: log_sum_exp_formula(extents, term).to(x.dtype))


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    if weight is not None and bias is not None:
        return elementwise(multiply_add, x, cast(weight, x.dtype), cast(bias, x.dtype))
    if weight is not None:
        return elementwise(lambda v, w: v * w, x, cast(weight, x.dtype))
    return x if bias is None else elementwise(lambda v, b: v + b, x, cast(bias, x.dtype))


def moments(x: Tensor, axes: Axes, epsilon: float) -> tuple[Tensor, Tensor]:
    """The mean and the reciprocal of the standard deviation, with the reduced axes kept."""
    wide = widened(x)
    return mean(wide, axes, True), elementwise(lambda v: formulas.rsqrt(v + epsilon), variance(wide, axes, True))


def layer_norm(x: Tensor, axes: Axes, weight: Tensor | None, bias: Tensor | None, epsilon: float) -> Tensor:
    normal = elementwise(lambda v, centre, scale: (v - centre) * scale, widened(x), *moments(x, axes, epsilon))
    return cast(_affine(normal, weight, bias), x.dtype)


def rms_norm(x: Tensor, axes: Axes, weight: Tensor | None, epsilon: float) -> Tensor:
    wide = widened(x)
    power = mean(elementwise(lambda v: v * v, wide), axes, True)
    normal = elementwise(lambda v, square: v * formulas.rsqrt(square + epsilon), wide, power)
    return cast(_affine(normal, weight, None), x.dtype)


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    """A vector, shaped to broadcast along the channels of `x`."""
    return unsqueeze(values, *range(1, x.rank - 1))


def group_norm(x: Tensor, groups: int | Expr, weight: Tensor | None, bias: Tensor | None, epsilon: float) -> Tensor:
    grouped = reshape(widened(x), replaced(x.shape, 1, as_index(groups), x.shape[1] // groups))
    weight, bias = (
        None if t is None else unsqueeze(reshape(t, grouped.shape[1:3]), *range(2, x.rank)) for t in (weight, bias)
    )
    return cast(reshape(layer_norm(grouped, range(2, grouped.rank), weight, bias, epsilon), x.shape), x.dtype)


def batch_norm(
    x: Tensor, centre: Tensor, spread: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float
) -> Tensor:
    """Normalise with a stored mean (`centre`) and variance (`spread`) for each channel."""
    wide = widened(x)
    scale = _affine(elementwise(lambda v: formulas.rsqrt(v + epsilon), cast(spread, wide.dtype)), weight, None)
    centred = elementwise(lambda v, c: v - c, wide, per_channel(cast(centre, wide.dtype), x))
    return cast(_affine(centred, per_channel(scale, x), None if bias is None else per_channel(bias, x)), x.dtype)
