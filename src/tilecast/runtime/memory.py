"""Refusing memory that the machine lacks.

The system may grant more than it has, and kill the process that touches it. So before a large allocation that will be
touched, this asks how much is left.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from tilecast.errors import DeviceError
from tilecast.runtime.system import system

SMALLEST_CHECKED = 2**27  # Bytes. Touching as many takes a hundred times longer than asking.


def require_memory(size: int) -> None:
    if size >= SMALLEST_CHECKED and size > (available := system.available_bytes()):
        raise DeviceError(f"out of memory: {size:,} bytes are needed, and {available:,} are available")


def exhaustion(error: Exception) -> DeviceError:
    return DeviceError(f"out of memory: {error}".removesuffix(": "))


@contextmanager
def refusing_exhaustion() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise exhaustion(error) from None
