"""The operating system. Each host is a module here with the functions of `System`, and a row of `_HOSTS`."""

import platform
import sys
from collections.abc import Mapping
from importlib import import_module
from mmap import mmap
from typing import Protocol, cast

from tilecast.errors import DeviceError
from tilecast.runtime.abi import Pool

HOST_ARCHITECTURE = platform.machine()
_HOSTS = {("linux", "x86_64"): "linux", ("linux", "aarch64"): "linux"}


class System(Protocol):
    def announced_features(self, architecture: str) -> frozenset[str]:
        """The CPU's, in LLVM's spelling. On x86, only those that NumPy does not find."""

    def cpu_identity(self) -> str:
        """Text that is the same on all machines with this model of CPU, and differs on others."""

    def usable_cores(self) -> float:
        """Those that the process may run on, within any quota."""

    def available_bytes(self) -> float:
        """What the process could still touch without being killed."""

    def map_pages(self, size: int) -> mmap:
        """Zeroed, and private to the process. Raises OSError or OverflowError if there is no room."""

    def advise(self, address: int, size: int, wants_huge_pages: bool) -> None: ...

    def make_executable(self, address: int, size: int) -> None:
        """Raises OSError if the system forbids it."""

    def pool_services(self) -> Mapping[Pool, int]:
        """The words of the pool's record through which generated code yields, sleeps, wakes and reads the clock."""

    def start_worker(self, function: int, worker: int, semaphore: int) -> None:
        """Make a semaphore at that address, and call `function(worker)` on a new thread if one can be had."""


if (_name := _HOSTS.get((sys.platform, HOST_ARCHITECTURE))) is None:
    raise DeviceError(f"Tilecast runs on x86-64 and AArch64 Linux, but this is {HOST_ARCHITECTURE} {platform.system()}")
system = cast(System, import_module(f"{__name__}.{_name}"))
