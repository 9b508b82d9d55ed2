"""The banks of shared memory. A wave's access is served in phases, and lanes of one phase can conflict.

Lanes conflict if they want different words of one bank. A phase takes as many cycles as its busiest bank.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Banks:
    count: int
    # For 16-byte reads: the groups of four lanes that each phase of half a wave serves. Other phases are runs.
    wide_reads: tuple[tuple[int, ...], ...] = ()

    def phases(self, wave: int, size: int, is_read: bool) -> NDArray[np.intp]:
        """The lanes of each phase, for an access of `size` bytes in each lane."""
        if size == 16 and is_read and self.wide_reads:
            half = (4 * np.array(self.wide_reads)[..., None] + np.arange(4)).reshape(len(self.wide_reads), -1)
            return np.concatenate([half, half + 32])
        return np.arange(wave).reshape(-1, min(4 * self.count // (1 << (max(size, 4) - 1).bit_length()), wave))

    def conflicts(self, addresses: NDArray[Any], size: int, is_read: bool = True) -> int:
        """The cycles lost by waves (rows) whose lanes (columns) have these byte addresses. Idle lanes have -1."""
        width = 1 << (max(size, 4) - 1).bit_length()
        slots = np.sort(addresses.astype(np.int64)[:, self.phases(addresses.shape[1], size, is_read)] // width)
        slots = slots.reshape(-1, slots.shape[-1])
        is_new = (np.diff(slots, prepend=-1) != 0) & (slots >= 0)
        groups = 4 * self.count // width
        keys = slots % groups + groups * np.arange(len(slots))[:, None]
        busiest = np.bincount(keys[is_new], minlength=groups * len(slots)).reshape(-1, groups).max(1)
        return int(np.maximum(busiest - 1, 0).sum())


_CDNA = Banks(32, ((0, 5), (1, 4), (2, 7), (3, 6)))
_BY_CHIP = {"gfx90a": _CDNA, "gfx942": _CDNA, "gfx950": Banks(64, ((0, 3, 5, 6), (1, 2, 4, 7)))}


def banks_of(chip: str) -> Banks:
    """NVIDIA's chips have 32 banks. RDNA has 64, of which a wave is taken to be served by 32 at a time."""
    return _BY_CHIP.get(chip, Banks(32))
