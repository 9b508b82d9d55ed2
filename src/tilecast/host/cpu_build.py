"""A module for a CPU: the kernels and the whole host program, linked into one image, and the thread pool's code."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tilecast.host.build import Build
from tilecast.host.pool import pool_functions
from tilecast.ir.kernel import ZEROS, ZEROS_BYTES, Function
from tilecast.kernels.base import Kernel
from tilecast.llvm import workers
from tilecast.llvm.cache import cached_object
from tilecast.llvm.linker import link
from tilecast.llvm.x86 import to_llvm
from tilecast.runtime.archive import Archive
from tilecast.runtime.machine import Bytes
from tilecast.targets.cpu import OLDEST_CPU, Cpu


class CpuBuild(Build):
    target: Cpu

    def kernel_llvm(self, kernel: Kernel, name: str) -> str:
        return to_llvm([kernel.function(name)], self.target)

    def listings(self, kernel: Kernel, name: str) -> Callable[[], dict[str, bytes]]:
        assembly = workers.translate(self.kernel_llvm(kernel, name), as_assembly=True)
        return lambda: {"s": assembly.result()}

    def _start(self, kernel: Kernel, name: str) -> Callable[[], list[bytes]]:
        wait = cached_object(kernel.key, lambda: self.kernel_llvm(kernel, "kernel"))
        return lambda: [wait()]

    def _host_functions(self) -> list[Function]:
        return [self.host.plan(), *self.host.run(self.kernel_names)]

    def _describe_target(self) -> dict[str, Any]:
        return {"target": self.target.name, "features": self.target.features}

    def finish(self, weights: Bytes) -> Archive:
        # The pool serves every module in the process, whatever its target.
        pool_object = cached_object("pool", lambda: to_llvm(pool_functions(), OLDEST_CPU))
        objects = [(parts[0], {"kernel": name}) for name, parts in self._compiled().items()]
        image = link([*objects, (self._host(), {})], {ZEROS.attr: bytes(ZEROS_BYTES)})
        pool = link([(pool_object(), {})], {})
        manifest = self.manifest | {"entries": image.symbols, "pool_entries": pool.symbols}
        return Archive(manifest, np.frombuffer(image.code, np.uint8), np.frombuffer(pool.code, np.uint8), weights)
