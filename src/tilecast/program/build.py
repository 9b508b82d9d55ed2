"""Compiling dispatches and their host program, and describing them in a manifest."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from tilecast.codegen.llvm.cpu import machine, to_llvm
from tilecast.codegen.llvm.objects import cached_object
from tilecast.ir.expr import Expr, index
from tilecast.ir.graph import Tensor
from tilecast.ir.kernel import Function
from tilecast.kernels.base import Kernel
from tilecast.program.dispatches import Routine
from tilecast.program.host import HostProgram
from tilecast.program.memory import Block
from tilecast.program.traffic import bytes_moved
from tilecast.runtime.abi import Call
from tilecast.runtime.archive import Archive
from tilecast.runtime.signature import Quantity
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

    @abstractmethod
    def _describe_target(self) -> dict[str, Any]: ...

    def _compiled(self) -> dict[str, list[bytes]]:
        compiled = {}
        for name, wait in self._kernels.items():
            compiled[name] = wait()
            self._on_kernel()
        return compiled

    def _quantity(self, value: Expr) -> Quantity:
        if value.op == "const":
            return int(value.value)
        return {"answer": self.host.derive(value), "formula": str(value)}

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

    def _describe(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> dict[str, Any]:
        host = self.host
        manifest = {
            **self._describe_target(),
            "architecture": self.cpu.architecture.name,
            "sizes": [
                {"name": size.attr[0], "least": size.low, "greatest": None if math.isinf(size.high) else size.high}
                for size in host.sizes
            ],
            "inputs": [{"dtype": x.dtype.name, "shape": list(map(self._dimension, x.shape))} for x in inputs],
            "outputs": [
                {"dtype": y.dtype.name, "shape": list(map(self._quantity, y.shape))}
                | ({"cell": host.growables[y]} if y in host.growables else {})
                for y in outputs
            ],
            "verdict_words": 0,
            "locals": host.local_count,
            "cells": len(set(host.growables.values())),
            "uses_state": any(
                x in host.blocks[Call.STATE].offsets for x in (*self.routine.operands, *host.homes.values())
            ),
            "collectives": [step.description for step in host.collectives],
            "workspace": self._quantity(host.arena.size),
            "requirements": [requirement.message for requirement in host.requirements],
            "dispatches": [
                {
                    "name": dispatch.name,
                    "kernel": self.kernel_names[dispatch.kernel],
                    "schedule": vars(dispatch.kernel.schedule),
                    "reasons": [*dispatch.kernel.explanation, *dispatch.declined],
                    "sources": [vars(location) for location in dispatch.locations],
                    "flops": self._quantity(dispatch.flops),
                    "bytes": self._quantity(bytes_moved(dispatch)),
                }
                for dispatch in host.dispatches
            ],
        }
        return manifest | {"answers": host.derived_count}
