"""The .so and the .o. Each has the entries, the module's code, its weights, and a table of the C library's functions.

The table is all that a loader or a linker has to fill in. The rest finds its way by distances.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from tilecast.codegen.link import elf_writer
from tilecast.codegen.link.elf_writer import (
    LOAD,
    NO_SYMBOL,
    READ,
    RUN,
    WRITE,
    Buffer,
    DynamicTables,
    ElfWriter,
    Segment,
)
from tilecast.codegen.link.linker import Linker
from tilecast.codegen.link.relocations import ABSOLUTE
from tilecast.deploy.c_library.entries import Entries
from tilecast.errors import UnsupportedError
from tilecast.runtime import elf
from tilecast.runtime.abi import ALIGNMENT, ENTRIES
from tilecast.runtime.archive import Archive
from tilecast.runtime.elf import ALLOCATED, DATA, EXECUTABLE, FUNCTION, GLOBAL, WRITABLE, Elf, Symbol

# Segments are a largest page apart in memory, and so need no padding in the file.
_LARGEST_PAGE = 2**16
_LIBRARIES = ("libc.so.6", "libpthread.so.0")  # The second has the threads, before glibc 2.34.
# The program's own code must still reach its data, which a linker puts after the weights.
LARGEST_OBJECT = 2**31 - 2**28


@dataclass(frozen=True)
class Parts:
    archive: Archive
    compiled: Elf  # The entries.
    entries: Entries

    @property
    def model_entries(self) -> dict[str, int]:
        """The offsets in the module's code that the entries call."""
        return {
            self.entries.linked(f"{entry}{number}"): offset
            for number, function in enumerate(self.entries.interface.functions)
            for entry, offset in function.manifest.entries.items()
            if entry in ENTRIES
        }

    @property
    def imported(self) -> list[Symbol]:
        return [Symbol(name, GLOBAL | FUNCTION, 0, 0, 0, 0) for name in self.entries.imports]

    def import_relocations(self, table: int, first_symbol: int) -> bytes:
        kind = ABSOLUTE[self.compiled.machine]
        count = len(self.entries.imports)
        return b"".join(elf.RELOCATION.pack(table + 8 * n, kind, first_symbol + n, 0) for n in range(count))

    def add_imports(self, out: ElfWriter) -> int:
        """LLVM is told that all such data is aligned, and may load neighbouring entries as one vector."""
        return out.add(".data.rel.ro", bytes(8 * len(self.entries.imports)), DATA, ALLOCATED | WRITABLE, ALIGNMENT)


def _code_symbols(parts: Parts, section: int, address: int) -> Iterator[Symbol]:
    """So that profilers and debuggers name each kernel by its dispatch. Each is taken to end where the next starts."""
    manifests = (function.manifest for function in parts.entries.interface.functions)
    starts = sorted((start, name) for manifest in manifests for name, start in manifest.entries.items())
    for (start, name), (end, _) in pairwise([*starts, (len(parts.archive.code), "")]):
        yield Symbol(name, FUNCTION, 0, section, address + start, end - start)


def shared_object(parts: Parts) -> Iterator[Buffer]:
    out = ElfWriter(parts.compiled, 6)
    entries = parts.entries
    linker = Linker()
    tables = DynamicTables(out, [*entries.imports, *entries.exported], _LIBRARIES)
    imports = out.sections[parts.add_imports(out)]
    tables.add_relocations(parts.import_relocations(imports.address, 1))
    dynamic = tables.add_directory()

    linker.place(parts.archive.code.tobytes(), 1)
    linker.add(parts.compiled, {})
    out.shift += _LARGEST_PAGE
    code = out.add(".text", linker.code, DATA, ALLOCATED | EXECUTABLE, entries.interface.architecture.code_alignment)
    out.shift += _LARGEST_PAGE
    out.add(".rodata", parts.archive.weights.data, DATA, ALLOCATED, ALIGNMENT)
    text, weights = out.sections[code:]
    outside = {entries.data("imports"): imports, entries.data("weights"): weights}
    linker.symbols |= parts.model_entries | {name: there.address - text.address for name, there in outside.items()}
    offsets = linker.finish().symbols

    exported = {symbol.name: symbol._replace(section=code) for symbol in parts.compiled.symbols}
    tables.define(
        [*parts.imported, *(exported[name]._replace(value=text.address + offsets[name]) for name in entries.exported)]
    )
    out.add_symbols([NO_SYMBOL, *_code_symbols(parts, code, text.address)])
    filled = dynamic.offset + dynamic.size
    first = Segment(LOAD, READ | WRITE, 0, 0, filled, _LARGEST_PAGE, zeros=-filled % _LARGEST_PAGE)
    segments = [
        first,
        Segment.of(text, LOAD, READ | RUN, _LARGEST_PAGE),
        Segment.of(weights, LOAD if weights.size else 0, READ, _LARGEST_PAGE),
        Segment.of(dynamic, elf_writer.DYNAMIC, READ | WRITE, 8),
        first._replace(kind=elf_writer.READ_ONLY_AFTER_LOADING, access=READ, alignment=1),
        Segment(elf_writer.STACK, READ | WRITE, 0, 0, 0, 16),
    ]
    return out.finish(elf_writer.SHARED_OBJECT, segments)


def relocatable_object(parts: Parts) -> Iterator[Buffer]:
    """LLVM's object, with further sections that define what it leaves undefined."""
    source = parts.compiled
    entries = parts.entries
    archive = parts.archive
    if len(archive.weights) > LARGEST_OBJECT:
        raise UnsupportedError(
            f"cannot write {entries.interface.path}: an object may have {LARGEST_OBJECT} bytes of weights, "
            f"but the model has {len(archive.weights)}; a .so has no limit"
        )
    out = ElfWriter(source)
    placed = {}
    for number, (name, section, body) in enumerate(zip(source.names, source.sections, source.bodies, strict=True)):
        if number and section.kind not in (elf.STRINGS, elf.SYMBOL_TABLE, elf.RELOCATIONS):
            placed[number] = out.add(
                name, body, section.kind, section.flags, section.alignment, 0, 0, section.entry_size
            )
    alignment = entries.interface.architecture.code_alignment
    code = out.add(".text.model", archive.code.data, DATA, ALLOCATED | EXECUTABLE, alignment)
    homes = {name: (code, offset) for name, offset in parts.model_entries.items()}
    homes[entries.data("weights")] = out.add(".rodata.weights", archive.weights.data, DATA, ALLOCATED, ALIGNMENT), 0
    relocations = {
        placed[s.info]: body
        for s, body in zip(source.sections, source.bodies, strict=True)
        if s.kind == elf.RELOCATIONS
    }
    if entries.imports:
        homes[entries.data("imports")] = (imports := parts.add_imports(out)), 0
        relocations[imports] = parts.import_relocations(0, len(source.symbols))
    symbol_table = len(out.sections)
    symbols = [
        s._replace(section=homes[s.name][0], value=homes[s.name][1])
        if s.name in homes
        else s._replace(section=placed.get(s.section, s.section))
        for s in source.symbols
    ]
    out.add_symbols([*symbols, *parts.imported])
    for home, table in relocations.items():
        out.add(f".rela{out.names[home]}", table, elf.RELOCATIONS, 0, 8, symbol_table, home, elf.RELOCATION.size)
    return out.finish(elf_writer.RELOCATABLE)
