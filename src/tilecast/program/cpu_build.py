"""A module for a CPU: the kernels and the whole host program, linked into one image, and the thread pool's code."""

import dataclasses
import struct
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
from msgspec.structs import replace

from tilecast.codegen.link.linker import link
from tilecast.codegen.llvm import workers
from tilecast.codegen.llvm.cpu import machine, to_llvm
from tilecast.codegen.llvm.objects import cached_object
from tilecast.ir.expr import ONE, Expr
from tilecast.ir.expr.rewrite import find, substitute
from tilecast.ir.expr.scalar import load, select
from tilecast.ir.graph.tensors import Compute
from tilecast.ir.kernel import ZEROS, ZEROS_BYTES, Builder, Function, symbol
from tilecast.ir.nest import RESULT, LoopNest, as_loads, nest_of, normalized, operand_pointer
from tilecast.kernels.base import Kernel
from tilecast.kernels.cpu import match_kernel
from tilecast.kernels.cpu.base import THREADS, CpuKernel
from tilecast.kernels.cpu.loops import LoopKernel
from tilecast.program.backend import Backend, Pass
from tilecast.program.build import Build
from tilecast.program.dispatches import Dispatch
from tilecast.program.generalising import generalised
from tilecast.program.host import CALL, HostProgram
from tilecast.program.pool import pool_functions
from tilecast.program.run import WORK_BETWEEN_POLLS, RunWriter, spend
from tilecast.program.tile_check import tile_check
from tilecast.runtime.abi import AMX, Call
from tilecast.runtime.archive import Archive
from tilecast.runtime.machine import allocate
from tilecast.support.dtypes import INDEX, POINTER
from tilecast.targets.atoms import Atom
from tilecast.targets.cpu import Cpu, any_cpu

# A word in each kernel's object. Only generating the kernel tells its value, and the cache skips that.
_SCRATCH_BYTES = "scratch_bytes"


class CpuBuild(Build):
    target: Cpu

    def kernel_llvm(self, kernel: Kernel, name: str) -> str:
        assert isinstance(kernel, CpuKernel)
        function = kernel.function(name)
        return to_llvm([function], self.target, {_SCRATCH_BYTES: kernel.scratch_bytes.to_bytes(8, "little")})

    def listings(self, kernel: Kernel, name: str) -> Callable[[], dict[str, bytes]]:
        assembly = workers.translate(self.kernel_llvm(kernel, name), machine(self.cpu.architecture), as_assembly=True)
        return lambda: {"s": assembly.result()}

    def _start(self, kernel: Kernel, name: str) -> Callable[[], list[bytes]]:
        wait = cached_object(kernel.key, lambda: self.kernel_llvm(kernel, "kernel"), machine(self.cpu.architecture))
        return lambda: [wait()]

    def _host_functions(self) -> list[Function]:
        checks = [tile_check(self._tile_atoms)] if self._tile_atoms else []
        return [
            self.host.plan(),
            *_Run(self.host, self.kernel_names, self.target).functions(self.routine.outputs),
            *checks,
        ]

    @property
    def _tile_atoms(self) -> list[Atom]:
        kernels = (kernel for kernel in self.kernel_names if isinstance(kernel, CpuKernel))
        return list(dict.fromkeys(kernel.tile_atom for kernel in kernels if kernel.tile_atom))

    def finish(self) -> Archive:
        architecture = self.cpu.architecture
        # The pool serves every module in the process, whatever its target.
        pool_object = cached_object(
            "pool", lambda: to_llvm(pool_functions(), any_cpu(architecture)), machine(architecture)
        )
        kernels = self._compiled()
        objects = [(parts[0], {"kernel": name, _SCRATCH_BYTES: f"{name}.scratch"}) for name, parts in kernels.items()]
        image = link([*objects, (self._host(), {})], {ZEROS.attr: bytes(ZEROS_BYTES)})
        pool = link([(pool_object(), {})], {})
        entries = dict(image.symbols)
        scratch = [struct.unpack_from("<Q", image.code, entries.pop(f"{name}.scratch"))[0] for name in kernels]
        manifest = replace(
            self.manifest,
            features=tuple(x for x in self.target.features if self._tile_atoms or x not in AMX),
            entries=entries,
            pool_entries=pool.symbols,
            scratch_bytes=max(scratch, default=0),
        )
        return Archive(manifest, np.frombuffer(image.code, np.uint8), np.frombuffer(pool.code, np.uint8), allocate(0))


def cpu_backend(cpu: Cpu, passes: Sequence[Pass], is_lossy: bool = False) -> Backend:
    return Backend(passes, lambda nest, _: match_kernel(nest, cpu, is_lossy), partial(CpuBuild, cpu), generalises=True)


class _Run(RunWriter):
    def __init__(self, host: HostProgram, kernel_names: Mapping[Kernel, str], cpu: Cpu) -> None:
        super().__init__(host)
        self._names = kernel_names
        self._cpu = cpu
        self._reductions: dict[LoopNest, tuple[Kernel, Expr]] = {}

    def _arguments(self, code: Builder, kernel: Kernel, meanings: Mapping[Expr, Expr]) -> Expr:
        arguments = code.allocate(8 * len(kernel.parameters))
        for n, parameter in enumerate(kernel.parameters):
            code.store(arguments, n, self.host.now(meanings.get(parameter, parameter)))
        return arguments

    def launch(self, code: Builder, dispatch: Dispatch) -> None:
        host = self.host
        kernel = dispatch.kernel
        assert isinstance(kernel, CpuKernel)

        def now(value: Expr) -> Expr:
            return host.now(substitute(value, dispatch.meanings))

        pointers = {pointer: host.pointer(tensor) for pointer, tensor in dispatch.tensors.items()}
        arguments = self._arguments(code, kernel, {**dispatch.meanings, **pointers})
        tasks, threads = map(now, (kernel.tasks, select(kernel.is_worth_sharing, THREADS, 1)))
        work = symbol(self._names[kernel]), arguments, tasks, threads
        code.call(load(CALL, Call.LAUNCH, POINTER), CALL, self.numbers[dispatch], *work)
        if self.loops:
            self._count_turn(code, self.numbers[dispatch])
        if self.loops or kernel.work.high > WORK_BETWEEN_POLLS // 256:
            spend(code, now(kernel.work))

    def _count_turn(self, code: Builder, number: int) -> None:
        trace = load(CALL, Call.TRACE, POINTER)
        start, end = (
            load(trace, 4 * number + n, INDEX) * 10**9 + load(trace, 4 * number + n + 1, INDEX) for n in (0, 2)
        )
        with code.when(load(CALL, Call.TRACE, INDEX).ne(0)):
            for word, addend in enumerate((end - start, ONE), 4 * len(self.numbers) + 2 * number):
                code.store(trace, word, load(trace, word, INDEX) + addend)

    def read(self, code: Builder, value: Expr) -> Expr:
        value = substitute(value, {x: self._reduced(code, x) for x in find(value, "reduce") if x.reads_memory})
        pointers = {read.tensor: self.host.pointer(read.tensor) for read in find(value, "element")}
        return self.host.evaluate(code, as_loads(value, pointers))

    def _reduced(self, code: Builder, reduction: Expr) -> Expr:
        """A check of many indices is a kernel of one task, which like checks share."""
        tensor = Compute((), reduction, ())
        nest = dataclasses.replace(nest_of(tensor), constants=frozenset())  # There is no time left to pack them.
        nest, meanings = generalised(normalized(nest, 1))
        if nest not in self._reductions:
            kernel = LoopKernel(nest, self._cpu)
            self._reductions[nest] = kernel, self.define(kernel.function)
        shared, function = self._reductions[nest]
        result = code.allocate(8)
        meanings |= {operand_pointer(n): self.host.pointer(x) for n, x in enumerate(tensor.operands)}
        code.call(function, self._arguments(code, shared, meanings | {RESULT: result}), 0, result)
        return code.let(load(result, 0, reduction.dtype))
