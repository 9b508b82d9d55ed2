"""Calling a module's native code, in terms of addresses and sizes."""

import ctypes
from collections.abc import Sequence
from typing import Any

from tilecast.errors import DeviceError, InputError
from tilecast.runtime import abi
from tilecast.runtime.archive import Archive
from tilecast.runtime.machine import address_of, allocate, cpu_features, map_code, require_supported_host
from tilecast.runtime.pool import shared_pool

_Entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)
_ARGUMENTS, _TRACE = int(abi.Call.ARGUMENTS), int(abi.Call.TRACE)


class _Context:
    """What one call needs for itself, so that calls can overlap."""

    def __init__(self, words: int) -> None:
        self.record: Any = (ctypes.c_int64 * words)()
        self.address = ctypes.addressof(self.record)
        self.scratch = allocate(abi.SCRATCH_BYTES)
        self.record[abi.Call.SCRATCH] = address_of(self.scratch)
        self.reserve(0)

    def reserve(self, size: int) -> None:
        self.workspace, self.workspace_bytes = allocate(size), size
        self.record[abi.Call.WORKSPACE] = address_of(self.workspace)


class HostCode:
    """A module's `plan`. For a GPU, that is all the code that runs on the host."""

    def __init__(self, archive: Archive) -> None:
        manifest = archive.manifest
        require_supported_host()
        if missing := [feature for feature in manifest["features"] if feature not in cpu_features()]:
            raise DeviceError(
                f"the module was compiled for {manifest['target']}, and this CPU lacks {', '.join(missing)}"
            )
        self._archive, self._code = archive, map_code(archive.code)
        self._plan = self._entry("plan")
        self._sizes_at = (
            _ARGUMENTS + len(manifest["inputs"]) + len(manifest["outputs"]) + bool(manifest.get("verdict_words"))
        )
        self._answers_at = self._sizes_at + len(manifest["sizes"])

    def _entry(self, name: str) -> Any:
        return _Entry(address_of(self._code) + self._archive.manifest["entries"][name])

    def _new_context(self) -> _Context:
        return _Context(self._answers_at + self._archive.manifest["answers"])

    def _failure(self, status: int, context: _Context) -> InputError:
        message: str = self._archive.manifest["requirements"][status - 1]
        return InputError(message.format(*context.record[self._answers_at :]))

    def plan(self, sizes: Sequence[int]) -> list[int]:
        """Check the dynamic sizes, and return the quantities that follow from them."""
        context = self._new_context()
        context.record[self._sizes_at : self._answers_at] = sizes
        if status := self._plan(context.address):
            raise self._failure(status, context)
        answers: list[int] = context.record[self._answers_at :]
        return answers


class Executable(HostCode):
    def __init__(self, archive: Archive, threads: int) -> None:
        super().__init__(archive)
        self._run, self._threads = self._entry("run"), threads
        self._pool = shared_pool(archive.pool, archive.manifest["pool_entries"])
        self._idle: list[_Context] = []

    def _new_context(self) -> _Context:
        context = super()._new_context()
        context.record[abi.Call.LAUNCH], context.record[abi.Call.POOL] = self._pool.launch, self._pool.address
        context.record[abi.Call.THREADS] = self._threads
        context.record[abi.Call.WEIGHTS] = address_of(self._archive.weights)
        return context

    def run(self, arguments: Sequence[int], workspace_bytes: int, trace: int = 0) -> None:
        """`arguments` are the addresses of the inputs and outputs, then sizes that `plan` has accepted."""
        try:
            context = self._idle.pop()
        except IndexError:
            context = self._new_context()
        try:
            if context.workspace_bytes < workspace_bytes:
                context.reserve(workspace_bytes)
            if self._pool.threads < self._threads:
                self._pool.grow(self._threads)
            context.record[_ARGUMENTS : self._answers_at] = arguments
            context.record[_TRACE] = trace
            if status := self._run(context.address):
                raise self._failure(status, context)
        finally:
            self._idle.append(context)
