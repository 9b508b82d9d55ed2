"""A GPU module's launches: resolved once for each shape, and replayed with each call's addresses."""

import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import asdict

from tilecast.errors import DeviceError
from tilecast.runtime import collectives
from tilecast.runtime.abi import Call, Request
from tilecast.runtime.archive import Archive
from tilecast.runtime.arrays import Array
from tilecast.runtime.context import Context, refusal
from tilecast.runtime.executor import Plan
from tilecast.runtime.gpu.device import Device, KernelCode, Launch, Measurement, Owned, Replay, most_blocks
from tilecast.runtime.host_code import HostCode
from tilecast.runtime.machine import available_cores
from tilecast.runtime.manifest import GpuSection, KernelEntry, LaunchEntry, Manifest, Place, TensorMapEntry
from tilecast.runtime.signature import resolved
from tilecast.runtime.state import StateMemory
from tilecast.support.launch import TensorMap

ZEROS_BYTES = 256
_UNWRITTEN = -1
_POLLS_BETWEEN_QUERIES = 64


class Region(IntEnum):
    """What an argument is an offset into. Stored modules freeze these numbers."""

    STATE = -1
    NONE = 0
    ZEROS = 1
    WEIGHTS = 2
    WORKSPACE = 3
    ARGUMENTS = 4  # The inputs, then the check result if there is one, then the outputs.


def _section(manifest: Manifest) -> GpuSection:
    assert manifest.gpu is not None
    return manifest.gpu


def kernel_codes(archive: Archive) -> list[KernelCode]:
    def code(entry: KernelEntry) -> KernelCode:
        assembly, binary = (
            archive.kernels[slice(*span or (0, 0))].tobytes() for span in (entry.assembly, entry.binary)
        )
        fields: dict[str, Any] = asdict(entry) | {"assembly": assembly, "binary": binary}
        return KernelCode(**fields)

    return list(map(code, _section(archive.manifest).kernels))


class _Part(NamedTuple):
    """One launch of a dispatch. There are several if it has more blocks than a launch may have."""

    entry: LaunchEntry
    first_block: int
    blocks: int


@dataclass
class _Recording:
    replay: Replay
    bases: Sequence[int]
    parts: Sequence[_Part]
    readers: dict[int, list[int]]  # The launches that use each region.


@dataclass
class Queue:
    """What the calls on one stream share, since they run one after another."""

    device: Device
    stream: int
    lock: threading.Lock = field(default_factory=threading.Lock)
    recordings: weakref.WeakKeyDictionary[Plan, _Recording] = field(default_factory=weakref.WeakKeyDictionary)
    buffers: dict[int, tuple[Owned, int]] = field(default_factory=dict)
    captured: list[Owned] = field(default_factory=list)  # Memory that a caller's own graph may use at any time.
    check_result: tuple[Owned, Any] | None = None
    context: Context | None = None  # For a function that has a `run` on the host.

    def buffer(self, region: int, size: int) -> int:
        """The address of memory that is kept from call to call."""
        if region not in self.buffers or self.buffers[region][1] < size:
            if region in self.buffers:
                self.device.synchronize(self.stream)
                del self.buffers[region]
            self.buffers[region] = self.device.allocate(size), size
        address: int = self.buffers[region][0].handle
        return address


class DeviceWeights:
    """What all states of a module share on one device."""

    def __init__(self, archive: Archive, device: Device) -> None:
        if not device.can_run(archive.manifest.target):
            raise DeviceError(f"the module was compiled for {archive.manifest.target}, but this GPU is a {device.chip}")
        self.device = device
        with device.current():
            self.zeros = device.allocate(ZEROS_BYTES)
            self.memory = device.allocate(len(archive.weights))
            device.upload(self.zeros.handle, np.zeros(ZEROS_BYTES, np.uint8), 0)
            device.upload(self.memory.handle, archive.weights, 0)
            device.synchronize(0)


class Residence:
    """A module's weights and one state on one device."""

    def __init__(self, archive: Archive, weights: DeviceWeights) -> None:
        self.weights = weights
        self.device = device = weights.device
        self.state_stream = 0  # That of the last call to use the state.
        with device.current():
            self.state_memory = device.allocate(archive.manifest.state_bytes)
        own = weakref.proxy(self)
        self.state = StateMemory(
            archive,
            lambda offset, array: own._transfer(device.upload, own.state_memory.handle + offset, array),
            lambda array, offset: own._transfer(device.download, array, own.state_memory.handle + offset),
        )
        self.state.reset()

    def _transfer(self, copy: Callable[[Any, Any, int], None], target: Any, source: Any) -> None:
        with self.device.current():
            copy(target, source, self.state_stream)
            self.device.synchronize(self.state_stream)


class Program:
    """A function's code on one device."""

    def __init__(self, archive: Archive, residence: Residence, host: HostCode) -> None:
        self.device = device = residence.device
        self._residence = residence
        self._host = host
        self._manifest = archive.manifest
        self._launches = _section(archive.manifest).launches
        self._check_result_words = archive.manifest.check_result_words

        def load(code: KernelCode) -> tuple[KernelCode, Any]:
            with device.current():
                return code, device.load(code)

        with ThreadPoolExecutor(available_cores()) as pool:
            self._kernels = list(pool.map(load, kernel_codes(archive)))
        self._queues: dict[int, Queue] = {}

    @contextmanager
    def turn(self, stream: int) -> Iterator[None]:
        """Calls that use the state run one after another, whatever their streams."""
        residence = self._residence
        uses_state = self._manifest.uses_state
        with residence.state.lock if uses_state else nullcontext():
            if uses_state and stream != residence.state_stream:
                self.device.synchronize(residence.state_stream)
                residence.state_stream = stream
            yield

    def queue(self, stream: int) -> Queue:
        return self._queues.get(stream) or self._queues.setdefault(stream, Queue(self.device, stream))

    def _bases(self, queue: Queue, plan: Plan, inputs: Sequence[int], outputs: Sequence[int]) -> list[int]:
        if self._check_result_words and queue.check_result is None:
            memory, contents = self.device.allocate_mapped(8 * self._check_result_words)
            queue.check_result = memory, contents.view(np.int64)
        check_result = [queue.check_result[0].handle] if queue.check_result else []
        zeros = self._residence.weights.zeros
        weights = self._residence.weights.memory
        state = self._residence.state_memory
        workspace = queue.buffer(Region.WORKSPACE, plan.workspace_bytes)
        return [0, zeros.handle, weights.handle, workspace, *inputs, *check_result, *outputs, state.handle]

    def _parts(self, entry: LaunchEntry, derived_sizes: Sequence[int]) -> list[_Part]:
        code = self._kernels[entry.kernel][0]
        blocks = resolved(entry.blocks, derived_sizes)
        if code.blocks_of_a_unit:
            blocks = min(blocks, max(self.device.units * code.blocks_of_a_unit // code.cluster, 1) * code.cluster)
        most = most_blocks(_section(self._manifest).driver, code.threads)
        if blocks > most and not entry.takes_first_block:
            raise DeviceError(
                f"{code.name} has {blocks} blocks, but a launch may have {most}; compile the model again to split it"
            )
        return [_Part(entry, first, min(blocks - first, most)) for first in range(0, blocks, most)]

    def _launch(self, part: _Part, derived_sizes: Sequence[int], bases: Sequence[int]) -> Launch:
        def address(place: Place) -> int:
            return bases[place[0]] + resolved(place[1], derived_sizes)

        def tensor_map(described: TensorMapEntry) -> TensorMap:
            extents, strides = (
                tuple(resolved(x, derived_sizes) for x in part) for part in (described.extents, described.strides)
            )
            start = address(described.place)
            if not all(extents):  # Drivers refuse an empty tensor, and one zero reads the same.
                start = bases[Region.ZEROS]
                extents = (1,) * len(extents)
                strides = (16,) * len(strides)
            box = tuple(described.box) + (1,) * (len(extents) - 2)
            return TensorMap(start, described.item_bytes, extents, strides, box, described.is_swizzled)

        code, loaded = self._kernels[part.entry.kernel]
        words = list(map(address, part.entry.arguments))
        if part.first_block:
            words[-1] = part.first_block
        return Launch(code, loaded, part.blocks, words, list(map(tensor_map, part.entry.maps)))

    def _launches_of(self, dispatch: int, derived_sizes: Sequence[int], bases: Sequence[int]) -> list[Launch]:
        return [
            self._launch(part, derived_sizes, bases) for part in self._parts(self._launches[dispatch], derived_sizes)
        ]

    def _record(self, plan: Plan, bases: Sequence[int]) -> _Recording:
        parts = [part for entry in self._launches for part in self._parts(entry, plan.derived_sizes)]
        readers: dict[int, list[int]] = {}
        for number, part in enumerate(parts):
            for region, _ in part.entry.arguments:
                readers.setdefault(region, []).append(number)
        launches = [self._launch(part, plan.derived_sizes, bases) for part in parts]
        return _Recording(self.device.replay(launches), bases, parts, readers)

    def run(self, queue: Queue, plan: Plan, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        """Put a call on the queue. It waits only for the check of its data, which is usually the first launch."""
        bases = self._bases(queue, plan, inputs, outputs)
        recording = queue.recordings.get(plan)
        if "run" in self._host.entries:
            launch = partial(self.device.launch, stream=queue.stream)
            return self._follow_host(queue, plan, bases, lambda _, parts: list(map(launch, parts)))
        if recording is None:
            recording = queue.recordings[plan] = self._record(plan, bases)
        elif bases != recording.bases:
            moved = (n for n, (old, new) in enumerate(zip(recording.bases, bases, strict=True)) if old != new)
            numbers = {number for region in moved for number in recording.readers.get(region, ())}
            recording.replay.update((n, self._launch(recording.parts[n], plan.derived_sizes, bases)) for n in numbers)
            recording.bases = bases
        if self.device.is_capturing(queue.stream):
            queue.captured.append(queue.buffers[Region.WORKSPACE][0])
            Replay.run(recording.replay, queue.stream)
        elif queue.check_result is None:
            recording.replay.run(queue.stream)
        else:
            queue.check_result[1][0] = _UNWRITTEN
            recording.replay.run(queue.stream)
            self._await_check_result(queue.check_result[1], queue.stream)
        return None

    def _follow_host(
        self, queue: Queue, plan: Plan, bases: Sequence[int], start: Callable[[int, Sequence[Launch]], object]
    ) -> None:
        """Let the host program say what to launch, one dispatch at a time."""
        device = self.device
        stream = queue.stream

        def allocate(size: int) -> tuple[Owned, int]:
            device.synchronize(stream)  # The memory that this replaces may be in use.
            memory = device.allocate(size)
            return memory, memory.handle

        def launch(number: int) -> None:
            start(number, self._launches_of(number, context.derived_sizes, bases))

        def fetch(address: int) -> int:
            return int(_downloaded(device, stream, np.empty(1, np.int64), address)[0])

        context = queue.context = queue.context or Context(self._manifest, allocate, {})
        exchange = partial(_collective, device, stream, self._manifest.collectives)
        context.services = {Request.LAUNCH: launch, Request.FETCH: fetch, Request.COLLECTIVE: exchange}
        for word, region in (
            (Call.WEIGHTS, Region.WEIGHTS),
            (Call.WORKSPACE, Region.WORKSPACE),
            (Call.STATE, Region.STATE),
        ):
            context.words[word] = bases[region]
        context.words[Call.ARGUMENTS :] = [*bases[Region.ARGUMENTS : Region.STATE], *plan.sizes, *plan.derived_sizes]
        status = self._host.entries["run"](context.address)
        context.services = {}
        if status:
            raise context.failure(status)

    def results_sized_by_data(self, queue: Queue) -> dict[int, Array]:
        download = partial(_downloaded, self.device, queue.stream)
        return self._host.results_sized_by_data(queue.context, download) if queue.context else {}

    def _await_check_result(self, check_result: Any, stream: int) -> None:
        while all(check_result[0] == _UNWRITTEN for _ in range(_POLLS_BETWEEN_QUERIES)):
            if self.device.is_idle(stream):
                break
        if check_result[0] > 0:
            self.device.synchronize(stream)
            raise refusal(self._manifest.requirements[check_result[0] - 1], check_result[1:])

    def measure(self, queue: Queue, plan: Plan, inputs: Sequence[int], outputs: Sequence[int]) -> list[Measurement]:
        """Run a call a dispatch at a time."""
        bases = self._bases(queue, plan, inputs, outputs)
        measured = [Measurement(0, turns=0)] * len(self._launches)

        def start(number: int, launches: Sequence[Launch]) -> None:
            so_far = measured[number]
            for launch in launches:
                # Measuring may repeat a launch, which an update in place would not survive.
                if self._manifest.dispatches[number].schedule.get("is_in_place"):
                    self.device.launch(launch, queue.stream)
                else:
                    part = self.device.measure(launch, queue.stream)
                    so_far = part._replace(seconds=so_far.seconds + part.seconds)
            measured[number] = so_far._replace(turns=measured[number].turns + 1)

        if "run" in self._host.entries:
            self._follow_host(queue, plan, bases, start)
            return measured
        for number in range(len(self._launches)):
            start(number, self._launches_of(number, plan.derived_sizes, bases))
        return measured


def _downloaded(device: Device, stream: int, array: Array, address: int) -> Array:
    device.download(array, address, stream)
    device.synchronize(stream)
    return array


def _collective(device: Device, stream: int, descriptions: Sequence[Any], number: int, *spans: int) -> None:
    """NCCL works on the device's memory where it lies. For any other back end it goes through the host's."""
    is_direct = device.number is not None and collectives.backends().get("cuda") == "nccl"
    copies = {}
    torch = sys.modules["torch"]
    device.synchronize(stream)

    def bytes_of(address: int, size: int) -> Any:
        if is_direct:
            interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 3}
            return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=f"cuda:{device.number}")
        copies[address] = _downloaded(device, stream, np.empty(size, np.uint8), address)
        return torch.from_numpy(copies[address])

    collectives.run(descriptions[number], spans, bytes_of, "cuda" if is_direct else "cpu")
    if is_direct:
        torch.cuda.synchronize(device.number)
    elif copies:
        device.upload(spans[2], copies[spans[2]], stream)
        device.synchronize(stream)
