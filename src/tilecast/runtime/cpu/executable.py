"""Calling a function's native code, in terms of addresses and sizes."""

import ctypes
import math
import os
import struct
import threading
from collections.abc import Sequence
from functools import partial

from tilecast.runtime import abi, collectives
from tilecast.runtime.abi import FAILED, Call, Request
from tilecast.runtime.archive import Archive
from tilecast.runtime.arrays import Array
from tilecast.runtime.context import Context
from tilecast.runtime.cpu.pool import shared_pool
from tilecast.runtime.host_code import HostCode
from tilecast.runtime.machine import address_of, allocate
from tilecast.runtime.manifest import Manifest
from tilecast.runtime.memory import require_memory

_ARGUMENTS = int(Call.ARGUMENTS)
_TRACE = int(Call.TRACE)
_POLLS = int(Call.POLLS)
_main_thread = threading.main_thread().ident  # Only it gets Ctrl-C. Asking at each call would take 0.1 us.


def _after_fork() -> None:
    global _main_thread
    _main_thread = threading.get_ident()


os.register_at_fork(after_in_child=_after_fork)


def _allocated(size: int) -> tuple[object, int]:
    require_memory(size)
    memory = allocate(size)
    return memory, address_of(memory)


def _copy_from(array: Array, address: int) -> None:
    ctypes.memmove(address_of(array), address, array.nbytes)


class _CpuContext(Context):
    def __init__(self, manifest: Manifest) -> None:
        super().__init__(manifest, _allocated, {Request.COLLECTIVE: partial(collectives.on_host, manifest.collectives)})
        self._scratch, self.words[Call.SCRATCH] = _allocated(abi.SCRATCH_BYTES)
        self.workspace_bytes = -math.inf

    def reserve_workspace(self, size: int) -> None:
        self._workspace: object = None  # So that the old one counts as free.
        self.workspace_bytes = -math.inf
        self._workspace, self.words[Call.WORKSPACE] = _allocated(size)
        self.workspace_bytes = size


class Executable(HostCode):
    def __init__(self, archive: Archive, threads: int, state: int = 0) -> None:
        super().__init__(archive)
        self._run = self.entries["run"]
        self._threads = threads
        self._weights = archive.weights
        self._pool = shared_pool(archive.pool, archive.manifest.pool_entries)
        self._header = {
            Call.LAUNCH: self._pool.launch,
            Call.POOL: self._pool.address,
            Call.THREADS: threads,
            Call.WEIGHTS: address_of(archive.weights),
            Call.STATE: state,
        }
        count = len(self.manifest.inputs) + len(self.manifest.outputs) + len(self.manifest.sizes)
        self._pack_arguments = struct.Struct(f"{count}q").pack_into
        self._idle: list[_CpuContext] = []

    def run(self, arguments: Sequence[int], workspace_bytes: int, trace: int = 0) -> dict[int, Array] | None:
        """`arguments` are the addresses of the inputs and outputs, then sizes that `plan` has accepted."""
        try:
            context = self._idle.pop()
        except IndexError:
            context = _CpuContext(self.manifest)
            for word, value in self._header.items():
                context.words[word] = value
        status = 0
        try:
            if context.workspace_bytes < workspace_bytes:
                context.reserve_workspace(workspace_bytes)
            if self._pool.threads < self._threads:
                self._pool.grow(self._threads)
            words = context.words
            self._pack_arguments(words, 8 * _ARGUMENTS, *arguments)
            words[_TRACE] = trace
            words[_POLLS] = threading.get_ident() == _main_thread
            if self._sized_by_data:  # Their shapes need the derived sizes of both entries.
                self.entries["plan"](context.address)
            if status := self._run(context.address):
                raise context.failure(status)
            return self.results_sized_by_data(context, _copy_from) if self._sized_by_data else None
        finally:
            if status != FAILED:  # A loop that was stopped, or that ran out of memory, may have taken much of it.
                self._idle.append(context)
