"""Instructions that compute a value in each lane. gfx12's scalar float instructions are written as these are."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from tilecast.emulator.amd.lanes import DPP_OPTIONS, from_other_lanes
from tilecast.emulator.amd.operations import COMPARISONS, NARROW_OPERANDS, OPERATIONS
from tilecast.emulator.amd.state import TYPES, U32, U64, AmdMachine, Decoders, Statement, operand, with_signs
from tilecast.emulator.machine import Instruction
from tilecast.emulator.memory import Array
from tilecast.emulator.numbers import bit_field, fused_multiply_add, saturated

DType = np.dtype[Any]
_SDWA_FIELDS = {"DWORD": (0, 32), "WORD_0": (0, 16), "WORD_1": (16, 16)} | {f"BYTE_{n}": (8 * n, 8) for n in range(4)}
_OPTIONS = ("dst_sel", "dst_unused", "src0_sel", "src1_sel", "op_sel", "clamp", "mul", "div", "bitop3", *DPP_OPTIONS)


def _source(m: AmdMachine, s: Statement, position: int, text: str, dtype: DType) -> Array:
    """SDWA picks a byte or a half of an operand, and DPP takes the first from another lane."""
    source = operand(text)
    field = s.options.get(f"src{position}_sel", "DWORD")
    if field == "DWORD":
        return m.get(text, dtype, s.flags("op_sel")[position])
    whole = m.get(source.literal, TYPES["i32" if source.is_extended else "u32"])
    part = bit_field(whole, *map(np.array, _SDWA_FIELDS[field]))
    return with_signs(part.astype(f"u{dtype.itemsize}").view(dtype), source)


def _sources(m: AmdMachine, s: Statement, texts: Sequence[str], types: Sequence[DType]) -> list[Array]:
    return [_source(m, s, n, text, dtype) for n, (text, dtype) in enumerate(zip(texts, types, strict=False))]


def _store(m: AmdMachine, s: Statement, result: Array, source_count: int) -> None:
    target = s.operands[0]
    if "mul" in s.options or "div" in s.options:
        result = result * int(s.options.get("mul", 1)) / int(s.options.get("div", 1))
    if "clamp" in s.options:
        result = np.clip(np.nan_to_num(result), 0, 1)
    if (field := s.options.get("dst_sel", "DWORD")) != "DWORD":
        start, length = _SDWA_FIELDS[field]
        mask = (2**length - 1) << start
        bits = result.view(f"u{result.itemsize}").astype(U32) << start
        result = bits & mask | (m.get(target, U32) & 2**32 - 1 - mask if "PRESERVE" in s.options["dst_unused"] else 0)
    # On gfx9, the 16-bit instructions of one or two operands clear the upper half.
    clears = m.generation < 10 and source_count < 3 and "op_sel" not in s.options
    m.set(target, result, None if clears else s.flags("op_sel")[source_count])


def _computed(s: Statement, function: Callable[..., Array], types: Sequence[DType], adds: bool = False) -> Instruction:
    s.allow(*_OPTIONS)
    if "SEXT" in s.options.get("dst_unused", ""):
        raise KeyError(s.text)
    texts = s.operands[1:] + s.operands[:1] * adds

    def execute(m: AmdMachine) -> None:
        values = _sources(m, s, texts, types)
        if s.options.keys().isdisjoint(DPP_OPTIONS):
            _store(m, s, function(*values), len(s.operands) - 1)
        else:
            values[0], is_written = from_other_lanes(m, s, values[0])
            result = function(*values)
            m.set(s.operands[0], np.where(is_written, result, m.get(s.operands[0], result.dtype)))

    return s.does(execute)


def _operation(s: Statement, name: str, kind: str) -> Instruction:
    function, dtype = OPERATIONS[name], TYPES[kind]
    types = [U32 if dtype.itemsize == 8 and NARROW_OPERANDS.get(name) == n else dtype for n in range(3)]
    if "clamp" in s.options and dtype.kind in "iu":
        exact = Statement(s.text, s.opcode, s.operands, {k: v for k, v in s.options.items() if k != "clamp"})
        return _computed(exact, lambda *x: saturated(function(*(each.astype(np.int64) for each in x)), dtype), types)
    return _computed(s, function, types, adds=name in ("fmac", "mac"))


def _short_product(s: Statement, name: str, kind: str, bits: str) -> Instruction:
    """Of the low 24 or 16 bits of each factor."""

    def function(a: Array, b: Array, c: Array | int = 0) -> Array:
        x, y = (bit_field(each, np.array(0), np.array(int(bits))).astype(np.int64) for each in (a, b))
        return np.asarray((x * y >> 32 * (name == "mul_hi")) + c).astype(U32)

    return _computed(s, function, [TYPES[kind if bits == "24" else kind[0] + bits]] * 2 + [TYPES[kind]])


def _dot(s: Statement, accumulates: str, total: str, signs: str, bits: str) -> Instruction:
    """Of the integers that two words hold. With `iu`, neg_lo says which of them are signed."""
    s.allow("neg_lo", "clamp")
    is_signed = s.flags("neg_lo") if signs == "iu" else [signs == "i"] * 2
    addend = s.operands[0 if accumulates else 3]
    starts = np.arange(0, 32, int(bits))

    def fields(m: AmdMachine, n: int) -> Array:
        word = m.get(s.operands[1 + n], TYPES["i32" if is_signed[n] else "u32"])
        return bit_field(word[..., None], starts, np.array(int(bits))).astype(np.int64)

    def execute(m: AmdMachine) -> None:
        result = (fields(m, 0) * fields(m, 1)).sum(-1) + m.get(addend, TYPES[total])
        m.set(s.operands[0], saturated(result, TYPES[total]) if "clamp" in s.options else result.astype(U32))

    return s.does(execute)


def _logic(s: Statement, kind: str) -> Instruction:
    """The option is the truth table of three operands."""
    rows = [row for row in range(8) if int(s.options.get("bitop3", "0"), 0) >> row & 1]

    def function(*values: Array) -> Array:
        terms = (reduce(np.bitwise_and, (x if row >> 2 - n & 1 else ~x for n, x in enumerate(values))) for row in rows)
        return reduce(np.bitwise_or, terms, values[0] & 0)

    return _computed(s, function, [TYPES[kind]] * 3)


def _converted(x: Array, target: DType) -> Array:
    return saturated(x, target) if target.kind in "iu" and x.dtype.kind not in "iu" else x.astype(target)


def _convert(s: Statement, target: str, source: str) -> Instruction:
    if source.startswith("ubyte"):
        return _computed(s, lambda x: (x >> 8 * int(source[-1]) & 255).astype(np.float32), [U32])
    return _computed(s, lambda x: _converted(x, TYPES[target]), [TYPES[source]])


def _pair(low: Array, high: Array) -> Array:
    return np.asarray(low.view(np.uint16).astype(U32) | high.view(np.uint16).astype(U32) << 16)


def _convert_pair(s: Statement, target: str = "f16", source: str = "f16") -> Instruction:
    return _computed(s, lambda *x: _pair(*(each.astype(TYPES[target]) for each in x)), [TYPES[source]] * 2)


def _convert_upper_half(s: Statement) -> Instruction:
    return s.does(lambda m: m.set(s.operands[0], m.get(s.operands[1], TYPES["f16"], half=1).astype(np.float32)))


def _saturate_pair(s: Statement, target: str, source: str) -> Instruction:
    return _computed(s, lambda *x: _pair(*(saturated(each, TYPES[target]) for each in x)), [TYPES[source]] * 2)


def _saturated_bytes(low: Array, high: Array, kind: str) -> Array:
    first, second = (saturated(x, TYPES[kind]).view(np.uint8).astype(np.uint16) for x in (low, high))
    return first | second << 8


def _shift_to_bytes(s: Statement, kind: str) -> Instruction:
    return _computed(s, lambda a, b, n: _saturated_bytes(a >> (n & 31), b >> (n & 31), kind), [TYPES["i32"]] * 3)


def _halves_to_bytes(s: Statement) -> Instruction:
    return _computed(s, lambda x: _saturated_bytes(x << 16 >> 16, x >> 16, "u8"), [TYPES["i32"]])


def _select(s: Statement, kind: str) -> Instruction:
    s.allow(*_OPTIONS[:5])

    def execute(m: AmdMachine) -> None:
        a, b = _sources(m, s, s.operands[1:3], [TYPES[kind]] * 2)
        _store(m, s, np.where(m.mask((*s.operands, "vcc_lo")[3]), b, a), 3)

    return s.does(execute)


def _only_active(m: AmdMachine, lanes: Array) -> Array:
    return lanes if m.active is None else lanes & m.active


def _class_of(x: Array) -> Array:
    """Two for NaNs, and then from minus infinity over normal, denormal and zero to the same in reverse."""
    size = 1 * (x != 0) + (abs(x) >= np.finfo(x.dtype).tiny) + np.isinf(x)
    return np.where(np.isnan(x), 1, np.where(np.signbit(x), 5 - size, 6 + size))


def _compare(s: Statement, sets_mask: str, relation: str, kind: str) -> Instruction:
    s.allow(*_OPTIONS[:5])
    holds = (lambda x, classes: classes >> _class_of(x) & 1 > 0) if relation == "class" else COMPARISONS[relation]
    types = TYPES[kind], U32 if relation == "class" else TYPES[kind]

    def execute(m: AmdMachine) -> None:
        lanes = _only_active(m, holds(*_sources(m, s, s.operands[-2:], types)))
        for target in [*s.operands[:-2], *["exec"] * bool(sets_mask)]:
            m.set_mask(target, lanes)

    return s.does(execute)


def _with_carry(s: Statement, name: str) -> Instruction:
    s.allow(*_OPTIONS[:4])
    _, carry, *sources = s.operands

    def execute(m: AmdMachine) -> None:
        a, b = (x.astype(np.int64) for x in _sources(m, s, sources[:2], [U32] * 2))
        a, b = (b, a) if name.endswith("rev") else (a, b)
        b = b + m.mask(sources[2]) if sources[2:] else b
        result = a + b if name.startswith("add") else a - b
        _store(m, s, result.astype(U32), 2)
        m.set_mask(carry, _only_active(m, result >> 32 != 0))

    return s.does(execute)


def _long_product(s: Statement, wide: str, narrow: str) -> Instruction:
    target, carry, a, b, c = s.operands

    def execute(m: AmdMachine) -> None:
        addend = m.get(c, TYPES[wide])
        result = m.get(a, TYPES[narrow]).astype(TYPES[wide]) * m.get(b, TYPES[narrow]) + addend
        m.set_mask(carry, _only_active(m, result.view(U64) < addend.view(U64)))
        m.set(target, result)

    return s.does(execute)


def _scale_for_division(s: Statement, kind: str) -> Instruction:
    def execute(m: AmdMachine) -> None:
        m.set(s.operands[0], m.get(s.operands[2], TYPES[kind]))
        m.set_mask(s.operands[1], np.array(False))

    return s.does(execute)


def _half_of(m: AmdMachine, text: str, dtype: DType, half: int) -> Array:
    source = operand(text)
    if not source.registers and "." in text and dtype.kind == "f":
        return m.get(text, dtype) * dtype.type(not half)
    both = m.get(source.literal, TYPES[f"u{16 * dtype.itemsize}"] if source.registers else U32).astype(U64)
    return with_signs((both >> 8 * dtype.itemsize * half).astype(f"u{dtype.itemsize}").view(dtype), source)


def _packed(s: Statement, name: str, kind: str) -> Instruction:
    """Two at once. Options say which half of each operand goes into the low result, and which into the high one."""
    s.allow("op_sel", "op_sel_hi", "neg_lo", "neg_hi")
    function = OPERATIONS[name]
    dtype = TYPES[kind]
    sources = s.operands[1:]

    def half(m: AmdMachine, picks: Sequence[int], negations: Sequence[int]) -> Array:
        values = [_half_of(m, text, dtype, pick) for text, pick in zip(sources, picks, strict=False)]
        result = function(*(-x if negates else x for x, negates in zip(values, negations, strict=False)))
        return result.view(f"u{dtype.itemsize}").astype(f"u{2 * dtype.itemsize}")

    def execute(m: AmdMachine) -> None:
        if name == "mov":
            low, high = (_half_of(m, x, dtype, n).astype(U64) for x, n in zip(sources, s.flags("op_sel"), strict=False))
        else:
            low = half(m, s.flags("op_sel"), s.flags("neg_lo"))
            high = half(m, s.flags("op_sel_hi", 1), s.flags("neg_hi"))
        m.set(s.operands[0], low | high << 8 * dtype.itemsize)

    return s.does(execute)


def _mixed(s: Statement, half: str) -> Instruction:
    """A multiply-add in f32, where op_sel_hi says which operands are f16."""
    s.allow("op_sel", "op_sel_hi", "clamp")

    def execute(m: AmdMachine) -> None:
        forms = zip(s.operands[1:], s.flags("op_sel_hi"), s.flags("op_sel"), strict=False)
        values = (m.get(text, TYPES["f16" if is_narrow else "f32"], pick) for text, is_narrow, pick in forms)
        result = fused_multiply_add(*(x.astype(np.float32) for x in values))
        result = np.clip(np.nan_to_num(result), 0, 1) if "clamp" in s.options else result
        m.set(s.operands[0], result.astype(np.float16) if half else result, int(half == "hi"))

    return s.does(execute)


DECODERS: Decoders = (
    (r"v_cmp(x?)_([a-z]+)_(\w\d\d)", _compare),
    (r"v_cndmask_(b\d\d)", _select),
    (r"v_(add|addc|sub|subb|subrev|subbrev)_co_u32", _with_carry),
    (r"v_mad_(\w64)_(\w32)", _long_product),
    (r"v_(mul|mad|mul_hi)_(\w32)_\w(24|16)", _short_product),
    (r"v_dot\d(c?)_([iu]32)_(iu|i|u)(4|8|16)", _dot),
    (r"v_bitop3_(b\d\d)", _logic),
    (r"v_div_scale_(f\d\d)", _scale_for_division),
    (r"v_(?:fma|mad)_mix(lo|hi|)_f\d\d", _mixed),
    (r"v_pack_b32_f16", _convert_pair),
    (r"v_cvt_pk_(b?f16)_(f32)", _convert_pair),
    (r"v_cvt_pk_([iu]16)_([iu]32)", _saturate_pair),
    (r"v_ashr_pk_([iu]8)_i32", _shift_to_bytes),
    (r"v_sat_pk_u8_i16", _halves_to_bytes),
    (r"s_cvt_hi_f32_f16", _convert_upper_half),
    (r"[vs]_cvt_(\w\d\d)_(ubyte\d|b?\w\d\d)", _convert),
    (r"v_pk_(\w+)_(\w\d\d)", _packed),
    (r"(?:v_s|v|s)_(\w+)_(\w\d\d)", _operation),
)
