"""The kernel for a row or a few times weights that lie in panels; see `passes.lay_out_weights`. Memory sets its pace.

A task streams a run of panels, and widens the weights in registers. A scale that a group of weights shares is applied
to the group's sum. A code within a word is masked where it lies, which multiplies it by a power of two; the task's
copy of the data is divided by that beforehand. With the exponent of 2^23 over it, it is a float already.
"""

from dataclasses import dataclass
from functools import reduce

from tilecast.encodings.affine import Affine
from tilecast.encodings.words import Unpacked
from tilecast.ir.expr import ONE, ZERO, Expr, axis, const, index, lane
from tilecast.ir.expr.patterns import stored_type
from tilecast.ir.expr.reduction import LONGEST_RUN, REDUCERS, reduce_lanes
from tilecast.ir.expr.rewrite import cost, find, substitute
from tilecast.ir.expr.scalar import advance, bitcast, load, maximum, minimum, multiply_add
from tilecast.ir.kernel import Builder, effects
from tilecast.ir.nest import RESULT, LoopNest
from tilecast.kernels.contraction import Contraction
from tilecast.kernels.cpu.base import THREADS, CpuKernel
from tilecast.support.dtypes import F32, I8, I32, U32
from tilecast.targets.cpu import Cpu
from tilecast.tiles.cpu.registers import tile_rows
from tilecast.tiles.totals import Total, runs
from tilecast.tiles.vectors import CACHE_LINE, evaluate, vector_steps

TILE_ROWS = 3
MOST_TILES = 3  # For weights of a byte or less, which the contraction kernel would first decode into cache.
DEAR_DECODING = 10  # Instructions. Each tile repeats them.
LONGEST_SUM = 2**16
INDEPENDENT_ACCUMULATORS = 8  # Two multiply-adds a cycle, which take four.
TASK_BYTES = 2**20
PREFETCH_BYTES = 4096
HALF_WORD = 16  # Bits. So many fit the mantissa of an f32.
MAGIC = 2.0**23
GROUPS = 32, 16  # The lengths that are tried.

Bindings = dict[Expr, Expr]
Totals = dict[tuple[Expr, int], Expr]  # By row and vector.


@dataclass(frozen=True)
class MatvecSchedule:
    panel: int
    chains: int  # Of sums, for each vector of results.
    prefetch_bytes: int
    # Whether a zero point is taken from a group's sum, and not from each code. That spares an instruction in eight,
    # but a weight of 0 then leaves a rounding error of its datum's size.
    centres_sums: bool


@dataclass(frozen=True)
class _Groups:
    """Weights as groups along the sum."""

    number: Expr
    within: Expr
    weight: Affine

    @classmethod
    def of(cls, c: Contraction) -> "_Groups | None":
        """None if groups share nothing."""
        found = []
        for length in (length for length in GROUPS if c.depth.extent.value % length == 0):
            number, within = axis("group", c.depth.extent // length), axis("within", length)
            found.append(
                cls(number, within, Affine.of(substitute(c.right, {c.depth: number * length + within}), within))
            )
        scaled = [groups for groups in found if groups.weight.scale.value != 1]
        return next(iter(scaled or [groups for groups in found if groups.weight.packed]), None)


def most_rows(c: Contraction) -> int:
    """For which this kernel is the best."""
    depth = c.depth.extent.value
    if c.taps.extent is not ONE or depth > LONGEST_SUM:
        return 0
    if stored_type(c.right).bytes > 1:
        return TILE_ROWS
    tiles = min(MOST_TILES - (cost(c.right) > DEAR_DECODING), LONGEST_SUM // depth)
    return int(TILE_ROWS * tiles)


class MatvecKernel(CpuKernel):
    schedule: MatvecSchedule

    def __init__(self, nest: LoopNest, cpu: Cpu, contraction: Contraction, is_lossy: bool) -> None:
        super().__init__(nest, cpu)
        self.c = c = contraction
        self.width = cpu.lanes(F32)
        self.most_rows = int(min(c.m.extent.high, most_rows(c)))
        self.tile_rows = min(self.most_rows, TILE_ROWS)
        self.depth = c.depth.extent.value
        self.groups = _Groups.of(c)
        fields = (read for read in find(c.right, "load") if read.pointer in nest.laid_out)
        self.streams = {read: self._bytes_of_a_step(read) for read in fields}
        self.step_bytes = max([1, *self.streams.values()])
        self.vectors = cpu.panel // self.width
        self.panels = index.ceildiv(c.n.extent, cpu.panel)
        self.schedule = MatvecSchedule(cpu.panel, self._chains(self.tile_rows), PREFETCH_BYTES, is_lossy)
        size = self.panels * int(self.depth * self.step_bytes)
        sharers = index.ceildiv(THREADS, maximum(c.batch.extent, 1))
        self.shares = minimum(maximum(index.ceildiv(size, TASK_BYTES * THREADS), 1) * sharers, self.panels)
        self.tasks = c.batch.extent * self.shares
        self.work = 8 * c.batch.extent * c.n.extent * self.depth
        self.reasons = [f"with up to {self.most_rows} rows, the weights are streamed once, and widened in registers"]

    def _chains(self, rows: int) -> int:
        return max(min(INDEPENDENT_ACCUMULATORS, self.cpu.registers // 4) // (rows * self.vectors), 1)

    def _bytes_of_a_step(self, field: Expr) -> float:
        """How far a panel's field moves, on average, for each step along the sum."""
        far = 2**10 * LONGEST_SUM
        distance = substitute(field.offset, {self.c.depth: far}) - substitute(field.offset, {self.c.depth: 0})
        return float((distance.value or 0) * field.dtype.bytes / far)

    def emit(self, code: Builder, task: Expr) -> None:
        c = self.c
        batch, share = map(
            code.bounded, index.unravel(task, [c.batch.extent, self.shares]), (c.batch.extent, self.shares)
        )
        data = self.scratch(self.most_rows * self.depth, F32)
        sums = self.scratch(self.most_rows * self.depth // min(GROUPS), F32)
        self._stage_data(code, batch, data, sums)
        first = code.let(self.panels * share // self.shares)
        with code.loop(self.panels * (share + 1) // self.shares - first) as number:
            start = code.bounded(first + number, self.panels) * self.schedule.panel
            columns = [{c.batch: batch, c.n: start + n * self.width + lane(self.width)} for n in range(self.vectors)]
            with code.loop(index.ceildiv(c.m.extent, self.tile_rows)) as tile:
                for rows in tile_rows(code, tile * self.tile_rows, c.m.extent, self.tile_rows):
                    if self.groups:
                        self._store(code, columns, self._sum_groups(code, self.groups, rows, columns, data, sums))
                    else:
                        self._store(code, columns, self._sum(code, rows, columns, data))

    def _store(self, code: Builder, columns: list[Bindings], totals: Totals) -> None:
        c = self.c
        for (row, vector), total in totals.items():
            at = columns[vector] | {c.m: row}
            is_real = at[c.n] < c.n.extent
            value = evaluate(c.epilogue, at | {c.total: code.let(total)}, is_real)
            code.store(RESULT, substitute(c.offset, at), value, is_real)

    def _stage_data(self, code: Builder, batch: Expr, data: Expr, sums: Expr) -> None:
        c = self.c
        groups = self.groups
        with code.loop(c.m.extent) as row:
            left = substitute(c.left, {c.batch: batch, c.m: row})
            if groups is None:
                for (step,) in vector_steps(code, self.depth, self.width):
                    value = evaluate(left, {c.depth: step.position}, step.mask)
                    code.store(data, row * self.depth + step.position, value, step.mask)
                return
            length = groups.within.extent.value
            with code.loop(groups.number.extent) as group:
                places = [n + lane(self.width) for n in range(0, length, self.width)]
                values = [code.let(substitute(left, {c.depth: group * length + k})) for k in places]
                for k, value in zip(places, values, strict=True):
                    if packed := groups.weight.packed:
                        shift = substitute(packed.shift, {groups.number: group, groups.within: k})
                        exponent = 127 - shift % self._span(packed)
                        value *= bitcast(exponent.to(I32) << 23, F32)
                    code.store(data, row * self.depth + group * length + k, value)
                if self.schedule.centres_sums or groups.weight.minimum is not None:
                    total = reduce_lanes("sum", reduce(Expr.__add__, values))
                    code.store(sums, row * groups.number.extent + group, total)

    def _places(self, rows: list[Expr]) -> list[tuple[Expr, int]]:
        return [(row, vector) for row in rows for vector in range(self.vectors)]

    def _weight(self, value: Expr, at: Bindings) -> Expr:
        return self.within_columns(substitute(value, at), at[self.c.n] < self.c.n.extent)

    def _prefetch(self, code: Builder, at: Bindings, steps: int) -> None:
        """For so many steps of each stream. Past the end lie the weights of the next dispatch."""
        steps_ahead = self.schedule.prefetch_bytes / self.step_bytes
        for field, step_bytes in self.streams.items():
            read = substitute(substitute(field, at), {lane(self.width): ZERO})
            for line in range(0, int(steps * step_bytes), CACHE_LINE):
                ahead = int(steps_ahead * step_bytes) + line
                code.emit(effects.Prefetch(advance(advance(read.pointer, read.offset, read.dtype), ahead, I8)))

    def _sum(self, code: Builder, rows: list[Expr], columns: list[Bindings], data: Expr) -> Totals:
        c = self.c
        length = self._chains(len(rows))
        accumulators = {
            place: [Total(code, REDUCERS["sum"], F32, lane(self.width), self.depth / length) for _ in range(length)]
            for place in self._places(rows)
        }

        def steps(first: Expr, count: int) -> None:
            self._prefetch(code, columns[0] | {c.depth: first}, count)
            for n in range(count):
                weights = [code.let(self._weight(c.right, column | {c.depth: first + n})) for column in columns]
                for (row, vector), chains in accumulators.items():
                    chains[n % length].add(load(data, row * self.depth + first + n, F32) * weights[vector])

        totals = [total for chains in accumulators.values() for total in chains]
        turns = const(self.depth // 8)
        with runs(code, totals, [turns], LONGEST_RUN * length // 8) as (run,), code.loop(run.length) as turn:
            steps((run.start + turn) * 8, 8)
        if self.depth % 8:
            steps(const(self.depth // 8 * 8), self.depth % 8)
        return {
            place: reduce(Expr.__add__, (total.value() for total in chains)) for place, chains in accumulators.items()
        }

    def _span(self, packed: Unpacked) -> int:
        """Codes are masked in place within so many bits of a word, and shifted down beyond."""
        return U32.bits - packed.width if self.schedule.centres_sums else HALF_WORD

    def _code(self, weight: Affine, at: Bindings) -> Expr:
        """What the staged data is multiplied with."""
        if (packed := weight.packed) is None:
            return self._weight(weight.unscaled, at)
        word = self._weight(packed.word, at)
        shift: int = substitute(packed.shift, at).value
        within = shift % self._span(packed)
        if self.schedule.centres_sums:
            return (word >> shift if shift > within else word & 2**packed.width - 1 << shift).to(I32).to(F32)
        exponent = bitcast(const(MAGIC, F32), U32)
        code = bitcast((word >> shift - within | exponent) & (exponent | 2**packed.width - 1 << within), F32)
        return code - multiply_add(self._weight(weight.zero, at), 2.0**within, MAGIC)

    def _sum_groups(
        self, code: Builder, groups: _Groups, rows: list[Expr], columns: list[Bindings], data: Expr, sums: Expr
    ) -> Totals:
        weight = groups.weight
        length = groups.within.extent.value
        chains = min(self._chains(len(rows)), 2)
        totals = {place: code.local(const(0, F32), lane(self.width)) for place in self._places(rows)}
        with code.loop(groups.number.extent) as group:
            columns = [column | {groups.number: group} for column in columns]
            self._prefetch(code, columns[0] | {self.c.depth: group * length}, length)
            accumulators = {place: [const(0, F32)] * chains for place in totals}
            data_sums = {row: load(sums, row * groups.number.extent + group, F32) for row in rows}
            for row, vector in totals if weight.packed and self.schedule.centres_sums else ():
                accumulators[row, vector][0] = data_sums[row] * -self._weight(weight.zero, columns[vector])
            for k in range(length):
                codes = [code.let(self._code(weight, column | {groups.within: const(k)})) for column in columns]
                for (row, vector), own in accumulators.items():
                    number = load(data, row * self.depth + group * length + k, F32)
                    own[k % chains] = code.let(multiply_add(number, codes[vector], own[k % chains]))
            for (row, vector), total in totals.items():
                whole = reduce(Expr.__add__, accumulators[row, vector])
                code.assign(total, multiply_add(whole, self._weight(weight.scale, columns[vector]), total))
                if weight.minimum is not None:
                    least = self._weight(weight.minimum, columns[vector])
                    code.assign(total, multiply_add(data_sums[row], least, total))
        return totals
