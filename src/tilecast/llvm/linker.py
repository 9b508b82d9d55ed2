"""A small linker: ELF relocatable objects in, one position-independent image out."""

import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tilecast.errors import InternalError

_SYMBOL_TABLE, _RELOCATIONS, _NO_BITS = 2, 4, 8
_WRITABLE, _ALLOCATED = 1, 2
_RELATIVE_32 = (2, 4)  # R_X86_64_PC32 and R_X86_64_PLT32: symbol + addend - place.


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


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
    for elf, renamed in objects:
        (table,), (count,) = struct.unpack_from("<Q", elf, 40), struct.unpack_from("<H", elf, 60)
        sections = [_Section(*fields) for fields in struct.iter_unpack("<IIQQQQIIQQ", elf[table : table + 64 * count])]
        bodies = [elf[section.offset : section.offset + section.size] for section in sections]
        starts = {}
        for number, section in enumerate(sections):
            if section.flags & _ALLOCATED:
                if section.flags & _WRITABLE or section.kind == _NO_BITS:
                    raise InternalError("generated code has writable data")
                starts[number] = place(bodies[number], section.alignment)
        targets: list[int | str] = []  # For each symbol, its address, or its name if another object defines it.
        number = next(n for n, section in enumerate(sections) if section.kind == _SYMBOL_TABLE)
        names = bodies[sections[number].link]
        for at, info, _, home, value, _ in struct.iter_unpack("<IBBHQQ", bodies[number]):
            name = names[at : names.index(0, at)].decode()
            targets.append(starts[home] + value if home in starts else name)
            if home in starts and info >> 4:
                symbols[renamed.get(name, name)] = starts[home] + value
        for section, body in zip(sections, bodies, strict=True):
            if section.kind == _RELOCATIONS and section.info in starts:
                for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", body):
                    if kind not in _RELATIVE_32:
                        raise InternalError(f"generated code has a relocation of type {kind}")
                    fixes.append((starts[section.info] + offset, targets[symbol], addend))
    for offset, target, addend in fixes:
        if isinstance(target, str) and target not in symbols:
            raise InternalError(f"generated code calls {target}, which is not defined")
        address = symbols[target] if isinstance(target, str) else target
        struct.pack_into("<i", image, offset, address + addend - offset)
    return Image(bytes(image), symbols)
