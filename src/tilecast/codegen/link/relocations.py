"""Putting an address into an instruction, as each architecture's ELF supplement prescribes.

Only kinds that are relative to the instruction's own place are here, so linked code needs no loader.
"""

from collections.abc import Callable
from typing import NamedTuple

from tilecast.errors import InternalError
from tilecast.runtime import elf


class _Kind(NamedTuple):
    value: Callable[[int, int], int]  # From the target and the place.
    reach: int  # The bits that the value must fit, with its sign. 0 if only a part of it is wanted.
    fields: list[tuple[int, int, int]]  # For each: the first bit of the value, how many, and where they go.


def _distance(target: int, place: int) -> int:
    return target - place


def _pages(target: int, place: int) -> int:
    return (target >> 12) - (place >> 12)


def _split(target: int, place: int) -> int:
    """RISC-V adds a signed low part of 12 bits, so the high part makes up for its sign."""
    return target - place + ((target - place & 0x800) << 1)


def _within_page(shift: int) -> _Kind:
    return _Kind(lambda target, _: target, 0, [(shift, 12 - shift, 10)])


_KINDS = {
    elf.X86_64: dict.fromkeys((2, 4), _Kind(_distance, 32, [(0, 32, 0)])),  # PC32 and PLT32.
    elf.AARCH64: {
        275: _Kind(_pages, 21, [(0, 2, 29), (2, 19, 5)]),  # ADR_PREL_PG_HI21.
        277: _within_page(0),  # ADD_ABS_LO12_NC.
        **{kind: _within_page(n) for n, kind in enumerate((278, 284, 285, 286, 299))},  # LDST8 to LDST128.
        **dict.fromkeys((282, 283), _Kind(_distance, 28, [(2, 26, 0)])),  # JUMP26 and CALL26.
    },
    elf.RISCV: {
        19: _Kind(_split, 32, [(12, 20, 12), (0, 12, 52)]),  # CALL_PLT, which is two instructions.
        23: _Kind(_split, 32, [(12, 20, 12)]),  # PCREL_HI20.
        24: _Kind(_distance, 0, [(0, 12, 20)]),  # PCREL_LO12_I.
    },
    elf.AMDGPU: {
        5: _Kind(_distance, 0, [(0, 64, 0)]),  # REL64.
        10: _Kind(_distance, 0, [(0, 32, 0)]),  # REL32_LO.
        11: _Kind(_distance, 0, [(32, 32, 0)]),  # REL32_HI.
    },
}
# Its symbol is the instruction that has the high part, whose target and place count in place of its own.
SECOND_OF_A_PAIR = (elf.RISCV, 24)
# The kind that stores a whole address in a word, which is left to a loader or to the system's linker.
ABSOLUTE = {elf.X86_64: 1, elf.AARCH64: 257, elf.RISCV: 2}


def relocate(code: bytearray, offset: int, machine: int, kind: int, target: int, place: int) -> None:
    """Make the instruction at `offset`, whose address is `place`, refer to `target`."""
    if (rule := _KINDS[machine].get(kind)) is None:
        raise InternalError(f"generated code has a relocation of type {kind}")
    value = rule.value(target, place)
    if rule.reach and not -(2 ** (rule.reach - 1)) <= value < 2 ** (rule.reach - 1):
        raise InternalError(f"generated code is too large for a relocation of type {kind}")
    window = slice(offset, offset + (8 if any(start + count > 32 for _, count, start in rule.fields) else 4))
    bits = int.from_bytes(code[window], "little")
    for first, count, start in rule.fields:
        mask = 2**count - 1
        bits = bits & ~(mask << start) | (value >> first & mask) << start
    code[window] = bits.to_bytes(window.stop - offset, "little")
