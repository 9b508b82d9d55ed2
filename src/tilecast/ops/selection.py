"""Operations whose results have sizes that depend on data."""

import math
from collections.abc import Sequence

from tilecast.ir.expr import ZERO, Expr, Size, as_index, index
from tilecast.ir.expr.scalar import clamp, maximum, minimum, select
from tilecast.ir.graph.recording import compute
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops.control import scan
from tilecast.ops.core import arange, cast, elementwise, full, normalize_axis, read_size
from tilecast.ops.indexing import scatter
from tilecast.ops.reductions import arg_extreme, cumulative, reduce
from tilecast.ops.sorting import sort
from tilecast.ops.views import flatten, move_axis, narrow, padded_element, pick, replaced, reshape
from tilecast.support.dtypes import BOOL, I64, INDEX


def _slices_at(x: Tensor, positions: Tensor, axis: int = 0) -> Tensor:
    """The caller vouches for the positions."""
    return compute(
        replaced(x.shape, axis, *positions.shape),
        lambda *i: x[replaced(i, axis, _position(positions[i[axis]], x.shape[axis]))],
    )


def _position(value: Expr, extent: Expr) -> Expr:
    return clamp(value.to(INDEX), 0, extent - 1)


def _placed(values: Tensor, positions: Tensor, length: Size, combine: str = "replace") -> Tensor:
    place = (positions.shape, lambda at: [_position(positions[at], as_index(length))])
    return scatter(full([length], 0, values.dtype), place, values, combine)


def true_positions(mask: Tensor) -> Tensor:
    """The row-major positions of the elements that are not zero."""
    flags = cast(cast(flatten(mask), BOOL), I64)
    counts = cumulative("sum", flags, 0)
    length = flags.shape[0]
    count = read_size(clamp(padded_element(counts, [length - 1]).to(INDEX), 0, length))
    # The last position with so many before and at it is just ahead of the next one.
    return narrow(_placed(arange(1, length + 1, 1, I64), counts, count + 1), 0, 0, count)


def nonzero(x: Tensor) -> Tensor:
    """A row of indices for each element that is not zero."""
    return coordinates(true_positions(x), x.shape)


def coordinates(positions: Tensor, shape: Sequence[Expr]) -> Tensor:
    """A row of indices for each row-major position in `shape`."""

    def coordinate(row: Expr, axis: Expr) -> Expr:
        value = ZERO
        for n, own in enumerate(index.unravel(clamp(positions[row].to(INDEX), 0, index.product(shape)), shape)):
            value = select(axis.eq(n), own, value)
        return value.to(I64)

    return compute([positions.shape[0], len(shape)], coordinate)


def unique(x: Tensor, axis: int | None = None, order: str = "sorted") -> list[Tensor]:
    """The distinct elements or slices, where each first occurs, which of them each of x's is, and how often they occur.

    They are "sorted", or in the order of their "first" occurrence. With "runs", only equal neighbours are merged.
    """
    x, axis = (flatten(x), 0) if axis is None else (x, normalize_axis(axis, x.rank))
    length = x.shape[axis]
    rows = reshape(move_axis(x, axis, 0), [length, index.product(replaced(x.shape, axis))])

    def by_column(column: Expr, so_far: Tensor) -> list[Tensor]:
        return [_slices_at(so_far, sort(_slices_at(pick(rows, 1, column), so_far), 0)[1])]

    sources = arange(0, length, 1, I64)
    if order != "runs" and rows.shape[1] is not ZERO:
        (sources,) = (
            by_column(ZERO, sources)
            if rows.shape[1].value == 1
            else scan(rows.shape[1], [sources], by_column, backwards=True)
        )
    ordered = _slices_at(rows, sources)
    differs = reduce("max", compute(rows.shape, lambda i, j: ordered[i, j].ne(ordered[maximum(i - 1, 0), j])), [1])
    is_new = compute([length], lambda i: i.eq(0) | differs[i])
    starts = true_positions(is_new)
    firsts = _slices_at(sources, starts)
    counts = compute(starts.shape, lambda i: padded_element(starts, [i + 1], length) - starts[i])
    inverse = _placed(elementwise(lambda n: n - 1, cumulative("sum", cast(is_new, I64), 0)), sources, length)
    if order == "first":
        firsts, moves = sort(firsts, 0)
        counts = _slices_at(counts, moves)
        inverse = _slices_at(_placed(arange(0, moves.shape[0], 1, I64), moves, moves.shape[0]), inverse)
    return [_slices_at(x, firsts, axis), firsts, inverse, counts]


def _overlap(a: Sequence[Expr], b: Sequence[Expr]) -> Expr:
    """The intersection of two boxes over their union."""
    common = math.prod(maximum(minimum(a[n + 2], b[n + 2]) - maximum(a[n], b[n]), 0) for n in range(2))
    areas = [(box[2] - box[0]) * (box[3] - box[1]) for box in (a, b)]
    return common / (areas[0] + areas[1] - common)


def suppress_non_maxima(boxes: Tensor, scores: Tensor, is_candidate: Tensor, most: Size, overlap: Expr) -> Tensor:
    """Greedily, best first, the positions of the boxes that overlap no better one by more than `overlap`.

    A box is its least and then its greatest corner.
    """
    places = true_positions(is_candidate)
    sides = [
        compute(places.shape, lambda i, n=n: boxes[_position(places[i], boxes.shape[0]), n] + 0.0) for n in range(4)
    ]
    merits = _slices_at(scores, places)

    def choose(step: Expr, alive: Tensor) -> list[Tensor]:
        top = reduce("max", elementwise(lambda is_alive, merit: select(is_alive, merit, -math.inf), alive, merits))
        is_top = elementwise(lambda is_alive, merit, best: is_alive & ~(merit < best), alive, merits, top)
        best = _position(arg_extreme("max", is_top, 0)[()], places.shape[0])

        def survives(i: Expr) -> Expr:
            return alive[i] & i.ne(best) & ~(_overlap([x[i] for x in sides], [x[best] for x in sides]) > overlap)

        return [compute(alive.shape, survives), compute([], lambda: places[best])]

    return scan(most, [full(places.shape, True, BOOL)], choose, lambda alive: reduce("max", alive))[1]
