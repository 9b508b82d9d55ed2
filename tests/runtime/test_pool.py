"""The first module's thread pool serves the whole process, so pools and modules of all versions must mix."""

import subprocess
import sys

import numpy as np
import pytest
from support.paths import TESTS

import tilecast

# Each call comes after a pause in which the workers have fallen asleep.
MIXING = """if True:
    import sys, time, numpy as np, tilecast
    table, ids = np.arange(40, dtype="f").reshape(5, 8) / 40, np.arange(300_000) % 5
    x = np.linspace(-1, 1, 2**20, dtype="f")
    scores = np.exp(table @ table.T)
    cases = {"1": (ids, (scores / scores.sum(1, keepdims=True))[ids]), "5": (x, np.tanh(x))}
    modules = {version: tilecast.load(f"{sys.argv[1]}/version_{version}.tcm", threads=3) for version in sys.argv[2]}
    for version in sys.argv[2] * 3:
        given, expected = cases[version]
        np.testing.assert_allclose(modules[version](given), expected, rtol=1e-5)
        assert modules[version].profile([given], runs=1).seconds > 0
        time.sleep(0.05)
    start = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - start < 0.15, "the workers do not sleep"
"""


@pytest.mark.parametrize("order", ["15", "51"])
def test_old_and_new_modules_share_either_ones_pool(order):
    subprocess.run([sys.executable, "-c", MIXING, TESTS, order], check=True, timeout=60)


def test_a_module_of_format_version_5_still_runs():
    """The fixture is tanh of a vector of any length. It must never be regenerated."""
    x = np.float32([-3, 0, 0.5])
    np.testing.assert_allclose(tilecast.load(TESTS / "version_5.tcm")(x), np.tanh(x), rtol=1e-6)
