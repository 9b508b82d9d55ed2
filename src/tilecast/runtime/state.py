"""The tensors that a module keeps from call to call. All of its functions share them."""

import os
import secrets
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tilecast.runtime.abi import UNSEEDED_STATE
from tilecast.runtime.archive import Archive
from tilecast.runtime.arrays import Array
from tilecast.runtime.machine import address_of, allocate
from tilecast.runtime.manifest import StateTensor
from tilecast.support import dtypes

_all: weakref.WeakSet["StateMemory"] = weakref.WeakSet()


class StateMemory:
    """`write` and `read` copy an array to and from an offset in the memory, wherever that is."""

    def __init__(self, archive: Archive, write: Callable[[int, Array], Any], read: Callable[[Array, int], Any]) -> None:
        self._entries = archive.manifest.state
        self._weights = archive.weights
        self._write = write
        self._read = read
        self.lock = threading.Lock()  # Calls that use the state take turns.
        self._key = secrets.randbits(64)
        self.is_seeded = False
        _all.add(self)

    def _zeros(self, entry: StateTensor) -> Array:
        return np.zeros(entry.shape, dtypes.BY_NAME[entry.dtype].numpy)

    def reset(self, is_zeroed: bool = False) -> None:
        with self.lock:
            for entry in self._entries:
                zeros = self._zeros(entry)
                if entry.initial is not None:
                    self._write(entry.offset, self._weights[entry.initial :][: zeros.nbytes])
                elif not is_zeroed:
                    self._write(entry.offset, zeros)
            self._start_random_numbers()

    def seed(self, key: int | None) -> None:
        """With None, the key is one that no other module has."""
        with self.lock:
            self.is_seeded = key is not None
            self._key = secrets.randbits(64) if key is None else key % 2**64
            self._start_random_numbers()

    def _start_random_numbers(self) -> None:
        """Each function that draws has a state of its own, which the high word of the counter sets apart."""
        for position, entry in enumerate(self._entries):
            if entry.name == UNSEEDED_STATE:
                self._write(entry.offset, np.array([self._key, 0, position], np.uint64))

    def snapshot(self) -> dict[str, Any]:
        """All that `restore` needs to make another memory of the same module equal to this one."""
        return {"arrays": self._arrays(), "key": self._key if self.is_seeded else None}

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        """Unless they were seeded, the copy draws random numbers of its own."""
        self.seed(snapshot["key"])
        with self.lock:
            for entry, array in zip(self._entries, snapshot["arrays"], strict=True):
                if self.is_seeded or entry.name != UNSEEDED_STATE:
                    self._write(entry.offset, array)

    def copies(self) -> dict[str, Array]:
        return {entry.name: array for entry, array in zip(self._entries, self._arrays(), strict=True)}

    def _arrays(self) -> list[Array]:
        arrays = list(map(self._zeros, self._entries))
        with self.lock:
            for entry, array in zip(self._entries, arrays, strict=True):
                self._read(array, entry.offset)
        return arrays


class HostState(StateMemory):
    def __init__(self, archive: Archive) -> None:
        memory = allocate(archive.manifest.state_bytes, is_sparse=True)  # A cache fills little by little.
        super().__init__(
            archive,
            lambda offset, array: np.copyto(np.ndarray(array.shape, array.dtype, memory, offset), array),
            lambda array, offset: np.copyto(array, np.ndarray(array.shape, array.dtype, memory, offset)),
        )
        self.address = address_of(memory)
        self.reset(is_zeroed=True)


def _after_fork() -> None:
    for memory in _all:
        memory.lock = threading.Lock()
        if isinstance(memory, HostState) and not memory.is_seeded:  # A child cannot reach its parent's GPU.
            memory.seed(None)


os.register_at_fork(after_in_child=_after_fork)
