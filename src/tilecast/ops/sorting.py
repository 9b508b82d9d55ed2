"""Stable sorting. Every element finds its own source, so each step is as parallel as any other op.

Short runs are ordered by counting what precedes each element, and then merged in pairs by binary search.
"""

from collections.abc import Callable

from tilecast.dtypes import I32, I64, INDEX
from tilecast.ir import reduction
from tilecast.ir.expr import Expr, Size, as_index
from tilecast.ir.graph import Tensor, compute, require
from tilecast.ir.scalar import clamp, is_nan, maximum, minimum, select
from tilecast.ops.core import normalize_axis
from tilecast.ops.views import swap_axes

_RUN = 128
Order = Callable[[Expr, Expr], Expr]  # Whether one key comes strictly before another.


def _is_less(a: Expr, b: Expr) -> Expr:
    return (a < b) | (is_nan(b) & ~is_nan(a))


def sort(x: Tensor, axis: int, descending: bool = False, count: Size | None = None) -> tuple[Tensor, Tensor]:
    """The first `count` values in order, and their positions in `x`. NaN is the greatest value."""
    axis = normalize_axis(axis, x.rank)
    if not x.rank:
        return x, compute([], lambda: as_index(0).to(I64))
    keys, length = swap_axes(x, axis, -1), x.shape[axis]
    wanted = length if count is None else as_index(count)
    require((wanted >= 0) & (wanted <= length), "{} elements cannot be taken from {}", wanted, length)
    precedes: Order = (lambda a, b: _is_less(b, a)) if descending else _is_less
    positions: Tensor = compute(keys.shape, lambda *i: i[-1].to(I64))
    total = length.value or 0
    run = _RUN if total > _RUN else length
    sources = _order_runs(keys, run, precedes, length if total > _RUN else wanted)
    while isinstance(run, int) and run < total:
        keys, positions = _permuted(keys, sources), _permuted(positions, sources)
        sources = _merge_runs(keys, run, precedes, length if 2 * run < total else wanted)
        run *= 2
    return swap_axes(_permuted(keys, sources), axis, -1), swap_axes(_permuted(positions, sources), axis, -1)


def _at(x: Tensor, row: tuple[Expr, ...], position: Expr) -> Expr:
    return x[[*row, clamp(position.to(INDEX), 0, x.shape[-1] - 1)]]


def _permuted(x: Tensor, sources: Tensor) -> Tensor:
    return compute(sources.shape, lambda *i: _at(x, i[:-1], sources[i]))


def _order_runs(keys: Tensor, run: Size, precedes: Order, count: Expr) -> Tensor:
    length = keys.shape[-1]

    def sum_over_run(position: Expr, term: Callable[[Expr], Expr]) -> Expr:
        start = 0 if run is length else position // run * run
        return reduction.reduce("sum", [run], lambda j: select(start + j < length, term(start + j).to(I32), 0))

    def rank(*i: Expr) -> Expr:
        def is_ahead(j: Expr) -> Expr:
            other = _at(keys, i[:-1], j)
            return precedes(other, keys[i]) | (~precedes(keys[i], other) & (j < i[-1]))

        return sum_over_run(i[-1], is_ahead)

    def source(*i: Expr) -> Expr:
        place = (i[-1] if run is length else i[-1] % run).to(I32)
        return sum_over_run(i[-1], lambda j: select(_at(ranks, i[:-1], j).eq(place), j.to(I32), 0))

    ranks = compute(keys.shape, rank)
    return compute([*keys.shape[:-1], count], source)


def _merge_runs(keys: Tensor, run: int, precedes: Order, count: Expr) -> Tensor:
    def source(*i: Expr) -> Expr:
        row, start = i[:-1], i[-1] // (2 * run) * (2 * run)
        middle, end = (minimum(start + n * run, keys.shape[-1]).to(I32) for n in (1, 2))
        heads = i[-1].to(I32) + middle  # The sum of the two runs' next positions, once i elements are out.
        left, last = maximum(start.to(I32), heads - end), minimum(i[-1].to(I32), middle)

        def right_wins(a: Expr, b: Expr) -> Expr:
            return precedes(_at(keys, row, b), _at(keys, row, a))

        for bit in reversed(range(run.bit_length())):
            trial = left + 2**bit
            left = select((trial <= last) & ~right_wins(trial - 1, heads - trial), trial, left)
        right = heads - left
        return select((left >= middle) | ((right < end) & right_wins(left, right)), right, left)

    return compute([*keys.shape[:-1], count], source)
