"""A GPU module's launches: resolved once for each shape, and replayed with each call's addresses."""

import threading
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np

from tilecast.emulator.launch import TensorMap
from tilecast.errors import DeviceError, InputError
from tilecast.runtime.archive import Archive
from tilecast.runtime.gpu.device import Device, KernelCode, Launch, Measurement, Owned, Replay
from tilecast.runtime.machine import available_cores
from tilecast.runtime.module import Plan
from tilecast.runtime.signature import resolved

ZEROS_BYTES = 256
_UNWRITTEN = -1
_POLLS_BETWEEN_QUERIES = 64


class Region(IntEnum):
    """What an argument is an offset into. Stored modules freeze these numbers."""

    NONE = 0
    ZEROS = 1
    WEIGHTS = 2
    WORKSPACE = 3
    ARGUMENTS = 4  # The inputs, then the verdict if there is one, then the outputs.


def kernel_codes(archive: Archive) -> list[KernelCode]:
    def part(entry: dict[str, Any], form: str) -> dict[str, bytes]:
        return {form: archive.kernels[slice(*entry[form])].tobytes()} if form in entry else {}

    entries = archive.manifest["gpu"]["kernels"]
    return [KernelCode(**entry | part(entry, "assembly") | part(entry, "binary")) for entry in entries]


@dataclass
class _Recording:
    replay: Replay
    bases: Sequence[int]
    entries: Sequence[dict[str, Any]]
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
    verdict: tuple[Owned, Any] | None = None

    def buffer(self, region: int, size: int) -> int:
        """The address of memory that is kept from call to call."""
        if region not in self.buffers or self.buffers[region][1] < size:
            if region in self.buffers:
                self.device.synchronize(self.stream)
                del self.buffers[region]
            self.buffers[region] = self.device.allocate(size), size
        address: int = self.buffers[region][0].handle
        return address


class Program:
    """A module's code and weights on one device."""

    def __init__(self, archive: Archive, device: Device) -> None:
        self.device, self._manifest = device, archive.manifest
        self._launches, self._verdict_words = archive.manifest["gpu"]["launches"], archive.manifest["verdict_words"]
        if not device.can_run(archive.manifest["target"]):
            raise DeviceError(
                f"the module was compiled for {archive.manifest['target']}, but this GPU is a {device.chip}"
            )

        def load(code: KernelCode) -> tuple[KernelCode, Any]:
            with device.current():
                return code, device.load(code)

        with ThreadPoolExecutor(available_cores()) as pool, device.current():
            loading = pool.map(load, kernel_codes(archive))
            self._constants = [device.allocate(size) for size in (ZEROS_BYTES, len(archive.weights))]
            for memory, contents in zip(
                self._constants, (np.zeros(ZEROS_BYTES, np.uint8), archive.weights), strict=True
            ):
                device.upload(memory.handle, contents, 0)
            device.synchronize(0)
            self._kernels = list(loading)
        self._queues: dict[int, Queue] = {}

    def queue(self, stream: int) -> Queue:
        return self._queues.get(stream) or self._queues.setdefault(stream, Queue(self.device, stream))

    def _bases(self, queue: Queue, plan: Plan, inputs: Sequence[int], outputs: Sequence[int]) -> list[int]:
        if self._verdict_words and queue.verdict is None:
            memory, contents = self.device.allocate_mapped(8 * self._verdict_words)
            queue.verdict = memory, contents.view(np.int64)
        verdict = [queue.verdict[0].handle] if queue.verdict else []
        zeros, weights = self._constants
        workspace = queue.buffer(Region.WORKSPACE, plan.workspace_bytes)
        return [0, zeros.handle, weights.handle, workspace, *inputs, *verdict, *outputs]

    def _launch(self, entry: dict[str, Any], answers: Sequence[int], bases: Sequence[int]) -> Launch:
        def address(place: Sequence[Any]) -> int:
            return bases[int(place[0])] + resolved(place[1], answers)

        def tensor_map(described: dict[str, Any]) -> TensorMap:
            extents, strides = (tuple(resolved(x, answers) for x in described[key]) for key in ("extents", "strides"))
            start = address(described["place"])
            if not all(extents):  # Drivers refuse an empty tensor, and one zero reads the same.
                start, extents, strides = bases[Region.ZEROS], (1,) * len(extents), (16,) * len(strides)
            box = tuple(described["box"]) + (1,) * (len(extents) - 2)
            return TensorMap(start, described["item_bytes"], extents, strides, box, described["is_swizzled"])

        (code, loaded), blocks = self._kernels[entry["kernel"]], resolved(entry["blocks"], answers)
        if code.blocks_of_a_unit:
            blocks = min(blocks, max(self.device.units * code.blocks_of_a_unit // code.cluster, 1) * code.cluster)
        return Launch(
            code, loaded, blocks, list(map(address, entry["arguments"])), list(map(tensor_map, entry["maps"]))
        )

    def _record(self, plan: Plan, bases: Sequence[int]) -> _Recording:
        entries = [entry for entry in self._launches if resolved(entry["blocks"], plan.answers)]
        readers: dict[int, list[int]] = {}
        for number, entry in enumerate(entries):
            for region, _ in entry["arguments"]:
                readers.setdefault(region, []).append(number)
        launches = [self._launch(entry, plan.answers, bases) for entry in entries]
        return _Recording(self.device.replay(launches), bases, entries, readers)

    def run(self, queue: Queue, plan: Plan, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        """Put a call on the queue. It waits only for the verdict on its data, which is usually the first launch."""
        bases, recording = self._bases(queue, plan, inputs, outputs), queue.recordings.get(plan)
        if recording is None:
            recording = queue.recordings[plan] = self._record(plan, bases)
        elif bases != recording.bases:
            moved = (n for n, (old, new) in enumerate(zip(recording.bases, bases, strict=True)) if old != new)
            numbers = {number for region in moved for number in recording.readers.get(region, ())}
            recording.replay.update((n, self._launch(recording.entries[n], plan.answers, bases)) for n in numbers)
            recording.bases = bases
        if self.device.is_capturing(queue.stream):
            queue.captured.append(queue.buffers[Region.WORKSPACE][0])
            Replay.run(recording.replay, queue.stream)
        elif queue.verdict is None:
            recording.replay.run(queue.stream)
        else:
            queue.verdict[1][0] = _UNWRITTEN
            recording.replay.run(queue.stream)
            self._await_verdict(queue.verdict[1], queue.stream)

    def _await_verdict(self, verdict: Any, stream: int) -> None:
        while all(verdict[0] == _UNWRITTEN for _ in range(_POLLS_BETWEEN_QUERIES)) and not self.device.is_idle(stream):
            pass
        if verdict[0]:
            self.device.synchronize(stream)
            raise InputError(self._manifest["requirements"][verdict[0] - 1].format(*verdict[1:]))

    def measure(self, queue: Queue, plan: Plan, inputs: Sequence[int], outputs: Sequence[int]) -> list[Measurement]:
        """Run a call a dispatch at a time."""
        bases = self._bases(queue, plan, inputs, outputs)
        launches = (self._launch(entry, plan.answers, bases) for entry in self._launches)
        return [self.device.measure(launch, queue.stream) if launch.blocks else Measurement(0) for launch in launches]
