"""The scatter kernel. Each task owns a range of the result: it copies that range, then applies the updates to it.

So updates to one place happen in their order, with no atomics, at the price of every task reading all indices.
"""

from dataclasses import dataclass

from tilecast.ir.expr import ONE, TRUE, ZERO, Expr, Size, index
from tilecast.ir.expr.reduction import SCATTERS, axes_of, extent_of, operands_of, reducer_of
from tilecast.ir.expr.rewrite import substitute
from tilecast.ir.expr.scalar import advance, clamp, in_range, load, maximum, select
from tilecast.ir.kernel import Builder
from tilecast.ir.nest import RESULT, LoopNest, flattened, merge_axes
from tilecast.kernels.cpu.base import THREADS, CpuKernel, result_so_far
from tilecast.support.dtypes import F32
from tilecast.targets.cpu import Cpu
from tilecast.tiles.vectors import block_length, evaluate, nested_loops, vector_steps

SMALLEST_RANGE = 2**14
SPARE_PLACES = 64


@dataclass(frozen=True)
class ScatterSchedule:
    lanes: int  # Of the updates.


class ScatterKernel(CpuKernel):
    def __init__(self, nest: LoopNest, cpu: Cpu) -> None:
        super().__init__(nest, cpu)
        self.position, self.base, self.update = operands_of(nest.value)
        self.loops = list(axes_of(nest.value))
        moves_runs = bool(self.loops) and index.stride(self.position, self.loops[-1]) is ONE
        self.run = self.loops.pop() if moves_runs else None
        self.schedule = ScatterSchedule(cpu.lanes(F32) if moves_runs else 1)
        self.reasons = ["the updates are contiguous runs" if moves_runs else "each update has an index of its own"]
        if nest.is_in_place:
            self.reasons.append("nothing reads the old values again, so they are updated in place")
        self.work = 4 * (extent_of(nest.value) + (0 if nest.is_in_place else nest.size))
        self.row = self._row()
        share = maximum(index.ceildiv(nest.size, select(self.is_worth_sharing, THREADS, 1)), SMALLEST_RANGE)
        self.length = index.ceildiv(share, self.row) * self.row
        self.tasks = index.ceildiv(nest.size, self.length)

    def _row(self) -> int:
        """The length of the rows in which a padded or strided start is copied, so that lanes need no division."""
        length = int(self.nest.axes[-1].extent.value or 1) if self.nest.axes else 1
        is_flat = len(merge_axes(self.nest.axes, self.base)[0]) <= 1
        return 1 if is_flat or not self.cpu.lanes(F32) <= length <= SMALLEST_RANGE else length

    def _copy(self, code: Builder, first: Expr, count: Size) -> None:
        width = self.cpu.lanes(F32)
        if self.row == 1:
            for (step,) in vector_steps(code, count, width, start=first):
                value = evaluate(self.base, flattened(self.nest.axes, step.position), step.mask)
                code.store(RESULT, step.position, value, step.mask)
            return
        *outer, along = self.nest.axes
        with code.loop(count // self.row) as number:
            row = code.let(first // self.row + number)
            at = {axis: code.let(position) for axis, position in flattened(outer, row).items()}
            for steps in vector_steps(code, self.row, width, 4):
                for step in steps:
                    value = evaluate(self.base, at | {along: step.position}, step.mask)
                    code.store(RESULT, row * self.row + step.position, value, step.mask)

    def emit(self, code: Builder, task: Expr) -> None:
        first = code.let(task * self.length)
        count = code.let(block_length(self.nest.size, task, self.length))
        copied = 0 if self.nest.is_in_place else code.let(select(self.nest.in_place_if, 0, count))
        self._copy(code, first, copied)
        result = result_so_far(code)
        combine = SCATTERS[reducer_of(self.nest.value)]

        def apply(at: dict[Expr, Expr], array: Expr, position: Expr, mask: Expr = TRUE) -> None:
            old = load(array, position, self.base.dtype, mask)
            code.store(array, position, combine(old, evaluate(self.update, at, mask)), mask)

        with nested_loops(code, self.loops) as at:
            if self.run is None:
                position = code.let(substitute(self.position, at))
                # A branch on random indices would be mispredicted, so other tasks' updates go to a spare place.
                dtype = self.base.dtype
                own = advance(result, position, dtype)
                spare = advance(self.scratch(SPARE_PLACES, dtype), position & SPARE_PLACES - 1, dtype)
                apply(at, code.let(select(in_range(position - first, count), own, spare)), ZERO)
                return
            start = code.let(substitute(self.position, {**at, self.run: 0}))
            low, high = (code.let(clamp(end - start, 0, self.run.extent)) for end in (first, first + count))
            for (step,) in vector_steps(code, high - low, self.schedule.lanes, start=low):
                apply(at | {self.run: step.position}, result, start + step.position, step.mask)
