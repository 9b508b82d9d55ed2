"""Reading images between their pixels, at positions that are data."""

import itertools
import math
from collections.abc import Sequence
from typing import Literal

from tilecast.dtypes import F32, INDEX
from tilecast.ir.expr import Expr, const
from tilecast.ir.graph import Tensor, compute
from tilecast.ir.scalar import all_of, clamp, select
from tilecast.ops import formulas as f
from tilecast.ops.core import require_rank, same_extent
from tilecast.ops.resize import Sampling

Mode = Literal["nearest", "linear", "cubic"]
Padding = Literal["zeros", "border", "reflection"]


def grid_sample(x: Tensor, grid: Tensor, mode: Mode, padding: Padding, align_corners: bool) -> Tensor:
    """`grid` is [batch, *space, coordinates]. They run from -1 to 1, and are for the last axis of `x` first."""
    require_rank(grid, x.rank, "the grid")
    batch, space = same_extent(x.shape[0], grid.shape[0], "the batches of the input and of the grid"), x.shape[2:]
    same_extent(grid.shape[-1], const(len(space)), "the numbers of coordinates and of spatial dimensions")
    wide, margin = x.dtype.widened if x.dtype.is_float else F32, 0 if align_corners else 0.5

    def padded(position: Expr, last: Expr) -> Expr:
        if padding == "reflection":
            span = last + 2 * margin
            turns = f.floor((distance := abs(position + margin)) / span)
            rest, is_even = distance - turns * span, (f.floor(turns * 0.5) * 2).eq(turns)
            position = select(span > 0, select(is_even, rest, span - rest) - margin, 0)
        return position if padding == "zeros" else clamp(position, 0, last)

    def taps(coordinate: Expr, extent: Expr) -> list[tuple[Expr, Expr]]:
        last = extent.to(wide) - 1
        centre = (coordinate + 1) * 0.5 * (last + 2 * margin) - margin
        if mode == "nearest":
            return [(f.round_to_even(padded(centre, last)), const(1, wide))]
        if mode == "linear":
            return Sampling(mode, "").taps(padded(centre, last))
        return [(padded(tap, last), weight) for tap, weight in Sampling(mode, "").taps(centre)]

    def element(n: Expr, channel: Expr, *at: Expr) -> Expr:
        along = [taps(grid[[n, *at, len(space) - 1 - d]].to(wide), extent) for d, extent in enumerate(space)]
        terms = [_weighted_pixel(x, [n, channel], corner) for corner in itertools.product(*along)]
        return sum(terms[1:], terms[0]).to(x.dtype)

    return compute([batch, x.shape[1], *grid.shape[1:-1]], element)


def _weighted_pixel(x: Tensor, image: Sequence[Expr], corner: Sequence[tuple[Expr, Expr]]) -> Expr:
    """0 outside the image."""
    places = [(tap, extent) for (tap, _), extent in zip(corner, x.shape[2:], strict=True)]
    inside = all_of((tap >= 0) & (tap < extent.to(tap.dtype)) for tap, extent in places)
    pixel = x[[*image, *(clamp(tap.to(INDEX), 0, extent - 1) for tap, extent in places)]].to(corner[0][0].dtype)
    return select(inside, math.prod((weight for _, weight in corner), start=pixel), 0)
