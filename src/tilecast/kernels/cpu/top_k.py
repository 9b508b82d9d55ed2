"""The kernel that finds the few least keys of each row.

It keeps those so far in order. A vector of keys is compared with the last of them at once, and as a rule none is less.
"""

from dataclasses import dataclass

from tilecast.ir.expr import ONE, Expr, const, index, lane
from tilecast.ir.expr.reduction import axes_of, operands_of, reduce_lanes
from tilecast.ir.expr.rewrite import substitute
from tilecast.ir.expr.scalar import load, maximum, select
from tilecast.ir.kernel import Builder
from tilecast.ir.nest import RESULT, LoopNest, extents, flattened
from tilecast.kernels.cpu.base import CpuKernel
from tilecast.kernels.cpu.loop_schedule import TASK_COST
from tilecast.support.dtypes import F32, I32, I64
from tilecast.targets.cpu import Cpu
from tilecast.tiles.vectors import block_length, evaluate, vector_steps

KEY_COST = 8
INSERTION_COST = 2048  # Of all that lead to one result.


@dataclass(frozen=True)
class TopKSchedule:
    lanes: int


class TopKKernel(CpuKernel):
    def __init__(self, nest: LoopNest, cpu: Cpu) -> None:
        super().__init__(nest, cpu)
        self.key_of_row, place = operands_of(nest.value)
        (self.along,) = axes_of(nest.value)
        self.outer = [a for a in nest.axes if a not in place.free]
        self.count: int = index.product(a.extent for a in nest.axes if a in place.free).value
        self.width = cpu.lanes(F32)
        self.schedule = TopKSchedule(self.width)
        self.reasons = ["the best so far stay in order, and most keys are only compared with the last of them"]
        self.rows = index.product(extents(self.outer))
        row_cost = KEY_COST * self.along.extent + INSERTION_COST * self.count
        self.grain = index.ceildiv(TASK_COST, maximum(row_cost, ONE))
        self.tasks = index.ceildiv(self.rows, self.grain)
        self.work = self.rows * row_cost

    def emit(self, code: Builder, task: Expr) -> None:
        width = self.width
        dtype = self.key_of_row.dtype
        # Each array has a place before its first. There the least key ends every insertion.
        keys, positions = (self.scratch(1 + self.count + width, each) for each in (dtype, I32))
        fresh = self.scratch(width, dtype)
        code.store(keys, 0, const(dtype.limits[0], dtype))
        with code.loop(block_length(self.rows, task, self.grain)) as n:
            row = code.bounded(task * self.grain + n, self.rows)
            key = substitute(self.key_of_row, flattened(self.outer, row))
            last = load(keys, self.count, dtype)
            for (step,) in vector_steps(code, self.along.extent, width):
                vector = code.local(evaluate(key, {self.along: step.position}, step.mask), lane(width))
                first = substitute(step.position, {lane(width): 0})
                with code.when((first < self.count) | reduce_lanes("max", vector < last)):
                    code.store(fresh, lane(width), vector)
                    with code.loop(index.minimum(const(width), self.along.extent - first)) as j:
                        new = code.let(load(fresh, j, dtype))
                        with code.when((first + j < self.count) | (new < last)):
                            self._insert(code, keys, positions, new, first + j)
            for (step,) in vector_steps(code, self.count, width):
                found = load(positions, 1 + step.position, I32).to(I64)
                code.store(RESULT, row * self.count + step.position, found, step.mask)

    def _insert(self, code: Builder, keys: Expr, positions: Expr, key: Expr, position: Expr) -> None:
        """Each place keeps its entry, takes the new one, or takes its predecessor's. Later places go first."""
        vectors = index.ceildiv(self.count, self.width)
        with code.loop(vectors) as n:
            place = (vectors - 1 - n) * self.width + lane(self.width)
            stays, follows = (
                code.let((load(keys, 1 + at, key.dtype) <= key) & (at < position)) for at in (place, place - 1)
            )
            for array, new in (keys, key), (positions, position.to(I32)):
                own, previous = (load(array, 1 + at, new.dtype) for at in (place, place - 1))
                code.store(array, 1 + place, select(stays, own, select(follows, new, previous)))
