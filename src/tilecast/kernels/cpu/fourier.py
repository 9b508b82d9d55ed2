"""The kernel for Fourier transforms that fit the cache. Each lane has a row of its own, so no step needs a shuffle.

Stockham's algorithm moves the rows between two arrays, a factor of the length at a time, and leaves them in order.
"""

import cmath
import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilecast.ir.expr import ONE, ZERO, Expr, axis, complex_numbers, const, index, lane
from tilecast.ir.expr.reduction import DYNAMIC_PRIMES, LONGEST_FOURIER, axes_of, operands_of
from tilecast.ir.expr.rewrite import find, substitute
from tilecast.ir.expr.scalar import advance, load, maximum, multiply_add
from tilecast.ir.kernel import Builder, effects
from tilecast.ir.nest import RESULT, LoopNest, extents, stride_of
from tilecast.kernels.cpu.base import CpuKernel
from tilecast.kernels.cpu.loop_schedule import TASK_COST
from tilecast.targets.cpu import Cpu
from tilecast.tiles.cpu.transpose import transposing
from tilecast.tiles.vectors import Step, block_length, evaluate

DYNAMIC_RADICES = 4, *DYNAMIC_PRIMES
POINT_COST = 64


@dataclass(frozen=True)
class FourierSchedule:
    lanes: int
    radices: tuple[int, ...]


class FourierKernel(CpuKernel):
    schedule: FourierSchedule

    def __init__(self, nest: LoopNest, cpu: Cpu) -> None:
        super().__init__(nest, cpu)
        part, frequency, *self.root, real, imaginary = operands_of(nest.value)
        (self.along,) = axes_of(nest.value)
        self.parts = real, imaginary
        self.length = self.along.extent
        self.dtype = real.dtype
        self.width = cpu.lanes(self.dtype)
        self.part, self.frequency = (next(a for a in nest.axes if a in x.free) for x in (part, frequency))
        *self.outer, self.across = [a for a in nest.axes if a not in (self.part, self.frequency)] or [axis("row", 1)]
        static = self.length.value
        radices = DYNAMIC_RADICES if static is None else _radices(static, cpu.registers // 4 + 2)
        self.schedule = FourierSchedule(self.width, radices)
        self.reasons = ["lanes run across the rows, whose transforms stay in the cache from start to end"]
        self.counts = [*extents(self.outer), index.ceildiv(self.across.extent, self.width)]
        cost = POINT_COST * self.width * self.length
        self.grain = index.ceildiv(TASK_COST, maximum(cost, ONE))
        self.tasks = index.ceildiv(index.product(self.counts), self.grain)
        self.work = index.product(self.counts) * cost

    def emit(self, code: Builder, task: Expr) -> None:
        longest = int(min(self.length.high, LONGEST_FOURIER))
        memory = self.scratch(4 * longest * self.width, self.dtype)
        arrays = [memory, advance(memory, 2 * self.length * self.width, self.dtype)]
        with code.loop(block_length(index.product(self.counts), task, self.grain)) as n:
            *outer, block = map(code.bounded, index.unravel(task * self.grain + n, self.counts), self.counts)
            at = dict(zip(self.outer, outer, strict=True)) | {self.across: block * self.width + self.across}
            rows = block_length(self.across.extent, block, self.width)
            for part, value in enumerate(self.parts):
                self._gather(code, substitute(value, at), rows, advance(memory, part * self.width, self.dtype))
            self._scatter(code, self._transform(code, *arrays), substitute(self.nest.offset, at), rows)

    def _gather(self, code: Builder, value: Expr, rows: Expr, array: Expr) -> None:
        lanes = lane(self.width)

        def keep(j: Expr, _: Step | None, vector: Expr) -> None:
            code.store(array, 2 * j * self.width + lanes, vector)

        strides = (stride_of(read, self.across) for read in find(value, "load"))
        if any(step is None or step.value is None or abs(step.value) > 2 for step in strides):
            transposing(code, self.width, self.length, rows, lambda j, row: self._at(value, j, row), keep)
            return
        with code.loop(self.length) as j:
            for read in find(value, "load"):
                self._prefetch(code, substitute(read, {self.along: j}))
            keep(j, None, evaluate(value, {self.along: j, self.across: lanes}, lanes < rows))

    def _prefetch(self, code: Builder, read: Expr) -> None:
        """Each point lies in another page, which the hardware does not foresee. So ask for the next rows'."""
        if self.across in read.free and not read.offset.reads_memory:
            place = substitute(read.offset, {self.across: const(self.width)})
            code.emit(effects.Prefetch(advance(read.pointer, place, read.dtype)))

    def _at(self, value: Expr, j: Expr, row: Expr) -> Expr:
        return substitute(value, {self.along: j, self.across: row})

    def _scatter(self, code: Builder, array: Expr, offset: Expr, rows: Expr) -> None:
        lanes = lane(self.width)
        with code.loop(2) as part:

            def spectrum(row: Expr, k: Expr) -> Expr:
                return load(array, (2 * k + part) * self.width + row, self.dtype)

            def store(row: Expr, k: Expr, mask: Expr, vector: Expr) -> None:
                place = substitute(offset, {self.part: part, self.across: row, self.frequency: k})
                code.store(RESULT, place, vector, mask)

            def store_run(row: Expr, step: Step, vector: Expr) -> None:
                store(row, step.position, step.mask, vector)

            if self.nest.axes[-1] is self.frequency:
                transposing(code, self.width, rows, self.length, spectrum, store_run)
                return
            with code.loop(self.length) as k:
                self._prefetch(code, load(RESULT, substitute(offset, {self.part: part, self.frequency: k}), self.dtype))
                store(lanes, k, lanes < rows, spectrum(lanes, k))

    def _transform(self, code: Builder, source: Expr, target: Expr) -> Expr:
        """Returns the one of the two arrays that has the result."""
        if self.length.value is not None:
            done = 1
            for radix in self.schedule.radices:
                self._stage(code, source, target, radix, const(done), self.length // (done * radix))
                source, target = target, source
                done *= radix
            return source
        source, target, finished, rest = map(code.local, (source, target, ONE, self.length))
        for radix in self.schedule.radices:
            with code.repeat_while((rest % radix).eq(0) & (rest > 0)):
                old, new = code.let(source), code.let(target)
                code.assign(rest, rest // radix)
                self._stage(code, old, new, radix, code.let(finished), code.let(rest))
                for variable, value in (source, new), (target, old), (finished, finished * radix):
                    code.assign(variable, value)
        return code.let(source)

    def _stage(self, code: Builder, source: Expr, target: Expr, radix: int, done: Expr, rest: Expr) -> None:
        """The length is done * radix * rest."""

        def places(position: Expr) -> list[Expr]:
            return [(2 * position + part) * self.width + lane(self.width) for part in range(2)]

        with code.loop(rest) as p, code.loop(done) as q:
            reads = (places(q + done * (p + n * rest)) for n in range(radix))
            points = [complex_numbers.pair(*(code.let(load(source, x, self.dtype)) for x in read)) for read in reads]
            for n, z in enumerate(_butterfly(code, points)):
                if (turns := done * p * n) is not ZERO:
                    z = _product(z, *(substitute(part, {self.along: turns}) for part in self.root))
                for place, part in zip(places(q + done * (radix * p + n)), complex_numbers.parts(z), strict=True):
                    code.store(target, place, part)


def _radices(length: int, largest: int) -> tuple[int, ...]:
    """Factors whose points fit the registers, where there are such."""
    if length == 1:
        return ()
    factors = [n for n in range(2, length + 1) if length % n == 0]
    radix = max((n for n in factors if n <= largest), default=factors[0])
    return radix, *_radices(length // radix, largest)


def _product(z: Expr, c: Expr, d: Expr) -> Expr:
    a, b = complex_numbers.parts(z)
    return complex_numbers.pair(multiply_add(a, c, -(b * d)), multiply_add(a, d, b * c))


def _turned(z: Expr, turns: int, length: int) -> Expr:
    """z * exp(-2πi turns / length)."""
    a, b = complex_numbers.parts(z)
    if 4 * turns % length == 0:
        return complex_numbers.pair(*[(a, b), (b, -a), (-a, -b), (-b, a)][4 * turns // length % 4])
    root = cmath.exp(-2j * math.pi * turns / length)
    return _product(z, const(root.real, a.dtype), const(root.imag, a.dtype))


def _butterfly(code: Builder, points: Sequence[Expr]) -> list[Expr]:
    """The transform of a few points, in registers."""
    count = len(points)
    if count == 2:
        return [_held(code, points[0] + points[1]), _held(code, points[0] - points[1])]
    factor = next(n for n in range(2, count + 1) if count % n == 0)
    if factor == count:
        return _of_odd_prime(code, points)
    parts = [_butterfly(code, points[n::factor]) for n in range(factor)]
    turned = ([_turned(part[k], n * k, count) for n, part in enumerate(parts)] for k in range(count // factor))
    return [z for row in zip(*(_butterfly(code, column) for column in turned), strict=True) for z in row]


def _of_odd_prime(code: Builder, points: Sequence[Expr]) -> list[Expr]:
    """Opposite frequencies share their products: cosines with sums of opposite points, sines with differences."""
    count = len(points)
    half = range(1, count // 2 + 1)
    sums = [_held(code, points[n] + points[-n]) for n in half]
    differences = [_held(code, points[n] - points[-n]) for n in half]

    def weighted(total: Expr, terms: Sequence[Expr], weights: Sequence[float]) -> Expr:
        for term, weight in zip(terms, weights, strict=True):
            total = complex_numbers.partwise(lambda x, y, w=weight: multiply_add(x, w, y), term, total)
        return _held(code, total)

    spectrum = {0: sum(sums, points[0])}
    for k in half:
        angles = [2 * math.pi * n * k / count for n in half]
        even = weighted(points[0], sums, list(map(math.cos, angles)))
        odd = _turned(weighted(const(0, even.dtype), differences, list(map(math.sin, angles))), 1, 4)
        spectrum |= {k: even + odd, count - k: even - odd}
    return [spectrum[k] for k in range(count)]


def _held(code: Builder, z: Expr) -> Expr:
    return complex_numbers.partwise(code.let, z)
