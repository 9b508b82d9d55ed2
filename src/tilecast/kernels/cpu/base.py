"""How a CPU kernel is called, and what it tells the host program."""

from abc import abstractmethod
from functools import cached_property

from tilecast.ir.expr import ONE, ZERO, Expr, axis, size, variable
from tilecast.ir.expr.rewrite import find, masked, substitute
from tilecast.ir.expr.scalar import advance, load
from tilecast.ir.kernel import Assign, Builder, Function, width_of
from tilecast.ir.nest import RESULT, LoopNest
from tilecast.kernels.base import Kernel
from tilecast.runtime.abi import SCRATCH_BYTES
from tilecast.support.dtypes import INDEX, POINTER, DType
from tilecast.targets.atoms import Atom
from tilecast.targets.cpu import Cpu
from tilecast.tiles.vectors import in_first_lane

# The number of threads is a size like any other, so that it can shape tasks. It never changes a result.
THREADS = size("#threads", 1)

# Handing work to another core and hearing back takes about as long as this many operations in vectors.
SMALLEST_SHARED_WORK = 2**17

_ARGUMENTS = variable("arguments", POINTER)
_TASK = variable("task", INDEX)
_SCRATCH = variable("scratch", POINTER, mutable=True)


def result_so_far(code: Builder) -> Expr:
    """A pointer through which a kernel can read back what it has stored."""
    pointer = variable("result_so_far", POINTER, mutable=True)
    code.assign(pointer, RESULT)
    return pointer


class CpuKernel(Kernel):
    work: Expr  # In scalar operations.
    tile_atom: Atom | None = None  # The instruction of AMX that it uses.

    def __init__(self, nest: LoopNest, cpu: Cpu) -> None:
        super().__init__(nest, cpu)
        self.cpu = cpu
        self.scratch_bytes = 0  # `function` counts the bytes.

    @abstractmethod
    def emit(self, code: Builder, task: Expr) -> None: ...

    @cached_property
    def is_worth_sharing(self) -> Expr:
        return self.work >= SMALLEST_SHARED_WORK

    def scratch(self, count: int, dtype: DType) -> Expr:
        """An array in the running thread's own memory."""
        start = self.scratch_bytes
        self.scratch_bytes += -(-count * dtype.bytes // 64) * 64
        assert self.scratch_bytes <= SCRATCH_BYTES
        return advance(_SCRATCH, start // dtype.bytes, dtype)

    def within_columns(self, weight: Expr, is_real: Expr) -> Expr:
        """`weight`, reading nothing past the last column. What is laid out has room for that, and needs no mask."""
        if not self.nest.laid_out:
            return masked(weight, is_real)
        is_any_real = in_first_lane(is_real)
        unpadded = (read for read in find(weight, "load") if read.pointer not in self.nest.laid_out)
        return substitute(weight, {x: masked(x, is_real if width_of(x) else is_any_real) for x in unpadded})

    def function(self, name: str) -> Function:
        code = Builder()
        self.scratch_bytes = 0
        code.body += [Assign(p, load(_ARGUMENTS, n, p.dtype)) for n, p in enumerate(self.parameters)]
        task = axis("task", self.tasks)
        code.assign(task, _TASK)
        self.emit(code, ZERO if self.tasks is ONE else task)
        return Function(name, (_ARGUMENTS, _TASK, _SCRATCH), code.body)
