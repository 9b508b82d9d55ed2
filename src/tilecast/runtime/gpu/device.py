"""What the runtime needs of a GPU. Streams, and addresses in the device's memory, are plain numbers."""

import ctypes
import struct
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilecast.runtime.arrays import Array
from tilecast.support.launch import TensorMap


@dataclass(frozen=True, eq=False)
class KernelCode:
    name: str
    threads: int
    shared_bytes: int
    cluster: int
    blocks_of_a_unit: int  # If not 0, blocks loop over their tasks, and no more than this many need run on a unit.
    is_dependent_launch: bool  # Whether it may be launched while the kernel before it still runs.
    assembly: bytes
    binary: bytes = b""


def most_blocks(driver: str, threads: int) -> int:
    """Of one launch. CUDA counts a grid's blocks in 31 bits, and HSA counts its threads in 32."""
    return 2**31 - 1 if driver == "cuda" else (2**32 - 1) // threads


class Launch(NamedTuple):
    code: KernelCode
    loaded: Any  # What the device made of the code.
    blocks: int
    words: Sequence[int]  # The parameters: 64-bit words, and then tensor maps.
    maps: Sequence[TensorMap]


class Measurement(NamedTuple):
    seconds: float
    bank_conflicts: int | None = None  # The cycles that they cost, where the device can tell.
    turns: int = 1


class Owned:
    """Something of a driver's, which is given back when this is dropped."""

    def __init__(self, handle: Any, release: Callable[[Any], object]) -> None:
        self.handle = handle
        weakref.finalize(self, release, handle).atexit = False  # At exit the driver may be gone, and frees it all.


class Parameters:
    """A kernel's parameters as drivers take them: `address` is that of an array of pointers to them."""

    def __init__(self, words: Sequence[int], blobs: Sequence[bytes] = ()) -> None:
        parts = [*(struct.pack("<q", word) for word in words), *blobs]
        self._values = [ctypes.create_string_buffer(part, len(part)) for part in parts]
        self._pointers = (ctypes.c_void_p * len(parts))(*map(ctypes.addressof, self._values))
        self.address = ctypes.addressof(self._pointers)


class Replay:
    """Launches that are run again and again, with some of them changed in between."""

    def __init__(self, device: "Device", launches: list[Launch]) -> None:
        self.device = device
        self.launches = launches

    def update(self, changed: Iterable[tuple[int, Launch]]) -> None:
        for number, launch in changed:
            self.launches[number] = launch

    def run(self, stream: int) -> None:
        for launch in self.launches:
            self.device.launch(launch, stream)


class Device(ABC):
    name: str
    chip: str
    units: int
    number: int | None = None  # As PyTorch counts devices.

    def can_run(self, chip: str) -> bool:
        return chip == self.chip

    def current(self) -> AbstractContextManager[Any]:
        """All other methods are called within this."""
        return nullcontext()

    def replay(self, launches: list[Launch]) -> Replay:
        return Replay(self, launches)

    def is_capturing(self, stream: int) -> bool:
        """Whether the caller is recording the stream's work, which then does not run yet."""
        return False

    @abstractmethod
    def allocate(self, size: int) -> Owned:
        """The handle is the address."""

    @abstractmethod
    def allocate_mapped(self, size: int) -> tuple[Owned, Array]:
        """The host's memory, which kernels can write too."""

    @abstractmethod
    def upload(self, address: int, array: Array, stream: int) -> None: ...

    @abstractmethod
    def download(self, array: Array, address: int, stream: int) -> None: ...

    @abstractmethod
    def load(self, code: KernelCode) -> Any: ...

    @abstractmethod
    def launch(self, launch: Launch, stream: int) -> None: ...

    @abstractmethod
    def synchronize(self, stream: int) -> None: ...

    @abstractmethod
    def is_idle(self, stream: int) -> bool: ...

    @abstractmethod
    def measure(self, launch: Launch, stream: int) -> Measurement:
        """Run it, perhaps several times."""
