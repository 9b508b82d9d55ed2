"""A module on the CPU. Arrays are read where they lie, and a call is one foreign call."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilecast.runtime.archive import Archive
from tilecast.runtime.arrays import Array, dense, to_numpy
from tilecast.runtime.cpu.executable import Executable
from tilecast.runtime.executor import Executor, Placement, Plan
from tilecast.runtime.lazy import lazy
from tilecast.runtime.machine import address_of
from tilecast.runtime.memory import exhaustion
from tilecast.runtime.places import delivered, direct_places
from tilecast.runtime.profile import Profile, Span
from tilecast.runtime.signature import bind_sizes
from tilecast.runtime.state import HostState

_ARRAY = np.ndarray
_DENSE = 0x101  # NumPy's flags for C order and for alignment.


class CpuPlacement(Placement):
    device = "cpu"

    def __init__(self, archive: Archive, threads: int) -> None:
        self._archive = archive
        self._threads = threads

    @lazy
    def state(self) -> HostState:
        return HostState(self._archive)

    @property
    def has_used_state(self) -> bool:
        return "state" in vars(self)

    def executor(self, function: Archive) -> Executor:
        return CpuExecutor(function, self._threads, self.state if function.manifest.uses_state else None)

    def with_own_state(self) -> Placement:
        return CpuPlacement(self._archive, self._threads)


class CpuExecutor(Executor):
    def __init__(self, archive: Archive, threads: int, state: HostState | None) -> None:
        self._executable = Executable(archive, threads, state.address if state else 0)
        self._state = state
        super().__init__(archive, self._executable)

    def results(self, tensors: Sequence[Any], trace: int = 0, places: Sequence[Any] = ()) -> list[Array]:
        if self._minds_memory or len(tensors) != len(self._names):
            self._check_arguments(tensors)
        # A small model takes less time than these lines do, so arrays that are ready as they are go through few.
        operands = tensors
        key = tuple(
            [(x.shape, x.dtype) if type(x) is _ARRAY and x.flags.num & _DENSE == _DENSE else None for x in tensors]
        )
        try:
            if (plan := self._plans.get(key)) is None:
                operands, plan = self._prepared(tensors)
            if places:
                direct = direct_places(self._manifest, plan.outputs, operands, places)
                pairs = zip(direct, plan.outputs, strict=True)
                results = [make(shape, dtype) if y is None else y for y, (make, shape, dtype) in pairs]
            else:
                results = [make(shape, dtype) for make, shape, dtype in plan.outputs]
        except (MemoryError, ValueError) as error:
            raise exhaustion(error) from None
        arguments = [*map(address_of, operands), *map(address_of, results), *plan.sizes]
        if self._state is None:
            from_data = self._executable.run(arguments, plan.workspace_bytes, trace)
        else:
            with self._state.lock:
                from_data = self._executable.run(arguments, plan.workspace_bytes, trace)
        if from_data:
            results = [from_data.get(position, y) for position, y in enumerate(results)]
        if self._minds_memory:
            self._write_back(tensors, results)
        return results

    def _prepared(self, tensors: Sequence[Any]) -> tuple[Sequence[Array], Plan]:
        """The inputs as generated code reads them, and the plan for their shapes."""
        arrays = [x if type(x) is _ARRAY else to_numpy(x, self._names[n]) for n, x in enumerate(tensors)]
        key = tuple([(x.shape, x.dtype if x.dtype.isnative else x.dtype.newbyteorder()) for x in arrays])
        plan = self._plans.get(key) or self._make_plan(key, arrays)
        return [x if x.flags.num & _DENSE == _DENSE and x.dtype.isnative else dense(x) for x in arrays], plan

    def results_in(self, tensors: Sequence[Any], places: Sequence[Any]) -> list[Any]:
        own = [y if type(y) is np.ndarray and y.flags.carray else None for y in places]
        return list(map(delivered, self.results(tensors, places=own), places))

    def profile(self, tensors: Sequence[Any], runs: int) -> Profile:
        entries = self._manifest.dispatches
        traces = np.zeros((runs + 1, 6 * len(entries)), np.int64)
        for trace in traces:
            self.results(tensors, address_of(trace))
        timespecs, in_loops = np.split(traces[1:], [4 * len(entries)], 1)
        stamps = timespecs.reshape(runs, len(entries), 2, 2) @ [10**9, 1]
        totals, turns = np.moveaxis(in_loops.reshape(runs, len(entries), 2), -1, 0)
        stamps[..., 0] = np.where(turns, stamps[..., 1] - totals, stamps[..., 0])
        derived_sizes = self._host.plan(bind_sizes(self._manifest, list(map(to_numpy, tensors, self._names))))
        counts = turns.max(0, initial=1).tolist()
        return Profile([Span.of(entry, derived_sizes, stamps[:, n], counts[n]) for n, entry in enumerate(entries)])
