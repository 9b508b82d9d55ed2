"""Folding and packing constants. Generated code does it, so a folded result is the one that a call would give."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tilecast.host.cpu_build import CpuBuild
from tilecast.host.dispatches import Dispatch
from tilecast.host.memory import Block, lay_out_weights
from tilecast.ir.graph import Constant
from tilecast.runtime.archive import Archive
from tilecast.runtime.arrays import Array, dense
from tilecast.runtime.executable import Executable
from tilecast.runtime.machine import Bytes, address_of, allocate
from tilecast.runtime.module import checked_threads
from tilecast.targets.cpu import Cpu


@dataclass(frozen=True)
class Recipe:
    """How to fill a module's block of weights. Each value is written once, from the model's own memory."""

    size: int
    copied: list[int]  # The offsets that the first few sources go to unchanged.
    computed: list[int]  # The offsets of the results of `setup`, which reads the other sources.
    setup: Archive | None

    def make(self, sources: Sequence[Array]) -> Bytes:
        weights = allocate(self.size)
        for offset, array in zip(self.copied, sources, strict=False):
            np.ndarray(array.shape, array.dtype, weights, offset)[...] = array
        if self.setup is not None:
            inputs = list(map(dense, sources[len(self.copied) :]))
            addresses = [*map(address_of, inputs), *(address_of(weights) + offset for offset in self.computed)]
            Executable(self.setup, checked_threads(None)).run(addresses, self.setup.manifest["workspace"])
        return weights


class RecipeBuild:
    """Creating one starts compiling the `setup` dispatches in the background; `finish` waits for them."""

    def __init__(self, block: Block, setup: Sequence[Dispatch], host: Cpu, on_kernel: Callable[[], None]) -> None:
        self._block = block
        self._copied = [tensor for tensor in block.offsets if isinstance(tensor, Constant)]
        self._computed = [tensor for tensor in block.offsets if not isinstance(tensor, Constant)]
        inputs = list(dict.fromkeys(x for dispatch in setup for x in dispatch.operands if isinstance(x, Constant)))
        self.sources = [tensor.array for tensor in (*self._copied, *inputs)]
        self._build = (
            CpuBuild(inputs, self._computed, setup, (), lay_out_weights([]), host, on_kernel) if setup else None
        )

    def finish(self) -> Recipe:
        copied, computed = ([self._block.offsets[x].value for x in part] for part in (self._copied, self._computed))
        return Recipe(
            self._block.size.value, copied, computed, self._build.finish(allocate(0)) if self._build else None
        )
