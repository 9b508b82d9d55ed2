"""The kernel that sorts rows: a radix sort of their positions, from the lowest digit up.

The positions are 32 bits wide meanwhile, so the two arrays that they move between fit into the row's own results.
If only the first few are wanted, keys that cannot be among them are dropped beforehand.
"""

from collections.abc import Callable
from dataclasses import dataclass

from tilecast.ir.expr import ONE, ZERO, Expr, const, index, lane
from tilecast.ir.expr.reduction import operands_of, reduce_lanes
from tilecast.ir.expr.rewrite import substitute
from tilecast.ir.expr.scalar import advance, bitcast, load, maximum, minimum, select
from tilecast.ir.kernel import Builder
from tilecast.ir.nest import LoopNest, extents, flattened
from tilecast.kernels.cpu.base import CpuKernel, result_so_far
from tilecast.kernels.cpu.loop_schedule import TASK_COST
from tilecast.kernels.top_k import TopK
from tilecast.support.dtypes import F32, I32, I64, INDEX, unsigned
from tilecast.targets.cpu import Cpu
from tilecast.tiles.vectors import Step, block_length, evaluate, in_first_lane, vector_steps

DIGIT_BITS = 8
LONGEST_COUNTED = 64  # Rows this short are quicker by counting what precedes each key.
MOST_BOUNDED = 2**15  # Results, of which each takes a key of scratch memory.
FEWEST_TURNS = 8  # Groups with fewer keys bound too little.
KEY_COST = 128


@dataclass(frozen=True)
class SortSchedule:
    digit_bits: int


@dataclass(frozen=True)
class _Row:
    key: Callable[[Step], Expr]
    results: Expr  # Points to them.
    length: Expr


class SortKernel(CpuKernel):
    def __init__(self, nest: LoopNest, cpu: Cpu) -> None:
        super().__init__(nest, cpu)
        self.key_of_row, self.along, self.outer, _ = TopK.of(nest)
        self.count = operands_of(nest.value)[2].to(INDEX)
        self.dtype = self.key_of_row.dtype
        self.width = cpu.lanes(F32)
        self.schedule = SortSchedule(DIGIT_BITS)
        self.reasons = ["a radix sort takes the same few steps for each key, whatever their number and order"]
        self.rows = index.product(extents(self.outer))
        self.grain = index.ceildiv(TASK_COST, maximum(KEY_COST * self.along.extent, ONE))
        self.tasks = index.ceildiv(self.rows, self.grain)
        self.work = self.rows * KEY_COST * self.along.extent

    def emit(self, code: Builder, task: Expr) -> None:
        length = self.along.extent
        with code.loop(block_length(self.rows, task, self.grain)) as n:
            number = code.bounded(task * self.grain + n, self.rows)
            key = substitute(self.key_of_row, flattened(self.outer, number))
            results = code.let(advance(result_so_far(code), number * length, I64))
            row = _Row(lambda step: evaluate(key, {self.along: step.position}, step.mask), results, length)
            with code.when(length <= LONGEST_COUNTED):
                self._by_counting(code, row)
            with code.when(length > LONGEST_COUNTED):
                self._by_digits(code, row)

    def _by_counting(self, code: Builder, row: _Row) -> None:
        for (step,) in vector_steps(code, row.length, self.width):
            own = code.let(row.key(step))
            place = code.local(const(0, I32), lane(self.width))
            with code.loop(row.length) as j:
                other = row.key(Step(j))
                code.assign(place, place + ((other < own) | (other.eq(own) & (j < step.position))).to(I32))
            code.store(row.results, place.to(INDEX), step.position.to(I64), step.mask)

    def _by_digits(self, code: Builder, row: _Row) -> None:
        least, greatest = self._range(code, row)
        word = unsigned(self.dtype.bits)
        span = bitcast(greatest - least, word)
        shifts = range(0, word.bits, DIGIT_BITS)
        passes = code.let(sum(((span >> shift).ne(0).to(I32) for shift in shifts[1:]), const(1, I32)).to(INDEX))

        def half(remaining: Expr) -> Expr:
            """The last pass must end in the upper one, from where positions can be widened in place."""
            return code.let(advance(row.results, select((remaining & 1).eq(0), row.length, 0), I32))

        kept = self._keep(code, row, greatest, half(passes))
        places = self.scratch(2**DIGIT_BITS, I32)
        with code.loop(passes) as turn:
            source, target = half(passes - turn), half(passes - turn - 1)

            def place_of(position: Expr) -> Expr:
                excess = bitcast(row.key(Step(position.to(INDEX))) - least, word)
                digit = excess >> (turn * DIGIT_BITS).to(word) & 2**DIGIT_BITS - 1
                return code.let(advance(places, digit.to(INDEX), I32))

            def bump(place: Expr) -> Expr:
                before = code.let(load(place, 0, I32))
                code.store(place, 0, before + 1)
                return before

            for (step,) in vector_steps(code, 2**DIGIT_BITS, self.width):
                code.store(places, step.position, const(0, I32))
            with code.loop(kept) as j:
                bump(place_of(load(source, j, I32)))
            total = code.local(const(0, I32))
            with code.loop(2**DIGIT_BITS) as digit:
                count = code.let(load(places, digit, I32))
                code.store(places, digit, total)
                code.assign(total, total + count)
            with code.loop(kept) as j:
                position = code.let(load(source, j, I32))
                code.store(target, bump(place_of(position)).to(INDEX), position)
        for (step,) in vector_steps(code, self.count, self.width):
            position = load(half(ZERO), step.position, I32, step.mask)
            code.store(row.results, step.position, position.to(I64), step.mask)

    def _range(self, code: Builder, row: _Row) -> tuple[Expr, Expr]:
        """The least key, and one that no wanted key exceeds: so many interleaved groups each have a lesser one."""
        width = self.width
        lanes = lane(width)
        bottom, top = (const(limit, self.dtype) for limit in self.dtype.limits)
        least, greatest = code.local(top, lanes), code.local(bottom, lanes)
        groups = index.ceildiv(self.count, width) * width
        is_few = (groups * FEWEST_TURNS <= row.length) & (groups <= MOST_BOUNDED) & (groups > 0)
        for (step,) in vector_steps(code, row.length, width):
            key = code.let(row.key(step))
            code.assign(least, minimum(least, select(step.mask, key, top)))
            code.assign(greatest, maximum(greatest, select(step.mask, key, bottom)))
        with code.when(is_few):
            minima = self.scratch(int(min(groups.high, MOST_BOUNDED)), self.dtype)
            with code.loop(row.length // maximum(groups, 1)) as turn:
                for (step,) in vector_steps(code, groups, width):
                    before = select(turn > 0, load(minima, step.position, self.dtype), top)
                    code.store(minima, step.position, minimum(before, row.key(Step(turn * groups + step.position))))
            code.assign(greatest, bottom)
            for (step,) in vector_steps(code, groups, width):
                code.assign(greatest, maximum(greatest, load(minima, step.position, self.dtype)))
        return code.let(reduce_lanes("min", least)), code.let(reduce_lanes("max", greatest))

    def _keep(self, code: Builder, row: _Row, greatest: Expr, positions: Expr) -> Expr:
        """List the positions of the keys up to the greatest, and say how many they are."""
        kept = code.local(ZERO)
        for (step,) in vector_steps(code, row.length, self.width):
            first = in_first_lane(step.position)
            with (
                code.when(reduce_lanes("max", (row.key(step) <= greatest) & step.mask)),
                code.loop(minimum(self.width, row.length - first)) as j,
            ):
                code.store(positions, kept, (first + j).to(I32))
                code.assign(kept, kept + (row.key(Step(first + j)) <= greatest).to(I32).to(INDEX))
        return code.let(kept)
