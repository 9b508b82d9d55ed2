"""Searching for better schedules by timing them within the model, where the caches are as they will be in use.

In round n, every kernel takes its n-th candidate at once, so a round costs one compilation however many kernels
there are. Each candidate runs in turns with the default, and a last round confirms the winners.
"""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tilecast.compiler.pipeline import Compilation
from tilecast.compiler.tuning import Tuning
from tilecast.kernels.base import Chooser, Kernel
from tilecast.kernels.tuning import tuning_key
from tilecast.runtime.arrays import Array
from tilecast.runtime.module import Module

LEAST_GAIN = 1.03  # Smaller gains are mostly noise.
FEWEST_TURNS = 3
SECONDS_OF_A_ROUND = 1.0


@dataclass(frozen=True)
class Gain:
    dispatch: str
    schedule: Any
    default_seconds: float  # Over all dispatches with this kernel.
    seconds: float


@dataclass(frozen=True)
class _Variant:
    module: Module
    kernels: list[Kernel]  # For each dispatch.

    def seconds(self, inputs: Sequence[Array]) -> dict[str, float]:
        totals: dict[str, float] = defaultdict(float)
        for kernel, span in zip(self.kernels, self.module.profile(inputs, runs=1).spans, strict=True):
            totals[tuning_key(kernel)] += span.seconds
        return totals


def tune(compilation: Compilation, make_inputs: Callable[[Module], Sequence[Array]], budget: float) -> list[Gain]:
    """Search for about `budget` seconds, and store the winners in the tuning file."""
    deadline = time.monotonic() + budget

    def variant(choose: Chooser) -> _Variant:
        module, dispatches = compilation.build(choose)
        return _Variant(module, [dispatch.kernel for dispatch in dispatches])

    default = variant(Tuning({}).choose)
    inputs = make_inputs(default.module)
    expected = default.module.run([x.copy() for x in inputs])

    def gains_of(choose: Chooser) -> dict[str, Gain]:
        trial = variant(choose)
        if not all(map(_agree, trial.module.run([x.copy() for x in inputs]), expected, itertools.repeat(compilation))):
            return {}
        turns: list[list[dict[str, float]]] = []
        end = time.monotonic() + SECONDS_OF_A_ROUND
        while len(turns) < FEWEST_TURNS or time.monotonic() < end:
            turns.append([each.seconds([x.copy() for x in inputs]) for each in (default, trial)])
        gains = {}
        for kernel, dispatch in zip(trial.kernels, trial.module.dispatches, strict=True):
            if kernel.candidates and kernel.schedule != kernel.candidates[0]:
                key = tuning_key(kernel)
                before, after = np.array([[times[key] for times in turn] for turn in turns]).T
                ratio = float(np.median(before / np.maximum(after, 1e-9)))
                if ratio > LEAST_GAIN:
                    gains[key] = Gain(dispatch.kernel, kernel.schedule, np.median(before), np.median(before) / ratio)
        return gains

    best: dict[str, Gain] = {}
    rounds = max((len(kernel.candidates) for kernel in default.kernels), default=0)
    longest = 0.0
    for number in range(1, rounds):
        start = time.monotonic()
        if number > 1 and start + 2 * longest > deadline:  # Leave time for the last round.
            break
        compilation.progress.title = f"Tuning, round {number} of {rounds}"
        for key, gain in gains_of(partial(_candidate, number)).items():
            best[key] = max(gain, best.get(key, gain), key=lambda g: g.default_seconds / g.seconds)
        longest = max(longest, time.monotonic() - start)
    compilation.progress.title = "Tuning, last round"
    confirmed = gains_of(Tuning({key: vars(gain.schedule) for key, gain in best.items()}).choose) if best else {}
    tried = {tuning_key(kernel) for kernel in default.kernels}
    kept = {key: schedule for key, schedule in Tuning.read().schedules.items() if key not in tried}
    Tuning(kept | {key: vars(gain.schedule) for key, gain in confirmed.items()}).write()
    return list(confirmed.values())


def _candidate(number: int, kernel: Kernel) -> Any:
    return kernel.candidates[number % len(kernel.candidates)]


def _agree(actual: Array, expected: Array, compilation: Compilation) -> bool:
    """Schedules may sum in another order, and narrow types magnify that."""
    a, b = actual.astype(np.float64), expected.astype(np.float64)
    slack = 1e-4 if compilation.precision is None and expected.itemsize >= 4 else 5e-2
    return np.allclose(a, b, 0, slack * np.abs(b[np.isfinite(b)]).max(initial=0), equal_nan=True)
