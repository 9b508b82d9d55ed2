"""Attention over a cache with a dynamic number of queries: each call takes the kernel that suits its number."""

from tilecast.ir.expr import Expr
from tilecast.ir.expr.scalar import select
from tilecast.ir.kernel import Builder
from tilecast.ir.nest import LoopNest
from tilecast.kernels.attention import Attention
from tilecast.kernels.cpu.attention import AttentionKernel
from tilecast.kernels.cpu.attention_products import AttentionSchedule
from tilecast.kernels.cpu.single_queries import SingleQueryKernel
from tilecast.targets.cpu import Cpu

MOST_SINGLE_QUERIES = 7


def may_be_a_step(attention: Attention) -> bool:
    """Whether a few queries may meet many keys."""
    queries = attention.queries.extent
    return queries.low <= MOST_SINGLE_QUERIES < queries.high and attention.keys.extent is not queries


class AnyQueriesKernel(AttentionKernel):
    def __init__(self, nest: LoopNest, cpu: Cpu, attention: Attention) -> None:
        super().__init__(nest, cpu, attention)
        self._few = SingleQueryKernel(nest, cpu, attention)

    @property
    def key(self) -> str:
        return f"{super().key} {self._few.schedule}"

    def values(self) -> list[Expr]:
        return [*super().values(), *self._few.values()]

    def adopt(self, schedule: AttentionSchedule) -> None:
        super().adopt(schedule)
        self._is_few = self.queries.extent <= MOST_SINGLE_QUERIES
        self._blocked_tasks = self.tasks
        self.tasks = select(self._is_few, self._few.tasks, self.tasks)
        self.work = select(self._is_few, self._few.work, self.work)
        self.reasons.append(f"with up to {MOST_SINGLE_QUERIES} queries, lanes run along the rows of keys and values")

    def emit(self, code: Builder, task: Expr) -> None:
        self._few.scratch_bytes = 0
        with code.when(self._is_few):
            self._few.emit(code, code.bounded(task, self._few.tasks))
        with code.when(~self._is_few):
            super().emit(code, code.bounded(task, self._blocked_tasks))
        self.scratch_bytes = max(self.scratch_bytes, self._few.scratch_bytes)
