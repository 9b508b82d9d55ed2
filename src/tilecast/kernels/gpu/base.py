"""How a GPU kernel is launched. Its tasks are blocks of threads."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property

from tilecast.ir.expr import Expr, index, variable
from tilecast.ir.expr.rewrite import walk
from tilecast.ir.graph.steps import Requirement
from tilecast.ir.kernel import ZEROS, Builder, GpuFunction, effects
from tilecast.ir.nest import LoopNest
from tilecast.kernels.base import Kernel
from tilecast.runtime.gpu.device import most_blocks
from tilecast.support.dtypes import I32, INDEX, POINTER
from tilecast.targets.gpu import Gpu
from tilecast.tiles.gpu.windows import TensorMap

# Indices up to this are computed in 32 bits. It leaves room for tiles to overhang a tensor's edge.
LARGEST_NARROW_INDEX = 2**31 - 2**24

_TOO_LARGE = f"with dynamic dimensions on a GPU, a tensor may have {LARGEST_NARROW_INDEX} elements, but one has {{}}"
_FIRST_BLOCK = variable("first_block", INDEX)


@dataclass(frozen=True)
class Permissions:
    """What the user's options allow."""

    tf32: bool = False
    dma: bool = True


def limits_of(*roots: Expr) -> list[Expr] | None:
    """The sizes that must stay narrow for 32-bit indices to be right, or None if 64 bits are needed."""
    limits: dict[Expr, None] = {}
    for node in walk(*roots):
        if node.dtype is not INDEX or max(-node.low, node.high) <= LARGEST_NARROW_INDEX:
            continue
        low, high = (index.extreme(node, direction) for direction in (-1, 1))
        if low is None or high is None or math.isfinite(node.high - node.low):
            return None
        limits |= dict.fromkeys(end for end in (-low, high) if end.high > LARGEST_NARROW_INDEX)
    return None if any(end.low > LARGEST_NARROW_INDEX for end in limits) else list(limits)


class GpuKernel(Kernel):
    threads: int
    cluster = 1
    resident = 0  # Blocks that a compute unit should hold at once, if that matters.
    accumulators = 0
    is_persistent = False  # Whether any number of blocks will do, since they loop over the tasks.

    def __init__(self, nest: LoopNest, gpu: Gpu) -> None:
        super().__init__(nest, gpu)
        self.gpu = gpu
        self.shared_bytes = 0
        self.tensor_maps: dict[Expr, TensorMap] = {}

    @abstractmethod
    def emit(self, code: Builder, block: Expr, thread: Expr) -> None: ...

    def reserve(self, size: int) -> int:
        """Shared memory. Returns where it starts, in bytes."""
        self.shared_bytes += size
        return self.shared_bytes - size

    def describe(self, tensor_map: TensorMap) -> Expr:
        """The parameter that will hold a tensor map."""
        parameter = variable(f"map{len(self.tensor_maps)}", POINTER)
        self.tensor_maps[parameter] = tensor_map
        return parameter

    @property
    def key(self) -> str:
        return f"{super().key} {self.threads} {list(self.tensor_maps.values())}"

    @cached_property
    def index_limits(self) -> list[Expr] | None:
        return limits_of(self.nest.value, self.nest.size, *(part.nest.size for part in self.packed))

    def requirements(self) -> list[Requirement]:
        return [Requirement(x <= LARGEST_NARROW_INDEX, (x,), message=_TOO_LARGE) for x in self.index_limits or ()]

    @property
    def takes_first_block(self) -> bool:
        """Whether it may have more blocks than one launch can. Each launch is then told the number of its first."""
        blocks = self.tasks.high if self.index_limits is None else min(self.tasks.high, LARGEST_NARROW_INDEX)
        return not self.is_persistent and blocks > most_blocks(self.gpu.driver, self.threads)

    def function(self, name: str) -> GpuFunction:
        code = Builder()
        if self.gpu.has("dependent_launch"):
            code.emit(effects.LaunchDependents())
        first_block = [_FIRST_BLOCK] if self.takes_first_block else []
        block = code.bounded(sum(first_block, code.emit(effects.BlockId())), self.tasks)
        self.emit(code, block, code.bounded(code.emit(effects.ThreadId()), self.threads))
        return GpuFunction(
            name,
            (*self.parameters, ZEROS, *first_block, *self.tensor_maps),
            code.body,
            self.threads,
            self.shared_bytes,
            self.cluster,
            self.resident,
            self.accumulators,
            INDEX if self.index_limits is None else I32,
            self.nest.constants.union(part.pointer for part in self.packed),
            frozenset(self.tensor_maps),
        )
