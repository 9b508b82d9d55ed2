"""Linking an AMD kernel's relocatable object into an HSA code object: a shared library, as ROCm's loader takes it.

It has three segments, in which addresses equal file offsets: what is read, what is run, and the dynamic section.
"""

from tilecast.codegen.link import elf_writer
from tilecast.codegen.link.elf_writer import LOAD, READ, RUN, WRITE, DynamicTables, ElfWriter, Segment
from tilecast.codegen.link.relocations import relocate
from tilecast.errors import InternalError
from tilecast.runtime import elf
from tilecast.runtime.elf import ALLOCATED, EXECUTABLE, WRITABLE, Elf, Section
from tilecast.runtime.gpu.symbol_table import with_symbol_table

_PAGE = 4096
_SEGMENTS = 6


def link_code_object(relocatable: bytes) -> bytes:
    source = Elf(relocatable)
    out = ElfWriter(source, _SEGMENTS)
    exported = [symbol for symbol in source.symbols if symbol.is_global]
    tables = DynamicTables(out, [symbol.name for symbol in exported])
    bodies = list(map(bytearray, source.bodies))
    placed: dict[int, int] = {}
    for number, section in sorted(enumerate(source.sections), key=lambda pair: pair[1].flags & EXECUTABLE):
        if section.flags & ALLOCATED:
            if section.flags & WRITABLE:
                raise InternalError("generated code has writable data")
            out.size += -out.size % _PAGE if section.flags & EXECUTABLE else 0
            flags = section.flags & (ALLOCATED | EXECUTABLE)
            alignment = max(section.alignment, 1)
            placed[number] = out.add(source.names[number], bodies[number], section.kind, flags, alignment)

    def address(symbol: elf.Symbol) -> int:
        if symbol.section not in placed:
            raise InternalError(f"generated code uses {symbol.name}, which is not defined")
        return out.sections[placed[symbol.section]].address + symbol.value

    tables.define([symbol._replace(value=address(symbol), section=placed[symbol.section]) for symbol in exported])
    for home, offset, kind, symbol, addend in source.relocations():
        place = out.sections[placed[home]].address + offset
        relocate(bodies[home], offset, source.machine, kind, address(symbol) + addend, place)
    out.size += -out.size % _PAGE
    dynamic = tables.add_directory()
    return with_symbol_table(b"".join(out.finish(elf_writer.SHARED_OBJECT, _segments(out.sections, dynamic))))


def _segments(sections: list[Section], dynamic: Section) -> list[Segment]:
    text = next(section for section in sections if section.flags & EXECUTABLE)
    note = next(section for section in sections if section.kind == elf.NOTE)
    read_only = max(section.offset + section.size for section in sections if section.flags == ALLOCATED)
    start = elf.HEADER.size
    return [
        Segment(elf_writer.PROGRAM_HEADERS, READ, start, start, _SEGMENTS * elf_writer.SEGMENT.size, 8),
        Segment(LOAD, READ, 0, 0, read_only, _PAGE),
        Segment.of(text, LOAD, READ | RUN, _PAGE),
        Segment.of(dynamic, LOAD, READ | WRITE, _PAGE),
        Segment.of(dynamic, elf_writer.DYNAMIC, READ | WRITE, 8),
        Segment.of(note, elf_writer.NOTE, READ, 4),
    ]
