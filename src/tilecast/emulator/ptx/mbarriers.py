"""mbarriers. A phase ends when all arrivals and all expected bytes are in. Transfers land when that is seen."""

import numpy as np

from tilecast.emulator.machine import Instruction
from tilecast.emulator.memory import Access, Array, Fault
from tilecast.emulator.ptx.state import RANK_SHIFT, TYPES, U32, Decoder, PtxMachine, Statement


class MBarrier:
    def __init__(self, machine: PtxMachine, count: int, agent: int) -> None:
        self.shared = machine.shared
        self.count = count
        self.agent = agent
        self.missing = count
        self.missing_bytes = 0
        self.phases = 0
        self.told, self.known = (np.zeros(machine.shared.clocks.shape[1], np.int32) for _ in range(2))
        self.coming: list[tuple[Access, Array]] = []
        self.complete: list[tuple[Access, Array]] = []

    def change(self, arrivals: int = 0, expected_bytes: int = 0) -> None:
        self.missing = self.missing - arrivals
        self.missing_bytes = self.missing_bytes + expected_bytes
        if self.missing < 0:
            raise Fault("more threads arrive at an mbarrier than it counts")
        if not self.missing and not self.missing_bytes:
            self.missing = self.count
            self.phases = self.phases + 1
            self.told[self.agent] = self.phases
            self.known = self.told.copy()
            self.complete = self.complete + self.coming
            self.coming = []

    def arrive(self, wave: int, arrivals: int, expected_bytes: int = 0) -> None:
        np.maximum(self.told, self.shared.clocks[wave], out=self.told)
        self.change(arrivals, expected_bytes)

    def observe(self, wave: int) -> None:
        while self.complete:
            self.shared.land(*self.complete.pop(0), self.agent, self.phases)
        np.maximum(self.shared.clocks[wave], self.known, out=self.shared.clocks[wave])


def mbarrier_at(m: PtxMachine, address: int) -> MBarrier:
    if address not in m.mbarriers:
        raise Fault("the mbarrier has not been initialised")
    mbarrier: MBarrier = m.mbarriers[address]
    return mbarrier


def addressed(m: PtxMachine, operand: str) -> list[tuple[int, int, int]]:
    """Each wave with each address that its lanes name, and how many of them name it."""
    access = m.in_cluster(m.aligned(m.address(operand), 8, m.active), 8)
    pairs, counts = np.unique(access.waves << 32 | access.addresses, return_counts=True)
    return [(pair >> 32, pair % 2**32, count) for pair, count in zip(pairs.tolist(), counts.tolist(), strict=True)]


def _initialise(m: PtxMachine, s: Statement) -> None:
    span = m.shared.size * m.kernel.cluster
    agents = m.kernel.facts.setdefault("mbarrier_agents", {})
    for _, address, _ in addressed(m, s.operands[0]):
        m.mbarriers[address] = MBarrier(
            m, int(s.operands[1]), m.shared.waves + agents.setdefault(address % span, len(agents))
        )


def _arrive(m: PtxMachine, s: Statement) -> None:
    expected = int(s.operands[2]) if s.has("expect_tx") else 0
    for wave, address, count in addressed(m, s.operands[1]):
        mbarrier_at(m, address).arrive(wave, count, count * expected)
    m.shared.tick(m.selected)


def _has_passed(m: PtxMachine, s: Statement) -> Array:
    parities = m.whole(s.operands[2], U32)[np.arange(len(m.selected)), m.present.argmax(1)]
    phases = [mbarrier_at(m, address).phases for _, address, _ in addressed(m, s.operands[1])]
    return np.asarray(np.array(phases) % 2 != parities % 2)


def _pass(m: PtxMachine, s: Statement) -> None:
    for wave, address, _ in addressed(m, s.operands[1]):
        mbarrier_at(m, address).observe(wave)
    m.set(s.operands[0], m.get("1", TYPES["pred"]))


def _mbarrier(s: Statement) -> Instruction:
    if s.modifiers[:2] == ["try_wait", "parity"]:  # It tries for as long as it takes.
        return Instruction(s.text, lambda m: _pass(m, s), lambda m: _has_passed(m, s))
    action = {"init": _initialise, "arrive": _arrive}[s.modifiers[0]]
    return s.does(lambda m: action(m, s))


def _in_other_block(s: Statement) -> Instruction:
    target, address, rank = s.operands
    return s.does(lambda m: m.set(target, m.get(address, U32) % 2**RANK_SHIFT | m.get(rank, U32) << RANK_SHIFT))


DECODERS: dict[str, Decoder] = {"mbarrier": _mbarrier, "mapa": _in_other_block}
