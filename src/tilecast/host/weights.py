"""Folding and packing constants. Generated code does it, so a folded result is the one that a call would give."""

from collections.abc import Callable, Sequence

import numpy as np

from tilecast.host.build import Build
from tilecast.host.dispatches import Dispatch
from tilecast.host.memory import Block, lay_out_weights
from tilecast.ir.graph import Constant
from tilecast.runtime.arrays import dense
from tilecast.runtime.executable import Executable
from tilecast.runtime.machine import Bytes, address_of, allocate
from tilecast.runtime.module import checked_threads
from tilecast.targets.cpu import Cpu


class WeightsBuild:
    """Fills a module's block of weights: each value is written once, from the model's own memory."""

    def __init__(self, block: Block, setup: Sequence[Dispatch], host: Cpu, on_kernel: Callable[[], None]) -> None:
        self._block = block
        self._sources = list(
            dict.fromkeys(x for dispatch in setup for x in dispatch.operands if isinstance(x, Constant))
        )
        self._computed = [tensor for tensor in block.offsets if not isinstance(tensor, Constant)]
        self._build = (
            Build(self._sources, self._computed, setup, (), lay_out_weights([]), host, on_kernel) if setup else None
        )

    def finish(self) -> Bytes:
        weights = allocate(self._block.size.value)
        offsets = {tensor: offset.value for tensor, offset in self._block.offsets.items()}
        for tensor, offset in offsets.items():
            if isinstance(tensor, Constant):
                np.ndarray(tensor.array.shape, tensor.dtype.numpy, weights, offset)[...] = tensor.array
        if self._build is not None:
            archive = self._build.finish(allocate(0))
            sources = [dense(tensor.array) for tensor in self._sources]
            addresses = [*map(address_of, sources), *(address_of(weights) + offsets[y] for y in self._computed)]
            Executable(archive, checked_threads(None)).run(addresses, archive.manifest["workspace"])
        return weights
