"""AMD's loads and stores: scalar, global, through a buffer, to and from LDS, and DMA."""

import re

import numpy as np

from tilecast.emulator.amd.state import TYPES, U32, U64, AmdMachine, Decoders, Statement, operand
from tilecast.emulator.machine import Instruction, gathered
from tilecast.emulator.memory import Access, Array, Fault

_CACHE_HINTS = ("glc", "slc", "dlc", "sc0", "sc1", "nt", "scope", "th")
_OLD_NAMES = {"ubyte": "u8", "sbyte": "i8", "byte": "b8", "ushort": "u16", "sshort": "i16", "short": "b16"}
_OLD_NAMES |= {"dword": "b32"} | {f"dwordx{n}": f"b{32 * n}" for n in (2, 3, 4, 8, 16)}


class _Shape:
    """What the end of an opcode says is moved, as in dwordx2, u16 or d16_hi_b16."""

    def __init__(self, suffix: str) -> None:
        name = re.sub(r"_?d16(_hi)?_?", "", suffix)
        if not re.fullmatch(r"[bui]\d+", name := _OLD_NAMES.get(name, name)):
            raise KeyError(suffix)
        self.size = int(name[1:]) // 8
        self.is_signed = name[0] == "i"
        self.half = int("d16_hi" in suffix) if "d16" in suffix else None

    def put(self, m: AmdMachine, target: str, data: Array) -> None:
        if self.size >= 4:
            m.set_words(target, data.view(U32))
            return
        value = data.view(f"{'i' if self.is_signed else 'u'}{self.size}")[..., 0]
        m.set(target, value.astype(U32 if self.half is None else np.uint16), self.half)

    def take(self, m: AmdMachine, source: str) -> Array:
        if self.size >= 4:
            return m.words(source)
        value = m.get(source, TYPES[f"u{8 * self.size}"], self.half or 0)
        return np.broadcast_to(value, (len(m.selected), m.width))[..., None]


def _offset(s: Statement, option: str = "offset") -> int:
    return int(s.options.get(option, "0"), 0)


def _count(m: AmdMachine, verb: str, target: str) -> None:
    """From gfx10 on, stores have a counter of their own."""
    if verb == "load" or m.generation < 10:
        m.issue("vm", target * (verb == "load"))


def _scalar_load(s: Statement, suffix: str) -> Instruction:
    shape = _Shape(suffix)
    target, base, offset = s.operands

    def execute(m: AmdMachine) -> None:
        addresses = (m.get(base, U64).astype(np.int64) + m.get(offset, TYPES["i32"]) + _offset(s))[:, 0]
        access = Access(m.selected, np.zeros_like(m.selected), addresses - addresses % min(shape.size, 4))
        shape.put(m, target, m.memory.read(access, shape.size)[:, None])
        m.issue("km", target)

    return s.does(execute)


def _global(s: Statement, verb: str, suffix: str) -> Instruction:
    s.allow("offset", *_CACHE_HINTS)
    shape = _Shape(suffix)
    base = s.operands[2]
    data, own = s.operands[:2] if verb == "load" else s.operands[1::-1]

    def execute(m: AmdMachine) -> None:
        addresses = m.get(own, U64) if base == "off" else m.get(base, U64) + m.get(own, U32)
        access = m.access(addresses.astype(np.int64) + _offset(s), m.active)
        if verb == "load":
            shape.put(m, data, m.spread(m.memory.read(access, shape.size), m.active))
        else:
            m.memory.write(access, gathered(shape.take(m, data), m.active))
        _count(m, verb, data)

    return s.does(execute)


def _buffer(s: Statement, verb: str, suffix: str) -> Instruction:
    """Each dword is checked against the buffer's size. Beyond it a load gives zero, and a store does nothing."""
    s.allow("offset", "offen", "lds", *_CACHE_HINTS)
    shape = _Shape(suffix)
    own, resource, common = s.operands[-3:]
    piece = min(shape.size, 4)

    def execute(m: AmdMachine) -> None:
        low, high, size = (m.word(number).astype(np.int64) for number in operand(resource).registers[:3])
        offsets = (m.get(own, U32).astype(np.int64) if "offen" in s.options else 0 * size) + _offset(s)
        base = (low | (high & 0xFFFF) << 32) + m.get(common, U32)
        pieces = []
        for start in range(0, shape.size, piece):
            is_inside = np.broadcast_to(offsets + start + piece <= size, (len(m.selected), m.width))
            chosen = is_inside if m.active is None else is_inside & m.active
            access = m.access(base + offsets + start, chosen)
            if verb == "load":
                pieces.append(m.spread(m.memory.read(access, piece), chosen))
            else:
                m.memory.write(access, gathered(shape.take(m, s.operands[0])[..., start // 4, None], chosen))
        if "lds" in s.options:
            addresses = m.get("m0", U32).astype(np.int64) + _offset(s) + shape.size * np.arange(m.width)
            destination = m.in_shared(m.access(addresses, m.active), shape.size)
            m.shared.begin_write(destination, shape.size)
            m.copies.add(destination, gathered(np.concatenate(pieces, -1), m.active))
        elif verb == "load":
            shape.put(m, s.operands[0], np.concatenate(pieces, -1))
        _count(m, verb, s.operands[0] * ("lds" not in s.options))

    if "lds" in s.options and shape.size not in (4, 16):
        raise KeyError(s.text)
    return s.does(execute)


def _in_lds(m: AmdMachine, addresses: Array, size: int, is_read: bool) -> Access:
    m.count_conflicts(addresses, m.active, size, is_read)
    access = m.access(addresses, m.active)
    access.refuse(access.addresses % min(size, 4) != 0, "the address {address:#x} is not aligned")
    return m.in_shared(access, size)


def _lds(s: Statement, verb: str, pair: str | None, stride: str | None, suffix: str) -> Instruction:
    """An instruction with two addresses counts its offsets in elements, or in 64 of them."""
    s.allow("offset", "offset0", "offset1")
    shape = _Shape(suffix)
    is_read = verb in ("read", "load")
    unit = shape.size * (64 if stride else 1)
    offsets = [_offset(s, f"offset{n}") * unit for n in (0, 1)] if pair else [_offset(s)]

    def execute(m: AmdMachine) -> None:
        base = m.get(s.operands[is_read], U32)
        accesses = [_in_lds(m, base + offset, shape.size, is_read) for offset in offsets]
        if is_read:
            parts = [m.spread(m.shared.read(access, shape.size), m.active) for access in accesses]
            shape.put(m, s.operands[0], np.concatenate(parts, -1))
        else:
            for access, source in zip(accesses, s.operands[1:], strict=True):
                m.shared.write(access, gathered(shape.take(m, source), m.active))
        m.issue("lds", s.operands[0] * is_read)

    return s.does(execute)


def _transposing_read(s: Statement) -> Instruction:
    """In each run of sixteen lanes, element j of lane i is element i % 4 of what lane 4j + i // 4 addressed."""

    def execute(m: AmdMachine) -> None:
        addresses = m.get(s.operands[1], U32) + _offset(s)
        if m.active is not None or (addresses % 8).any():
            raise Fault("a transposing read needs every lane, and addresses that are multiples of 8")
        halves = m.shared.read(_in_lds(m, addresses, 8, True), 8).view(np.uint16).reshape(-1, 4, 16)
        m.set_words(s.operands[0], np.ascontiguousarray(halves.swapaxes(1, 2)).view(U32).reshape(-1, m.width, 2))
        m.issue("lds", s.operands[0])

    return s.does(execute)


DECODERS: Decoders = (
    (r"s_load_(\w+)", _scalar_load),
    (r"global_(load|store)_(\w+)", _global),
    (r"buffer_(load|store)_(\w+)", _buffer),
    (r"ds_read_b64_tr_b16", _transposing_read),
    (r"ds_(read|write|load|store)(2|_2addr)?(st64|_stride64)?_(\w+)", _lds),
)
