"""Compiling dispatches and their host program, and linking them into an archive."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tilecast.host.dispatches import Dispatch
from tilecast.host.memory import Block, plan_arena
from tilecast.host.pool import pool_functions
from tilecast.host.program import HostProgram
from tilecast.ir import index
from tilecast.ir.expr import Expr
from tilecast.ir.graph import Requirement, Tensor
from tilecast.ir.kernel import ZEROS, ZEROS_BYTES
from tilecast.kernels.base import Kernel
from tilecast.llvm.cache import cached_object
from tilecast.llvm.functions import to_llvm
from tilecast.llvm.linker import link
from tilecast.runtime.archive import Archive
from tilecast.runtime.machine import Bytes
from tilecast.runtime.signature import Quantity
from tilecast.targets.cpu import CPUS, Cpu

_OLDEST_CPU = CPUS["x86-64-v2"]  # The pool serves every module in the process, whatever its target.


def kernel_llvm(kernel: Kernel, name: str) -> str:
    return to_llvm([kernel.function(name)], kernel.cpu)


class Build:
    """Creating one starts its compilation in the background; `finish` waits for it."""

    def __init__(
        self,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        dispatches: Sequence[Dispatch],
        requirements: Sequence[Requirement],
        weights: Block,
        cpu: Cpu,
        on_kernel: Callable[[], None],
    ) -> None:
        self.kernel_names: dict[Kernel, str] = {}
        self._kernels: list[tuple[Callable[[], bytes], str]] = []
        for dispatch in dispatches:
            if (kernel := dispatch.kernel) not in self.kernel_names:
                self.kernel_names[kernel] = dispatch.name
                self._kernels.append((cached_object(kernel.key, partial(kernel_llvm, kernel, "kernel")), dispatch.name))
                on_kernel()
        self._on_kernel = on_kernel
        sizes = list(dict.fromkeys(size for x in inputs for extent in x.shape for size in extent.free))
        arena = plan_arena(dispatches, set(outputs), [x for requirement in requirements for x in requirement.operands])
        self.host = HostProgram([*inputs, *outputs], sizes, dispatches, requirements, weights, arena)
        self.manifest = self._describe(inputs, outputs, cpu)
        self.host_llvm = to_llvm(self.host.functions(self.kernel_names), cpu)
        self._host = cached_object(self.host_llvm, lambda: self.host_llvm)
        self._pool = cached_object("pool", lambda: to_llvm(pool_functions(), _OLDEST_CPU))

    def _quantity(self, value: Expr) -> Quantity:
        if value.op == "const":
            return int(value.value)
        return {"answer": self.host.answer(value), "formula": str(value)}

    def _dimension(self, extent: Expr) -> Quantity:
        if extent.op == "const":
            return int(extent.value)
        (size,) = extent.free
        terms = index.terms(extent)
        return {
            "size": self.host.sizes.index(size),
            "scale": terms[size,],
            "offset": terms.get((), 0),
            "formula": str(extent),
        }

    def _describe(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], cpu: Cpu) -> dict[str, Any]:
        host = self.host
        manifest = {
            "target": cpu.name,
            "features": cpu.features,
            "sizes": [
                {"name": size.attr[0], "least": size.low, "greatest": None if math.isinf(size.high) else size.high}
                for size in host.sizes
            ],
            "inputs": [{"dtype": x.dtype.name, "shape": list(map(self._dimension, x.shape))} for x in inputs],
            "outputs": [{"dtype": y.dtype.name, "shape": list(map(self._quantity, y.shape))} for y in outputs],
            "workspace": self._quantity(host.arena.size),
            "requirements": [requirement.message for requirement in host.requirements],
            "dispatches": [
                {
                    "name": dispatch.name,
                    "kernel": self.kernel_names[dispatch.kernel],
                    "schedule": vars(dispatch.kernel.schedule),
                    "reasons": dispatch.kernel.explanation,
                    "sources": [vars(location) for location in dispatch.locations],
                    "flops": self._quantity(dispatch.flops),
                }
                for dispatch in host.dispatches
            ],
        }
        return manifest | {"answers": host.answer_count}

    def finish(self, weights: Bytes) -> Archive:
        objects: list[tuple[bytes, dict[str, str]]] = []
        for wait, name in self._kernels:
            objects.append((wait(), {"kernel": name}))
            self._on_kernel()
        image = link([*objects, (self._host(), {})], {ZEROS.attr: bytes(ZEROS_BYTES)})
        pool = link([(self._pool(), {})], {})
        manifest = self.manifest | {"entries": image.symbols, "pool_entries": pool.symbols}
        return Archive(manifest, np.frombuffer(image.code, np.uint8), np.frombuffer(pool.code, np.uint8), weights)
