"""Refusing memory that the machine lacks.

Linux grants more than it has, and kills the process that touches it. So before a large allocation that will be
touched, this asks how much is left, in the machine and in the process's container.
"""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tilecast.errors import DeviceError
from tilecast.runtime import cgroups

SMALLEST_CHECKED = 2**27  # Bytes. Touching as many takes a hundred times longer than asking.
MEMINFO = Path("/proc/meminfo")


def _total(path: Path, *names: str) -> int:
    figures = dict(re.findall(r"^(\w+):? +(\d+)", path.read_text(), re.MULTILINE))
    return sum(int(figures[name]) for name in names)


def available_bytes() -> float:
    """Cached files count as free."""
    left = [math.inf]
    with suppress(OSError, KeyError):
        left.append(1024 * _total(MEMINFO, "MemAvailable", "SwapFree"))
    for group in cgroups.folders():
        with suppress(OSError, KeyError, ValueError):  # Without a limit, the file says "max".
            limit, used = (int((group / f"memory.{name}").read_text()) for name in ("max", "current"))
            left.append(limit - used + _total(group / "memory.stat", "active_file", "inactive_file"))
    return min(left)


def require_memory(size: int) -> None:
    if size >= SMALLEST_CHECKED and size > (available := available_bytes()):
        raise DeviceError(f"out of memory: {size:,} bytes are needed, and {available:,} are available")


def exhaustion(error: Exception) -> DeviceError:
    return DeviceError(f"out of memory: {error}".removesuffix(": "))


@contextmanager
def refusing_exhaustion() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise exhaustion(error) from None
