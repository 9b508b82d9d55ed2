"""The kernel that finds the few least keys of each row.

It keeps those so far in order. A vector of keys is compared with the last of them at once, and as a rule none is less.
"""

from dataclasses import dataclass
from functools import reduce

from tilecast.ir.expr import ONE, ZERO, Expr, const, index, lane
from tilecast.ir.expr.reduction import reduce_lanes
from tilecast.ir.expr.rewrite import substitute
from tilecast.ir.expr.scalar import load, maximum, minimum, select
from tilecast.ir.kernel import Builder, shuffle
from tilecast.ir.nest import RESULT, LoopNest, extents, flattened, is_streamed
from tilecast.kernels.cpu.base import CpuKernel
from tilecast.kernels.cpu.loop_schedule import TASK_COST
from tilecast.kernels.top_k import TopK
from tilecast.support.dtypes import F32, I32, I64, DType
from tilecast.targets.cpu import Cpu
from tilecast.tiles.vectors import block_length, evaluate, vector_steps

FEWEST_TURNS = 4  # Groups with fewer keys bound too little.
KEY_COST = 8
INSERTION_COST = 2048  # Of all that lead to one result.


@dataclass(frozen=True)
class TopKSchedule:
    lanes: int


class TopKKernel(CpuKernel):
    def __init__(self, nest: LoopNest, cpu: Cpu) -> None:
        super().__init__(nest, cpu)
        self.key_of_row, self.along, self.outer, self.count = TopK.of(nest)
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
        # Each array has a vector before its first. There the least key ends every insertion.
        keys, positions = (self.scratch(self.count + 2 * width, each) for each in (dtype, I32))
        fresh = self.scratch(width, dtype)
        code.store(keys, lane(width), const(dtype.limits[0], dtype))
        with code.loop(block_length(self.rows, task, self.grain)) as n:
            row = code.bounded(task * self.grain + n, self.rows)
            key = substitute(self.key_of_row, flattened(self.outer, row))
            bound = self._bound(code, key)
            last = load(keys, width + self.count - 1, dtype)
            taken = code.local(ZERO)
            for (step,) in vector_steps(code, self.along.extent, width):
                vector = code.local(evaluate(key, {self.along: step.position}, step.mask), lane(width))
                first = substitute(step.position, {lane(width): 0})
                with code.when(reduce_lanes("max", vector <= select(taken < self.count, bound, last))):
                    code.store(fresh, lane(width), vector)
                    with code.loop(minimum(width, self.along.extent - first)) as j:
                        new = code.let(load(fresh, j, dtype))
                        with code.when(select(taken < self.count, new <= bound, new < last)):
                            self._insert(code, keys, positions, new, first + j, taken)
                            code.assign(taken, taken + 1)
            for (step,) in vector_steps(code, self.count, width):
                found = load(positions, width + step.position, I32).to(I64)
                code.store(RESULT, row * self.count + step.position, found, step.mask)

    def _bound(self, code: Builder, key: Expr) -> Expr:
        """No result is greater: so many interleaved groups each have a key that is not. Sorted rows gain the most."""
        width = self.width
        greatest = const(key.dtype.limits[1], key.dtype)
        if not is_streamed(key, self.along):  # A second pass would cost too much.
            return greatest
        least = [code.local(greatest, lane(width)) for _ in range(0, self.count, width)]
        turns = self.along.extent // (len(least) * width)
        with code.when(turns >= FEWEST_TURNS), code.loop(turns) as turn:
            for n, own in enumerate(least):
                position = (turn * len(least) + n) * width + lane(width)
                code.assign(own, minimum(own, substitute(key, {self.along: position})))
        return code.let(reduce_lanes("max", reduce(maximum, least)))

    def _insert(self, code: Builder, keys: Expr, positions: Expr, key: Expr, position: Expr, taken: Expr) -> None:
        """Each place keeps its entry, takes the new one, or takes its predecessor's. Later places go first."""
        width = self.width
        vectors = index.ceildiv(self.count, width)
        with code.loop(vectors) as n:
            place = (vectors - 1 - n) * width + lane(width)

            def with_predecessors(array: Expr, dtype: DType) -> tuple[Expr, Expr]:
                """A load across two recent stores would have to wait for both."""
                before, own = (code.let(load(array, start + place, dtype)) for start in (0, width))
                return own, shuffle(before, own, range(width - 1, 2 * width - 1))

            own_keys, earlier_keys = with_predecessors(keys, key.dtype)
            stays = code.let((own_keys <= key) & (place < taken))
            follows = code.let((earlier_keys <= key) & (place <= taken))
            for array, new in (keys, key), (positions, position.to(I32)):
                own, earlier = with_predecessors(array, new.dtype)
                code.store(array, width + place, select(stays, own, select(follows, new, earlier)))
