"""The emulator gives what a real GPU gave, bit for bit, on single instructions."""

import numpy as np
import pytest
from support.instruction_probes import probes, recorded
from support.paths import TESTS

from tilecast.runtime.gpu import open_device

RECORDED = recorded(TESTS / "data" / "hopper_instructions.npz")


@pytest.mark.sampled
@pytest.mark.parametrize("family", ["mma.sp", "mma.sync", "wgmma", "ldmatrix", "stmatrix", "TMA"])
def test_the_emulator_agrees_with_the_recording(family):
    emulator = open_device("cuda", "emulator", "sm_90a")
    cases = [(probe, output) for probe, output in RECORDED if probe.name.startswith(family)]
    assert cases
    assert [probe.name for probe, output in cases if not np.array_equal(probe.run(emulator), output)] == []


def test_every_probe_has_been_recorded():
    assert [probe.name for probe, _ in RECORDED] == [probe.name for probe in probes("sm_90a")]
    assert len({probe.name.split()[0] for probe, _ in RECORDED if probe.name.startswith("mma.sp")}) == 88
