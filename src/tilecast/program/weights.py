"""Folding and packing constants. Generated code does it, so a folded result is the one that a call would give."""

from collections.abc import Callable

from tilecast.ir.graph.tensors import Constant
from tilecast.program.cpu_build import CpuBuild
from tilecast.program.dispatches import Routine
from tilecast.program.memory import Block, lay_out
from tilecast.runtime.recipe import Recipe
from tilecast.targets.cpu import Cpu


class RecipeBuild:
    """Creating one starts compiling the `setup` dispatches in the background; `finish` waits for them."""

    def __init__(self, block: Block, setup: Routine, host: Cpu, on_kernel: Callable[[], None]) -> None:
        self._block = block
        self._copied = [tensor for tensor in block.offsets if isinstance(tensor, Constant)]
        self._computed = [tensor for tensor in block.offsets if not isinstance(tensor, Constant)]
        inputs = list(dict.fromkeys(x for x in setup.operands if isinstance(x, Constant)))
        self.sources = [*self._copied, *inputs]
        self.arrays = [tensor.array for tensor in self.sources]
        routine = Routine(inputs, self._computed, setup.actions)
        self._build = CpuBuild(host, routine, lay_out([]), lay_out([]), on_kernel) if setup.actions else None

    def finish(self) -> Recipe:
        copied, computed = ([self._block.offsets[x].value for x in part] for part in (self._copied, self._computed))
        return Recipe(self._block.size.value, copied, computed, self._build.finish() if self._build else None)
