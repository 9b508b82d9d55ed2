"""The scatter kernel. Each element of the result has one thread, which copies it and then applies its updates.

So updates to one place happen in their order, with no atomics, at the price of every block reading all indices.
"""

from dataclasses import dataclass

from tilecast.ir.expr import ONE, ZERO, Expr, index, variable
from tilecast.ir.expr.reduction import SCATTERS, axes_of, operands_of, reducer_of
from tilecast.ir.expr.rewrite import substitute
from tilecast.ir.expr.scalar import clamp, load, maximum, select
from tilecast.ir.kernel import Builder
from tilecast.ir.nest import RESULT, LoopNest, flattened
from tilecast.kernels.gpu.base import GpuKernel
from tilecast.support.dtypes import POINTER
from tilecast.targets.gpu import Gpu
from tilecast.tiles.gpu.threads import await_grid_dependency
from tilecast.tiles.vectors import block_length, nested_loops

THREADS = 256
BLOCKS_OF_A_UNIT = 4


@dataclass(frozen=True)
class ScatterSchedule:
    threads: int
    is_in_place: bool


class ScatterKernel(GpuKernel):
    def __init__(self, nest: LoopNest, gpu: Gpu) -> None:
        super().__init__(nest, gpu)
        self.position, self.base, self.update = operands_of(nest.value)
        self.loops = list(axes_of(nest.value))
        moves_runs = bool(self.loops) and index.stride(self.position, self.loops[-1]) is ONE
        self.run = {self.loops.pop()} if moves_runs else set()
        self.threads = THREADS
        self.schedule = ScatterSchedule(THREADS, nest.is_in_place)
        self.reasons = ["the updates are contiguous runs" if moves_runs else "each update has an index of its own"]
        if nest.is_in_place:
            self.reasons.append("nothing reads the old values again, so they are updated in place")
        self.length = maximum(index.ceildiv(nest.size, THREADS * BLOCKS_OF_A_UNIT * gpu.units), 1) * THREADS
        self.tasks = index.ceildiv(nest.size, self.length)

    def emit(self, code: Builder, block: Expr, thread: Expr) -> None:
        first = code.let(block * self.length)
        end = code.let(first + block_length(self.nest.size, block, self.length))
        result = variable("own", POINTER, None, True)
        code.assign(result, RESULT)
        await_grid_dependency(code, self.gpu)
        copies = select(self.nest.in_place_if, 0, index.ceildiv(end - first - thread, THREADS))
        with code.loop(0 if self.nest.is_in_place else copies) as n:
            position = code.bounded(first + n * THREADS + thread, self.nest.size)
            code.store(result, position, substitute(self.base, flattened(self.nest.axes, position)))
        with nested_loops(code, self.loops) as at:
            start = code.let(substitute(self.position, at | dict.fromkeys(self.run, ZERO)))
            length = index.product(along.extent for along in self.run)
            low, high = (code.let(clamp(edge, first, end)) for edge in (start, start + length))
            own = code.let(low + (thread - low) % THREADS)
            with code.loop(index.ceildiv(high - own, THREADS)) as n:
                position = own + n * THREADS
                update = substitute(self.update, at | dict.fromkeys(self.run, position - start))
                combine = SCATTERS[reducer_of(self.nest.value)]
                code.store(result, position, combine(load(result, position, self.base.dtype), update))
