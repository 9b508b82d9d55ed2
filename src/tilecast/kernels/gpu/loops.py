"""The general kernel: maps, reductions, row operations and scans. `kernels.rows` gives its terms.

A *team* of threads works on each outer point. If memory runs along the rows, a team is neighbouring threads and
each takes vectors from its row. If memory runs across them, neighbouring threads take neighbouring rows.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce

from tilecast.ir.expr import ONE, ZERO, Expr, Size, const, index, lane_of
from tilecast.ir.expr.patterns import axes_in
from tilecast.ir.expr.reduction import LONGEST_RUN, REDUCERS, Reducer
from tilecast.ir.expr.results import Output
from tilecast.ir.expr.rewrite import cost, estimate, find, masked, substitute
from tilecast.ir.expr.scalar import advance, load, minimum, select
from tilecast.ir.kernel import SHARED, Builder, effects, elements, lanes_for
from tilecast.ir.nest import RESULT, LoopNest, extents, stride_of, typical_stride
from tilecast.kernels.gpu.base import GpuKernel
from tilecast.kernels.rows import Reduction, Rows
from tilecast.support.dtypes import U8, DType
from tilecast.targets.gpu import Gpu
from tilecast.tiles.gpu.shared import WIDEST_ACCESS
from tilecast.tiles.gpu.threads import Bindings, across_lanes, await_grid_dependency, exchanged
from tilecast.tiles.totals import Total, runs

BLOCK_THREADS = 128
LARGEST_TEAM = 1024
BUSY_THREADS = 512  # Of a compute unit. With fewer, rows are shared out among more threads.
LONGEST_UNROLLED = 8  # A row this short for each thread stays in registers from one pass to the next.
UNROLL = 4
HEAVY = 64
SECTOR = 32  # Bytes: the least that memory transfers.

Point = tuple[Bindings, Expr]  # With whether it is real.


@dataclass(frozen=True)
class LoopSchedule:
    threads: int
    team: int
    lanes: int
    across: int | None  # The position of the outer axis that threads and lanes run along, if they do.
    transposed: int | None  # That of another, along which an operand lies.


def _power_of_two_above(count: float) -> int:
    return 1 << max(math.ceil(count) - 1, 0).bit_length()


def _largest_load(value: Expr, axes: Sequence[Expr]) -> Expr | None:
    loads = [read for read in find(value, "load") if not read.free.isdisjoint(axes)]
    return max(loads, key=lambda read: estimate(index.product(extents(list(axes_in(read))))), default=None)


def _in_memory_order(reduction: Reduction) -> list[Expr]:
    read = _largest_load(reduction.term, reduction.axes)
    return sorted(reduction.axes, key=lambda a: 0 if read is None else -(typical_stride(read, a) or math.inf))


class LoopKernel(GpuKernel):
    schedule: LoopSchedule

    def __init__(self, nest: LoopNest, gpu: Gpu) -> None:
        super().__init__(nest, gpu)
        self.rows = rows = Rows.of(nest)
        self.across = self._across()
        self.down: Expr | None = None
        lanes = self._lanes()
        if self.across is not None:
            self.rows = rows.map(partial(self.with_packed_constants, along=self.across))
        # Outer points are counted in blocks: a vector along `across`, and a sector along `down`.
        self.blocks = {a: 1 for a in rows.outer if a is not self.across}
        if self.across is not None:
            self.blocks[self.across] = lanes
            self._look_for_transposition()
        self.counts = [index.ceildiv(a.extent, block) for a, block in self.blocks.items()]
        self.counts += [const(self.blocks[self.down])] if self.down is not None else []
        team = self._team(lanes)
        self.threads = max(BLOCK_THREADS, team if self.across is None else min(team * 16, LARGEST_TEAM // 2))
        self.tasks = index.ceildiv(index.product(self.counts), self.threads // team)
        across, down = (None if a is None else nest.axes.index(a) for a in (self.across, self.down))
        self.schedule = LoopSchedule(self.threads, team, lanes, across, down)
        self.team_step = 1 if self.across is None else self.threads // team
        self.mbarriers = {
            r.result: self.reserve(self.threads * max(r.term.dtype.bytes, 4) * (1 if self.across is None else lanes))
            for r in rows.reductions
            if team > 1 and team * self.team_step > gpu.wave
        }
        self.reasons = [
            "neighbouring threads take neighbouring results, as memory runs"
            if self.across is not None or team == 1
            else f"memory runs along the rows, so {team} threads share each"
        ]
        if self.down is not None:
            self.reasons.append("an operand is transposed, so a wave takes a patch that is whole sectors both ways")

    def _across(self) -> Expr | None:
        rows = self.rows
        if not rows.outer:
            return None
        if rows.is_scan:
            return None if rows.inner[0] is self.nest.axes[-1] else rows.outer[-1]
        if rows.is_map:
            return rows.outer[-1]
        longest = max(rows.reductions, key=lambda r: estimate(r.extent))
        read = _largest_load(longest.term, longest.axes)
        contiguous = [a for a in rows.outer if read is not None and stride_of(read, a) is ONE]
        if read is not None and not contiguous and estimate(longest.extent) > 4 * LONGEST_UNROLLED:
            return None
        has_run = read is not None and any(
            stride_of(read, a) is ONE and estimate(a.extent) >= LONGEST_UNROLLED for a in longest.axes
        )
        return None if has_run else (contiguous or rows.outer)[-1]

    def _lanes(self) -> int:
        rows = self.rows
        if rows.is_scan:
            return 1
        if self.across is not None:
            runs = [self.across]
        else:
            runs = [*(_in_memory_order(r)[-1] for r in rows.reductions), *rows.inner[-1:]]
        streamed = [r for part in self.values() for r in find(part, "load") if r.pointer not in self.nest.constants]
        narrow = [read.dtype.bytes for read in streamed if any(stride_of(read, a) is ONE for a in runs)]
        widest = WIDEST_ACCESS // max(
            [2, *narrow] if rows.reductions and narrow else [2, rows.value.dtype.bytes, *narrow]
        )
        widest = min(widest, 4 if self._is_heavy else widest)
        return next(n for n in (8, 4, 2, 1) if n <= widest and all(a.extent % n is ZERO for a in runs)) if runs else 1

    @property
    def _is_heavy(self) -> bool:
        return max(map(cost, self.values())) > HEAVY

    def _look_for_transposition(self) -> None:
        read = _largest_load(self.rows.value, self.rows.outer) if self.rows.is_map else None
        if read is not None and self.across is not None and stride_of(read, self.across) not in (ZERO, ONE):
            for a in self.rows.outer:
                if stride_of(read, a) is ONE and estimate(a.extent) * read.dtype.bytes >= SECTOR:
                    self.down = a
                    self.blocks[a] = min(SECTOR // read.dtype.bytes, 16)

    def _team(self, lanes: int) -> int:
        rows = self.rows
        gpu = self.gpu
        lengths = [estimate(index.product(extents(axes))) for axes in (rows.inner, *(r.axes for r in rows.reductions))]
        points = max(estimate(index.product(self.counts)), 1)
        wanted = gpu.units * BUSY_THREADS
        if rows.is_scan:
            return 1 if self.across is not None else min(gpu.wave, _power_of_two_above(max(lengths)))
        if self.across is not None:
            return min(_power_of_two_above(min(wanted / points, max(lengths) / (2 * LONGEST_UNROLLED))), 32)
        vectors = max(lengths) / lanes
        team = max(min(vectors, gpu.wave), vectors / UNROLL, min(vectors, wanted / points))
        return min(_power_of_two_above(team), LARGEST_TEAM // (2 if self._is_heavy else 1))

    def values(self) -> Sequence[Expr]:
        return self.rows.formulas

    def emit(self, code: Builder, block: Expr, thread: Expr) -> None:
        s = self.schedule
        total = index.product(self.counts)
        member = thread // self.team_step % s.team
        number = block * (self.threads // s.team) + (
            thread // s.team if self.across is None else thread % self.team_step
        )
        # Spare threads repeat the last point, since barriers and exchanges need them, but they store nothing.
        pieces = index.unravel(code.bounded(minimum(number, total - 1), total), self.counts)
        at = {a: piece * length for (a, length), piece in zip(self.blocks.items(), pieces, strict=False)}
        is_real = number < total
        if self.down is not None:
            is_real &= at[self.down] + pieces[-1] < self.down.extent
            at[self.down] = minimum(at[self.down] + pieces[-1], self.down.extent - 1)
        if self.across is not None:
            at[self.across] += lanes_for(s.lanes)
        await_grid_dependency(code, self.gpu)
        if self.rows.is_scan:
            self._scan(code, at, member, is_real)
            return
        for reduction in self.rows.reductions:
            at[reduction.result] = self._reduce(code, reduction, at, thread, member)
        if self.rows.per_row:
            self._store(code, self.rows.per_row, at, [({}, member.eq(0))], is_real)
        outputs = [Output(RESULT, self.nest.offset, self.rows.value), *self.rows.per_point]
        for points in self._points(code, self.rows.inner, member):
            self._store(code, outputs, at, points, is_real)

    def _store(
        self, code: Builder, outputs: Sequence[Output], at: Bindings, points: list[Point], is_real: Expr
    ) -> None:
        """All loads go out before the first store."""
        stores = [(output, at | own, inside) for own, inside in points for output in outputs]
        values = [code.let(masked(substitute(output.value, here), inside)) for output, here, inside in stores]
        for value, (output, here, inside) in zip(values, stores, strict=True):
            code.store(output.pointer, substitute(output.offset, here), value, is_real & inside)

    def _total(self, code: Builder, reducer: Reducer, dtype: DType, extent: Expr) -> Total:
        s = self.schedule
        points_of_a_turn = s.team * (s.lanes if self.across is None else 1)
        return Total(code, reducer, dtype, lane_of(lanes_for(s.lanes)), extent.high / points_of_a_turn)

    def _points(self, code: Builder, axes: Sequence[Expr], member: Expr, *totals: Total) -> Iterator[list[Point]]:
        """This member's share of the points of `axes`, a few at a time, perhaps in loops that this opens."""
        team = self.schedule.team
        width = self.schedule.lanes if self.across is None and axes else 1
        counts = [*extents(axes[:-1]), *(a.extent // width for a in axes[-1:])]
        total = index.product(counts)

        def point(turn: Size) -> Point:
            number = member + turn * team
            at = dict(zip(axes, index.unravel(number, counts), strict=True))
            return at | {a: at[a] * width + lanes_for(width) for a in axes[-1:]}, number < total

        turns = index.ceildiv(total, team)
        unroll = 1 if self._is_heavy else UNROLL
        if turns.high <= (unroll if self._is_heavy else LONGEST_UNROLLED + (team == 1)):
            yield [point(turn) for turn in range(int(turns.high))]
            return
        if team == 1 and 1 < (counts[-1].value or 0) <= LONGEST_UNROLLED and not self._is_heavy:
            unroll = counts[-1].value  # A window's row.
        groups = index.ceildiv(turns, unroll)
        with runs(code, totals, [groups], LONGEST_RUN // unroll) as (run,), code.loop(run.length) as group:
            yield [point((run.start + group) * unroll + n) for n in range(unroll)]

    def _reduce(self, code: Builder, reduction: Reduction, at: Bindings, thread: Expr, member: Expr) -> Expr:
        s = self.schedule
        reducer = REDUCERS[reduction.reducer]
        start = reducer.start(reduction.term.dtype)
        running = self._total(code, reducer, start.dtype, reduction.extent)
        for points in self._points(code, _in_memory_order(reduction), member, running):
            terms = [
                select(inside, masked(substitute(reduction.term, at | own), inside), start) for own, inside in points
            ]
            running.add(*terms)
        total = code.let(running.value())
        if self.across is None:
            total = reduce(reducer.step, elements(total))
        distances = [self.team_step << bit for bit in range(s.team.bit_length() - 1)]
        total = across_lanes(code, total, reducer.step, (d for d in distances if d < self.gpu.wave))
        if reduction.result not in self.mbarriers:
            return total
        return self._across_waves(code, total, reducer, self.mbarriers[reduction.result], thread, distances)

    def _across_waves(
        self, code: Builder, value: Expr, reducer: Reducer, start: int, thread: Expr, distances: Sequence[int]
    ) -> Expr:
        width = 1 if self.across is None else self.schedule.lanes
        mbarrier = advance(SHARED, start, U8)
        nearest = max(distances[0], self.gpu.wave)
        span = 2 * distances[-1]
        code.store(mbarrier, thread * width + lanes_for(width), value)
        code.emit(effects.Barrier())
        first = thread // span * span + thread % nearest
        if self.across is None and span > UNROLL * nearest:  # Each lane fetches one wave's part.
            own = load(mbarrier, first - thread % nearest + thread % (span // nearest) * nearest, value.dtype)
            return across_lanes(code, own, reducer.step, (d // nearest for d in distances if d >= nearest))
        parts = (load(mbarrier, (first + n) * width + lanes_for(width), value.dtype) for n in range(0, span, nearest))
        return code.let(reduce(reducer.step, parts))

    def _scan(self, code: Builder, at: Bindings, member: Expr, is_real: Expr) -> None:
        """Within a team, each exchange doubles the span of both a member's prefix and the whole's total."""
        term = self.rows.value.args[0]
        reducer = REDUCERS[self.rows.value.attr]
        start = reducer.start(term.dtype)
        so_far = self._total(code, reducer, term.dtype, self.rows.inner[0].extent)
        for points in self._points(code, self.rows.inner, member, so_far):
            terms = [
                code.let(select(inside, masked(substitute(term, at | own), inside), start)) for own, inside in points
            ]
            for prefix, (own, inside) in zip(terms, points, strict=True):
                whole = prefix
                for bit in range(self.schedule.team.bit_length() - 1):
                    other = exchanged(code, whole, 1 << bit)
                    prefix = code.let(select((member // 2**bit % 2).eq(1), reducer.step(other, prefix), prefix))
                    whole = code.let(reducer.step(whole, other))
                result = code.let(so_far.value(prefix))
                code.store(RESULT, substitute(self.nest.offset, at | own), result, is_real & inside)
                so_far.add(whole)
