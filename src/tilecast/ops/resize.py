"""Resampling, one axis at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from tilecast.ir.expr import Expr, Operand, Size, as_index, const, index, reduction
from tilecast.ir.expr.scalar import clamp, select
from tilecast.ir.graph.recording import compute, require
from tilecast.ir.graph.tensors import Tensor, stored_formula
from tilecast.ops import formulas
from tilecast.ops.core import as_value, cast, checked_shape, elementwise, read_size
from tilecast.ops.reductions import reduce
from tilecast.ops.views import replaced
from tilecast.support.dtypes import F32, F64, I32, I64, INDEX, DType

# From an output position to the input's, given the scale and both lengths.
COORDINATES: dict[str, Callable[[Expr, Expr, Expr, Expr], Expr]] = {
    "asymmetric": lambda i, scale, old, new: i / scale,
    "half_pixel": lambda i, scale, old, new: (i + 0.5) / scale - 0.5,
    "half_pixel_symmetric": lambda i, scale, old, new: (old - new / scale) * 0.5 + (i + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda i, scale, old, new: select(new > 1, (i + 0.5) / scale - 0.5, 0),
    "align_corners": lambda i, scale, old, new: select(new > 1, i * (old - 1) / (new - 1), 0),
    "tf_half_pixel_for_nn": lambda i, scale, old, new: select(scale.eq(1), i, (i + 0.5) / scale),
    # PyTorch multiplies by a rounded reciprocal, which decides ties in nearest mode.
    "reciprocal": lambda i, scale, old, new: (i.to(F32) * (1 / scale).to(F32)).to(F64),
    # So does TFLite.
    "reciprocal_centres": lambda i, scale, old, new: ((i.to(F32) + 0.5) * (1 / scale).to(F32)).to(F64),
    "reciprocal_corners": lambda i, scale, old, new: select(
        new > 1, (i.to(F32) * ((old - 1) / (new - 1)).to(F32)).to(F64), 0
    ),
}
_BY_LENGTHS = "half_pixel_symmetric", "align_corners", "reciprocal_corners"  # The others follow the scale alone.
_TIE = 1e-6  # A position this near to a half counts as one, since its scale was rounded.
# From a position to the nearest pixel, given the scale.
ROUNDINGS: dict[str, formulas.Formula] = {
    "floor": lambda x, scale: formulas.floor(x),
    "ceil": lambda x, scale: formulas.ceil(x),
    "round_prefer_floor": lambda x, scale: formulas.floor(x) + (x - formulas.floor(x) - 0.5 > _TIE).to(x.dtype),
    "round_prefer_ceil": lambda x, scale: formulas.floor(x) + (x - formulas.floor(x) - 0.5 >= -_TIE).to(x.dtype),
    "up_if_shrinking": lambda x, scale: select(scale < 1, formulas.ceil(x), formulas.floor(x)),
}
# Up to this, the reciprocal of a fraction that is exact in binary is exact or rounded up, so a pattern never slips.
_LONGEST_PATTERN = 8
_MOST_FRACTION_BITS = 22  # With 8 bits of a pixel, sums then fit an i32.


@dataclass(frozen=True)
class Sampling:
    mode: Literal["nearest", "linear", "cubic"]
    coordinates: str
    rounding: str = "floor"
    cubic_slope: float = -0.75
    antialias: bool = False  # Whether the filter widens when it shrinks an image.
    excludes_outside: bool = False  # Whether taps past an edge get no weight. Otherwise they repeat the edge.
    is_fixed_point: bool = False  # Whether weights are 16-bit integers, as for PyTorch's images of bytes.
    precision: DType = F64  # Of positions. It decides which pixel is the nearest.
    region: tuple[Expr, Expr] | None = None  # In place of `coordinates`: the shares of the axis that its ends lie at.

    def scale(self, old: Expr, new: Expr, given: Operand | None) -> Expr:
        if given is None and (factor := index.exact_quotient(new, old)) is not None and factor.value:
            given = factor.value
        return new.to(self.precision) / old.to(self.precision) if given is None else as_value(given, self.precision)

    def source(self, position: Expr, old: Expr, new: Expr, scale: Operand | None = None) -> Expr:
        """Where an output's position lies in the input."""
        i, before, after = (value.to(self.precision) for value in (position, old, new))
        if self.region is None:
            return COORDINATES[self.coordinates](i, self.scale(old, new, scale), before, after)
        start, end = (share.to(self.precision) for share in self.region)
        spread = start * (before - 1) + i * (end - start) * (before - 1) / (after - 1)
        return select(after > 1, spread, 0.5 * (start + end) * (before - 1))

    def taps(self, centre: Expr) -> list[tuple[Expr, Expr]]:
        """The whole positions that a value at `centre` is interpolated from, with their weights."""
        near = [formulas.floor(centre) + step for step in (range(2) if self.mode == "linear" else range(-1, 3))]
        return [(tap, self.weight_at(abs(centre - tap))) for tap in near]

    def weight_at(self, distance: Expr) -> Expr:
        if self.mode == "linear":
            return formulas.relu(1 - distance)
        a = self.cubic_slope
        near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
        return select(
            distance <= 1, near, select(distance < 2, (((distance - 5) * distance + 8) * distance - 4) * a, 0)
        )


def scaled_length(extent: Expr, scale: Operand) -> Expr:
    if not isinstance(scale, Expr) and float(scale).is_integer():
        return extent * int(scale)
    return read_size((extent.to(F64) * as_value(scale, F64)).to(INDEX))


def _merged(pixels: Tensor, weights: Tensor) -> Tensor:
    """Taps that repeat an edge give their weights to the first of them."""

    def weight(i: Expr, n: Expr) -> Expr:
        def share(other: Expr) -> Expr:
            return select(pixels[i, other].eq(pixels[i, n]), weights[i, other], 0)

        is_repeat = (n > 0) & pixels[i, formulas.maximum(n - 1, 0)].eq(pixels[i, n])
        return select(is_repeat, 0, reduction.reduce("sum", weights.shape[1:], share))

    return compute(weights.shape, weight)


def _in_fixed_point(x: Tensor, axis: int, pixels: Tensor, weights: Tensor) -> Tensor:
    """The weights get as many fraction bits as let the largest fit. Results are rounded, and saturate."""
    largest = reduce("max", weights)[()]
    fitting = [largest * 2.0**bits + 0.5 < 2**15 for bits in range(1, _MOST_FRACTION_BITS + 1)]
    bits = compute([], lambda: sum((fits.to(I32) for fits in fitting), const(0, I32)))[()]
    one = const(1, I32) << bits
    whole = compute(weights.shape, lambda *i: formulas.round_away(weights[i] * one.to(F64)).to(I32))

    def pixel(*i: Expr) -> Expr:
        def term(n: Expr) -> Expr:
            position = clamp(pixels[i[axis], n].to(INDEX), 0, x.shape[axis] - 1)
            return x[replaced(i, axis, position)].to(I32) * whole[i[axis], n]

        total = reduction.reduce("sum", whole.shape[1:], term) + (one >> 1)
        return clamp(total >> bits, *x.dtype.limits).to(x.dtype)

    return compute(replaced(x.shape, axis, whole.shape[0]), pixel)


def resize_axis(x: Tensor, axis: int, length: Size, sampling: Sampling, scale: Operand | None = None) -> Tensor:
    """`scale` is for when it is not simply the ratio of the lengths."""
    old, new = x.shape[axis], as_index(length)
    is_whole = sampling.region is None or [share.value for share in sampling.region] == [0, 1]
    if old is new and is_whole and (scale is None or as_value(scale, F64).value == 1):
        return x
    require((old > 0) | new.eq(0), "a dimension of {} cannot be resized to {}", old, new)
    ratio = sampling.scale(old, new, scale)
    shape = checked_shape(replaced(x.shape, axis, new))
    wide = x.dtype.widened if x.dtype.is_float else F32

    follows_scale = sampling.region is None and sampling.coordinates not in _BY_LENGTHS
    fraction = ratio.value if follows_scale else None

    def source(position: Expr) -> Expr:
        return sampling.source(position, old, new, scale)

    def read(indices: tuple[Expr, ...], position: Expr) -> Expr:
        return x[replaced(indices, axis, clamp(position.to(INDEX), 0, old - 1))]

    if sampling.mode == "nearest":
        pixel = _quick(lambda i: ROUNDINGS[sampling.rounding](source(i), ratio), fraction, shape[axis])
        return compute(shape, lambda *i: read(i, pixel(i[axis])))

    if sampling.antialias or sampling.excludes_outside or sampling.is_fixed_point:
        stretch = select(new > 0, formulas.maximum(1 / ratio, 1), 1) if sampling.antialias else const(1, F64)
        reach = read_size(
            formulas.maximum(formulas.ceil(stretch * (1 if sampling.mode == "linear" else 2)).to(INDEX), 1)
        )

        def tap(position: Expr, number: Expr) -> Expr:
            return formulas.floor(source(position)) + (number + 1 - reach).to(F64)

        def weight(position: Expr, number: Expr) -> Expr:
            at = tap(position, number)
            is_dropped = ((at < 0) | (at >= old.to(F64))) & sampling.excludes_outside
            return select(is_dropped, 0, sampling.weight_at(abs(at - source(position)) / stretch))

        weights = compute([shape[axis], 2 * reach], weight)
        shares = elementwise(lambda own, total: own / total, weights, reduce("sum", weights, [1], True))
        if sampling.is_fixed_point:
            pixels = compute(weights.shape, lambda i, n: clamp(tap(i, n).to(INDEX), 0, old - 1).to(I64))
            return _in_fixed_point(x, axis, pixels, shares if sampling.excludes_outside else _merged(pixels, shares))
        shares = cast(shares, wide)

        def filtered(*i: Expr) -> Expr:
            return reduction.reduce(
                "sum", [2 * reach], lambda n: read(i, tap(i[axis], n)).to(wide) * shares[i[axis], n]
            ).to(x.dtype)

        return compute(shape, filtered)

    first = _quick(lambda i: sampling.taps(source(i))[0][0], fraction, shape[axis])
    count = len(sampling.taps(const(0, F64)))
    tables = [compute([shape[axis]], lambda i, n=n: sampling.taps(source(i))[n][1].to(wide)) for n in range(count)]

    def interpolate(*i: Expr) -> Expr:
        terms = [read(i, first(i[axis]) + n).to(wide) * weights[i[axis]] for n, weights in enumerate(tables)]
        return sum(terms[1:], terms[0]).to(x.dtype)

    return compute(shape, interpolate)


def _quick(pixel: Callable[[Expr], Expr], scale: float | None, length: Expr) -> Callable[[Expr], Expr]:
    """The same pixels as indices: a pattern if the scale is a simple fraction, and else from a table."""
    period, step = scale.as_integer_ratio() if scale and math.isfinite(scale) else (0, 0)
    if 0 < max(period, step) <= _LONGEST_PATTERN:
        pixels = [pixel(const(i)).value for i in range(2 * period)]
        for shift in range(-3 * period, period + step):
            if pixels == [(i * step + shift) // period for i in range(2 * period)]:
                return lambda i: (i * step + shift) // period
    table = stored_formula([length], lambda i: pixel(i).to(I64))
    return lambda i: table[i].to(INDEX)
