"""Running waves side by side. Of those that can go on, the ones furthest back always do, so that they meet again."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilecast.emulator.banks import lost_cycles
from tilecast.emulator.memory import Access, Array, Fault, GlobalMemory
from tilecast.emulator.shared import InFlight, SharedMemory
from tilecast.errors import DeviceError
from tilecast.support.launch import Grid, TensorMap

ENDED = 2**30
BARRIERS = 17  # Sixteen named ones in each block, and then the cluster's.


@dataclass
class Instruction:
    text: str
    execute: Callable[[Any], object]
    is_ready: Callable[[Any], Array] | None = None  # For each selected wave. The others are parked.
    ends_run: bool = False  # Whether it may change where waves are, or whether they can go on.


@dataclass
class Kernel:
    name: str
    chip: str
    machine: "type[Machine]"
    wave: int
    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    shared_bytes: int = 0
    cluster: int = 1
    shared_word: int = 4  # The narrowest write to shared memory.
    facts: dict[str, Any] = field(default_factory=dict)  # What the instruction set's own code needs.


def undecodable(cause: str) -> Callable[[Any], None]:
    """An instruction that fails only if it is reached."""

    def execute(machine: Any) -> None:
        raise Fault(cause)

    return execute


class Machine(ABC):
    """Instructions act on the *selected* waves, and within them on the *active* lanes."""

    lanes_diverge: bool  # Whether each lane has a place of its own in the code.
    counts_conflicts = False

    def __init__(self, kernel: Kernel, grid: Grid, blocks: range, memory: GlobalMemory) -> None:
        self.kernel = kernel
        self.grid = grid
        self.blocks = blocks
        self.memory = memory
        self.conflicts = 0
        self.width = kernel.wave
        self.block_waves = -(-grid.thread_count // kernel.wave)
        self.waves = len(blocks) * self.block_waves
        self.block_of, within = np.divmod(np.arange(self.waves), self.block_waves)
        self.thread = within[:, None] * self.width + np.arange(self.width)
        self.places = np.zeros((self.waves, self.width if self.lanes_diverge else 1), np.int64)
        self.places[self.thread[:, : self.places.shape[1]] >= grid.thread_count] = ENDED
        self._parked = np.zeros(self.places.shape, bool)
        self._asleep = np.zeros(self.waves, bool)
        size = grid.shared_bytes + kernel.shared_bytes
        cluster_waves = kernel.cluster * self.block_waves
        self.shared = SharedMemory(len(blocks), size, cluster_waves, self.waves, kernel.shared_word)
        self.copies = InFlight(self.waves, self.shared.land)
        self._arrived = np.zeros((BARRIERS, self.waves), bool)
        self._sleeps_at = np.full(self.waves, -1)
        self._told = np.zeros((BARRIERS, *self.shared.clocks.shape), np.int32) if size else None
        self._entries = set(kernel.labels.values())

    @abstractmethod
    def start(self, arguments: Sequence[int | TensorMap] | bytes) -> None: ...

    def coordinates(self, of_block: bool) -> list[Array]:
        """Each wave's block, or each lane's thread, as x, y and z."""
        number = self.blocks.start + self.block_of[:, None] if of_block else self.thread
        x, y, _ = self.grid.blocks if of_block else self.grid.threads
        return [number % x, number // x % y, number // (x * y)]

    def _select(self, here: Array) -> None:
        has_any = here.any(1)
        self.selected = np.flatnonzero(has_any)
        self.rows: Any = slice(None) if len(self.selected) == self.waves else self.selected
        self._here = here
        self.present = here[self.rows]
        self.is_whole = bool(self.present.all())

    @property
    @abstractmethod
    def active(self) -> Array | None:
        """Which lanes of the selected waves take part, or None for all of them."""

    def run(self) -> None:
        has_progressed = True
        self._place = 0
        try:
            with np.errstate(all="ignore"):
                while not (self.places == ENDED).all():
                    places = np.where(self._parked | self._asleep[:, None], ENDED, self.places)
                    if (place := int(places.min())) < ENDED:
                        self._select(places == place)
                        has_progressed |= self._run_from(place)
                    elif has_progressed:
                        self._parked[:] = False
                        has_progressed = False
                    else:
                        self._deadlock()
        except Fault as fault:
            wave = int(self.selected[0]) if fault.wave is None else fault.wave
            block, own = divmod(wave, self.block_waves)
            where = f"block {self.blocks[block]}, wave {own}, lane {fault.lane}"
            text = self.kernel.instructions[self._place].text
            raise DeviceError(f"{self.kernel.name}: at `{text}` in {where}: {fault}") from None

    def _deadlock(self) -> None:
        wave, lane = np.argwhere(self.places < ENDED)[0]
        self._place = int(self.places[wave, lane] - self._asleep[wave])
        raise Fault("a deadlock: it waits for something that never happens", int(wave), int(lane))

    def _run_from(self, start: int) -> bool:
        """Run the selection to the end of a straight stretch. Returns whether anything was done."""
        for place in range(start, len(self.kernel.instructions)):
            instruction = self.kernel.instructions[place]
            self._place = place
            if place > start and place in self._entries:
                self.places[self._here] = place
                return True
            if instruction.is_ready and not (is_ready := instruction.is_ready(self)).all():
                self.places[self._here] = place
                self._parked[self.selected[~is_ready]] |= self.present[~is_ready]
                return place > start
            if instruction.ends_run:
                self.places[self._here] = place + 1
            instruction.execute(self)
            if instruction.ends_run:
                return True
        raise Fault("it runs past the end of the kernel")

    def jump(self, place: int, is_taken: Array | bool = True) -> None:
        self.places[self.rows] = np.where(self.present & is_taken, place, self.places[self.rows])
        if place == ENDED and self._asleep.any():
            self._open_barrier(0, None)

    def arrive(self, barrier: int, waves: Array, threads: int | None = None, sleeps: bool = True) -> None:
        """Without a number of threads, a barrier opens once all waves that have not ended are there."""
        if self._arrived[barrier, waves].any():
            raise Fault("a wave arrives at a barrier twice before it opens")
        self._arrived[barrier, waves] = True
        if self._told is not None:
            self._told[barrier, waves] = self.shared.clocks[waves]
            self.shared.tick(waves)
        if sleeps:
            self._asleep[waves] = True
            self._sleeps_at[waves] = barrier
        self._open_barrier(barrier, threads)

    def _open_barrier(self, barrier: int, threads: int | None) -> None:
        members = self.shared.waves if barrier == BARRIERS - 1 else self.block_waves
        arrived = self._arrived[barrier].reshape(-1, members)
        has_ended = (self.places == ENDED).all(1)
        if threads is None:
            opens = (arrived | has_ended.reshape(-1, members)).all(1) & arrived.any(1)
        else:
            opens = arrived.sum(1) * self.width >= threads
        passing = (arrived & opens[:, None]).reshape(-1)
        waking = passing & self._asleep & (self._sleeps_at == barrier)
        if self._told is not None and waking.any():
            told = (self._told[barrier] * passing[:, None]).reshape(len(opens), members, -1).max(1)
            self.shared.clocks[waking] = np.maximum(self.shared.clocks[waking], told[np.flatnonzero(waking) // members])
        self._asleep[waking] = False
        self._arrived[barrier, passing] = False

    def access(self, addresses: Array, active: Array | None) -> Access:
        """`addresses` has one for each lane of the selected waves."""
        addresses = np.broadcast_to(addresses, (len(self.selected), self.width)).astype(np.int64)
        if active is None:
            lanes = np.tile(np.arange(self.width), len(self.selected))
            return Access(np.repeat(self.selected, self.width), lanes, addresses.reshape(-1))
        rows, lanes = np.nonzero(active)
        return Access(self.selected[rows], lanes, addresses[rows, lanes])

    def in_shared(self, access: Access, size: int, blocks: Array | None = None) -> Access:
        """From offsets within a block's shared memory, by default the wave's own."""
        is_outside = (access.addresses < 0) | (access.addresses + size > self.shared.size)
        access.refuse(is_outside, "shared memory is accessed out of bounds, at byte {address}")
        blocks = self.block_of[access.waves] if blocks is None else blocks
        return access._replace(addresses=access.addresses + blocks * self.shared.size)

    def count_conflicts(self, addresses: Array, active: Array | None, size: int, is_read: bool) -> None:
        if self.counts_conflicts:
            addresses = np.broadcast_to(addresses, (len(self.selected), self.width)).astype(np.int64)
            idle = addresses if active is None else np.where(active, addresses, -1)
            self.conflicts += lost_cycles(self.kernel.chip, idle, size, is_read)

    def spread(self, rows: Array, active: Array | None) -> Array:
        """From a row for each entry of an access back to the lanes of the selected waves."""
        if active is None:
            return rows.reshape(len(self.selected), self.width, rows.shape[1])
        whole = np.zeros((len(self.selected), self.width, rows.shape[1]), rows.dtype)
        whole[active] = rows
        return whole


def gathered(values: Array, active: Array | None) -> Array:
    """From the lanes of the selected waves to a row of bytes for each entry of an access."""
    rows = values.reshape(-1, values.shape[-1]) if active is None else values[active]
    return np.ascontiguousarray(rows).view(np.uint8)
