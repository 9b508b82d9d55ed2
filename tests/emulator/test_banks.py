"""The emulator's banks beside the manuals' worked cases, and the generator's beside the emulator's."""

import numpy as np
import pytest

from tilecast.emulator.banks import lost_cycles
from tilecast.targets.gpu import GPUS

WARP = np.arange(32)[None]


@pytest.mark.parametrize(
    ("words", "lost"),
    [(WARP, 0), (2 * WARP, 1), (3 * WARP, 0), (32 * WARP, 31), (33 * WARP, 0), (7 * WARP % 32, 0), (WARP // 16, 0)],
    ids=["in order", "stride 2", "stride 3", "a column", "a padded column", "a permutation", "broadcasts"],
)
def test_the_examples_of_cudas_programming_guide(words, lost):
    assert lost_cycles("sm_80", 4 * words, 4) == lost


@pytest.mark.parametrize(
    ("chip", "size", "lanes", "lost"),
    [
        ("gfx942", 4, (0, 31), 1),
        ("gfx942", 4, (0, 32), 0),
        ("gfx950", 4, (0, 32), 1),
        ("gfx942", 8, (0, 16), 0),
        ("gfx950", 8, (0, 16), 1),
        ("gfx942", 16, (0, 4), 0),
        ("gfx942", 16, (0, 20), 1),
        ("gfx942", 16, (0, 12), 0),
        ("gfx950", 16, (0, 12), 1),
        ("gfx950", 16, (36, 60), 1),
    ],
)
def test_two_lanes_in_one_bank_conflict_only_within_a_phase_of_amds_guide(chip, size, lanes, lost):
    addresses = np.full((1, 64), -1)
    addresses[0, lanes] = 0, 256
    assert lost_cycles(chip, addresses, size) == lost


@pytest.mark.parametrize("chip", GPUS)
@pytest.mark.parametrize("size", [2, 4, 8, 16])
def test_the_generator_counts_what_the_emulator_does(chip, size):
    gpu = GPUS[chip]
    addresses = size * np.random.default_rng(size).integers(200, size=(50, gpu.wave))
    assert gpu.banks.conflicts(addresses, size) == lost_cycles(chip, addresses, size)
