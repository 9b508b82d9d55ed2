"""The general kernel: maps, reductions, row operations and scans. `rows` and `loop_schedule` give its terms."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilecast.ir.expr import ONE, ZERO, Expr, const, index
from tilecast.ir.expr.patterns import axes_in
from tilecast.ir.expr.reduction import unrolled
from tilecast.ir.expr.rewrite import estimate, find, substitute
from tilecast.ir.expr.scalar import advance, clamp, maximum, minimum
from tilecast.ir.kernel import Builder, effects, lanes_for
from tilecast.ir.nest import RESULT, LoopNest, extents, flattened
from tilecast.kernels.cpu.base import CpuKernel
from tilecast.kernels.cpu.loop_schedule import TASK_COST, LoopSchedule, LoopScheduler, is_short
from tilecast.kernels.cpu.pieces import Piece, interior_of, pieces_of
from tilecast.kernels.cpu.row_writer import Bindings, RowWriter
from tilecast.kernels.rows import Rows
from tilecast.support.dtypes import F32
from tilecast.targets.cpu import Cpu
from tilecast.tiles.cpu.transpose import AHEAD, for_each_vector
from tilecast.tiles.totals import Span
from tilecast.tiles.vectors import Step, block_length, in_first_lane, nested_loops, vector_steps

LONGEST_WRITTEN_OUT = 4
EDGE_GROUP = 4
LARGE = 2**17  # Operations.

Spans = dict[Expr, Span]


class LoopKernel(CpuKernel):
    schedule: LoopSchedule

    def __init__(self, nest: LoopNest, cpu: Cpu) -> None:
        super().__init__(nest, cpu)
        self.scheduler = LoopScheduler(nest, Rows.of(_without_short_reduction(nest)), cpu, self.is_worth_packing)
        self.schedule, self.reasons = s, _ = self.scheduler.choose()
        self.width = cpu.lanes(F32) if s.across is None else s.lanes
        self.across, self.grouped = (None if n is None else nest.axes[n] for n in (s.across, s.grouped))
        self.unrolled = [nest.axes[position] for position in s.unrolled]
        self.rows = self.scheduler.arranged(s, self.with_packed_constants)

        # A piece of work is a block of each outer axis, and all of the unrolled ones. A task is a run of pieces.
        lengths = {nest.axes[n]: length for n, length in s.blocks.items()}
        self.blocks = {a: lengths.get(a, 1) for a in self.rows.outer if a not in self.unrolled}
        self.counts = {a: index.ceildiv(a.extent, block) for a, block in self.blocks.items()}
        points = math.prod(min(block, estimate(a.extent)) for a, block in self.blocks.items())
        points *= estimate(index.product(extents(self.unrolled)))
        # Where pieces are small, a short last axis is a plain loop, or else each few of them would take a division.
        last = [a for a in self.blocks if self.blocks[a] == 1][1:][-1:]
        self.looped = [a for a in last if is_short(a) and estimate(self.rows.row_cost * a.extent) * points <= TASK_COST]
        for a in self.looped:
            points *= self.counts.pop(a).value
        self.grain = index.ceildiv(TASK_COST, maximum(self.rows.row_cost * points, 1))
        self.tasks = index.ceildiv(index.product(self.counts.values()), self.grain)
        self.work = self.rows.row_cost * index.product(extents(self.rows.outer))

    def values(self) -> Sequence[Expr]:
        return self.rows.formulas

    def emit(self, code: Builder, task: Expr) -> None:
        constants = {*self.nest.constants, *(part.pointer for part in self.packed)}
        whole = RowWriter(code, self.rows, self.nest.offset, constants, self.width, self.work.high >= LARGE)
        for numbers in self._with_looped(code, self._pieces_of_work(code, task)):
            spans = {a: Span(n * self.blocks[a], block_length(a.extent, n, self.blocks[a])) for a, n in numbers.items()}
            starts = {a: span.start for a, span in spans.items()}
            for writer in _branches(whole, {a: start for a, start in starts.items() if self.blocks[a] == 1}):
                if self.across is None:
                    writer.along(dict(starts), has_lanes=self.schedule.lanes > 1)
                elif self.schedule.transposed is not None:
                    self._transposing(writer, spans, self.across, self.nest.axes[self.schedule.transposed])
                elif self.grouped is not None:
                    for own, points in self._groups(writer, self.grouped, numbers[self.grouped]):
                        self._vectors(own, spans, self.across, points)
                else:
                    count = index.product(extents(self.unrolled)).value
                    self._vectors(
                        writer, spans, self.across, [flattened(self.unrolled, const(n)) for n in range(count)]
                    )

    def _with_looped(self, code: Builder, pieces: Iterator[Bindings]) -> Iterator[Bindings]:
        for numbers in pieces:
            with nested_loops(code, self.looped) as own:
                yield numbers | own

    def _pieces_of_work(self, code: Builder, task: Expr) -> Iterator[Bindings]:
        """The numbers of a task's blocks, in loops that this opens. It divides only when one axis is through."""
        total = index.product(self.counts.values())
        length = block_length(total, task, self.grain)
        # As a rule, one block covers an axis that lanes run across.
        is_likely_whole = {a: a is self.across and estimate(a.extent) <= self.blocks[a] for a in self.counts}
        axes = sorted(self.counts, key=lambda a: self.counts[a] is not ONE and not is_likely_whole[a])
        counts = [self.counts[a] for a in axes]
        if sum(count is not ONE for count in counts) < 2 or self.grain is ONE:
            with code.loop(length) as n:
                yield dict(zip(axes, index.unravel(task * self.grain + n, counts), strict=True))
            return
        position = code.local(task * self.grain)
        end = code.let(position + length)
        with code.repeat_while(position < end):
            *outer, first = map(code.bounded, index.unravel(code.bounded(position, total), counts), counts)
            run = code.let(minimum(counts[-1] - first, end - position))
            with code.loop(run) as n:
                yield dict(zip(axes, [*outer, code.bounded(first + n, counts[-1])], strict=True))
            code.assign(position, position + run)

    def _groups(self, writer: RowWriter, along: Expr, number: Expr) -> Iterator[tuple[RowWriter, list[Bindings]]]:
        """The points of one group, once for each branch that this opens. Groups at the ends have more to test."""
        code = writer.code
        length = self.schedule.group
        extent = along.extent

        def points(first: Expr, count: int) -> list[Bindings]:
            return [{along: first + n} for n in range(count)]

        interior = interior_of(writer.rows.formulas, along, writer.rows.taps)
        if extent.value:
            last = (extent.value - 1) // length
            middle = range(int(interior is not None), last + (interior is None and extent.value % length == 0))
            for end in sorted({0, last}.difference(middle)):
                with code.when(number.eq(end)):
                    yield writer, points(const(end * length), min(length, extent.value - end * length))
            if middle:
                with code.when((number >= middle.start) & (number < middle.stop)):
                    own = middle.start + code.bounded(number - middle.start, len(middle))
                    yield writer, points(own * length, length)
            return
        # Where too few points are left, a group overlaps the one before it.
        first = code.let(clamp(extent - length, 0, number * length))
        is_plain = code.let(extent >= length if interior is None else interior.holds(first, first + length - 1))
        with code.when(is_plain):
            yield writer if interior is None else writer.within(interior), points(first, length)
        fewer = min(length, EDGE_GROUP)
        count = index.ceildiv(block_length(extent, number, length), fewer)
        with code.when(~is_plain & (extent >= fewer)), code.loop(count) as part:
            end = minimum(extent, number * length + minimum((part + 1) * fewer, length))
            yield writer, points(code.let(maximum(end - fewer, 0)), fewer)
        with code.when(extent < fewer), code.loop(extent) as single:
            yield writer, points(single, 1)

    def _vectors(self, writer: RowWriter, spans: Spans, across: Expr, together: list[Bindings]) -> None:
        """Run along a block of the axis that lanes run across."""
        starts = {a: span.start for a, span in spans.items()}
        for piece in pieces_of(writer.rows.formulas, across, in_addresses=True):
            for own, steps in self._steps(writer.within(piece), piece, spans[across], across):
                points = [[(starts | at | {across: step.position}, step.mask) for at in together] for step in steps]
                if self.schedule.interleaves:
                    for each in points:
                        own.store_interleaved(each)
                else:
                    own.across([point for each in zip(*points, strict=True) for point in each])

    def _steps(
        self, writer: RowWriter, piece: Piece, span: Span, across: Expr
    ) -> Iterator[tuple[RowWriter, list[Step]]]:
        """The vectors that cover a piece, a few in each loop or branch that this opens, with the writer for them."""
        code = writer.code
        part = piece.part_of(span)
        unroll = self.schedule.vectors
        interior = interior_of(writer.rows.formulas, across, writer.rows.taps)
        is_short_gather = self.scheduler.is_short_gather(writer.rows, across, piece.stop - piece.start)
        if is_short_gather and not self.schedule.interleaves:
            for steps in vector_steps(code, part.length, 1, start=part.start):
                yield replace(writer, width=1), steps
        elif interior is not None and unroll == 1:
            # Its loads have masks anyway, so the last vector needs no code of its own.
            with code.loop(index.ceildiv(part.length, self.width)) as n:
                done = n * self.width + lanes_for(self.width)
                yield writer, [Step(part.start + done, done < part.length)]
        else:
            for steps in vector_steps(code, part.length, self.width, unroll, part.start):
                if interior is None or len(steps) < unroll:
                    yield writer, steps
                    continue
                first = in_first_lane(steps[0].position)
                is_inside = interior.holds(first, first + unroll * self.width - 1)
                for condition, variant in (is_inside, writer.within(interior)), (~is_inside, writer):
                    with code.when(condition):
                        yield variant, steps

    def _transposing(self, writer: RowWriter, spans: Spans, across: Expr, down: Expr) -> None:
        starts = {a: span.start for a, span in spans.items()}
        for by_column in pieces_of(writer.rows.formulas, across, in_addresses=True):
            for by_row in pieces_of(writer.within(by_column).rows.formulas, down, in_addresses=False):
                own = writer.within(by_column).within(by_row)
                rows, columns = by_row.part_of(spans[down]), by_column.part_of(spans[across])
                self._transpose_block(own, starts | {down: rows.start, across: columns.start}, rows, columns, down)

    def _transpose_block(self, writer: RowWriter, starts: Bindings, rows: Span, columns: Span, down: Expr) -> None:
        across = self.across
        assert across is not None
        value = writer.rows.value
        strided = self.scheduler.lying_across(value, down)

        def at(row: Expr, column: Expr) -> Bindings:
            return starts | {down: rows.start + row, across: columns.start + column}

        def source(row: Expr, column: Expr) -> Expr:
            return ZERO if strided is None else substitute(strided, at(row, column))

        def sink(row: Expr, step: Step, vector: Expr) -> None:
            ahead = substitute(self.nest.offset, at(row, in_first_lane(step.position) + AHEAD))
            writer.code.emit(effects.PrefetchNear(advance(RESULT, ahead, value.dtype)))
            writer.store(value, at(row, step.position) | ({} if strided is None else {strided: vector}), step.mask)

        for_each_vector(writer.code, self.width, rows.length, columns.length, source, sink)


def _without_short_reduction(nest: LoopNest) -> LoopNest:
    """Written out, a few terms for each result are a map, which can be cut into pieces and transposed."""
    found = find(nest.value, "reduce")
    if len(found) != 1 or axes_in(found[0]) != set(nest.axes):
        return nest
    return replace(nest, value=substitute(nest.value, {found[0]: unrolled(found[0], LONGEST_WRITTEN_OUT)}))


def _branches(writer: RowWriter, positions: Bindings) -> Iterator[RowWriter]:
    """Open a branch for each piece of the first of these axes that has several."""
    for axis, position in positions.items():
        if len(pieces := pieces_of(writer.rows.formulas, axis, in_addresses=False)) > 1:
            for piece in pieces:
                with writer.code.when(piece.holds(position, position)):
                    yield writer.within(piece)
            return
    yield writer
