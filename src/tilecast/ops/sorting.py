"""Stable sorting, as formulas in which every element finds its own source, so that each step is as parallel as any op.

Short runs are ordered by counting what precedes each element, and then merged in pairs by binary search. That does
many more comparisons than a serial sort, so a target that has one uses it for plain keys.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tilecast.ir.expr import Expr, Size, as_index, const, fresh_axis, index, reduction
from tilecast.ir.expr.rewrite import estimate
from tilecast.ir.expr.scalar import apply, bitcast, clamp, is_nan, maximum, minimum, select
from tilecast.ir.graph.recording import compute, require
from tilecast.ir.graph.tensors import Compute, Tensor, inlined
from tilecast.ops.control import loop
from tilecast.ops.core import cast, elementwise, has_row_kernels, normalize_axis, settled
from tilecast.ops.views import narrow, padded_element, swap_axes
from tilecast.support.dtypes import F64, I32, I64, INDEX, U32, U64

_RUN = 128
_BLOCK = 8
_LONGEST = 2**30
_LONGEST_COUNTED = 32  # Rows this short are quickest by counting, which runs across many of them at once.
_MOST_IN_ONE_PASS = 256  # Results of a top-k.
_MOST_BY_INSERTION = 64  # The same, where a serial sort is the alternative.
Order = Callable[[Sequence[Expr], Sequence[Expr]], Expr]  # Whether one tuple of keys comes strictly before another.


def total_order(x: Expr) -> Expr:
    """An integer that orders floats as IEEE 754's totalOrder does."""
    bits = bitcast(x, I64 if x.dtype is F64 else I32)
    return select(bits < 0, bits ^ bits.dtype.limits[1], bits)


def _rank_of(x: Expr) -> Expr:
    """A signed integer in the same order. NaN is the greatest value, and the two zeros are equal."""
    if x.dtype.is_float:
        return select(is_nan(x), (I64 if x.dtype is F64 else I32).limits[1], total_order(x + 0.0))
    if x.dtype in (U32, U64):
        return (x ^ 1 << x.dtype.bits - 1).to(I32 if x.dtype is U32 else I64)
    return x if x.dtype is I64 else x.to(I32)


def sort(x: Tensor, axis: int, descending: bool = False, count: Size | None = None) -> tuple[Tensor, Tensor]:
    """The first `count` values in order, and their positions in `x`. NaN is the greatest value."""
    axis = normalize_axis(axis, x.rank)
    if not x.rank:
        return x, compute([], lambda: as_index(0).to(I64))
    rows = swap_axes(x, axis, -1)
    length = x.shape[axis]
    wanted = length if count is None else as_index(count)
    require((wanted >= 0) & (wanted <= length), "{} elements cannot be taken from {}", wanted, length)
    ranks = elementwise(lambda v: ~_rank_of(v) if descending else _rank_of(v), rows)
    assert isinstance(ranks, Compute)
    wanted = settled(maximum(wanted, 0))
    is_last = axis == x.rank - 1
    most = _MOST_BY_INSERTION if has_row_kernels.get() else _MOST_IN_ONE_PASS
    if count is not None and 0 < (wanted.value or 0) <= most and length.high > _LONGEST_COUNTED:
        # Along any other axis the keys are stored, which transposes them.
        positions = _top_k(inlined(rows.shape, ranks.body) if is_last else ranks, wanted)
    elif has_row_kernels.get() and length.high > _LONGEST_COUNTED:
        positions = narrow(_serially(ranks, wanted), x.rank - 1, 0, wanted)
    else:
        positions = _least(ranks, wanted)
    return swap_axes(permuted(rows, positions), axis, -1), swap_axes(cast(positions, I64), axis, -1)


def _top_k(ranks: Tensor, count: Expr) -> Tensor:
    *rows, length = ranks.shape
    _require_short(length)
    j = fresh_axis(length)
    return compute(
        [*rows, count], lambda *i: reduction.bind(reduction.TOP_K, [ranks[[*i[:-1], j]], i[-1].to(I64)], [j])
    )


def _serially(ranks: Tensor, count: Expr) -> Tensor:
    _require_short(ranks.shape[-1])
    j = fresh_axis(ranks.shape[-1])

    def position(*i: Expr) -> Expr:
        return reduction.bind(reduction.SORT, [ranks[[*i[:-1], j]], i[-1].to(I64), count.to(I64)], [j])

    return compute(ranks.shape, position)


def _require_short(length: Expr) -> None:
    require(length <= _LONGEST, f"at most {_LONGEST} elements can be sorted, but there are {{}}", length)


def _least(ranks: Tensor, count: Expr) -> Tensor:
    """The least few all lie in the few groups whose own least are least, so the other groups need no sorting."""
    length = estimate(ranks.shape[-1])
    width = 2 ** round(math.log2(max(length, 1) / max(estimate(count), 1)) / 2) if count.value else 1
    if width < 4 or length <= _RUN // 2:
        return order([ranks], lambda a, b: a[0] < b[0], count)
    rows = ranks.shape[:-1]
    last = ranks.dtype.limits[1]

    def least_of_group(*i: Expr) -> Expr:
        return reduction.reduce("min", [width], lambda j: padded_element(ranks, [*i[:-1], i[-1] * width + j], last))

    chosen = _least(compute([*rows, maximum(index.ceildiv(ranks.shape[-1], width), count)], least_of_group), count)
    groups = permuted(chosen, _least(chosen, count))  # In their first order, which decides ties.
    places = compute(
        [*rows, count * width], lambda *i: groups[[*i[:-1], i[-1] // width]] * width + (i[-1] % width).to(I32)
    )
    candidates = compute(
        places.shape, lambda *i: select(places[i].to(INDEX) < ranks.shape[-1], _at(ranks, i[:-1], places[i]), last)
    )
    return permuted(places, _least(candidates, count))


def order(keys: Sequence[Tensor], precedes: Order, count: Expr | None = None) -> Tensor:
    """The positions, as i32, that sort the keys along their last axis."""
    length = keys[0].shape[-1]
    _require_short(length)
    wanted = length if count is None else count

    def marked(a: Sequence[Expr], b: Sequence[Expr]) -> Expr:
        return apply("in_order", precedes(a, b))

    if length.high <= _RUN:
        return _order_runs(keys, length, marked, wanted)
    positions = _order_runs(keys, minimum(length, _RUN), marked, length)
    values = [positions, *(permuted(x, positions) for x in keys)]

    def merge(run: Expr, *current: Tensor, total: Expr = length) -> list[Expr | Tensor]:
        sources = _merge_runs(current[1:], run, marked, total)
        return [2 * run, *(permuted(x, sources) for x in current)]

    if length.value is None:
        positions = loop([const(_RUN), *values], lambda run, *_: run < length, merge)[1]
        return compute([*positions.shape[:-1], wanted], lambda *i: positions[i])
    state: list[Any] = [const(_RUN), *values]
    while state[0].value < length.value:
        state = merge(*state, total=length if 2 * state[0].value < length.value else wanted)
    return cast(state[1], I32)


def _at(x: Tensor, row: Sequence[Expr], position: Expr) -> Expr:
    return x[[*row, clamp(position.to(INDEX), 0, x.shape[-1] - 1)]]


def permuted(x: Tensor, sources: Tensor) -> Tensor:
    return compute(sources.shape, lambda *i: _at(x, i[:-1], sources[i]))


def _order_runs(keys: Sequence[Tensor], run: Expr, precedes: Order, count: Expr) -> Tensor:
    shape = keys[0].shape

    def start_of(position: Expr) -> Expr:
        return position * 0 if run is shape[-1] else position // _RUN * _RUN

    def sum_over_run(position: Expr, term: Callable[[Expr, Expr], Expr]) -> Expr:
        def masked_term(j: Expr) -> Expr:
            at = start_of(position) + j
            return select(at < shape[-1], term(at, at < shape[-1]).to(I32), 0)

        return reduction.reduce("sum", [run], masked_term)

    def rank(*i: Expr) -> Expr:
        def is_ahead(j: Expr, is_real: Expr) -> Expr:
            own = [x[i] for x in keys]
            other = [x.element([*i[:-1], j], is_real) for x in keys]
            return select(j < i[-1], ~precedes(own, other), precedes(other, own))

        return sum_over_run(i[-1], is_ahead)

    def source(*i: Expr) -> Expr:
        place = (i[-1] - start_of(i[-1])).to(I32)
        return sum_over_run(i[-1], lambda j, real: select(ranks.element([*i[:-1], j], real).eq(place), j.to(I32), 0))

    ranks = compute(shape, rank)
    return compute([*shape[:-1], count], source)


def _merge_runs(keys: Sequence[Tensor], run: Expr, precedes: Order, count: Expr) -> Tensor:
    """A long search finds where each block of results begins in the left run, and a short one does the rest."""
    shape = keys[0].shape

    def search(row: Sequence[Expr], position: Expr, least: Expr | None, bits: int) -> tuple[Expr, Expr]:
        """The left run's next position once the results before this one are out, and this one's source."""
        start = position // (2 * run) * (2 * run)
        middle, end = (minimum(start + n * run, shape[-1]).to(I32) for n in (1, 2))
        heads = position.to(I32) + middle  # The two next positions' sum.
        last = minimum(position.to(I32), middle)
        left = maximum(start.to(I32) if least is None else least, heads - end)

        def right_wins(a: Expr, b: Expr, matters: Expr) -> Expr:
            first, second = ([x.element([*row, at.to(INDEX)], matters) for x in keys] for at in (a, b))
            return precedes(second, first)

        for bit in reversed(range(bits)):
            trial = left + 2**bit
            left = select((trial <= last) & ~right_wins(trial - 1, heads - trial, trial <= last), trial, left)
        right = heads - left
        has_both = (left < middle) & (right < end)
        return left, select((left >= middle) | (has_both & right_wins(left, right, has_both)), right, left)

    bits = int(min(run.high, shape[-1].high, _LONGEST // 2)).bit_length()
    firsts = compute(
        [*shape[:-1], index.ceildiv(count, _BLOCK)], lambda *i: search(i[:-1], i[-1] * _BLOCK, None, bits)[0]
    )
    return compute(
        [*shape[:-1], count],
        lambda *i: search(i[:-1], i[-1], firsts[[*i[:-1], i[-1] // _BLOCK]], _BLOCK.bit_length() - 1)[1],
    )
