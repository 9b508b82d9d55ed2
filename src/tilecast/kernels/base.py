"""What every kernel has in common: how it is called, and what it tells the host program."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tilecast.dtypes import INDEX, POINTER, DType
from tilecast.ir.expr import ONE, ZERO, Expr, axis, size, variable
from tilecast.ir.kernel import Assign, Builder, Function
from tilecast.ir.nest import RESULT, LoopNest, extents
from tilecast.ir.scalar import advance, load
from tilecast.runtime.abi import SCRATCH_BYTES
from tilecast.targets.cpu import Cpu

# The number of threads is a size like any other, so that it can shape tasks. It never changes a result.
THREADS = size("#threads", 1)

# Handing work to another core and hearing back takes about as long as this many operations in vectors.
SMALLEST_SHARED_WORK = 2**17

_ARGUMENTS, _TASK = variable("arguments", POINTER), variable("task", INDEX)
_SCRATCH = variable("scratch", POINTER, mutable=True)


@dataclass(frozen=True)
class Packed:
    """A constant operand, rearranged at compile time into the order in which the kernel reads it."""

    pointer: Expr
    nest: LoopNest  # Computes it from the original operands.


class Kernel(ABC):
    """Runs a loop nest as independent tasks. Constructing one decides its schedule; `function` emits it."""

    schedule: Any  # A small dataclass of plain values.
    tasks: Expr
    work: Expr  # In scalar operations.
    reasons: list[str]
    packed: Sequence[Packed] = ()

    def __init__(self, nest: LoopNest, cpu: Cpu) -> None:
        self.nest, self.cpu = nest, cpu
        self._scratch_used = 0

    @abstractmethod
    def emit(self, code: Builder, task: Expr) -> None: ...

    @property
    def key(self) -> str:
        """Everything that the generated code depends on, so that a cache can be asked before generating it."""
        return f"{self.nest} {self.nest.value.order} {[p.attr for p in self.parameters]} {self.schedule} {self.cpu}"

    @cached_property
    def is_worth_sharing(self) -> Expr:
        return self.work >= SMALLEST_SHARED_WORK

    def values(self) -> Sequence[Expr]:
        """Expressions that between them mention every operand that the kernel reads."""
        return [self.nest.value]

    @cached_property
    def parameters(self) -> list[Expr]:
        """The pointers and sizes in the kernel's argument array."""
        parts = (*self.values(), *extents(self.nest.axes), self.tasks)
        used = {v for part in parts for v in part.free if v.op == "size" or v.dtype is POINTER}
        return [*sorted(used, key=lambda v: (v.op, v.attr)), RESULT]

    def scratch(self, count: int, dtype: DType) -> Expr:
        """An array in the running thread's own memory."""
        start = self._scratch_used
        self._scratch_used += -(-count * dtype.bytes // 64) * 64
        assert self._scratch_used <= SCRATCH_BYTES
        return advance(_SCRATCH, start // dtype.bytes, dtype)

    def result_so_far(self, code: Builder) -> Expr:
        """A pointer through which the kernel can read back what it has stored."""
        pointer = variable("result_so_far", POINTER, mutable=True)
        code.assign(pointer, RESULT)
        return pointer

    def function(self, name: str) -> Function:
        code, self._scratch_used = Builder(), 0
        code.body += [Assign(p, load(_ARGUMENTS, n, p.dtype)) for n, p in enumerate(self.parameters)]
        task = axis("task", self.tasks)
        code.assign(task, _TASK)
        self.emit(code, ZERO if self.tasks is ONE else task)
        return Function(name, (_ARGUMENTS, _TASK, _SCRATCH), code.body)
