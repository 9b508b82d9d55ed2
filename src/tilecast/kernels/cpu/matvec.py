"""The kernel for a row or a few times weights that lie in panels; see `passes.store_weights`. Memory sets its pace.

A task streams a run of panels, and widens the weights in registers. A nibble is masked where it lies in its word,
which multiplies it by a power of 16; the task's copy of the data is divided by that beforehand. The codes' offset is
taken out of each group's sum at once.
"""

from dataclasses import dataclass
from functools import reduce

from tilecast.ir.expr import ZERO, Expr, const, index, lane
from tilecast.ir.expr.patterns import NIBBLE_GROUP, NIBBLE_ZERO, NIBBLES
from tilecast.ir.expr.reduction import LONGEST_RUN, REDUCERS, reduce_lanes
from tilecast.ir.expr.rewrite import find, substitute
from tilecast.ir.expr.scalar import advance, bitcast, load, minimum, multiply_add
from tilecast.ir.kernel import Builder, effects
from tilecast.ir.nest import RESULT, LoopNest
from tilecast.kernels.contraction import Contraction
from tilecast.kernels.cpu.base import THREADS, CpuKernel
from tilecast.support.dtypes import F32, I8, I32, U32
from tilecast.targets.cpu import Cpu
from tilecast.tiles.totals import Total, runs
from tilecast.tiles.vectors import CACHE_LINE, evaluate, vector_steps

MOST_ROWS = 3
LONGEST_SUM = 2**16
INDEPENDENT_ACCUMULATORS = 8  # Two multiply-adds a cycle, which take four.
TASK_BYTES = 2**20
PREFETCH_BYTES = 4096


@dataclass(frozen=True)
class MatvecSchedule:
    panel: int
    chains: int  # Of sums, for each vector of results.
    prefetch_bytes: int


def suits_matvec(c: Contraction) -> bool:
    return 0 < (c.m.extent.value or 0) <= MOST_ROWS and c.depth.extent.value <= LONGEST_SUM


class MatvecKernel(CpuKernel):
    schedule: MatvecSchedule

    def __init__(self, nest: LoopNest, cpu: Cpu, contraction: Contraction) -> None:
        super().__init__(nest, cpu)
        self.c = c = contraction
        self.width = cpu.lanes(F32)
        self.rows = c.m.extent.value
        self.depth = c.depth.extent.value
        self.weights, *self.scales = sorted(find(c.right, "load"), key=lambda read: read.dtype is not U32)
        self.vectors = cpu.panel // self.width
        self.panels = index.ceildiv(c.n.extent, cpu.panel)
        accumulators = min(INDEPENDENT_ACCUMULATORS, cpu.registers // 4)
        self.schedule = MatvecSchedule(cpu.panel, max(accumulators // (self.rows * self.vectors), 1), PREFETCH_BYTES)
        size = c.n.extent * self.depth * self.weights.dtype.bytes // (NIBBLES if self.scales else 1)
        self.tasks = minimum(index.ceildiv(size, TASK_BYTES * THREADS) * THREADS, self.panels)
        self.work = 8 * c.n.extent * self.depth
        self.reasons = [f"with {self.rows} rows, the weights are streamed once, and widened in registers"]

    def emit(self, code: Builder, task: Expr) -> None:
        c = self.c
        panel_width = self.schedule.panel
        data, offsets = self._stage_data(code)
        first = code.let(self.panels * task // self.tasks)
        with code.loop(self.panels * (task + 1) // self.tasks - first) as number:
            start = code.bounded(first + number, self.panels) * panel_width
            columns = [start + vector * self.width + lane(self.width) for vector in range(self.vectors)]
            totals = self._sum_nibbles(code, columns, data, offsets) if self.scales else self._sum(code, columns, data)
            for (row, vector), total in totals.items():
                at = {c.batch: ZERO, c.m: const(row), c.n: columns[vector]}
                is_real = columns[vector] < c.n.extent
                value = evaluate(c.epilogue, at | {c.total: code.let(total)}, is_real)
                code.store(RESULT, substitute(c.offset, at), value, is_real)

    def _stage_data(self, code: Builder) -> tuple[Expr, Expr]:
        c = self.c
        data, offsets = (self.scratch(self.rows * length, F32) for length in (self.depth, self.depth // NIBBLE_GROUP))
        for row in range(self.rows):
            if not self.scales:
                for (step,) in vector_steps(code, self.depth, self.width):
                    value = evaluate(c.left, {c.m: row, c.depth: step.position}, step.mask)
                    code.store(data, row * self.depth + step.position, value, step.mask)
                continue
            with code.loop(self.depth // NIBBLE_GROUP) as group:
                positions = [group * NIBBLE_GROUP + n + lane(self.width) for n in range(0, NIBBLE_GROUP, self.width)]
                values = [code.let(substitute(c.left, {c.m: row, c.depth: k})) for k in positions]
                for k, value in zip(positions, values, strict=True):
                    exponent = 127 - 4 * (k % NIBBLES % (NIBBLES - 1))
                    code.store(data, row * self.depth + k, value * bitcast(exponent.to(I32) << 23, F32))
                total = reduce_lanes("sum", sum(values[1:], values[0]))
                code.store(offsets, row * (self.depth // NIBBLE_GROUP) + group, total * -NIBBLE_ZERO)
        return data, offsets

    def _places(self) -> list[tuple[int, int]]:
        return [(row, vector) for row in range(self.rows) for vector in range(self.vectors)]

    def _prefetch(self, code: Builder, read: Expr, at: dict[Expr, Expr], count: int, ahead: int) -> None:
        """For `count` elements of a stream. Past the end lie the weights of the next dispatch."""
        pointer, offset, _ = substitute(substitute(read, at), {lane(self.width): ZERO}).args
        for line in range(0, count * read.dtype.bytes, CACHE_LINE):
            code.emit(effects.Prefetch(advance(advance(pointer, offset, read.dtype), ahead + line, I8)))

    def _sum(self, code: Builder, columns: list[Expr], data: Expr) -> dict[tuple[int, int], Expr]:
        c = self.c
        s = self.schedule
        accumulators = {
            place: [Total(code, REDUCERS["sum"], F32, lane(self.width), self.depth / s.chains) for _ in range(s.chains)]
            for place in self._places()
        }

        def steps(first: Expr, count: int) -> None:
            self._prefetch(code, self.weights, {c.n: columns[0], c.depth: first}, count * s.panel, s.prefetch_bytes)
            for n in range(count):
                weights = [code.let(substitute(c.right, {c.n: column, c.depth: first + n})) for column in columns]
                for (row, vector), chains in accumulators.items():
                    chains[n % s.chains].add(load(data, row * self.depth + first + n, F32) * weights[vector])

        totals = [total for chains in accumulators.values() for total in chains]
        turns = const(self.depth // 8)
        with runs(code, totals, [turns], LONGEST_RUN * s.chains // 8) as (run,), code.loop(run.length) as turn:
            steps((run.start + turn) * 8, 8)
        if self.depth % 8:
            steps(const(self.depth // 8 * 8), self.depth % 8)
        return {
            place: reduce(Expr.__add__, (total.value() for total in chains)) for place, chains in accumulators.items()
        }

    def _sum_nibbles(
        self, code: Builder, columns: list[Expr], data: Expr, offsets: Expr
    ) -> dict[tuple[int, int], Expr]:
        c = self.c
        s = self.schedule
        groups = self.depth // NIBBLE_GROUP
        totals = {place: code.local(const(0, F32), lane(self.width)) for place in self._places()}
        with code.loop(groups) as group:
            first = group * NIBBLE_GROUP
            accumulators: dict[tuple[int, int, int], Expr] = {}
            at = {c.n: columns[0], c.depth: first}
            self._prefetch(code, self.weights, at, s.panel * NIBBLE_GROUP // NIBBLES, s.prefetch_bytes)
            self._prefetch(code, self.scales[0], at, s.panel, s.prefetch_bytes // 8)
            for k in range(NIBBLE_GROUP):
                shift = 4 * (k % NIBBLES)
                words = (substitute(self.weights, {c.n: column, c.depth: first + k}) for column in columns)
                codes = [code.let((w & 15 << shift if shift < 28 else w >> shift).to(I32).to(F32)) for w in words]
                for row, vector in totals:
                    number = load(data, row * self.depth + first + k, F32)
                    chain = (row, vector, k % min(s.chains, 2))
                    start = accumulators.get(
                        chain, load(offsets, row * groups + group, F32) if not k else const(0, F32)
                    )
                    accumulators[chain] = code.let(multiply_add(number, codes[vector], start))
            for (row, vector), total in totals.items():
                scale = substitute(self.scales[0], {c.n: columns[vector], c.depth: first}).to(F32)
                whole = reduce(
                    Expr.__add__, (value for chain, value in accumulators.items() if chain[:2] == (row, vector))
                )
                code.assign(total, multiply_add(whole, scale, total))
        return totals
