"""The kernel for a few rows times an operand that lies along the sum, as a cache of keys does.

Transposing that operand would cost more than the products. So lanes run along the sum.
"""

from dataclasses import dataclass

from tilecast.ir.expr import ONE, ZERO, Expr, index, lane
from tilecast.ir.expr.patterns import without_casts
from tilecast.ir.expr.reduction import LONGEST_RUN, REDUCERS
from tilecast.ir.expr.rewrite import estimate, substitute
from tilecast.ir.expr.scalar import minimum
from tilecast.ir.kernel import Builder
from tilecast.ir.nest import RESULT, LoopNest, is_streamed
from tilecast.kernels.contraction import Contraction
from tilecast.kernels.cpu.base import CpuKernel
from tilecast.targets.cpu import Cpu
from tilecast.tiles.cpu.dots import dots
from tilecast.tiles.totals import Span, Total, runs
from tilecast.tiles.vectors import block_length, evaluate, prefetch

MOST_ROWS = 8
TASK_ELEMENTS = 2**14
LONGEST_PREFETCHED = 256


@dataclass(frozen=True)
class DotSchedule:
    lanes: int
    blocks: int  # Of a task, each with a vector of results for every row.


def suits_dots(c: Contraction, cpu: Cpu) -> bool:
    lies_along = is_streamed(c.left, c.depth) and is_streamed(c.right, c.depth) and not is_streamed(c.right, c.n)
    is_long = estimate(c.depth.extent) >= cpu.lanes(c.total.dtype) <= estimate(c.n.extent)
    return lies_along and is_long and c.m.extent.high <= MOST_ROWS and c.taps.extent is ONE and c.total.dtype.is_float


class DotKernel(CpuKernel):
    schedule: DotSchedule

    def __init__(self, nest: LoopNest, cpu: Cpu, contraction: Contraction) -> None:
        super().__init__(nest, cpu)
        self.c = c = contraction
        width = cpu.lanes(c.total.dtype)
        self.schedule = DotSchedule(width, max(TASK_ELEMENTS // (width * estimate(c.depth.extent)), 1))
        self.blocks = index.ceildiv(c.n.extent, width)
        self.runs = index.ceildiv(self.blocks, self.schedule.blocks)
        self.tasks = c.batch.extent * self.runs
        self.work = c.batch.extent * (c.m.extent + 4) * c.n.extent * c.depth.extent
        self.reasons = ["there are few rows, and the other operand lies along the sum, so it is read as it lies"]

    def emit(self, code: Builder, task: Expr) -> None:
        c = self.c
        width = self.schedule.lanes
        batch, run = index.unravel(task, [c.batch.extent, self.runs])
        with code.loop(block_length(self.blocks, run, self.schedule.blocks)) as number:
            first = code.let((run * self.schedule.blocks + number) * width)
            if (c.depth.extent.value or LONGEST_PREFETCHED + 1) <= LONGEST_PREFETCHED:
                with code.loop(width) as n:
                    ahead = substitute(without_casts(c.right), {c.batch: batch, c.n: first + 2 * width + n})
                    prefetch(code, ahead, c.depth, c.depth.extent.value)
            columns = [minimum(first + n, c.n.extent - 1) for n in range(width)]
            with code.loop(c.m.extent) as row:
                at = {c.batch: batch, c.m: row, c.n: first + lane(width)}
                at[c.total], is_real = self._dots(code, at, columns), at[c.n] < c.n.extent
                code.store(RESULT, substitute(c.offset, at), evaluate(c.epilogue, at, is_real), is_real)

    def _dots(self, code: Builder, at: dict[Expr, Expr], columns: list[Expr]) -> Expr:
        c = self.c
        width = self.schedule.lanes
        if c.depth.extent.high <= LONGEST_RUN * width:
            return self._dots_of_run(code, at, columns, Span(ZERO, c.depth.extent))
        total = Total(code, REDUCERS["sum"], c.total.dtype, lane(width), c.depth.extent.high)
        with runs(code, [total], [c.depth.extent], LONGEST_RUN * width) as (run,):
            total.add(self._dots_of_run(code, at, columns, run))
        return code.let(total.value())

    def _dots_of_run(self, code: Builder, at: dict[Expr, Expr], columns: list[Expr], run: Span) -> Expr:
        c = self.c
        rights = [substitute(c.right, at | {c.n: column}) for column in columns]
        return dots(code, substitute(c.left, at), rights, c.depth, run)
