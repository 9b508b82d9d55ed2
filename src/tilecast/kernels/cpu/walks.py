"""The kernel for forests. A few trees at a time take a block of rows, and so stay in the cache.

A row goes down those trees side by side, with no branch but the one that ends them all. It is scalar code: a gather
is no faster than its loads, and most CPUs have none.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

from tilecast.ir.expr import Expr, const, index
from tilecast.ir.expr.rewrite import substitute
from tilecast.ir.expr.scalar import clamp, load
from tilecast.ir.kernel import Builder
from tilecast.ir.nest import RESULT, LoopNest, extents, flattened
from tilecast.kernels.cpu.base import THREADS, CpuKernel, result_so_far
from tilecast.kernels.walks import Walks
from tilecast.targets.cpu import Cpu
from tilecast.tiles.vectors import Step, block_length, evaluate, vector_steps

WALKS_TOGETHER = 8  # As many as x86 has registers for.
MOST_ROWS = 1024
FEWEST_ROWS = 8
MOST_SCALAR_RESULTS = 4  # Of a row.
STEP_COST = 32  # In the operations of a vector's lanes that take as long.


@dataclass(frozen=True)
class WalkSchedule:
    together: int


class WalkKernel(CpuKernel):
    def __init__(self, nest: LoopNest, cpu: Cpu) -> None:
        super().__init__(nest, cpu)
        self.walks = walks = Walks.of(nest)
        self.schedule = WalkSchedule(WALKS_TOGETHER)
        self.reasons = ["a row goes down several trees side by side, without branches"]
        self.choosers = [a for a in nest.axes if a in walks.start.free]  # Each of their points has its own trees.
        self.row_axes = [a for a in nest.axes if a in walks.step.free and a not in self.choosers]
        self.inner = [a for a in nest.axes if a not in self.choosers and a not in self.row_axes]
        self.rows = index.product(extents(self.row_axes))
        self.block = clamp(index.ceildiv(self.rows, 2 * THREADS), FEWEST_ROWS, MOST_ROWS)
        self.counts = [*extents(self.choosers), index.ceildiv(self.rows, self.block)]
        self.tasks = index.product(self.counts)
        steps = walks.walk.extent * walks.most_steps
        self.work = STEP_COST * steps * self.rows * index.product(extents(self.choosers))

    def emit(self, code: Builder, task: Expr) -> None:
        walks = self.walks
        *chosen, block = map(code.bounded, index.unravel(task, self.counts), self.counts)
        first_row = code.let(block * self.block)
        length = code.let(block_length(self.rows, block, self.block))
        so_far = result_so_far(code)

        def rows() -> Iterator[dict[Expr, Expr]]:
            with code.loop(length) as n:
                row = code.bounded(first_row + n, self.rows)
                yield dict(zip(self.choosers, chosen, strict=True)) | flattened(self.row_axes, row)

        for at in rows():
            for point, mask in self._results(code, at):
                code.store(RESULT, substitute(self.nest.offset, point), walks.reducer.start(walks.term.dtype), mask)
        for group in self._groups(code):
            for at in rows():
                ends = walks.ends(code, at, group)
                for point, mask in self._results(code, at):
                    offset = substitute(self.nest.offset, point)
                    terms = (evaluate(walks.term, point | {walks.place: end}, mask) for end in ends)
                    total = reduce(walks.reducer.step, terms, load(so_far, offset, walks.term.dtype, mask))
                    code.store(RESULT, offset, total, mask)

    def _groups(self, code: Builder) -> Iterator[Sequence[Expr]]:
        """The walks that go together, each group in a loop that this opens."""
        together = self.schedule.together
        groups, rest = divmod(self.walks.walk.extent.value, together)
        if groups:
            with code.loop(groups) as group:
                yield [group * together + n for n in range(together)]
        if rest:
            yield [const(groups * together + n) for n in range(rest)]

    def _results(self, code: Builder, at: dict[Expr, Expr]) -> Iterator[tuple[dict[Expr, Expr], Expr]]:
        """The points that share a row's walks, with their masks."""
        count = index.product(extents(self.inner))
        if count.high <= MOST_SCALAR_RESULTS and count.value is not None:
            steps = iter([Step(const(n)) for n in range(count.value)])
        else:
            steps = (step for (step,) in vector_steps(code, count, self.cpu.lanes(self.walks.term.dtype)))
        for step in steps:
            yield at | flattened(self.inner, step.position), step.mask
