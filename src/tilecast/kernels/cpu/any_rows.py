"""Narrow weights times a dynamic number of rows: each call takes the kernel that suits its number."""

from tilecast.ir.expr import Expr
from tilecast.ir.expr.scalar import select
from tilecast.ir.kernel import Builder
from tilecast.ir.nest import LoopNest
from tilecast.kernels.contraction import Contraction
from tilecast.kernels.cpu.gemm import GemmKernel
from tilecast.kernels.cpu.gemm_schedule import GemmSchedule
from tilecast.kernels.cpu.matvec import MatvecKernel
from tilecast.targets.cpu import Cpu


class AnyRowsKernel(GemmKernel):
    def __init__(self, nest: LoopNest, cpu: Cpu, contraction: Contraction, is_lossy: bool) -> None:
        super().__init__(nest, cpu, contraction)
        self._few = MatvecKernel(nest, cpu, contraction, is_lossy)

    @property
    def key(self) -> str:
        return f"{super().key} {self._few.schedule}"

    def adopt(self, schedule: GemmSchedule) -> None:
        super().adopt(schedule)
        self._is_few = self.c.m.extent <= self._few.most_rows
        self._tiled_tasks = self.tasks
        self.tasks = select(self._is_few, self._few.tasks, self.tasks)
        self.reasons += self._few.reasons

    def emit(self, code: Builder, task: Expr) -> None:
        self._few.scratch_bytes = 0
        with code.when(self._is_few):
            self._few.emit(code, code.bounded(task, self._few.tasks))
        with code.when(~self._is_few):
            super().emit(code, code.bounded(task, self._tiled_tasks))
        self.scratch_bytes = max(self.scratch_bytes, self._few.scratch_bytes)
