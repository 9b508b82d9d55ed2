"""A module for a GPU: the kernels' code, and a manifest that says how to launch each dispatch.

Launches are data here, since the runtime records them once for each shape and then replays them. Whatever in them
depends on the dynamic sizes is derived by `plan`. A program that branches, loops or reads sizes has a `run`
too, which completes the derived sizes for each launch and then asks the runtime for it.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from tilecast.codegen.link.linker import link
from tilecast.codegen.llvm.gpu import GpuEmitter
from tilecast.ir.expr import ZERO, Expr
from tilecast.ir.expr.rewrite import find, substitute
from tilecast.ir.graph.steps import Assignment, Collective, When
from tilecast.ir.graph.tensors import Tensor
from tilecast.ir.kernel import Builder, Function
from tilecast.kernels.base import Kernel
from tilecast.kernels.gpu.base import GpuKernel
from tilecast.program.build import Build
from tilecast.program.dispatches import Dispatch
from tilecast.program.host import HostProgram
from tilecast.program.run import RunWriter, request
from tilecast.runtime.abi import Call, Request
from tilecast.runtime.archive import Archive
from tilecast.runtime.gpu.program import Region
from tilecast.runtime.machine import allocate
from tilecast.runtime.manifest import GpuSection, KernelEntry, LaunchEntry, Place, Quantity, TensorMapEntry
from tilecast.support.dtypes import I64, POINTER
from tilecast.targets.gpu import Gpu

_REGIONS = {Call.WEIGHTS: Region.WEIGHTS, Call.WORKSPACE: Region.WORKSPACE, Call.STATE: Region.STATE}


class GpuBuild(Build):
    """A vendor's `_start` gives a kernel's assembly, which the emulator reads, and a binary if its driver needs one."""

    target: Gpu
    printer: type[GpuEmitter]
    suffixes: tuple[str, ...]  # Of the files that those are dumped to.

    def kernel_llvm(self, kernel: Kernel, name: str) -> str:
        assert isinstance(kernel, GpuKernel)
        return self.printer(kernel.function(name), self.target).module()

    def listings(self, kernel: Kernel, name: str) -> Callable[[], dict[str, bytes]]:
        wait = self._start(kernel, name)
        return lambda: dict(zip(self.suffixes, wait(), strict=True))

    def _host_functions(self) -> list[Function]:
        run = _Run(self.host, self._derived_from_data).functions(self.routine.outputs) if self._is_run_by_host else []
        return [self.host.plan(), *run]

    @property
    def _is_run_by_host(self) -> bool:
        return any(isinstance(action, Assignment | Collective | When) for action in self.host.actions)

    def _describe_launches(self) -> GpuSection:
        kernels = [kernel for kernel in self.kernel_names if isinstance(kernel, GpuKernel)]
        self._asked: list[Expr] = []
        self._derived_from_data: dict[Dispatch, dict[int, Expr]] = {}
        entries = [
            KernelEntry(
                self.kernel_names[kernel],
                kernel.threads,
                kernel.shared_bytes,
                kernel.cluster,
                kernel.resident if kernel.is_persistent else 0,
                self.target.has("dependent_launch"),
                assembly=(0, 0),
            )
            for kernel in kernels
        ]
        launches = [self._describe_launch(dispatch, kernels) for dispatch in self.host.dispatches]
        return GpuSection(self.target.driver, entries, launches)

    def _place(self, tensor: Tensor, further: Expr = ZERO) -> Place:
        """A region of memory, and a byte offset within it."""
        host = self.host
        tensor = self.host.home(tensor)
        if tensor in host.growables:
            return Region.NONE, self._quantity(host.growable_address(tensor) + further)
        for word, region in _REGIONS.items():
            if tensor in host.blocks[word].offsets:
                return region, self._quantity(host.blocks[word].offsets[tensor] + further)
        return Region.ARGUMENTS + host.arguments.index(tensor), self._quantity(further)

    def _quantity(self, value: Expr) -> Quantity:
        self._asked.append(value)
        return super()._quantity(value)

    def _describe_launch(self, dispatch: Dispatch, kernels: Sequence[Kernel]) -> LaunchEntry:
        kernel = dispatch.kernel
        tensors = dispatch.tensors
        assert isinstance(kernel, GpuKernel)
        self._asked.clear()
        arguments = [
            self._place(tensors[p]) if p.dtype is POINTER else (Region.NONE, self._quantity(p))
            for p in kernel.parameters
        ]
        maps = [
            TensorMapEntry(
                self._place(tensors[each.pointer], each.offset * each.dtype.bytes),
                each.dtype.bytes,
                [self._quantity(dimension.extent) for dimension in each.dimensions],
                [self._quantity(dimension.stride * each.dtype.bytes) for dimension in each.dimensions[1:]],
                each.box,
                each.is_swizzled,
            )
            for each in kernel.tensor_maps.values()
        ]
        blocks = self._quantity(kernel.tasks)
        self._derived_from_data[dispatch] = self.host.derived_from_data(self._asked)
        arguments.append((Region.ZEROS, 0))
        if kernel.takes_first_block:
            arguments.append((Region.NONE, 0))
        return LaunchEntry(kernels.index(kernel), blocks, arguments, maps, kernel.takes_first_block)

    def finish(self) -> Archive:
        assert self.manifest.gpu is not None
        code = bytearray()

        def added(part: bytes) -> tuple[int, int]:
            code.extend(part)
            return len(code) - len(part), len(code)

        for kernel, (assembly, *binaries) in zip(self.manifest.gpu.kernels, self._compiled().values(), strict=True):
            kernel.assembly = added(assembly)
            kernel.binary = added(*binaries) if binaries else None
        image = link([(self._host(), {})], {})
        sections = np.frombuffer(image.code, np.uint8), allocate(0), allocate(0), np.frombuffer(code, np.uint8)
        return Archive(replace(self.manifest, entries=image.symbols), *sections)


class _Run(RunWriter):
    def __init__(self, host: HostProgram, derived_from_data: Mapping[Dispatch, Mapping[int, Expr]]) -> None:
        super().__init__(host)
        self._derived_from_data = derived_from_data

    def launch(self, code: Builder, dispatch: Dispatch) -> None:
        for number, value in self._derived_from_data[dispatch].items():
            self.host.reply(code, number, value)
        request(code, Request.LAUNCH, self.numbers[dispatch])

    def read(self, code: Builder, value: Expr) -> Expr:
        """`passes.check_result` has left only reads of single i64s."""
        reads = find(value, "element")
        fetched = {read: request(code, Request.FETCH, self.host.pointer(read.tensor)).to(I64) for read in reads}
        return self.host.evaluate(code, substitute(value, fetched))
