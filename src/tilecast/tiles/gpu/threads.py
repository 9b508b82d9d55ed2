"""A thread's place in its block, and combining values across threads."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tilecast.ir.expr import Expr
from tilecast.ir.kernel import Builder, effects, elements, rearranged
from tilecast.targets.gpu import Gpu

Bindings = dict[Expr, Expr]
WAVES_OF_A_GROUP = 4  # Those that issue an asynchronous matrix instruction together.


@dataclass(frozen=True)
class Threads:
    """Some whole waves that work together, as one of their threads sees them."""

    code: Builder
    gpu: Gpu
    wave: Expr
    lane: Expr
    waves: int

    @classmethod
    def of_block(cls, code: Builder, gpu: Gpu, thread: Expr, count: int) -> "Threads":
        """The wave's number is marked as the same in all lanes, so that what follows from it is scalar."""
        waves = count // gpu.wave
        wave = code.bounded(code.emit(effects.Uniform(thread // gpu.wave)), waves)
        return cls(code, gpu, wave, code.bounded(thread % gpu.wave, gpu.wave), waves)

    def part(self, first: int, waves: int) -> "Threads":
        return Threads(self.code, self.gpu, self.code.bounded(self.wave - first, waves), self.lane, waves)

    @property
    def number(self) -> Expr:
        return self.wave * self.gpu.wave + self.lane

    @property
    def count(self) -> int:
        return self.waves * self.gpu.wave


def await_grid_dependency(code: Builder, gpu: Gpu) -> None:
    """A kernel may start while the one before it still runs. Until this, it may touch only constants."""
    if gpu.has("dependent_launch"):
        code.emit(effects.GridDependencyWait())


def exchanged(code: Builder, value: Expr, distance: int) -> Expr:
    """The value of the lane whose number is this one's XOR `distance`."""
    moved = [code.emit(effects.Exchange(x, distance)) for x in elements(value)]
    return code.let(rearranged(moved))


def across_lanes(code: Builder, value: Expr, step: Callable[[Expr, Expr], Expr], distances: Iterable[int]) -> Expr:
    """Reduce over the lanes that differ in these bits. Each of them gets the result."""
    value = code.let(value)
    for distance in distances:
        value = code.let(step(value, exchanged(code, value, distance)))
    return value
