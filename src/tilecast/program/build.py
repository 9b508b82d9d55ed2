"""Compiling dispatches and their host program, and describing them in a manifest."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from tilecast.codegen.llvm.cpu import machine, to_llvm
from tilecast.codegen.llvm.objects import cached_object
from tilecast.ir.expr import Expr, index
from tilecast.ir.graph.tensors import Tensor
from tilecast.ir.kernel import Function
from tilecast.kernels.base import Kernel
from tilecast.program.dispatches import Dispatch, Routine
from tilecast.program.host import HostProgram
from tilecast.program.memory import Block
from tilecast.program.traffic import bytes_moved
from tilecast.runtime.abi import Call
from tilecast.runtime.archive import Archive
from tilecast.runtime.manifest import (
    Derived,
    Dimension,
    DispatchEntry,
    GpuSection,
    Input,
    Manifest,
    Output,
    Quantity,
    Size,
)
from tilecast.targets import Target


class Build(ABC):
    """Creating one starts its compilation in the background; `finish` waits for it."""

    def __init__(
        self, target: Target, routine: Routine, weights: Block, state: Block, on_kernel: Callable[[], None]
    ) -> None:
        self.kernel_names: dict[Kernel, str] = {}
        self.routine = routine
        self.target = target
        self.cpu = target.host
        self._kernels: dict[str, Callable[[], list[bytes]]] = {}
        for dispatch in routine.dispatches:
            if (kernel := dispatch.kernel) not in self.kernel_names:
                self.kernel_names[kernel] = dispatch.name
                self._kernels[dispatch.name] = self._start(kernel, dispatch.name)
                on_kernel()
        self._on_kernel = on_kernel
        self.host = HostProgram(routine, weights, state)
        self.manifest = self._describe(routine.inputs, routine.outputs)
        self.host_llvm = to_llvm(self._host_functions(), self.cpu)
        self._host = cached_object(self.host_llvm, lambda: self.host_llvm, machine(self.cpu.architecture))

    @abstractmethod
    def listings(self, kernel: Kernel, name: str) -> Callable[[], dict[str, bytes]]:
        """Start making the files that show a kernel's code. Returns a function that waits for them, by suffix."""

    @abstractmethod
    def kernel_llvm(self, kernel: Kernel, name: str) -> str: ...

    @abstractmethod
    def finish(self) -> Archive: ...

    @abstractmethod
    def _start(self, kernel: Kernel, name: str) -> Callable[[], list[bytes]]:
        """Start compiling a kernel. Returns a function that waits for its code."""

    @abstractmethod
    def _host_functions(self) -> list[Function]: ...

    def _describe_launches(self) -> GpuSection | None:
        return None

    def _compiled(self) -> dict[str, list[bytes]]:
        compiled = {}
        for name, wait in self._kernels.items():
            compiled[name] = wait()
            self._on_kernel()
        return compiled

    def _quantity(self, value: Expr) -> Quantity:
        if value.op == "const":
            return int(value.value)
        return Derived(self.host.derive(value), str(value))

    def _dimension(self, extent: Expr) -> int | Dimension:
        if extent.op == "const":
            return int(extent.value)
        (size,) = extent.free
        terms = index.terms(extent)
        return Dimension(self.host.sizes.index(size), terms[size,], terms.get((), 0), str(extent))

    def _describe_dispatch(self, dispatch: Dispatch) -> DispatchEntry:
        return DispatchEntry(
            dispatch.name,
            self.kernel_names[dispatch.kernel],
            vars(dispatch.kernel.schedule),
            [*dispatch.kernel.explanation, *dispatch.declined],
            [vars(location) for location in dispatch.locations],
            self._quantity(dispatch.flops),
            self._quantity(bytes_moved(dispatch)),
        )

    def _describe(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Manifest:
        host = self.host
        used = *self.routine.operands, *host.homes.values()
        return Manifest(
            target=self.target.name,
            architecture=self.cpu.architecture.name,
            gpu=self._describe_launches(),
            sizes=[Size(x.attr[0], int(x.low), None if math.isinf(x.high) else int(x.high)) for x in host.sizes],
            inputs=[Input(x.dtype.name, list(map(self._dimension, x.shape))) for x in inputs],
            outputs=[
                Output(y.dtype.name, list(map(self._quantity, y.shape)), growable=host.growables.get(y))
                for y in outputs
            ],
            in_place=[(inputs.index(x), outputs.index(y)) for y, x in self.routine.lent.items()],
            local_count=host.local_count,
            growable_count=len(set(host.growables.values())),
            uses_state=any(x in host.blocks[Call.STATE].offsets for x in used),
            collectives=[dict(step.description) for step in host.collectives],
            workspace=self._quantity(host.arena.size),
            requirements=[requirement.message for requirement in host.requirements],
            dispatches=list(map(self._describe_dispatch, host.dispatches)),
            derived_count=host.derived_count,  # Last, since each quantity above adds one.
        )
