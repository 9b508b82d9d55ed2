"""The general kernel: maps, reductions, row operations and scans. `rows` and `loop_schedule` give its terms."""

import math
from collections.abc import Iterator, Sequence
from functools import partial, reduce

from tilecast.ir.expr import TRUE, Expr, Size, as_index, const, index, lane
from tilecast.ir.expr.reduction import LONGEST_RUN, REDUCERS, reduce_lanes
from tilecast.ir.expr.results import Output
from tilecast.ir.expr.rewrite import cost, estimate, substitute, walk
from tilecast.ir.expr.scalar import load, maximum, select
from tilecast.ir.kernel import Builder, shuffle
from tilecast.ir.nest import RESULT, LoopNest, extents, flattened
from tilecast.kernels.cpu.base import CpuKernel
from tilecast.kernels.cpu.loop_schedule import (
    INDEPENDENT_ACCUMULATORS,
    TASK_COST,
    LoopSchedule,
    LoopScheduler,
    is_short,
)
from tilecast.kernels.rows import Reduction, Rows
from tilecast.support.dtypes import F32
from tilecast.targets.cpu import Cpu
from tilecast.tiles.cpu.transpose import for_each_vector
from tilecast.tiles.totals import Span, Total, runs, span_loops
from tilecast.tiles.vectors import Step, block_length, evaluate, nested_loops, vector_steps

# In instructions. Below the first, a loop's own overhead shows; from the second on, latency hides behind the work.
LIGHT = 8
HEAVY = 16

Bindings = dict[Expr, Expr]
Point = tuple[Bindings, Expr]  # With the mask of its real lanes.


class LoopKernel(CpuKernel):
    schedule: LoopSchedule

    def __init__(self, nest: LoopNest, cpu: Cpu) -> None:
        super().__init__(nest, cpu)
        self.width = cpu.lanes(F32)
        self.rows = Rows.of(nest)
        self.scheduler = LoopScheduler(nest, self.rows, self.width, self.is_worth_packing)
        self.schedule, self.reasons = self.scheduler.choose()
        self.across = None if self.schedule.across is None else nest.axes[self.schedule.across]
        self.unrolled = [nest.axes[position] for position in self.schedule.unrolled]
        if self.across is not None:
            self.rows = self.rows.map(partial(self.with_packed_constants, along=self.across))

        # A piece of work is a block of each outer axis, and all of the unrolled ones. A task is a run of pieces.
        chunked = [nest.axes[n] for n in (self.schedule.across, self.schedule.transposed) if n is not None]
        self.blocks = {a: self.schedule.chunk if a in chunked else 1 for a in self.rows.outer if a not in self.unrolled}
        self.counts = [index.ceildiv(a.extent, block) for a, block in self.blocks.items()]
        points = math.prod(min(block, estimate(a.extent)) for a, block in self.blocks.items())
        points *= estimate(index.product(extents(self.unrolled)))
        self.grain = index.ceildiv(TASK_COST, maximum(self.rows.row_cost * points, 1))
        self.tasks = index.ceildiv(index.product(self.counts), self.grain)
        self.work = self.rows.row_cost * index.product(extents(self.rows.outer))

    def values(self) -> Sequence[Expr]:
        return self.rows.formulas

    def emit(self, code: Builder, task: Expr) -> None:
        with code.loop(block_length(index.product(self.counts), task, self.grain)) as n:
            pieces = dict(zip(self.blocks, index.unravel(task * self.grain + n, self.counts), strict=True))
            starts = {a: piece * self.blocks[a] for a, piece in pieces.items()}
            lengths = {a: block_length(a.extent, piece, self.blocks[a]) for a, piece in pieces.items()}
            if (across := self.across) is None:
                self._emit_along(code, starts)
            elif (transposable := self.scheduler.transposable()) is not None:
                self._emit_transposing(code, starts, lengths, across, *transposable)
            else:
                is_light = not self.rows.is_map or cost(self.rows.value) < LIGHT
                unroll = INDEPENDENT_ACCUMULATORS if is_light and not self.unrolled else 1
                for together in self._unrolled_points(code):
                    for steps in vector_steps(code, lengths[across], self.width, unroll, starts[across]):
                        points = [
                            (starts | at | {across: step.position}, step.mask) for at in together for step in steps
                        ]
                        self._emit_across(code, points)

    def _unrolled_points(self, code: Builder) -> Iterator[list[Bindings]]:
        """Groups of points along the unrolled axes, each in a loop that this opens."""
        if not self.rows.reductions or not self.unrolled:
            yield [flattened(self.unrolled, const(n)) for n in range(index.product(extents(self.unrolled)).value)]
            return
        (along,) = self.unrolled
        for first, count, length in _window_groups(along.extent, self.cpu.registers // 4):
            if as_index(count).high > 0:
                with code.loop(count) as group:
                    yield [{along: first + group * length + n} for n in range(length)]

    def _store(self, code: Builder, value: Expr, at: Bindings, mask: Expr) -> None:
        _store_all(code, [*self.rows.per_point, Output(RESULT, self.nest.offset, value)], at, mask)

    def _emit_transposing(
        self, code: Builder, starts: Bindings, lengths: Bindings, across: Expr, strided: Expr, down: Expr
    ) -> None:
        def at(row: Expr, column: Expr) -> Bindings:
            return starts | {down: starts[down] + row, across: starts[across] + column}

        def source(row: Expr, column: Expr) -> Expr:
            return substitute(strided, at(row, column))

        def sink(row: Expr, step: Step, vector: Expr) -> None:
            self._store(code, self.rows.value, at(row, step.position) | {strided: vector}, step.mask)

        for_each_vector(code, self.width, lengths[down], lengths[across], source, sink)

    def _emit_across(self, code: Builder, points: Sequence[Point]) -> None:
        """Run several vectors of outer points side by side."""
        lanes = lane(self.width)
        for reduction in self.rows.reductions:
            reducer = REDUCERS[reduction.reducer]
            totals = [Total(code, reducer, reduction.term.dtype, lanes, reduction.extent.high) for _ in points]
            with runs(code, totals, extents(reduction.axes), LONGEST_RUN) as spans:
                for inner in _loops_with_short_end_unrolled(code, reduction.axes, spans):
                    for total, (at, mask) in zip(totals, points, strict=True):
                        total.add(evaluate(reduction.term, at | inner, mask))
            for total, (at, _) in zip(totals, points, strict=True):
                at[reduction.result] = code.let(total.value())
        self._emit_inner_loops(code, points, lanes)

    def _emit_inner_loops(self, code: Builder, points: Sequence[Point], lanes: Expr | None) -> None:
        if self.rows.is_scan:
            self._scan_across(code, points, lanes)
            return
        for at, mask in points:
            _store_all(code, self.rows.per_row, at, mask)
        with nested_loops(code, self.rows.inner) as inner:
            # What the points have in common is put in only once, which spares much of the compiler's time.
            shared = {old: new for old, new in points[0][0].items() if all(at[old] is new for at, _ in points)}
            value = substitute(self.rows.value, shared | inner)
            for at, mask in points:
                self._store(code, value, at | inner, mask)

    def _scan_across(self, code: Builder, points: Sequence[Point], lanes: Expr | None) -> None:
        term, along = self.rows.value.args
        totals = [Total(code, REDUCERS[self.rows.value.attr], term.dtype, lanes, along.extent.high) for _ in points]
        with runs(code, totals, [along.extent], LONGEST_RUN) as spans, span_loops(code, [along], spans) as inner:
            for total, (at, mask) in zip(totals, points, strict=True):
                total.add(evaluate(term, at | inner, mask))
                self._store(code, total.value(), at | inner, mask)

    def _emit_along(self, code: Builder, at: Bindings) -> None:
        value = self.rows.value
        inner = self.rows.inner
        for reduction in self.rows.reductions:
            kept = self._term_worth_keeping(reduction) if value is self.rows.value else None
            at[reduction.result] = self._reduce_along(code, reduction, at, keeps_terms=kept is not None)
            if kept is not None:
                value = substitute(value, {kept: load(self.result_so_far(code), self.nest.offset, value.dtype)})
        if self.rows.is_scan and self.schedule.lanes > 1:
            self._scan_along(code, at)
            return
        if self.rows.is_scan or not inner:
            self._emit_inner_loops(code, [(at, TRUE)], None)
            return
        _store_all(code, self.rows.per_row, at, TRUE)
        with nested_loops(code, inner[:-1]) as others:
            for steps in vector_steps(code, inner[-1].extent, self.width, 2 if cost(value) < HEAVY else 1):
                for step in steps:
                    self._store(code, value, at | others | {inner[-1]: step.position}, step.mask)

    def _scan_along(self, code: Builder, at: Bindings) -> None:
        """Within a vector, each shift doubles the span that a lane covers."""
        term, along = self.rows.value.args
        reducer = REDUCERS[self.rows.value.attr]
        width = self.width
        start = reducer.start(term.dtype)
        total = Total(code, reducer, term.dtype, lane(width), along.extent.high / width)
        with runs(code, [total], [along.extent], LONGEST_RUN * width) as (run,):
            for (step,) in vector_steps(code, run.length, width, start=run.start):
                point = at | {along: step.position}
                terms = code.local(select(step.mask, evaluate(term, point, step.mask), start), lane(width))
                prefixes = code.let(terms)
                for distance in (1 << bit for bit in range(width.bit_length() - 1)):
                    shifted = shuffle(start, prefixes, range(width - distance, 2 * width - distance))
                    prefixes = code.let(reducer.step(prefixes, shifted))
                self._store(code, code.let(total.value(prefixes)), point, step.mask)
                total.add(shuffle(prefixes, prefixes, [width - 1] * width))

    def _term_worth_keeping(self, reduction: Reduction) -> Expr | None:
        """A softmax's weights wait in the result for their sum, rather than being computed twice."""
        rows = self.rows
        if extents(reduction.axes) != extents(rows.inner) or reduction.term.dtype is not rows.value.dtype:
            return None
        term = substitute(reduction.term, dict(zip(reduction.axes, rows.inner, strict=True)))
        return term if cost(term) > LIGHT and term in walk(rows.value) else None

    def _reduce_along(self, code: Builder, reduction: Reduction, at: Bindings, keeps_terms: bool) -> Expr:
        reducer = REDUCERS[reduction.reducer]
        along = self.scheduler.best_axis(reduction)
        start = reducer.start(reduction.term.dtype)
        wanted = INDEPENDENT_ACCUMULATORS if cost(reduction.term) < HEAVY else 2
        count = int(min(wanted, max(along.extent.high / self.width, 1)))
        others = [a for a in reduction.axes if a is not along]
        sizes = [*extents(others), along.extent]
        terms = index.product([*extents(others), index.ceildiv(along.extent, count * self.width)]).high
        totals = [Total(code, reducer, start.dtype, lane(self.width), terms) for _ in range(count)]
        longest = LONGEST_RUN * int(max(min(count * self.width, along.extent.high), 1))
        with runs(code, totals, sizes, longest) as (*spans, run), span_loops(code, others, spans) as outer:
            for steps in vector_steps(code, run.length, self.width, count, run.start):
                for total, step in zip(totals, steps, strict=False):
                    point = at | outer | {along: step.position}
                    term = evaluate(reduction.term, point, step.mask)
                    if keeps_terms:
                        term = code.let(term)
                        place = {a: point[own] for a, own in zip(self.rows.inner, reduction.axes, strict=True)}
                        code.store(RESULT, substitute(self.nest.offset, at | place), term, step.mask)
                    total.add(select(step.mask, term, start))
        return code.let(reduce_lanes(reduction.reducer, reduce(reducer.step, (total.value() for total in totals))))


def _store_all(code: Builder, outputs: Sequence[Output], at: Bindings, mask: Expr) -> None:
    for output in outputs:
        code.store(output.pointer, substitute(output.offset, at), evaluate(output.value, at, mask), mask)


def _window_groups(extent: Expr, longest: int) -> list[tuple[Size, Size, int]]:
    """(first, count, length) for loops of groups that cover an axis. Its two ends come apart, so that masks fold."""
    if not extent.value:
        return [(0, extent // longest, longest), (extent // longest * longest, extent % longest, 1)]
    groups = math.ceil(extent.value / longest)
    length = math.ceil(extent.value / groups)
    last = (groups - 1) * length
    return [(0, int(groups > 1), length), (length, groups - 2, length), (last, 1, extent.value - last)]


def _loops_with_short_end_unrolled(code: Builder, axes: Sequence[Expr], spans: Sequence[Span]) -> Iterator[Bindings]:
    short = [a for a in axes[-1:] if is_short(a)]
    looped = len(axes) - len(short)
    with span_loops(code, axes[:looped], spans[:looped]) as outer:
        for n in range(index.product(extents(short)).value):
            yield outer | flattened(short, const(n))
