"""Instructions that move values between the lanes of a wave."""

import re
from collections.abc import Callable

import numpy as np

from tilecast.emulator.amd.state import TYPES, U32, AmdMachine, Decoders, Statement, operand
from tilecast.emulator.machine import Instruction
from tilecast.emulator.memory import Array

# For each control of DPP, the lane that a lane reads given the control's value, or -1. A row is sixteen lanes.
_PATTERNS: dict[str, Callable[[Array, list[int]], Array]] = {
    "quad_perm": lambda lane, n: lane - lane % 4 + np.array(n)[lane % 4],
    "row_shl": lambda lane, n: np.where(lane % 16 + n[0] < 16, lane + n[0], -1),
    "row_shr": lambda lane, n: np.where(lane % 16 >= n[0], lane - n[0], -1),
    "row_ror": lambda lane, n: lane - lane % 16 + (lane - n[0]) % 16,
    "row_xmask": lambda lane, n: lane ^ n[0],
    "row_mirror": lambda lane, n: lane ^ 15,
    "row_half_mirror": lambda lane, n: lane ^ 7,
    "row_bcast": lambda lane, n: lane - lane % (n[0] + 1) - 1,
}
DPP_OPTIONS = (*_PATTERNS, "row_mask", "bank_mask", "bound_ctrl")


def _across(m: AmdMachine, value: Array) -> Array:
    return np.broadcast_to(value, (len(m.selected), m.width))


def from_other_lanes(m: AmdMachine, s: Statement, value: Array) -> tuple[Array, Array]:
    """The first operand as DPP brings it, and which lanes write their result."""
    lane = np.arange(m.width)
    control = next(option for option in s.options if option in _PATTERNS)
    source = _PATTERNS[control](lane, list(map(int, re.findall(r"\d+", s.options[control]))))
    exists = (source >= 0) & (True if m.active is None else m.active[:, source])
    rows, banks = (int(s.options.get(option, "15"), 0) for option in ("row_mask", "bank_mask"))
    is_enabled = (rows >> lane // 16) & (banks >> lane // 4 % 4) & 1 > 0
    return np.where(exists, _across(m, value)[:, source], 0), is_enabled & (exists | ("bound_ctrl" in s.options))


def _gather(m: AmdMachine, target: str, source: str, lanes: Array) -> None:
    """Idle lanes give zero."""
    values = _across(m, m.get(source, U32)) * (True if m.active is None else m.active)
    m.set(target, np.take_along_axis(values, _across(m, lanes % m.width), 1))
    m.issue("lds", target)


def _swizzle(s: Statement) -> Instruction:
    mode, *numbers = re.findall(r"\w+", s.options["offset"])[1:]
    flipped = int(numbers[0]) - {"SWAP": 0, "REVERSE": 1}[mode]
    return s.does(lambda m: _gather(m, s.operands[0], s.operands[1], np.arange(m.width) ^ flipped))


def _permute(s: Statement) -> Instruction:
    target, address, source = s.operands
    return s.does(lambda m: _gather(m, target, source, (m.get(address, U32) + int(s.options.get("offset", 0))) // 4))


def _read_lane(s: Statement) -> Instruction:
    def execute(m: AmdMachine) -> None:
        lane = m.get(s.operands[2], U32) % m.width if s.operands[2:] else m.mask("exec").argmax(1)[:, None]
        m.set(s.operands[0], np.take_along_axis(m.get(s.operands[1], U32), _across(m, lane)[:, :1], 1))

    return s.does(execute)


def _write_lane(s: Statement) -> Instruction:
    def execute(m: AmdMachine) -> None:
        old, new, lane = (m.get(x, U32) for x in s.operands)
        m.set_word(operand(s.operands[0]).registers[0], np.where(np.arange(m.width) == lane, new, old), True)

    return s.does(execute)


def _swap(s: Statement, span: str | None) -> Instruction:
    """Every second run of lanes of the first operand with the run before it of the second. Or all of both."""

    def execute(m: AmdMachine) -> None:
        a, b, lane = *(m.get(x, U32).copy() for x in s.operands), np.arange(m.width)
        is_odd, partner = (True, lane) if span is None else (lane & int(span) > 0, lane ^ int(span))
        m.set(s.operands[0], np.where(is_odd, b[:, partner], a))
        m.set(s.operands[1], np.where(is_odd & (span is not None), b, a[:, partner]))

    return s.does(execute)


def _swap_halves(s: Statement) -> Instruction:
    def execute(m: AmdMachine) -> None:
        values = [m.get(x, TYPES["u16"]) for x in s.operands]
        for target, value in zip(s.operands, reversed(values), strict=True):
            m.set(target, value)

    return s.does(execute)


def _count_lanes_below(s: Statement, half: str) -> Instruction:
    def execute(m: AmdMachine) -> None:
        below = (1 << np.clip(np.arange(m.width) - 32 * (half == "hi"), 0, 32)) - 1
        m.set(s.operands[0], np.bitwise_count(m.get(s.operands[1], U32) & below) + m.get(s.operands[2], U32))

    return s.does(execute)


DECODERS: Decoders = (
    (r"ds_swizzle_b32", _swizzle),
    (r"ds_bpermute_b32", _permute),
    (r"v_read(?:first)?lane_b32", _read_lane),
    (r"v_writelane_b32", _write_lane),
    (r"v_(?:permlane(16|32)_)?swap_b32", _swap),
    (r"v_swap_b16", _swap_halves),
    (r"v_mbcnt_(lo|hi)_u32_b32", _count_lanes_below),
)
