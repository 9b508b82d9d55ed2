"""Reading images between their pixels, at positions that are data."""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Literal

from tilecast.ir.expr import TRUE, Expr, Size, const, index, reduction
from tilecast.ir.expr.scalar import all_of, clamp, select
from tilecast.ir.graph.recording import compute, require
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops import formulas as f
from tilecast.ops.core import arange, checked_shape, read_size, require_rank, same_extent
from tilecast.ops.indexing import take
from tilecast.ops.reductions import reduce
from tilecast.ops.resize import Sampling
from tilecast.ops.views import flatten, reshape
from tilecast.ops.windows import Window, convolution, per_group, window_counts
from tilecast.support.dtypes import F32, I64, INDEX

_MOST_SAMPLES = 2**16  # Along one side of a bin, far more than an image has pixels.
Mode = Literal["nearest", "linear", "cubic"]
Padding = Literal["zeros", "border", "reflection"]


def affine_grid(matrices: Tensor, space: Sequence[Size], align_corners: bool) -> Tensor:
    """The grid of `grid_sample` that each of a batch of affine maps makes of the pixels' own positions."""
    require_rank(matrices, 3, "the matrices")
    batch, rows, columns = matrices.shape
    same_extent(rows, const(len(space)), "the numbers of rows and of spatial dimensions")
    same_extent(columns, rows + 1, "the numbers of columns and of homogeneous coordinates")
    shape = checked_shape([batch, *space, rows])
    wide = matrices.dtype.widened

    def coordinate(i: Expr, extent: Expr) -> Expr:
        if align_corners:
            return select(extent > 1, (2 * i).to(wide) / (extent - 1).to(wide) - 1, 1)
        return (2 * i + 1).to(wide) / extent.to(wide) - 1

    def element(n: Expr, *rest: Expr) -> Expr:
        *pixel, row = rest
        point = [*map(coordinate, reversed(pixel), reversed(shape[1:-1])), const(1, wide)]
        terms = (matrices[n, row, column].to(wide) * x for column, x in enumerate(point))
        return functools.reduce(operator.add, terms).to(matrices.dtype)

    return compute(shape, element)


def grid_sample(x: Tensor, grid: Tensor, mode: Mode, padding: Padding, align_corners: bool) -> Tensor:
    """`grid` is [batch, *space, coordinates]. They run from -1 to 1, and are for the last axis of `x` first."""
    require_rank(grid, x.rank, "the grid")
    batch = same_extent(x.shape[0], grid.shape[0], "the batches of the input and of the grid")
    space = x.shape[2:]
    same_extent(grid.shape[-1], const(len(space)), "the numbers of coordinates and of spatial dimensions")
    wide = x.dtype.widened if x.dtype.is_float else F32
    margin = 0 if align_corners else 0.5

    def padded(position: Expr, last: Expr) -> Expr:
        if padding == "reflection":
            span = last + 2 * margin
            turns = f.floor((distance := abs(position + margin)) / span)
            rest = distance - turns * span
            is_even = (f.floor(turns * 0.5) * 2).eq(turns)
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


def deformable_convolution(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    windows: Sequence[Window],
    groups: int,
    offset_groups: int,
) -> Tensor:
    """Each tap is moved by an offset, and scaled by the mask. The samples are stored, and multiplied as one matrix.

    `offsets` is [batch, offset groups * taps * spatial dimensions, *space], and `mask` lacks the third factor.
    """
    rank = len(windows)
    require_rank(weight, rank + 2, "the weights")
    batch, channels = x.shape[:2]
    taps = weight.shape[2:]
    space = window_counts(x, windows)
    sharing = per_group(channels, offset_groups)
    wide = x.dtype.widened

    def by_tap(values: Tensor, count: int, role: str) -> Tensor:
        require_rank(values, x.rank, role)
        for have, want in zip(values.shape, [batch, offset_groups * index.product(taps) * count, *space], strict=True):
            same_extent(have, want, f"a dimension of {role} and what the convolution needs")
        return reshape(values, [batch, offset_groups, *taps, count, *space])

    moves = by_tap(offsets, rank, "the offsets")
    scales = mask and by_tap(mask, 1, "the mask")

    def sample(n: Expr, channel: Expr, *rest: Expr) -> Expr:
        tap = rest[:rank]
        step = rest[rank:]
        own = n, channel // sharing, *tap
        places = (
            w.position(step[d], tap[d]).to(wide) + moves[[*own, d, *step]].to(wide) for d, w in enumerate(windows)
        )
        value = bilinear_pixel(x, [n, channel], places)
        return (value * scales[[*own, 0, *step]].to(wide) if scales else value).to(x.dtype)

    samples = flatten(compute([batch, channels, *taps, *space], sample), 1, rank + 1)
    matrix = reshape(weight, [weight.shape[0], index.product(weight.shape[1:]), *[1] * rank])
    return convolution(samples, matrix, bias, [Window(1)] * rank, groups)


def bilinear_pixel(x: Tensor, image: Sequence[Expr], at: Iterable[Expr]) -> Expr:
    """Between the pixels of x[*image], which is 0 outside."""
    corners = itertools.product(*map(Sampling("linear", "").taps, at))
    return functools.reduce(operator.add, (_weighted_pixel(x, image, corner) for corner in corners))


def _weighted_pixel(x: Tensor, image: Sequence[Expr], corner: Sequence[tuple[Expr, Expr]]) -> Expr:
    """0 outside the image."""
    places = [(tap, extent) for (tap, _), extent in zip(corner, x.shape[2:], strict=True)]
    inside = all_of((tap >= 0) & (tap < extent.to(tap.dtype)) for tap, extent in places)
    pixel = x[[*image, *(clamp(tap.to(INDEX), 0, extent - 1) for tap, extent in places)]].to(corner[0][0].dtype)
    return select(inside, math.prod((weight for _, weight in corner), start=pixel), 0)


def roi_align(
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    bins: Sequence[int],
    scale: float,
    ratio: int,
    is_aligned: bool,
    takes_max: bool = False,
) -> Tensor:
    """Bilinear samples of each box (x1, y1, x2, y2), pooled into bins. A `ratio` of 0 takes one sample a pixel."""
    require_rank(x, 4, "the input")
    same_extent(boxes.shape[0], images.shape[0], "the counts of boxes and of their images")
    require(
        boxes.shape[1].eq(4) & (x.shape[2] > 0) & (x.shape[3] > 0), "boxes need 4 coordinates, and an image of pixels"
    )
    wide = x.dtype.widened
    image_of = take(arange(0, x.shape[0], 1, I64), images, 0, negative_wraps=False)

    def geometry(box: Expr, axis: int) -> tuple[Expr, Expr, Expr]:
        """Where it starts, the size of a bin, and how many samples that takes."""
        start, end = (boxes[box, n - axis].to(wide) * scale - 0.5 * is_aligned for n in (1, 3))
        size = (end - start if is_aligned else f.maximum(end - start, 1)) / bins[axis]
        return start, size, const(ratio, wide) if ratio > 0 else f.ceil(size)

    def most_samples(axis: int) -> Expr:
        counts = compute(boxes.shape[:1], lambda box: f.clamp(geometry(box, axis)[2], 0, _MOST_SAMPLES).to(I64))
        return read_size(f.clamp(reduce("max", counts)[()].to(INDEX), 0, _MOST_SAMPLES))

    def element(box: Expr, channel: Expr, *cell: Expr) -> Expr:
        def term(*sample: Expr) -> Expr:
            taps = []
            exists = is_inside = TRUE
            for axis, extent in enumerate(x.shape[2:]):
                start, size, count = geometry(box, axis)
                at = start + (cell[axis].to(wide) + (sample[axis].to(wide) + 0.5) / count) * size
                exists &= sample[axis].to(wide) < count
                is_inside &= (at >= -1) & (at <= extent.to(wide))
                at = f.clamp(at, 0, (extent - 1).to(wide))
                low = f.clamp(f.floor(at).to(INDEX), 0, extent - 1)
                share = at - f.floor(at)
                taps.append([(low, 1 - share), (f.minimum(low + 1, extent - 1), share)])
            image = f.clamp(image_of[box].to(INDEX), 0, x.shape[0] - 1)
            parts = [x[image, channel, row, column].to(wide) * (u * v) for row, u in taps[0] for column, v in taps[1]]
            value = f.select(is_inside, functools.reduce(f.maximum if takes_max else operator.add, parts), 0)
            return f.select(exists, value, -math.inf if takes_max else 0)

        total = reduction.reduce("max" if takes_max else "sum", samples, term)
        rows, columns = (geometry(box, axis)[2] for axis in range(2))
        return select((rows > 0) & (columns > 0), total if takes_max else total / (rows * columns), 0).to(x.dtype)

    samples = [ratio if ratio > 0 else most_samples(axis) for axis in range(2)]
    return compute([boxes.shape[0], x.shape[1], *bins], element)
