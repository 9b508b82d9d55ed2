"""Linux, through its C library. `System` says what each function is for."""

import ctypes
import math
import mmap
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from tilecast.runtime.abi import AMX, Pool
from tilecast.runtime.system import cgroups

MEMINFO = Path("/proc/meminfo")
CPUINFO = Path("/proc/cpuinfo")
_CPU_MODEL = re.compile(r"^(?:vendor_id|cpu family|model|stepping|CPU implementer|CPU part)\s*:.*", re.MULTILINE)
# Where Linux announces a feature: the entry of `getauxval`, and the bit, as in its asm/hwcap.h.
_HWCAP = 16
_HWCAP2 = 26
ANNOUNCED_FEATURES = {
    "aarch64": {"neon": (_HWCAP, 1), "dotprod": (_HWCAP, 20), "i8mm": (_HWCAP2, 13), "bf16": (_HWCAP2, 14)},
    "riscv64": {"v": (_HWCAP, 21)},
}
_X86_FLAGS = {"avxvnni": "avx_vnni"} | {name: name.replace("-", "_") for name in AMX}  # NumPy does not ask for these.
# A process that uses AMX without this system call is killed: arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA).
TILE_REQUEST = 158, 0x1023, 18
POOL_FUNCTIONS = {Pool.YIELD: "sched_yield", Pool.WAIT: "sem_wait", Pool.WAKE: "sem_post"}


@cache
def libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def announced_features(architecture: str) -> frozenset[str]:
    if (announced := ANNOUNCED_FEATURES.get(architecture)) is None:
        listed = frozenset(name for name, flag in _X86_FLAGS.items() if re.search(rf" {flag}\b", _cpu_description()))
        is_refused = not listed.isdisjoint(AMX) and libc().syscall(*map(ctypes.c_long, TILE_REQUEST))
        return listed.difference(AMX) if is_refused else listed
    return frozenset(name for name, (entry, bit) in announced.items() if libc().getauxval(entry) >> bit & 1)


@cache
def _cpu_description() -> str:
    with suppress(OSError):
        return CPUINFO.read_text()
    return ""


@cache
def cpu_identity() -> str:
    return " ".join(sorted(set(_CPU_MODEL.findall(_cpu_description()))))


def usable_cores() -> float:
    return min(len(os.sched_getaffinity(0)), cgroups.cpu_quota())


def _total(path: Path, *names: str) -> int:
    figures = dict(re.findall(r"^(\w+):? +(\d+)", path.read_text(), re.MULTILINE))
    return sum(int(figures[name]) for name in names)


def available_bytes() -> float:
    """In the machine, and in the process's container. Cached files count as free."""
    left = [math.inf]
    with suppress(OSError, KeyError):
        left.append(1024 * _total(MEMINFO, "MemAvailable", "SwapFree"))
    for group in cgroups.folders():
        with suppress(OSError, KeyError, ValueError):  # Without a limit, the file says "max".
            limit, used = (int((group / f"memory.{name}").read_text()) for name in ("max", "current"))
            left.append(limit - used + _total(group / "memory.stat", "active_file", "inactive_file"))
    return min(left)


def map_pages(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE)


def advise(address: int, size: int, wants_huge_pages: bool) -> None:
    advice = mmap.MADV_HUGEPAGE if wants_huge_pages else mmap.MADV_NOHUGEPAGE
    libc().madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), advice)


def make_executable(address: int, size: int) -> None:
    """On Arm, Linux updates the instruction cache as a page first becomes executable."""
    if libc().mprotect(ctypes.c_void_p(address), ctypes.c_size_t(size), mmap.PROT_READ | mmap.PROT_EXEC):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def pool_services() -> Mapping[Pool, int]:
    names = POOL_FUNCTIONS | {Pool.SYSCALL: "syscall", Pool.READ_CLOCK: "clock_gettime"}
    addresses = {word: ctypes.cast(getattr(libc(), name), ctypes.c_void_p).value or 0 for word, name in names.items()}
    return addresses | {Pool.CLOCK: time.CLOCK_MONOTONIC}


def start_worker(function: int, worker: int, semaphore: int) -> None:
    libc().sem_init(ctypes.c_void_p(semaphore), 0, 0)
    libc().pthread_create(ctypes.byref(ctypes.c_void_p()), None, ctypes.c_void_p(function), ctypes.c_void_p(worker))
