"""Writing 64-bit ELF files: sections one after another, and for a shared object the tables that a loader reads."""

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilecast.runtime import elf
from tilecast.runtime.elf import ALLOCATED, WRITABLE, Elf, Section, Symbol

Buffer = bytes | bytearray | memoryview

RELOCATABLE = 1
SHARED_OBJECT = 3
LOAD = 1
DYNAMIC = 2
NOTE = 4
PROGRAM_HEADERS = 6
STACK = 0x6474E551
READ_ONLY_AFTER_LOADING = 0x6474E552
READ = 4
WRITE = 2
RUN = 1
SEGMENT = struct.Struct("<IIQQQQQQ")
NO_SYMBOL = Symbol("", 0, 0, 0, 0, 0)
_NEEDED = 1
_HASH = 4
_STRINGS = 5
_SYMBOLS = 6
_RELOCATIONS = 7
_RELOCATION_BYTES = 8
_RELOCATION_SIZE = 9
_STRING_BYTES = 10
_SYMBOL_SIZE = 11


class Segment(NamedTuple):
    kind: int
    access: int
    offset: int
    address: int
    size: int
    alignment: int
    zeros: int = 0  # How many follow it in memory.

    @classmethod
    def of(cls, section: Section, kind: int, access: int, alignment: int) -> "Segment":
        return cls(kind, access, section.offset, section.address, section.size, alignment)


class Strings:
    def __init__(self, names: Sequence[str]) -> None:
        self.table = bytearray()
        self.offsets = {}
        for name in dict.fromkeys(["", *names]):
            self.offsets[name] = len(self.table)
            self.table += name.encode() + b"\0"

    def symbol_table(self, symbols: Sequence[Symbol]) -> bytes:
        return b"".join(elf.SYMBOL.pack(self.offsets[name], *fields) for name, *fields in symbols)


class ElfWriter:
    """Bodies are not copied, so they can be large, and can be filled in until the file is finished."""

    def __init__(self, like: Elf, segments: int = 0) -> None:
        self._like = like
        self.size = elf.HEADER.size + segments * SEGMENT.size
        self.sections = [Section(*[0] * 10)]
        self.names = [""]
        self.bodies: list[Buffer] = [b""]
        self.shift = 0  # From an offset in the file to an address, for the sections that are still to come.

    def add(self, name: str, body: Buffer, kind: int, flags: int, alignment: int, *link_info_entry: int) -> int:
        """Returns the section's number."""
        self.size += -self.size % max(alignment, 1)
        link, info, entry_size = link_info_entry or (0, 0, 0)
        self.sections.append(
            Section(0, kind, flags, self.size + self.shift, self.size, len(body), link, info, alignment, entry_size)
        )
        self.names.append(name)
        self.bodies.append(body)
        self.size += len(body)
        return len(self.sections) - 1

    def add_symbols(self, symbols: Sequence[Symbol]) -> None:
        """The table for linkers, debuggers and profilers. The local symbols must come first."""
        strings = Strings([symbol.name for symbol in symbols])
        locals_ = sum(not s.is_global for s in symbols)
        table = strings.symbol_table(symbols)
        self.add(".symtab", table, elf.SYMBOL_TABLE, 0, 8, len(self.sections) + 1, locals_, elf.SYMBOL.size)
        self.add(".strtab", strings.table, elf.STRINGS, 0, 1)

    def finish(self, kind: int, segments: Sequence[Segment] = ()) -> Iterator[Buffer]:
        """The file, in parts."""
        names = Strings([*self.names, ".shstrtab"])
        like = self._like
        last = self.add(".shstrtab", names.table, elf.STRINGS, 0, 1)
        table = self.size + -self.size % 8
        written = elf.HEADER.size + len(segments) * SEGMENT.size
        places = 0, elf.HEADER.size if segments else 0, table, like.flags, elf.HEADER.size
        counts = SEGMENT.size if segments else 0, len(segments), elf.SECTION.size, last + 1, last
        yield elf.HEADER.pack(like.identity, kind, like.machine, 1, *places, *counts)
        for s in segments:
            yield SEGMENT.pack(s.kind, s.access, s.offset, s.address, s.address, s.size, s.size + s.zeros, s.alignment)
        for section, body in zip(self.sections[1:], self.bodies[1:], strict=True):
            yield from (bytes(section.offset - written), body)
            written = section.offset + section.size
        yield bytes(table - written)
        for name, section in zip(self.names, self.sections, strict=True):
            address = section.address if kind == SHARED_OBJECT and section.flags & ALLOCATED else 0
            yield elf.SECTION.pack(*section._replace(name=names.offsets[name], address=address))


class DynamicTables:
    """Creating one reserves room for the symbols, which `define` fills once their addresses are known."""

    def __init__(self, out: ElfWriter, names: Sequence[str], needed: Sequence[str] = ()) -> None:
        self._out = out
        self._needed = needed
        self._strings = Strings([*names, *needed])
        count = len(names) + 1
        strings = len(out.sections) + 2
        self._symbols = out.add(
            ".dynsym", bytes(count * elf.SYMBOL.size), elf.DYNAMIC_SYMBOLS, ALLOCATED, 8, strings, 1, elf.SYMBOL.size
        )
        # One bucket, whose chain runs through all symbols.
        chains = struct.pack(f"<{3 + count}I", 1, count, count - 1, 0, *range(count - 1))
        hashes = out.add(".hash", chains, elf.HASH, ALLOCATED, 4, self._symbols, 0, 4)
        self._names = out.add(".dynstr", self._strings.table, elf.STRINGS, ALLOCATED, 1)
        self._tags = {
            _SYMBOLS: out.sections[self._symbols].address,
            _SYMBOL_SIZE: elf.SYMBOL.size,
            _HASH: out.sections[hashes].address,
            _STRINGS: out.sections[self._names].address,
            _STRING_BYTES: len(self._strings.table),
        }

    def define(self, symbols: Sequence[Symbol]) -> None:
        self._out.bodies[self._symbols] = self._strings.symbol_table([NO_SYMBOL, *symbols])

    def add_relocations(self, table: bytes) -> None:
        number = self._out.add(".rela.dyn", table, elf.RELOCATIONS, ALLOCATED, 8, self._symbols, 0, elf.RELOCATION.size)
        address = self._out.sections[number].address
        self._tags |= {_RELOCATIONS: address, _RELOCATION_BYTES: len(table), _RELOCATION_SIZE: elf.RELOCATION.size}

    def add_directory(self) -> Section:
        """The section that leads a loader to the others."""
        tags = [*((_NEEDED, self._strings.offsets[name]) for name in self._needed), *self._tags.items(), (0, 0)]
        body = b"".join(struct.pack("<2Q", *tag) for tag in tags)
        number = self._out.add(".dynamic", body, elf.DYNAMIC, ALLOCATED | WRITABLE, 8, self._names, 0, 16)
        return self._out.sections[number]
