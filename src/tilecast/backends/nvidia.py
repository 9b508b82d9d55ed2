"""NVIDIA's GPUs: a kernel is PTX, which the driver compiles further."""

from collections.abc import Callable
from functools import partial

from tilecast.backends.gpu import gpu_backend
from tilecast.codegen.llvm import nvptx
from tilecast.codegen.llvm.objects import cached_object
from tilecast.kernels.base import Kernel
from tilecast.program.gpu_build import GpuBuild

_ANY_NAME = "tilecast_kernel"  # PTX is cached under this name, and renamed as text.


class NvidiaBuild(GpuBuild):
    printer = nvptx.NvptxEmitter
    suffixes = ("ptx",)

    def _start(self, kernel: Kernel, name: str) -> Callable[[], list[bytes]]:
        machine = nvptx.kernel_machine(self.target)
        ptx = cached_object(kernel.key, lambda: self.kernel_llvm(kernel, _ANY_NAME), machine, as_assembly=True)
        return lambda: [nvptx.retargeted(ptx(), self.target).replace(_ANY_NAME.encode(), name.encode())]


backend = partial(gpu_backend, NvidiaBuild)
