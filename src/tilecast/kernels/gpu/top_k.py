"""The kernel that finds the few least keys of each row, with a block for each.

Each thread holds the least key of its stripe of the row that is not yet taken. In each round the block agrees on the
least of those, and the wave of the thread that held it searches that stripe again.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from tilecast.ir.expr import Expr, const, index
from tilecast.ir.expr.rewrite import estimate, masked, substitute
from tilecast.ir.expr.scalar import advance, load, select
from tilecast.ir.kernel import SHARED, Builder, effects
from tilecast.ir.nest import RESULT, LoopNest, extents, flattened
from tilecast.kernels.gpu.base import GpuKernel
from tilecast.kernels.top_k import TopK
from tilecast.support.dtypes import I32, I64, INDEX, U8
from tilecast.targets.gpu import Gpu
from tilecast.tiles.gpu.threads import await_grid_dependency, exchanged

LARGEST_BLOCK = 1024
STRIPE = 8  # Keys, until the block is at its largest.
UNROLL = 4


@dataclass(frozen=True)
class TopKSchedule:
    threads: int


class _Entry(NamedTuple):
    key: Expr
    position: Expr

    def precedes(self, other: "_Entry") -> Expr:
        return (self.key < other.key) | (self.key.eq(other.key) & (self.position < other.position))

    def take(self, code: Builder, other: "_Entry", condition: Expr) -> None:
        condition = code.let(condition)
        for own, new in zip(self, other, strict=True):
            code.assign(own, select(condition, new, own))


def _least_across(code: Builder, entry: Iterable[Expr], lanes: int) -> _Entry:
    least = _Entry(*map(code.local, entry))
    for bit in range(lanes.bit_length() - 1):
        other = _Entry(*(exchanged(code, part, 1 << bit) for part in least))
        least.take(code, other, other.precedes(least))
    return least


class TopKKernel(GpuKernel):
    def __init__(self, nest: LoopNest, gpu: Gpu) -> None:
        super().__init__(nest, gpu)
        self.key_of_row, self.along, self.outer, self.count = TopK.of(nest)
        length = estimate(self.along.extent) if self.along.extent.value else self.along.extent.high
        self.threads = max(1 << int(min(length / STRIPE, LARGEST_BLOCK)).bit_length() >> 1, gpu.wave)
        self.waves = self.threads // gpu.wave
        self.tasks = index.product(extents(self.outer))
        self.schedule = TopKSchedule(self.threads)
        self.reasons = [f"{self.threads} threads share each row, and agree on one result in each round"]
        # Rounds take two sets in turns, so that one barrier a round is enough.
        self.shared = [advance(SHARED, self.reserve(2 * self.waves * I64.bytes), U8) for _ in _Entry._fields]

    def emit(self, code: Builder, block: Expr, thread: Expr) -> None:
        wave = self.gpu.wave
        key = substitute(self.key_of_row, flattened(self.outer, block))
        await_grid_dependency(code, self.gpu)
        before_all = _Entry(const(key.dtype.limits[0], key.dtype), const(-1, I32))
        own = self._least_after(code, key, before_all, thread, self.threads)
        with code.loop(self.count) as turn:
            winner = _least_across(code, own, wave)
            if self.waves > 1:
                winner = self._across_waves(code, winner, thread, turn % 2 * self.waves)
            code.store(RESULT, block * self.count + turn, winner.position.to(I64), thread.eq(0))
            holder = code.bounded(winner.position.to(INDEX) % self.threads, self.threads)
            with code.when((holder // wave).eq(thread // wave)):
                found = self._least_after(code, key, winner, holder + thread % wave * self.threads, wave * self.threads)
                own.take(code, _least_across(code, found, wave), holder.eq(thread))

    def _least_after(self, code: Builder, key: Expr, taken: _Entry, first: Expr, step: int) -> _Entry:
        least = _Entry(*(code.local(const(dtype.limits[1], dtype)) for dtype in (key.dtype, I32)))
        with code.loop(index.ceildiv(self.along.extent, step * UNROLL)) as turn:
            places = [
                first + (turn * UNROLL + n) * step for n in range(int(min(UNROLL, self.along.extent.high / step + 1)))
            ]
            keys = [code.let(masked(substitute(key, {self.along: at}), at < self.along.extent)) for at in places]
            for value, at in zip(keys, places, strict=True):
                entry = _Entry(value, at.to(I32))
                least.take(code, entry, (at < self.along.extent) & taken.precedes(entry) & entry.precedes(least))
        return least

    def _across_waves(self, code: Builder, entry: _Entry, thread: Expr, start: Expr) -> _Entry:
        wave = self.gpu.wave
        for array, part in zip(self.shared, entry, strict=True):
            code.store(array, start + thread // wave, part, (thread % wave).eq(0))
        code.emit(effects.Barrier())
        parts = (load(array, start + thread % self.waves, x.dtype) for array, x in zip(self.shared, entry, strict=True))
        return _least_across(code, parts, self.waves)
