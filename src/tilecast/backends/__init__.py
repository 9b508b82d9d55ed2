"""The back ends. Each target names its own, and this is the one place that tells them apart."""

from collections.abc import Callable
from typing import Any

from tilecast.backends import amd, cpu, nvidia
from tilecast.backends.settings import Settings
from tilecast.program.backend import Backend
from tilecast.targets import Target

BACKENDS: dict[str, Callable[[Any, Settings], Backend]] = {
    "cpu": cpu.backend,
    "nvidia": nvidia.backend,
    "amd": amd.backend,
}


def backend_for(target: Target, settings: Settings) -> Backend:
    return BACKENDS[target.backend](target, settings)
