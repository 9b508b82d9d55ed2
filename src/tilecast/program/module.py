"""Building a whole module: its functions, over one block of weights and one of state."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Protocol

import numpy as np
from msgspec.structs import replace

from tilecast.ir.graph import Graph
from tilecast.ir.graph.tensors import State
from tilecast.kernels.base import Chooser
from tilecast.program.backend import Backend
from tilecast.program.dispatches import Dispatcher
from tilecast.program.folding import values_if_sparse
from tilecast.program.memory import lay_out
from tilecast.program.weights import RecipeBuild
from tilecast.runtime.archive import Archive
from tilecast.runtime.manifest import Manifest, StateTensor
from tilecast.targets.cpu import Cpu


class Progress(Protocol):
    def begin(self, stage: str, steps: int) -> None: ...

    def advance(self) -> None: ...


def _moved(span: tuple[int, int], distance: int) -> tuple[int, int]:
    return span[0] + distance, span[1] + distance


class ModuleBuild:
    """Creating one starts its compilation in the background. `host` is the CPU that makes the weights."""

    def __init__(
        self, graphs: Mapping[str, Graph], backend: Backend, host: Cpu, choose: Chooser, progress: Progress
    ) -> None:
        dispatcher = Dispatcher(backend, host, choose, partial(values_if_sparse, host=host))
        routines = {name: dispatcher.routine(name, graph) for name, graph in graphs.items()}
        used = [x for routine in routines.values() for x in (*routine.operands, *routine.homes.values())]
        self._states = [x for x in dict.fromkeys(used) if isinstance(x, State)]
        self._state = lay_out(self._states)
        self._weights = lay_out([*(x for x in used if x.is_constant), *(x.initial for x in self._states if x.initial)])
        stages = (dispatcher.setup, *routines.values())
        progress.begin("generating code", 2 * sum(len({d.kernel for d in stage.dispatches}) for stage in stages))
        self.recipe = RecipeBuild(self._weights, dispatcher.setup, host, progress.advance)
        self.functions = {
            name: backend.build(routine, self._weights, self._state, progress.advance)
            for name, routine in routines.items()
        }

    def finish(self, signatures: Mapping[str, Callable[[Manifest], Manifest]]) -> Archive:
        """All but the weights. A signature takes a function's manifest, and adds how the source is called."""
        code = bytearray()
        kernels = bytearray()
        manifests = []
        for name, build in self.functions.items():
            part = build.finish()
            code += bytes(-len(code) % build.cpu.architecture.code_alignment)
            entries = {entry: len(code) + offset for entry, offset in part.manifest.entries.items()}
            manifests.append(replace(signatures[name](part.manifest), name=name, entries=entries))
            for kernel in part.manifest.gpu.kernels if part.manifest.gpu else ():
                kernel.assembly = _moved(kernel.assembly, len(kernels))
                kernel.binary = kernel.binary and _moved(kernel.binary, len(kernels))
            code += part.code.data
            kernels += part.kernels.data
        state = [
            StateTensor(
                x.name,
                x.dtype.name,
                [extent.value for extent in x.shape],
                self._state.offsets[x].value,
                self._weights.offsets[x.initial].value if x.initial else None,
            )
            for x in self._states
        ]
        manifest = replace(manifests[0], others=manifests[1:], state=state, state_bytes=self._state.size.value)
        return Archive(
            manifest, np.frombuffer(code, np.uint8), part.pool, part.weights, np.frombuffer(kernels, np.uint8)
        )
