"""Shared memory, with a check for races that does not depend on the order in which waves happen to run.

Each wave has a vector clock: how far it knows every *agent* of its cluster to have got. Agents are the waves, and
the mbarriers through which transfers land. Each word remembers who wrote it when, and when each wave last read it.
An access must know of every earlier one that conflicts with it.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tilecast.emulator.memory import POISON, Access, Array, as_runs, runs_of

MOST_MBARRIERS = 96
_IN_FLIGHT = np.iinfo(np.int32).max


class SharedMemory:
    """Addresses run over all blocks' memories, laid end to end."""

    def __init__(self, blocks: int, size: int, waves: int, agents: int, word: int) -> None:
        """`waves` are those of a whole cluster, of which there are `agents` in all of the blocks."""
        self.size = size
        self.waves = waves
        self._word = word
        self.bytes = np.full(blocks * size, POISON, np.uint8)
        words = -(-blocks * size // word)
        self._writer = np.zeros(words, np.int16)
        self._written_at = np.zeros(words, np.int32)
        self._read_at = np.zeros((words, waves), np.int32)
        self.clocks = np.zeros((agents, waves + MOST_MBARRIERS), np.int32)
        self.clocks[np.arange(agents), np.arange(agents) % waves] = 1

    def tick(self, waves: Array) -> None:
        """What these waves do from now on is not known to those that have heard from them."""
        self.clocks[waves, waves % self.waves] += 1

    def _words(self, access: Access, size: int) -> Array:
        return access.addresses[:, None] // self._word + np.arange(max(size // self._word, 1))

    def _check_writers(self, access: Access, words: Array, verb: str) -> None:
        written_at = self._written_at[words]
        is_unknown = written_at > self.clocks[access.waves[:, None], self._writer[words]]
        if is_unknown.any():
            access.refuse(written_at == _IN_FLIGHT, f"a wait is missing: it {verb} what a transfer has yet to bring")
            access.refuse(is_unknown, f"a race, or a barrier is missing: it {verb} what another wave wrote")

    def read(self, access: Access, size: int) -> Array:
        words = self._words(access, size)
        agents = access.waves % self.waves
        self._check_writers(access, words, "reads")
        self._read_at[words, agents[:, None]] = self.clocks[access.waves, agents][:, None]
        return runs_of(self.bytes, size)[access.addresses].view(np.uint8).reshape(-1, size)

    def begin_write(self, access: Access, size: int) -> None:
        words = self._words(access, size)
        self._check_writers(access, words, "overwrites")
        is_unknown = self._read_at[words] > self.clocks[access.waves, None, : self.waves]
        access.refuse(is_unknown, "a race, or a barrier is missing: it overwrites what another wave reads")
        self._written_at[words] = _IN_FLIGHT

    def land(self, access: Access, data: Array, agent: int | None = None, time: int = 0) -> None:
        """Finish a write. By default it counts as made just now by the waves that began it."""
        words = self._words(access, data.shape[1])
        runs = runs_of(self.bytes, data.shape[1])
        runs[access.addresses] = as_runs(data)
        own = access.waves % self.waves
        self._writer[words] = own[:, None] if agent is None else agent
        self._written_at[words] = self.clocks[access.waves, own][:, None] if agent is None else time
        if agent is None and (is_lost := self._writer[words[:, 0]] != own).any():
            access.refuse(is_lost & (runs[access.addresses] != as_runs(data)), "a race: two waves write one place")

    def write(self, access: Access, data: Array) -> None:
        self.begin_write(access, data.shape[1])
        self.land(access, data)


@dataclass
class Transfer:
    access: Access
    data: Array
    groups: Array

    def part(self, chosen: Array) -> "Transfer":
        return Transfer(self.access.part(chosen), self.data[chosen], self.groups[chosen])


class InFlight:
    """Accesses that have been issued and not yet waited for. Each wave closes them in groups, which end in order."""

    def __init__(self, waves: int, complete: Callable[[Access, Array], object]) -> None:
        self.closed = np.zeros(waves, np.int64)
        self.done = np.zeros(waves, np.int64)
        self._complete = complete
        self._transfers: list[Transfer] = []

    def add(self, access: Access, data: Array) -> None:
        self._transfers.append(Transfer(access, data, self.closed[access.waves]))

    def take(self, is_due: Callable[[Transfer], Array]) -> list[Transfer]:
        taken: list[Transfer] = []
        kept: list[Transfer] = []
        for transfer in self._transfers:
            due = is_due(transfer)
            if due.all() or not due.any():
                (taken if due.all() else kept).append(transfer)
            else:
                taken.append(transfer.part(due))
                kept.append(transfer.part(~due))
        self._transfers = kept
        return taken

    def wait(self, waves: Array, left_in_flight: int) -> None:
        self.done[waves] = np.maximum(self.done[waves], self.closed[waves] - left_in_flight)
        for transfer in self.take(lambda each: each.groups < self.done[each.access.waves]):
            self._complete(transfer.access, transfer.data)
