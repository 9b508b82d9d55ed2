"""Linking an AMD kernel's relocatable object into an HSA code object: a shared library, as ROCm's loader takes it.

It has three segments, in which addresses equal file offsets: what is read, what is run, and the dynamic section.
"""

import struct

from tilecast.errors import InternalError
from tilecast.llvm import elf
from tilecast.llvm.elf import ALLOCATED, EXECUTABLE, WRITABLE, Elf, Section

_PAGE, _SEGMENTS = 4096, 6
_HEADER, _SEGMENT = struct.Struct("<16sHHIQQQIHHHHHH"), struct.Struct("<IIQQQQQQ")
_SHARED_OBJECT = 3
_LOAD, _DYNAMIC, _NOTE, _PROGRAM_HEADERS = 1, 2, 4, 6
_READ, _WRITE, _RUN = 4, 2, 1
_HASH_TAG, _STRINGS_TAG, _SYMBOLS_TAG, _STRING_BYTES_TAG, _SYMBOL_BYTES_TAG = 4, 5, 6, 10, 11
# R_AMDGPU_REL64, REL32_LO and REL32_HI: the format of symbol + addend - place, and how far it is shifted.
_RELATIVE = {5: ("<Q", 0), 10: ("<I", 0), 11: ("<I", 32)}


class _Output:
    def __init__(self) -> None:
        self.image = bytearray(_HEADER.size + _SEGMENTS * _SEGMENT.size)
        self.names, self.sections = bytearray(1), [Section(*[0] * 10)]

    def add(self, name: str, contents: bytes, kind: int, flags: int, alignment: int, *link_info_entry: int) -> Section:
        self.image += bytes(-len(self.image) % alignment)
        link, info, entry_size = link_info_entry or (0, 0, 0)
        place = len(self.image) * bool(flags), len(self.image), len(contents)
        self.sections.append(Section(len(self.names), kind, flags, *place, link, info, alignment, entry_size))
        self.names += name.encode() + b"\0"
        self.image += contents
        return self.sections[-1]


def link_code_object(relocatable: bytes) -> bytes:
    source, out = Elf(relocatable), _Output()
    exported = [symbol for symbol in source.symbols if symbol.is_global]
    strings = b"\0" + b"".join(symbol.name.encode() + b"\0" for symbol in exported)
    count = len(exported) + 1
    symbols = out.add(
        ".dynsym", bytes(count * elf.SYMBOL.size), elf.DYNAMIC_SYMBOLS, ALLOCATED, 8, 3, 1, elf.SYMBOL.size
    )
    # One bucket, whose chain runs through all symbols.
    chains = struct.pack(f"<{3 + count}I", 1, count, count - 1, 0, *range(count - 1))
    hashes = out.add(".hash", chains, elf.HASH, ALLOCATED, 4, 1, 0, 4)
    names = out.add(".dynstr", strings, elf.STRINGS, ALLOCATED, 1)
    placed: dict[int, Section] = {}
    for number, section in sorted(enumerate(source.sections), key=lambda pair: pair[1].flags & EXECUTABLE):
        if section.flags & ALLOCATED:
            if section.flags & WRITABLE:
                raise InternalError("generated code has writable data")
            out.image += bytes(-len(out.image) % _PAGE if section.flags & EXECUTABLE else 0)
            flags, alignment = section.flags & (ALLOCATED | EXECUTABLE), max(section.alignment, 1)
            placed[number] = out.add(source.names[number], source.bodies[number], section.kind, flags, alignment)

    def address(symbol: elf.Symbol) -> int:
        if symbol.section not in placed:
            raise InternalError(f"generated code uses {symbol.name}, which is not defined")
        return placed[symbol.section].address + symbol.value

    for number, symbol in enumerate(exported, 1):
        name, value = strings.index(b"\0" + symbol.name.encode() + b"\0") + 1, address(symbol)
        fields = name, symbol.info, symbol.visibility, out.sections.index(placed[symbol.section]), value, symbol.size
        elf.SYMBOL.pack_into(out.image, symbols.offset + number * elf.SYMBOL.size, *fields)
    for relocation in source.relocations():
        if relocation.kind not in _RELATIVE:
            raise InternalError(f"generated code has a relocation of type {relocation.kind}")
        (form, shift), place = _RELATIVE[relocation.kind], placed[relocation.section].address + relocation.offset
        distance = address(relocation.symbol) + relocation.addend - place
        struct.pack_into(form, out.image, place, (distance >> shift) % 256 ** struct.calcsize(form))

    tags = [_SYMBOLS_TAG, symbols.address, _SYMBOL_BYTES_TAG, elf.SYMBOL.size, _HASH_TAG, hashes.address]
    tags += [_STRINGS_TAG, names.address, _STRING_BYTES_TAG, names.size, 0, 0]
    out.image += bytes(-len(out.image) % _PAGE)
    dynamic = out.add(".dynamic", struct.pack("<12Q", *tags), elf.DYNAMIC, ALLOCATED | WRITABLE, 8, 3, 0, 16)
    out.add(".shstrtab", bytes(out.names) + b".shstrtab\0", elf.STRINGS, 0, 1)
    return _with_headers(out, relocatable, dynamic)


def _with_headers(out: _Output, relocatable: bytes, dynamic: Section) -> bytes:
    text = next(section for section in out.sections if section.flags & EXECUTABLE)
    note = next(section for section in out.sections if section.kind == elf.NOTE)
    read_only = max(section.offset + section.size for section in out.sections if section.flags == ALLOCATED)
    segments = [
        (_PROGRAM_HEADERS, _READ, _HEADER.size, _SEGMENTS * _SEGMENT.size, 8),
        (_LOAD, _READ, 0, read_only, _PAGE),
        (_LOAD, _READ | _RUN, text.offset, text.size, _PAGE),
        (_LOAD, _READ | _WRITE, dynamic.offset, dynamic.size, _PAGE),
        (_DYNAMIC, _READ | _WRITE, dynamic.offset, dynamic.size, 8),
        (_NOTE, _READ, note.offset, note.size, 4),
    ]
    for number, (kind, access, start, size, alignment) in enumerate(segments):
        fields = kind, access, start, start, start, size, size, alignment
        _SEGMENT.pack_into(out.image, _HEADER.size + number * _SEGMENT.size, *fields)
    out.image += bytes(-len(out.image) % 8)
    identity, _, machine, version, _, _, _, flags, *_ = _HEADER.unpack_from(relocatable)
    places = 0, _HEADER.size, len(out.image), flags, _HEADER.size, _SEGMENT.size, _SEGMENTS, elf.SECTION.size
    counts = len(out.sections), len(out.sections) - 1
    _HEADER.pack_into(out.image, 0, identity, _SHARED_OBJECT, machine, version, *places, *counts)
    return bytes(out.image) + b"".join(elf.SECTION.pack(*section) for section in out.sections)
