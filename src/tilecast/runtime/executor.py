"""What runs a module's functions. `cpu.executor` and `gpu.module` are the two kinds."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilecast.errors import InputError
from tilecast.runtime import aliasing
from tilecast.runtime.archive import Archive
from tilecast.runtime.arrays import Array, allocator_for
from tilecast.runtime.host_code import HostCode
from tilecast.runtime.profile import Profile
from tilecast.runtime.signature import bind_sizes, resolved
from tilecast.runtime.state import StateMemory
from tilecast.support import dtypes

_PLANS_KEPT = 256


@dataclass(eq=False)
class Plan:
    """What follows from the shapes of the inputs."""

    sizes: list[int]
    derived_sizes: list[int]
    workspace_bytes: int
    outputs: list[tuple[Callable[..., Array], tuple[int, ...], np.dtype[Any]]]


class Executor(ABC):
    """Runs one function, whose manifest the archive has."""

    def __init__(self, archive: Archive, host: HostCode) -> None:
        self._manifest = manifest = archive.manifest
        self._host = host
        self._names = [entry.name for entry in manifest.inputs]
        self._minds_memory = bool(manifest.updates or manifest.layouts)
        self._plans: dict[tuple[Any, ...], Plan] = {}

    @abstractmethod
    def results(self, tensors: Sequence[Any]) -> list[Any]:
        """They are NumPy arrays, unless an input is on the executor's own device."""

    @abstractmethod
    def results_in(self, tensors: Sequence[Any], places: Sequence[Any]) -> list[Any]:
        """See `places`."""

    def arrays(self, tensors: Sequence[Any]) -> list[Array]:
        """The results, on the host."""
        return self.results(tensors)

    @abstractmethod
    def profile(self, tensors: Sequence[Any], runs: int) -> Profile: ...

    def _check_arguments(self, tensors: Sequence[Any]) -> None:
        if len(tensors) != len(self._names):
            raise InputError(f"the model takes {len(self._names)} inputs, but {len(tensors)} were given")
        if self._minds_memory:
            aliasing.check_memory(self._manifest, tensors)

    def _write_back(self, tensors: Sequence[Any], results: Sequence[Any]) -> None:
        for position, output in self._manifest.updates:
            aliasing.write_back(tensors[position], self._names[position], results[output])

    def _make_plan(self, key: tuple[Any, ...], arrays: Sequence[Array]) -> Plan:
        sizes = bind_sizes(self._manifest, arrays)
        derived_sizes = self._host.plan(sizes)
        outputs = []
        for entry in self._manifest.outputs:
            shape = tuple(resolved(extent, derived_sizes) for extent in entry.shape)
            outputs.append((allocator_for(shape), shape, dtypes.BY_NAME[entry.dtype].numpy))
        if len(self._plans) >= _PLANS_KEPT:
            self._plans.clear()
        workspace_bytes = resolved(self._manifest.workspace, derived_sizes)
        plan = self._plans[key] = Plan(sizes, derived_sizes, workspace_bytes, outputs)
        return plan


class Placement(ABC):
    """A module's weights and one state on a device. Nothing is opened before it is needed, so that a module can be
    saved and inspected on a machine that cannot run it.
    """

    device: str

    @property
    @abstractmethod
    def state(self) -> StateMemory: ...

    @property
    @abstractmethod
    def has_used_state(self) -> bool: ...

    @abstractmethod
    def executor(self, function: Archive) -> Executor: ...

    @abstractmethod
    def with_own_state(self) -> "Placement":
        """The same weights, and a new state."""
