"""Resampling, one axis at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from tilecast.dtypes import F32, F64, INDEX
from tilecast.ir.expr import Expr, Size, as_index, const
from tilecast.ir.graph import Tensor, compute, require
from tilecast.ir.scalar import clamp, select
from tilecast.ops import formulas
from tilecast.ops.views import replaced

# From an output position to the input's, given the scale and both lengths.
COORDINATES: dict[str, Callable[[Expr, Expr, Expr, Expr], Expr]] = {
    "asymmetric": lambda i, scale, old, new: i / scale,
    "half_pixel": lambda i, scale, old, new: (i + 0.5) / scale - 0.5,
    "half_pixel_symmetric": lambda i, scale, old, new: (old - new / scale) * 0.5 + (i + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda i, scale, old, new: select(new > 1, (i + 0.5) / scale - 0.5, 0),
    "align_corners": lambda i, scale, old, new: select(new > 1, i * (old - 1) / (new - 1), 0),
    # PyTorch multiplies by a rounded reciprocal, which decides ties in nearest mode.
    "reciprocal": lambda i, scale, old, new: (i.to(F32) * (1 / scale).to(F32)).to(F64),
}
ROUNDINGS: dict[str, formulas.Formula] = {
    "floor": formulas.floor,
    "ceil": formulas.ceil,
    "round_prefer_floor": lambda x: formulas.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: formulas.floor(x + 0.5),
}


@dataclass(frozen=True)
class Sampling:
    mode: Literal["nearest", "linear", "cubic"]
    coordinates: str
    rounding: str = "floor"
    cubic_slope: float = -0.75

    def taps(self, centre: Expr) -> list[tuple[Expr, Expr]]:
        """The whole positions that a value at `centre` is interpolated from, with their weights."""
        near = [formulas.floor(centre) + step for step in (range(2) if self.mode == "linear" else range(-1, 3))]
        return [(tap, self._weight(abs(centre - tap))) for tap in near]

    def _weight(self, distance: Expr) -> Expr:
        if self.mode == "linear":
            return 1 - distance
        a = self.cubic_slope
        near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
        return select(distance <= 1, near, (((distance - 5) * distance + 8) * distance - 4) * a)


def scaled_length(extent: Expr, scale: float) -> Expr:
    return extent * int(scale) if float(scale).is_integer() else (extent.to(F64) * scale).to(INDEX)


def resize_axis(x: Tensor, axis: int, length: Size, sampling: Sampling, scale: float | None = None) -> Tensor:
    """`scale` is for when it is not simply the ratio of the lengths."""
    old, new = x.shape[axis], as_index(length)
    if old is new and scale in (None, 1):
        return x
    require((old > 0) & (new > 0), "a dimension of {} cannot be resized to {}", old, new)
    ratio = new.to(F64) / old.to(F64) if scale is None else const(scale, F64)
    shape = replaced(x.shape, axis, new)

    def source(position: Expr) -> Expr:
        return COORDINATES[sampling.coordinates](position.to(F64), ratio, old.to(F64), new.to(F64))

    def read(indices: tuple[Expr, ...], position: Expr) -> Expr:
        return x[replaced(indices, axis, clamp(position.to(INDEX), 0, old - 1))]

    if sampling.mode == "nearest":
        repeats = sampling.rounding == "floor" and sampling.coordinates in ("asymmetric", "reciprocal")
        if repeats and ratio.value in (2, 4, 8) and new is old * int(ratio.value):
            return compute(shape, lambda *i: x[replaced(i, axis, i[axis] // int(ratio.value))])
        return compute(shape, lambda *i: read(i, ROUNDINGS[sampling.rounding](source(i[axis]))))

    def interpolate(*indices: Expr) -> Expr:
        centre, wide = source(indices[axis]), x.dtype.widened if x.dtype.is_float else F32
        terms = [read(indices, tap).to(wide) * weight.to(wide) for tap, weight in sampling.taps(centre)]
        return sum(terms[1:], terms[0]).to(x.dtype)

    return compute(shape, interpolate)
