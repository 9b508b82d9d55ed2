"""The kernel for forests. Each thread makes one result, and goes down one tree after another."""

from dataclasses import dataclass

from tilecast.ir.expr import Expr, index
from tilecast.ir.expr.rewrite import substitute
from tilecast.ir.kernel import Builder
from tilecast.ir.nest import RESULT, LoopNest, flattened
from tilecast.kernels.gpu.base import GpuKernel
from tilecast.kernels.walks import Walks
from tilecast.targets.gpu import Gpu
from tilecast.tiles.gpu.threads import await_grid_dependency


@dataclass(frozen=True)
class WalkSchedule:
    threads: int


class WalkKernel(GpuKernel):
    threads = 128

    def __init__(self, nest: LoopNest, gpu: Gpu) -> None:
        super().__init__(nest, gpu)
        self.schedule = WalkSchedule(self.threads)
        self.reasons = ["each thread goes down all the trees for one result"]
        self.tasks = index.ceildiv(nest.size, self.threads)

    def emit(self, code: Builder, block: Expr, thread: Expr) -> None:
        walks = Walks.of(self.nest)
        await_grid_dependency(code, self.gpu)
        position = block * self.threads + thread
        with code.when(position < self.nest.size):
            result = code.bounded(position, self.nest.size)
            at = flattened(self.nest.axes, result)
            total = code.local(walks.reducer.start(walks.term.dtype))
            with code.loop(walks.walk.extent) as walk:
                (end,) = walks.ends(code, at, [walk])
                code.assign(total, walks.reducer.step(total, substitute(walks.term, at | {walks.place: end})))
            code.store(RESULT, result, total)
