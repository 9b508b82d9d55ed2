"""The banks of shared memory, as the generator counts them when it chooses swizzles.

A wave's access is served in phases. Lanes of one phase conflict if they want different words of one bank.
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

    def _phases(self, wave: int, width: int) -> NDArray[np.intp]:
        if width == 16 and self.wide_reads:
            half = (4 * np.array(self.wide_reads)[..., None] + np.arange(4)).reshape(len(self.wide_reads), -1)
            return np.concatenate([half, half + 32])
        return np.arange(wave).reshape(-1, min(4 * self.count // width, wave))

    def conflicts(self, addresses: NDArray[Any], size: int) -> int:
        """The cycles lost by waves (rows) whose lanes (columns) read `size` bytes at these aligned addresses."""
        width = max(size, 4)
        slots = np.sort(addresses[:, self._phases(addresses.shape[1], width)] // width)
        slots = slots.reshape(-1, slots.shape[-1])
        is_new = np.diff(slots, prepend=-1) != 0
        groups = 4 * self.count // width
        keys = slots % groups + groups * np.arange(len(slots))[:, None]
        busiest = np.bincount(keys[is_new], minlength=groups * len(slots)).reshape(-1, groups).max(1)
        return int((busiest - 1).sum())


BANKS_IN_ORDER = Banks(32)  # NVIDIA's. RDNA has 64, of which a wave is taken to be served by 32 at a time.
CDNA_BANKS = Banks(32, ((0, 5), (1, 4), (2, 7), (3, 6)))
CDNA4_BANKS = Banks(64, ((0, 3, 5, 6), (1, 2, 4, 7)))
