"""This machine: its CPU, its cores, and memory from the operating system."""

import ctypes
import math
import os
import sys
from functools import cache
from typing import Any

import numpy as np
from numpy._core._multiarray_umath import __cpu_features__
from numpy.typing import NDArray

from tilecast.errors import DeviceError, InputError
from tilecast.runtime.abi import MOST_THREADS
from tilecast.runtime.manifest import Manifest
from tilecast.runtime.system import HOST_ARCHITECTURE, system

HUGE_PAGE = 2 * 2**20
Bytes = NDArray[np.uint8]

_LLVM_SPELLINGS = {"SSE42": "sse4.2", "FMA3": "fma"}


@cache
def cpu_features() -> frozenset[str]:
    """What both the CPU and the operating system support, in LLVM's spelling. On x86, NumPy has asked for most."""
    found = (name for name, present in __cpu_features__.items() if present and HOST_ARCHITECTURE == "x86_64")
    return system.announced_features(HOST_ARCHITECTURE).union(_LLVM_SPELLINGS.get(x, x.lower()) for x in found)


def require_runnable(manifest: Manifest) -> None:
    """Refuse a module whose code this CPU cannot run."""
    if (architecture := manifest.architecture) != HOST_ARCHITECTURE:
        raise DeviceError(f"the module has code for {architecture} CPUs, but this one is {HOST_ARCHITECTURE}")
    if missing := [feature for feature in manifest.features if feature not in cpu_features()]:
        raise DeviceError(f"the module was compiled for {manifest.target}, and this CPU lacks {', '.join(missing)}")


def available_cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    return math.ceil(system.usable_cores())


def _requested_threads() -> int:
    """What the process has asked its other libraries to keep to. Torch's setting starts as OpenMP's."""
    if (torch := sys.modules.get("torch")) is not None:
        return int(torch.get_num_threads())
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(outermost) if outermost.isdecimal() and int(outermost) else MOST_THREADS


def checked_threads(threads: int | None) -> int:
    if threads is None:
        return min(available_cores(), _requested_threads(), MOST_THREADS)
    if not isinstance(threads, int) or not 1 <= threads <= MOST_THREADS:
        raise InputError(f"threads must be a whole number from 1 to {MOST_THREADS}, but is {threads!r}")
    return threads


# NumPy's C interface fixes that an array's first field points to its data. To ask for that takes ten times as long.
_MEMORY = (ctypes.c_int64 * 2**54).from_address(object.__basicsize__)


def address_of(array: NDArray[Any]) -> int:
    address: int = _MEMORY[id(array) >> 3]
    return address


def bytes_at(address: int, size: int) -> Bytes:
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


def allocate(size: int, is_sparse: bool = False) -> Bytes:
    """Zeroed, page-aligned memory. Pages cost nothing until they are touched, and are huge unless use is sparse."""
    slack = HUGE_PAGE if size > HUGE_PAGE else 1
    try:
        mapping = system.map_pages(size + slack)
    except (OSError, OverflowError):
        raise DeviceError(f"out of memory: {size} bytes could not be allocated") from None
    memory = np.frombuffer(mapping, np.uint8)
    start = -address_of(memory) % slack
    if size > HUGE_PAGE:
        system.advise(address_of(memory), len(memory), wants_huge_pages=not is_sparse)
    return memory[start : start + size]


def map_code(code: Bytes) -> Bytes:
    """An executable copy of `code`."""
    memory = allocate(len(code))
    memory[:] = code
    try:
        system.make_executable(address_of(memory), len(code))
    except OSError as error:
        raise DeviceError(f"this system does not let generated code run: {error.strerror}") from None
    memory.flags.writeable = False
    return memory
