"""PTX instructions that steer lanes, and that make them meet."""

import numpy as np

from tilecast.emulator.machine import BARRIERS, ENDED, Instruction
from tilecast.emulator.ptx.state import TYPES, U32, Decoder, PtxMachine, Statement


def _branch(s: Statement) -> Instruction:
    def execute(m: PtxMachine) -> None:
        m.jump(m.kernel.labels[s.operands[0]] if s.operands else ENDED, True if m.active is None else m.active)

    return s.does(execute, ends_run=True)


def _barrier(s: Statement) -> Instruction:
    if s.has("warp") or (s.has("cluster") and s.has("arrive")):  # The cluster's barrier is all at its wait.
        return s.together(lambda m: None)
    if s.has("cluster"):
        return s.together(lambda m: m.arrive(BARRIERS - 1, m.selected), ends_run=True)

    def execute(m: PtxMachine) -> None:
        numbers = m.whole(s.operands[0], U32)[:, 0]
        threads = int(m.get(s.operands[1], U32)[0, 0]) if s.operands[1:] else None
        for number in np.unique(numbers):
            m.arrive(int(number), m.selected[numbers == number], threads, sleeps=not s.has("arrive"))

    return s.together(execute, ends_run=True)


def _shuffle(s: Statement) -> Instruction:
    is_relative = {"bfly": True, "idx": False}[s.modifiers[1]]

    def execute(m: PtxMachine) -> None:
        lanes = (np.arange(m.width) * is_relative ^ m.whole(s.operands[2], U32)) % m.width
        target, _, flag = s.operands[0].partition("|")
        m.set(target, np.take_along_axis(m.whole(s.operands[1], U32), lanes, 1))
        m.set(flag or "_", m.get("1", TYPES["pred"]))

    return s.together(execute)


def _nothing(s: Statement) -> Instruction:
    """Kernels run one after another here, caches are coherent, and registers are without number."""
    return s.does(lambda m: None)


DECODERS: dict[str, Decoder] = {
    **dict.fromkeys(("bra", "ret", "exit"), _branch),
    **dict.fromkeys(("bar", "barrier"), _barrier),
    "shfl": _shuffle,
    **dict.fromkeys(("griddepcontrol", "fence", "prefetch", "setmaxnreg"), _nothing),
}
