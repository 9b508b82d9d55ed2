"""A small linker: ELF relocatable objects in, one position-independent image out."""

import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from tilecast.errors import InternalError
from tilecast.llvm.elf import ALLOCATED, NO_BITS, WRITABLE, Elf

_RELATIVE_32 = (2, 4)  # R_X86_64_PC32 and R_X86_64_PLT32: symbol + addend - place.


@dataclass(frozen=True)
class Image:
    """Code and read-only data that run from any page-aligned address."""

    code: bytes
    symbols: dict[str, int]


def link(objects: Iterable[tuple[bytes, Mapping[str, str]]], data: Mapping[str, bytes]) -> Image:
    """Each object comes with new names for symbols that it defines. `data` defines further symbols."""
    image, symbols = bytearray(), {}

    def place(contents: bytes, alignment: int) -> int:
        image.extend(bytes(-len(image) % max(alignment, 1)))
        image.extend(contents)
        return len(image) - len(contents)

    for name, contents in data.items():
        symbols[name] = place(contents, 64)
    fixes: list[tuple[int, int | str, int]] = []
    for contents, renamed in objects:
        elf, starts = Elf(contents), {}
        for number, section in enumerate(elf.sections):
            if section.flags & ALLOCATED:
                if section.flags & WRITABLE or section.kind == NO_BITS:
                    raise InternalError("generated code has writable data")
                starts[number] = place(elf.bodies[number], section.alignment)
        for symbol in elf.symbols:
            if symbol.section in starts and symbol.is_global:
                symbols[renamed.get(symbol.name, symbol.name)] = starts[symbol.section] + symbol.value
        for home, offset, kind, symbol, addend in elf.relocations():
            if kind not in _RELATIVE_32:
                raise InternalError(f"generated code has a relocation of type {kind}")
            # Its address, or its name if another object defines it.
            target = starts[symbol.section] + symbol.value if symbol.section in starts else symbol.name
            fixes.append((starts[home] + offset, target, addend))
    for offset, target, addend in fixes:
        if isinstance(target, str) and target not in symbols:
            raise InternalError(f"generated code calls {target}, which is not defined")
        address = symbols[target] if isinstance(target, str) else target
        struct.pack_into("<i", image, offset, address + addend - offset)
    return Image(bytes(image), symbols)
