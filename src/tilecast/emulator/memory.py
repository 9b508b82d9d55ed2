"""Global memory, and the accesses that lanes make."""

import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilecast.errors import DeviceError

Array = NDArray[Any]

POISON = 0xFF  # A NaN in every float type.
_SPACING = 40  # Each allocation has a range of 2**40 addresses, and starts in its middle.
_GRAIN = 16  # LLVM may widen an aligned read to this. What it then reads beyond the end is poison.
_MIDDLE = 2 ** (_SPACING - 1)


class Fault(Exception):
    """Something that a kernel must not do. The machine adds where it happened."""

    def __init__(self, cause: str, wave: int | None = None, lane: int = 0) -> None:
        super().__init__(cause)
        self.wave = wave
        self.lane = lane


class Access(NamedTuple):
    """One entry for each lane that takes part."""

    waves: Array
    lanes: Array
    addresses: Array

    def part(self, chosen: Array) -> "Access":
        return Access(self.waves[chosen], self.lanes[chosen], self.addresses[chosen])

    def refuse(self, is_wrong: Array, cause: str) -> None:
        if is_wrong.any():
            first = int(np.argmax(is_wrong.reshape(len(self.waves), -1).any(1)))
            raise Fault(
                cause.format(address=int(self.addresses[first])), int(self.waves[first]), int(self.lanes[first])
            )


def runs_of(memory: Array, size: int) -> Array:
    """A view in which element n is the `size` bytes from byte n on."""
    return np.ndarray(max(len(memory) - size + 1, 0), f"V{size}", memory, 0, (1,))


def as_runs(data: Array) -> Array:
    """From rows of bytes."""
    return np.ascontiguousarray(data).view(f"V{data.shape[1]}")[:, 0]


class GlobalMemory:
    def __init__(self) -> None:
        self._allocations: dict[int, tuple[Array, int]] = {}
        self._numbers = itertools.count(1)

    def allocate(self, size: int) -> int:
        number = next(self._numbers)
        try:
            self._allocations[number] = np.full(size + -size % _GRAIN, POISON, np.uint8), size
        except (MemoryError, ValueError):
            raise DeviceError(f"out of memory: {size} bytes could not be allocated") from None
        return (number << _SPACING) + _MIDDLE

    def free(self, address: int) -> None:
        del self._allocations[address >> _SPACING]

    def view(self, address: int, size: int) -> Array:
        start = address % 2**_SPACING - _MIDDLE
        return self._allocations[address >> _SPACING][0][start : start + size]

    def _parts(self, access: Access, size: int, is_read: bool) -> list[tuple[Any, Array, Array]]:
        """For each allocation that is touched: which entries touch it, its runs, and their offsets."""
        addresses = access.addresses.astype(np.int64)
        numbers = addresses >> _SPACING
        offsets = (addresses & 2**_SPACING - 1) - _MIDDLE
        is_one = not len(numbers) or (numbers == numbers[0]).all()
        parts = []
        for number in numbers[:1] if is_one else np.unique(numbers):
            chosen: Any = slice(None) if is_one else numbers == number
            memory, end = self._allocations.get(int(number), (np.empty(0, np.uint8), 0))
            own = offsets[chosen]
            last = min(end - 1, len(memory) - size) if is_read else end - size
            if own.min() < 0 or own.max() > last:
                is_outside = (own < 0) | (own > last)
                access.part(chosen).refuse(is_outside, "global memory is accessed out of bounds, at {address:#x}")
            parts.append((chosen, runs_of(memory, size), own))
        return parts

    def read(self, access: Access, size: int) -> Array:
        """A row of bytes for each entry."""
        data = np.empty(len(access.addresses), f"V{size}")
        for chosen, runs, offsets in self._parts(access, size, True):
            data[chosen] = runs[offsets]
        return data.view(np.uint8).reshape(-1, size)

    def write(self, access: Access, data: Array) -> None:
        for chosen, runs, offsets in self._parts(access, data.shape[1], False):
            runs[offsets] = as_runs(data)[chosen]
