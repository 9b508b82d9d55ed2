"""Where the elements of a tile lie: in the registers of a wave, and in shared memory.

Both are linear over the bits of their inputs. Their methods take a Python number, an `Expr` or an array alike, so
the same formula is used to generate code and to count its bank conflicts.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

Point = tuple[int, int]


def combine(bases: Sequence[Point], number: Any) -> tuple[Any, Any]:
    """The sum of the bases whose bits are set in `number`."""
    first = second = number * 0
    for bit, basis in enumerate(bases):
        is_set = number // 2**bit % 2
        first, second = first + basis[0] * is_set, second + basis[1] * is_set
    return first, second


def along(dimension: int, count: int, step: int = 1) -> tuple[Point, ...]:
    """Bases that count to a power of two along one dimension."""
    steps = (step << bit for bit in range(count.bit_length() - 1))
    return tuple((0, size) if dimension else (size, 0) for size in steps)


def repeated(count: int) -> tuple[Point, ...]:
    """Bases for lanes that all hold the same."""
    return ((0, 0),) * (count.bit_length() - 1)


@dataclass(frozen=True)
class Layout:
    """A wave's fragment. Each bit of an element's number, and of a lane's, adds a (row, column) to its place."""

    element: tuple[Point, ...]
    lane: tuple[Point, ...]

    @property
    def count(self) -> int:
        """The elements of one lane."""
        return 1 << len(self.element)

    def of_element(self, number: int) -> Point:
        return combine(self.element, number)

    def of_lane(self, number: Any) -> tuple[Any, Any]:
        return combine(self.lane, number)

    def extended(self, bases: Sequence[Point]) -> "Layout":
        return replace(self, element=(*self.element, *bases))


@dataclass(frozen=True)
class XorSwizzle:
    """Within each row, the number of a group of `access_width` elements is XORed with the row's phase."""

    row_width: int
    access_width: int
    row_stride: int = 0  # By default, the row's width.
    per_phase: int = 1

    def apply(self, offset: Any) -> Any:
        groups = self.row_width // self.access_width
        phase = offset // ((self.row_stride or self.row_width) * self.per_phase) % groups
        return _with_group(offset, self, (offset // self.access_width % groups) ^ phase)

    def invert(self, offset: Any) -> Any:
        return self.apply(offset)


@dataclass(frozen=True)
class RotateRows:
    """Each row's groups of `access_width` elements move one place further round than those of the row before."""

    row_width: int
    access_width: int

    def apply(self, offset: Any, direction: int = 1) -> Any:
        group = offset // self.access_width + direction * (offset // self.row_width)
        return _with_group(offset, self, group % (self.row_width // self.access_width))

    def invert(self, offset: Any) -> Any:
        return self.apply(offset, -1)


Swizzle = XorSwizzle | RotateRows


def _with_group(offset: Any, swizzle: Swizzle, group: Any) -> Any:
    row_start = offset // swizzle.row_width * swizzle.row_width
    return row_start + group * swizzle.access_width + offset % swizzle.access_width
