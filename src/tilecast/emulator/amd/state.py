"""The state of AMD's waves: scalar and vector registers, the mask of lanes, and counters of what is in flight."""

import re
import struct
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tilecast.emulator.machine import Instruction, Machine
from tilecast.emulator.memory import Array, Fault
from tilecast.emulator.numbers import BF16
from tilecast.emulator.shared import InFlight
from tilecast.support.launch import TensorMap

TYPES: dict[str, np.dtype[Any]] = {
    **{f"{amd}{8 * size}": np.dtype(f"{kind}{size}") for amd, kind in ("bu", "uu", "ii") for size in (1, 2, 4, 8)},
    **{f"f{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    "bf16": BF16,
}
U32 = TYPES["u32"]
U64 = TYPES["u64"]

# All registers have one numbering: scalar ones, then vector ones, then accumulators.
FIRST_VECTOR = 256
_FILES = {"s": 0, "ttmp": 108, "v": FIRST_VECTOR, "a": 2 * FIRST_VECTOR}
_NAMED = {"vcc": (106, 2), "vcc_lo": (106, 1), "vcc_hi": (107, 1), "m0": (124, 1), "null": (125, 1), "scc": (253, 1)}
_NAMED |= {"exec": (126, 2), "exec_lo": (126, 1), "exec_hi": (127, 1)}
_EXEC = 126
_NULL = 125
# What a kernel's descriptor may ask to find in its first scalar registers, with how many each takes.
_USER_REGISTERS = {"private_segment_buffer": 4, "dispatch_ptr": 2, "queue_ptr": 2, "kernarg_segment_ptr": 2}
_USER_REGISTERS |= {"dispatch_id": 2, "flat_scratch_init": 2, "private_segment_size": 1}


@dataclass(frozen=True)
class Statement:
    text: str
    opcode: str
    operands: list[str]
    options: dict[str, str]

    def flags(self, option: str, default: int = 0) -> list[int]:
        """Of an option such as op_sel:[0,1]."""
        return [*map(int, re.findall(r"\d", self.options.get(option, ""))), *[default] * 4]

    def allow(self, *options: str) -> None:
        if unknown := self.options.keys() - options:
            raise KeyError(unknown)

    def does(self, execute: Callable[["AmdMachine"], object], ends_run: bool = False) -> Instruction:
        return Instruction(self.text, execute, ends_run=ends_run)


Decoders = Sequence[tuple[str, Callable[..., Instruction]]]  # By a pattern, whose groups are further arguments.


class Operand(NamedTuple):
    registers: range
    literal: str
    half: int | None  # As in v0.l and v0.h.
    is_negated: bool
    is_absolute: bool
    is_extended: bool


@lru_cache(8192)
def operand(text: str) -> Operand:
    is_negated = bool(re.match(r"neg\(|-[^\d]", text))
    core = re.sub(r"(neg|abs|sext|lit|lit64)\(|[|)]|^-(?=\D)", "", text)
    half = {".l": 0, ".h": 1}.get(core[-2:])
    core = re.sub(r"\.[lh]$", "", core)
    first, count = _NAMED.get(core, (0, 0))
    if named := re.fullmatch(r"(s|ttmp|v|a)\[?(\d+)(?::(\d+)\])?", core):
        first = _FILES[named[1]] + int(named[2])
        count = int(named[3] or named[2]) - int(named[2]) + 1
    return Operand(range(first, first + count), core, half, is_negated, "|" in text or "abs(" in text, "sext(" in text)


@lru_cache(8192)
def _constant(text: str, dtype: np.dtype[Any]) -> Array:
    if "." in text:
        number = 1 / (2 * np.pi) if text.startswith("0.159") else float(text)
        return np.array([[number]], dtype if dtype == BF16 else f"f{dtype.itemsize}").view(dtype)
    if not re.fullmatch(r"-?\d\w*", text):
        raise Fault(f"the operand {text} is unknown")
    bits = int(text, 0)
    bits <<= 32 * (dtype == np.float64 and text.startswith("0x") and bits < 2**32)  # It is the upper half.
    return np.array([[bits % 256**dtype.itemsize]], f"u{dtype.itemsize}").view(dtype)


class AmdMachine(Machine):
    lanes_diverge = False

    def start(self, arguments: Sequence[int | TensorMap] | bytes) -> None:
        facts = self.kernel.facts
        self.generation = self.kernel.facts["generation"]
        self.registers: dict[int, Array] = {}
        self.counters = {"vm": self.copies, **{name: InFlight(self.waves, self.shared.land) for name in ("lds", "km")}}
        self._awaited: dict[int, tuple[InFlight, Array]] = {}  # The registers that a load has yet to write.
        self._held_back: list[tuple[int, Array]] | None = None
        self._lanes = np.zeros(self.thread.shape, bool)
        self._bits = np.arange(self.width, dtype=U64)
        self._select(np.ones((self.waves, 1), bool))
        self.set_mask("exec", self.thread < self.grid.thread_count)

        packed = arguments if isinstance(arguments, bytes) else struct.pack(f"<{len(arguments)}q", *arguments)
        segment = np.frombuffer(packed.ljust(len(packed) + 64 - len(packed) % 64, b"\0"), np.uint8)
        address = self.memory.allocate(len(segment))
        words = []
        self.memory.view(address, len(segment))[:] = segment
        weakref.finalize(self, self.memory.free, address)
        for name, count in _USER_REGISTERS.items():
            given = [address % 2**32, address >> 32] if name == "kernarg_segment_ptr" else [0] * count
            words += given * facts.get(f"user_sgpr_{name}", 0)
        preloaded = segment.view(U32)[facts.get("user_sgpr_kernarg_preload_offset", 0) :]
        words += preloaded[: facts.get("user_sgpr_kernarg_preload_length", 0)].tolist()
        known: dict[str, Any] = {f"s{n}": word for n, word in enumerate(words)}
        block = self.coordinates(of_block=True)
        x, y, z = self.coordinates(of_block=False)
        if self.generation >= 12:
            known |= {"ttmp9": block[0], "ttmp7": block[1] | block[2] << 16}
        else:
            wanted = (
                each for each, letter in zip(block, "xyz", strict=True) if facts[f"system_sgpr_workgroup_id_{letter}"]
            )
            known |= {f"s{n}": each for n, each in enumerate(wanted, facts["user_sgpr_count"])}
        for name, value in (known | {"v0": x | y << 10 | z << 20, "null": 0}).items():
            self._register(operand(name).registers[0])[:] = value

    @property
    def active(self) -> Array | None:
        return None if self._is_full else self._lanes[self.rows]

    def _select(self, here: Array) -> None:
        super()._select(here)
        self._is_full = bool(self._lanes[self.rows].all())

    def _register(self, number: int) -> Array:
        if number not in self.registers:
            self.registers[number] = np.full((self.waves, self.width if number >= FIRST_VECTOR else 1), 2**32 - 1, U32)
        return self.registers[number]

    def word(self, number: int) -> Array:
        if number in self._awaited:
            counter, groups = self._awaited[number]
            if (groups[self.rows] >= counter.done[self.rows]).any():
                raise Fault("a wait is missing: it reads a register that a load has yet to write")
            if (groups < counter.done).all():
                del self._awaited[number]
        return self._register(number)[self.rows]

    def set_word(self, number: int, value: Array, in_all_lanes: bool = False) -> None:
        if self._held_back is not None:
            self._held_back.append((number, value.copy()))
        elif number != _NULL:
            register = self._register(number)
            is_masked = number >= FIRST_VECTOR and not (self._is_full or in_all_lanes)
            register[self.rows] = np.where(self._lanes[self.rows], value, register[self.rows]) if is_masked else value
            if number in (_EXEC, _EXEC + 1):
                self._lanes[self.rows] = self.mask("exec")
                self._is_full = bool(self._lanes[self.rows].all())

    def at_once(self, *executes: Callable[["AmdMachine"], object]) -> None:
        """All of them read before any writes."""
        writes: list[tuple[int, Array]] = []
        self._held_back = writes
        for execute in executes:
            execute(self)
        self._held_back = None
        for number, value in writes:
            self.set_word(number, value)

    def get(self, text: str, dtype: np.dtype[Any], half: int = 0) -> Array:
        """A 16-bit type comes from one half of a register."""
        source = operand(text)
        if not source.registers:
            value = _constant(source.literal, dtype)
        elif dtype.itemsize == 8:
            words = [self.word(number).astype(U64) for number in source.registers[:2]]
            value = (words[0] | words[1] << 32 if words[1:] else words[0]).view(dtype)
        elif dtype.itemsize == 4:
            value = self.word(source.registers[0]).view(dtype)
        else:
            shifted = self.word(source.registers[0]) >> 16 * (half if source.half is None else source.half)
            value = shifted.astype(f"u{dtype.itemsize}").view(dtype)
        return with_signs(value, source)

    def set(self, text: str, value: Array, half: int | None = None) -> None:
        """A 16-bit value goes to one half, and leaves the other. Without a half it is extended with zeros."""
        target = operand(text)
        bits = value.view(f"u{value.itemsize}")
        first = target.registers[0]
        half = half if target.half is None else target.half
        if value.itemsize == 2 and half is not None:
            bits = self._register(first)[self.rows] & (0xFFFF0000 >> 16 * half) | bits.astype(U32) << 16 * half
        self.set_word(first, bits.astype(U32, copy=False))
        if value.itemsize == 8 and len(target.registers) > 1:
            self.set_word(first + 1, (bits >> 32).astype(U32))

    def words(self, text: str) -> Array:
        """All registers of an operand, along the last axis."""
        shape = len(self.selected), self.width
        return np.stack([np.broadcast_to(self.word(number), shape) for number in operand(text).registers], -1)

    def set_words(self, text: str, values: Array, in_all_lanes: bool = False) -> None:
        for n, number in enumerate(operand(text).registers):
            self.set_word(number, values[..., n], in_all_lanes)

    def mask(self, text: str) -> Array:
        """A bit for each lane."""
        whole = (
            self.get(text, U64) if self.width == 64 else self.get(text.replace("exec", "exec_lo", text == "exec"), U32)
        )
        return np.asarray(whole >> self._bits & 1).astype(bool)

    def set_mask(self, text: str, lanes: Array) -> None:
        bits = np.packbits(np.broadcast_to(lanes, (len(self.selected), self.width)), -1, "little")
        self.set(text, np.ascontiguousarray(bits).view(U64 if self.width == 64 else U32))

    def issue(self, counter: str, target: str = "") -> None:
        """Count an access, whose result may not be read until a wait has passed it."""
        queue = self.counters["lds" if counter == "km" and self.generation < 12 else counter]
        for number in operand(target).registers:
            earlier = self._awaited.get(number)
            groups = earlier[1] if earlier and earlier[0] is queue else np.full(self.waves, -1)
            groups[self.rows], self._awaited[number] = queue.closed[self.rows], (queue, groups)
        queue.closed[self.rows] += 1


def with_signs(value: Array, source: Operand) -> Array:
    """Negation and magnitude act on the sign bit."""
    if not (source.is_absolute or source.is_negated):
        return value
    bits = value.view(f"u{value.itemsize}")
    sign = 1 << 8 * value.itemsize - 1
    return ((bits & sign - 1 if source.is_absolute else bits) ^ sign * source.is_negated).view(value.dtype)
