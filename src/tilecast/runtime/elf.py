"""Reading 64-bit ELF files."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
RELOCATION = struct.Struct("<QIIq")
SECTION = struct.Struct("<IIQQQQIIQQ")
SYMBOL = struct.Struct("<IBBHQQ")
DATA = 1
SYMBOL_TABLE = 2
STRINGS = 3
RELOCATIONS = 4
HASH = 5
DYNAMIC = 6
NOTE = 7
NO_BITS = 8
DYNAMIC_SYMBOLS = 11
WRITABLE = 1
ALLOCATED = 2
EXECUTABLE = 4
X86_64 = 62
AARCH64 = 183
AMDGPU = 224
RISCV = 243
GLOBAL = 0x10
FUNCTION = 2


class Header(NamedTuple):
    identity: bytes
    kind: int
    machine: int
    version: int
    entry: int
    segment_table: int
    section_table: int
    flags: int
    size: int
    segment_size: int
    segment_count: int
    section_size: int
    section_count: int
    names_section: int


class Section(NamedTuple):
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


class Symbol(NamedTuple):
    name: str
    info: int
    visibility: int
    section: int
    value: int
    size: int

    @property
    def is_global(self) -> bool:
        return self.info >> 4 > 0


class Relocation(NamedTuple):
    section: int
    offset: int
    kind: int
    symbol: Symbol
    addend: int


class Elf:
    def __init__(self, contents: bytes) -> None:
        header = Header(*HEADER.unpack_from(contents))
        self.identity = header.identity
        self.machine = header.machine
        self.flags = header.flags
        table = contents[header.section_table :][: SECTION.size * header.section_count]
        self.sections = [Section(*fields) for fields in SECTION.iter_unpack(table)]
        self.bodies = [contents[section.offset : section.offset + section.size] for section in self.sections]
        self.names = [self._text(header.names_section, section.name) for section in self.sections]
        number = next(n for n, section in enumerate(self.sections) if section.kind in (SYMBOL_TABLE, DYNAMIC_SYMBOLS))
        self.symbols = [
            Symbol(self._text(self.sections[number].link, name), *fields)
            for name, *fields in SYMBOL.iter_unpack(self.bodies[number])
        ]

    def _text(self, section: int, start: int) -> str:
        return self.bodies[section][start : self.bodies[section].index(0, start)].decode()

    def relocations(self) -> Iterator[Relocation]:
        """Those of the sections that are loaded."""
        for section, body in zip(self.sections, self.bodies, strict=True):
            if section.kind == RELOCATIONS and self.sections[section.info].flags & ALLOCATED:
                for offset, kind, symbol, addend in RELOCATION.iter_unpack(body):
                    yield Relocation(section.info, offset, kind, self.symbols[symbol], addend)
