"""The banks of shared memory, word by word. The generator has a model of its own, which this one is to check.

Word n lies in bank n modulo their count. A wave's access is served in phases, and each takes as many cycles as its
busiest bank has different words to give. The phases are those of AMD's kernel optimisation guide and CUDA's manual.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_COUNTS = {"gfx950": 64}  # Other chips serve a wave from 32.
# The lanes of each phase of a 16-byte read, as inclusive ranges. Lanes 32 to 63 repeat them.
_CDNA_PHASES = [[(0, 3), (20, 23)], [(4, 7), (16, 19)], [(8, 11), (28, 31)], [(12, 15), (24, 27)]]
_CDNA4_PHASES = [[(0, 3), (12, 15), (20, 27)], [(4, 11), (16, 19), (28, 31)]]
_WIDE_READS = {"gfx90a": _CDNA_PHASES, "gfx942": _CDNA_PHASES, "gfx950": _CDNA4_PHASES}


def _phases(chip: str, wave: int, words: int, is_read: bool) -> NDArray[np.intp]:
    if words == 4 and is_read and chip in _WIDE_READS:
        half = np.array([[n for low, high in phase for n in range(low, high + 1)] for phase in _WIDE_READS[chip]])
        return np.concatenate([half, half + 32])
    lanes = _COUNTS.get(chip, 32) // (4 if words == 3 else words)
    return np.arange(wave).reshape(-1, min(lanes, wave))


def lost_cycles(chip: str, addresses: NDArray[Any], size: int, is_read: bool = True) -> int:
    """For waves (rows) whose lanes (columns) access `size` bytes at these addresses. Idle lanes have -1."""
    count = _COUNTS.get(chip, 32)
    words = max(size // 4, 1)
    phases = _phases(chip, addresses.shape[1], words, is_read)
    starts = addresses[:, phases].reshape(-1, phases.shape[1])
    phase, lane = np.nonzero(starts >= 0)
    wanted = starts[phase, lane, None] // 4 + np.arange(words)
    distinct = np.unique((phase[:, None] << 32) + wanted)
    loads = np.zeros((len(starts), count), int)
    np.add.at(loads, (distinct >> 32, distinct % count), 1)
    return int(np.maximum(loads.max(1, initial=0) - 1, 0).sum())
