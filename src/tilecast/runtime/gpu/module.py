"""A compiled model for a GPU. Arrays on the host are copied there and back; torch's tensors on it are used in place."""

import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tilecast.errors import DeviceError, InputError
from tilecast.runtime.archive import Archive
from tilecast.runtime.arrays import Array, converter_to_kind_of, dense, is_torch, to_numpy, torch_to_numpy
from tilecast.runtime.device_arrays import DeviceArray
from tilecast.runtime.executor import Executor, Placement, Plan
from tilecast.runtime.gpu import device_number, open_device
from tilecast.runtime.gpu.device import Measurement
from tilecast.runtime.gpu.program import DeviceWeights, Program, Region, Residence
from tilecast.runtime.host_code import HostCode
from tilecast.runtime.lazy import lazy
from tilecast.runtime.places import delivered, direct_places
from tilecast.runtime.profile import Profile, Span
from tilecast.runtime.state import StateMemory
from tilecast.support import dtypes

_ALIGNMENT = 16  # Bytes. Kernels count on it.


class GpuPlacement(Placement):
    """`lender` is one whose weights it shares."""

    def __init__(self, archive: Archive, driver: str, device: str | None, lender: "GpuPlacement | None" = None) -> None:
        self._archive = archive
        self._driver = driver
        self._lender = lender
        number = device_number(driver, device)
        self.device = "emulator" if number is None else f"{driver}:{number}"

    @lazy
    def weights(self) -> DeviceWeights:
        if self._lender is not None:
            return self._lender.weights
        return DeviceWeights(self._archive, open_device(self._driver, self.device, self._archive.manifest.target))

    @lazy
    def residence(self) -> Residence:
        return Residence(self._archive, self.weights)

    @property
    def state(self) -> StateMemory:
        return self.residence.state

    @property
    def has_used_state(self) -> bool:
        return "residence" in vars(self) and bool(self._archive.manifest.state)

    def executor(self, function: Archive) -> Executor:
        return GpuExecutor(function, self)

    def with_own_state(self) -> Placement:
        return GpuPlacement(self._archive, self._driver, self.device, self._lender or self)


class GpuExecutor(Executor):
    def __init__(self, archive: Archive, placement: GpuPlacement) -> None:
        super().__init__(archive, HostCode(archive))
        self._device_name = placement.device
        self._program = Program(archive, placement.residence, self._host)

    def results(self, tensors: Sequence[Any]) -> list[Any]:
        return self._call(tensors, self._program.run)[0]

    def results_in(self, tensors: Sequence[Any], places: Sequence[Any]) -> list[Any]:
        return list(map(delivered, self._call(tensors, self._program.run, places)[0], places))

    def _is_here(self, value: Any) -> bool:
        return type(value) is DeviceArray and value.device is self._program.device and not value.address % _ALIGNMENT

    def _results_beside(self, plan: Plan, operands: Sequence[Any], places: Sequence[Any]) -> list[Any]:
        """A result whose place is on this device is made here, even where it cannot go to that place directly."""
        own = [x if self._is_here(x) else None for x in (*operands, *places)]
        direct = direct_places(self._manifest, plan.outputs, own[: len(operands)], own[len(operands) :])
        results = []
        for y, place, (make, shape, dtype) in zip(direct, own[len(operands) :], plan.outputs, strict=True):
            allocate = make if place is None else partial(DeviceArray.empty, place.device)
            results.append(allocate(shape, dtype) if y is None else y)
        return results

    def arrays(self, tensors: Sequence[Any]) -> list[Array]:
        return [torch_to_numpy(y.cpu()) if is_torch(y) else y for y in self.results(tensors)]

    def _operand(self, value: Any, number: int) -> Any:
        """A NumPy array, or a tensor on the module's own device."""
        name = self._names[number]
        if self._is_here(value):
            return value
        if not is_torch(value) or not value.is_cuda:
            return to_numpy(value, name, may_copy=True)
        if value.device.index != self._program.device.number:
            raise InputError(f"input '{name}' is on {value.device}, but the module runs on {self._device_name}")
        return value

    def _call(
        self, tensors: Sequence[Any], action: Callable[..., Any], places: Sequence[Any] = ()
    ) -> tuple[list[Any], Plan, Any]:
        self._check_arguments(tensors)
        given = [self._operand(value, number) for number, value in enumerate(tensors)]
        key = tuple([(x.shape, x.dtype) for x in given])
        plan = self._plans.get(key) or self._make_plan(key, list(map(_likeness, given)))
        program = self._program
        like = next((x for x in given if type(x) not in (np.ndarray, DeviceArray)), None)
        try:
            operands = list(map(_as_kernels_read_it, given))
            results = self._results_beside(plan, operands, places) if places else _empty_results(plan, like)
        except (MemoryError, ValueError, RuntimeError) as error:
            raise DeviceError(f"out of memory: {error}") from None
        stream = 0 if like is None else sys.modules["torch"].cuda.current_stream(like.device).cuda_stream
        device = program.device
        queue = program.queue(stream)
        addresses = []
        with queue.lock, device.current(), program.turn(stream):
            for number, x in enumerate(operands + results):
                if type(x) is not np.ndarray:
                    addresses.append(_address_of(x) or queue.buffer(Region.ARGUMENTS + number, 0))
                    continue
                addresses.append(queue.buffer(Region.ARGUMENTS + number, x.nbytes))
                if number < len(operands):
                    device.upload(addresses[-1], x, stream)
            if like is not None and np.ndarray in map(type, operands) and not device.is_capturing(stream):
                device.synchronize(stream)  # Pinned memory is still being read, and the caller may change it.
            outcome = action(queue, plan, addresses[: len(operands)], addresses[len(operands) :])
            if like is None:
                for y, address in zip(results, addresses[len(operands) :], strict=True):
                    if type(y) is np.ndarray:
                        device.download(y, address, stream)
                device.synchronize(stream)
            for position, y in program.results_sized_by_data(queue).items():
                results[position] = y if like is None else converter_to_kind_of(like)(y).to(like.device)  # type: ignore[misc]
        self._write_back(tensors, results)
        return results, plan, outcome

    def profile(self, tensors: Sequence[Any], runs: int) -> Profile:
        """The emulator runs the model once, since its times say little, and counts bank conflicts."""
        runs = 1 if self._device_name == "emulator" else runs + 1
        calls = [self._call(tensors, self._program.measure) for _ in range(runs)][-max(runs - 1, 1) :]
        measured: list[list[Measurement]] = [outcome for _, _, outcome in calls]
        durations = np.array([[math.ceil(1e9 * each.seconds) for each in run] for run in measured], np.int64)
        ends = durations.cumsum().reshape(durations.shape)
        stamps = np.stack([ends - durations, ends], -1)
        derived_sizes = calls[0][1].derived_sizes
        spans = (
            Span.of(entry, derived_sizes, stamps[:, n], each.turns, each.bank_conflicts)
            for n, (entry, each) in enumerate(zip(self._manifest.dispatches, measured[0], strict=True))
        )
        return Profile(list(spans))


def _address_of(x: Any) -> int:
    """0 for an empty tensor."""
    if type(x) is DeviceArray:
        return x.address if x.size else 0
    return int(x.data_ptr()) if x.numel() else 0


def _likeness(x: Any) -> Array:
    """An array of the same shape and type, without memory."""
    if type(x) is np.ndarray:
        return x
    return np.broadcast_to(np.empty((), dtypes.from_numpy_name(str(x.dtype).removeprefix("torch.")).numpy), x.shape)


def _as_kernels_read_it(x: Any) -> Any:
    if type(x) is np.ndarray:
        return dense(x)
    if type(x) is DeviceArray:
        return x
    is_ready = x.is_contiguous() and not x.data_ptr() % _ALIGNMENT and not x.is_neg() and not x.is_conj()
    return x if is_ready else x.detach().clone(memory_format=sys.modules["torch"].contiguous_format)


def _empty_results(plan: Plan, like: Any) -> list[Any]:
    if like is None:
        return [make(shape, dtype) for make, shape, dtype in plan.outputs]
    torch = sys.modules["torch"]
    return [like.new_empty(shape, dtype=getattr(torch, dtype.name)) for _, shape, dtype in plan.outputs]
