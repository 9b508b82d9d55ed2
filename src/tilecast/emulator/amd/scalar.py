"""Instructions that a whole wave runs once: scalar arithmetic, branches, barriers and waits."""

import re
from collections.abc import Callable

import numpy as np

from tilecast.emulator.amd.operations import COMPARISONS, NARROW_OPERANDS, OPERATIONS
from tilecast.emulator.amd.state import TYPES, U32, AmdMachine, Decoders, Statement
from tilecast.emulator.machine import ENDED, Instruction
from tilecast.emulator.memory import Array
from tilecast.emulator.numbers import bit_field

# These set the condition code if their result is not zero.
_TESTED = {"and", "or", "xor", "not", "andn2", "orn2", "nand", "nor", "xnor", "lshl", "lshr", "ashr", "abs"}
_TESTED |= {"absdiff", "bcnt0", "bcnt1"}
_COUNTERS = {"vmcnt": "vm", "loadcnt": "vm", "lgkmcnt": "lds", "dscnt": "lds", "kmcnt": "km"}


def _set_condition(m: AmdMachine, holds: Array) -> None:
    m.set("scc", holds.astype(U32))


def _sources(m: AmdMachine, s: Statement, name: str, kind: str) -> list[Array]:
    """A name that ends in k takes a 16-bit constant, and its result is also its first operand."""
    dtype = TYPES[kind]
    if name.endswith("k"):
        constant = m.get(s.operands[1], TYPES[f"{kind[0]}16"]).astype(dtype)
        return [constant] if name == "movk" else [m.get(s.operands[0], dtype), constant]
    return [m.get(x, U32 if NARROW_OPERANDS.get(name) == n else dtype) for n, x in enumerate(s.operands[1:])]


def _operation(s: Statement, name: str, kind: str) -> Instruction:
    function = OPERATIONS[name]

    def execute(m: AmdMachine) -> None:
        values = _sources(m, s, name, kind)
        result = function(*values).copy()
        if name in _TESTED:
            _set_condition(m, result != 0)
        elif name in ("min", "max") and kind[0] != "f":
            _set_condition(m, result != values[1])
        elif ("add" in name or name == "sub") and kind in ("i32", "u32"):  # The overflow, or the carry.
            _set_condition(m, function(*(x.astype(np.int64) for x in values)) != result)
        m.set(s.operands[0], result)

    return s.does(execute)


def _with_carry(s: Statement, name: str) -> Instruction:
    def execute(m: AmdMachine) -> None:
        a, b, carry = (m.get(x, U32).astype(np.int64) for x in (*s.operands[1:], "scc"))
        result = a + b + carry if name == "addc" else a - b - carry
        m.set(s.operands[0], result.astype(U32))
        _set_condition(m, result >> 32 != 0)

    return s.does(execute)


def _field(s: Statement, kind: str) -> Instruction:
    def execute(m: AmdMachine) -> None:
        x = m.get(s.operands[1], TYPES[kind])
        control = m.get(s.operands[2], U32)
        result = bit_field(x, control % (8 * x.itemsize), control >> 16 & 127)
        m.set(s.operands[0], result)
        _set_condition(m, result != 0)

    return s.does(execute)


def _compare(s: Statement, form: str, relation: str, kind: str) -> Instruction:
    holds, dtype = COMPARISONS[relation], TYPES[kind]
    if form:
        return s.does(lambda m: _set_condition(m, holds(*_sources(m, s, form, kind))))
    return s.does(lambda m: _set_condition(m, holds(*(m.get(x, dtype) for x in s.operands))))


def _test_bit(s: Statement, wanted: str, kind: str) -> Instruction:
    def execute(m: AmdMachine) -> None:
        _set_condition(
            m, OPERATIONS["lshr"](m.get(s.operands[0], TYPES[kind]), m.get(s.operands[1], U32)) & 1 == int(wanted)
        )

    return s.does(execute)


def _set_bit(s: Statement, wanted: str, kind: str) -> Instruction:
    def execute(m: AmdMachine) -> None:
        x = m.get(s.operands[0], TYPES[kind])
        bit = OPERATIONS["lshl"](np.ones_like(x), m.get(s.operands[1], U32))
        m.set(s.operands[0], x | bit if wanted == "1" else x & ~bit)

    return s.does(execute)


def _select(s: Statement, kind: str) -> Instruction:
    target, a, b = s.operands
    return s.does(lambda m: m.set(target, np.where(m.get("scc", U32), m.get(a, TYPES[kind]), m.get(b, TYPES[kind]))))


def _extend(s: Statement, kind: str) -> Instruction:
    return s.does(lambda m: m.set(s.operands[0], m.get(s.operands[1], TYPES[kind]).astype(np.int32)))


def _pack(s: Statement, low: str, high: str) -> Instruction:
    def execute(m: AmdMachine) -> None:
        a, b = (m.get(x, U32) >> 16 * (half == "h") for x, half in zip(s.operands[1:], (low, high), strict=True))
        m.set(s.operands[0], a & 0xFFFF | b << 16)

    return s.does(execute)


def _save_mask(s: Statement, name: str, kind: str) -> Instruction:
    function = OPERATIONS[name]
    dtype = TYPES[kind]
    mask = "exec" if kind == "b64" else "exec_lo"

    def execute(m: AmdMachine) -> None:
        old = m.get(mask, dtype).copy()
        new = function(m.get(s.operands[1], dtype), old)
        m.set(s.operands[0], old)
        m.set(mask, new)
        _set_condition(m, new != 0)

    return s.does(execute)


def _branch(s: Statement, condition: str | None = None, wanted: str = "") -> Instruction:
    def is_taken(m: AmdMachine) -> Array | bool:
        if condition is None:
            return True
        is_set = (
            m.get("scc", U32) != 0 if condition == "scc" else m.mask(condition if m.width == 64 else f"{condition}_lo")
        )
        return np.asarray(is_set.any(1, keepdims=True) == (wanted in ("1", "nz")))

    return s.does(lambda m: m.jump(m.kernel.labels[s.operands[0]] if s.operands else ENDED, is_taken(m)), ends_run=True)


def _wait(s: Statement, named: str | None = None) -> Instruction:
    """gfx12 names its counters in the opcode, and gives each a byte of the operand."""
    if named is None:
        counts = [(name, int(count)) for name, count in re.findall(r"(\w+)\((\d+)\)", s.text)]
    else:
        counts = [(name, int(s.operands[0], 0) >> 8 * n & 63) for n, name in enumerate(reversed(named.split("_")))]

    def execute(m: AmdMachine) -> None:
        for name, count in counts:
            if name in _COUNTERS:
                m.counters[_COUNTERS[name]].wait(m.selected, count)

    return s.does(execute)


def _set_mode(s: Statement) -> Instruction:
    """Only the handling of denormals may change. They are always kept here."""
    if not re.fullmatch(r"hwreg\(HW_REG_MODE, [46], 2\)", s.operands[0]):
        raise KeyError(s.text)
    return s.does(lambda m: None)


def _plain(execute: Callable[[AmdMachine], object], ends_run: bool = False) -> Callable[[Statement], Instruction]:
    return lambda s: s.does(execute, ends_run)


DECODERS: Decoders = (
    # Hints, and hazards that only a real pipeline has.
    (
        r"s_(?:nop|clause|delay_alu|wait_alu|waitcnt_depctr|waitcnt_vscnt|sendmsg|setprio|barrier_signal|code_end"
        r"|set_inst_prefetch_distance)|buffer_gl\d_inv|global_(?:inv|wb)|v_nop",
        _plain(lambda m: None),
    ),
    (r"s_setreg_imm32_b32", _set_mode),
    (r"s_barrier(?:_wait)?", _plain(lambda m: m.arrive(0, m.selected), ends_run=True)),
    (r"s_waitcnt", _wait),
    (r"s_wait_(\w+cnt)", _wait),
    (r"s_(?:branch|endpgm)", _branch),
    (r"s_cbranch_(scc|vcc|exec)(0|1|z|nz)", _branch),
    (r"s_(\w+)_saveexec_(b\d\d)", _save_mask),
    (r"s_cmp(k?)_(\w+)_(\w\d\d)", _compare),
    (r"s_bitcmp([01])_(b\d\d)", _test_bit),
    (r"s_bitset([01])_(b\d\d)", _set_bit),
    (r"s_cselect_(b\d\d)", _select),
    (r"s_(addc|subb)_u32", _with_carry),
    (r"s_bfe_(\w\d\d)", _field),
    (r"s_sext_i32_(i\d+)", _extend),
    (r"s_pack_([lh])([lh])_b32_b16", _pack),
    (r"s_(?!cvt)(\w+)_(\w\d\d)(?<!f16)(?<!f32)", _operation),
)
