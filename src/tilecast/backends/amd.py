"""AMD's GPUs: a kernel is a code object for the driver, beside its assembly for people and for the emulator."""

from collections.abc import Callable
from functools import cache, partial

from tilecast.backends.gpu import gpu_backend
from tilecast.codegen.link.code_object import link_code_object
from tilecast.codegen.llvm import amdgpu
from tilecast.codegen.llvm.objects import cached_object
from tilecast.kernels.base import Kernel
from tilecast.program.gpu_build import GpuBuild


class AmdBuild(GpuBuild):
    printer = amdgpu.AmdgpuEmitter
    suffixes = ("s", "hsaco")

    def _start(self, kernel: Kernel, name: str) -> Callable[[], list[bytes]]:
        key = f"{name} {kernel.key}"
        text = cache(partial(self.kernel_llvm, kernel, name))
        assembly = cached_object(key, text, amdgpu.machine(self.target), as_assembly=True)
        binary = cached_object(key, text, amdgpu.machine(self.target))
        return lambda: [assembly(), link_code_object(binary())]


backend = partial(gpu_backend, AmdBuild)
