"""What a kernel is launched with."""

import math
from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class Grid:
    blocks: tuple[int, int, int]
    threads: tuple[int, int, int]
    shared_bytes: int = 0  # Beyond what the kernel itself declares.

    @property
    def block_count(self) -> int:
        return math.prod(self.blocks)

    @property
    def thread_count(self) -> int:
        return math.prod(self.threads)


@dataclass(frozen=True)
class TensorMap:
    """A tensor as TMA sees it. Dimensions are innermost first."""

    BYTES: ClassVar[int] = 128

    address: int
    item_bytes: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]  # In bytes, of all dimensions but the first.
    box: tuple[int, ...]
    is_swizzled: bool  # If so, over the width of the box's rows.
