"""The static symbol table of an AMD code object.

ROCm's loader looks for kernels in `.symtab` and not in `.dynsym`, and HIP crashes on a file without `.strtab`. The
linker adds both with this, and so does the runtime, for stored modules that lack them.
"""

from tilecast.runtime import elf
from tilecast.runtime.elf import Elf, Section

_ALIGNMENT = 8


def with_symbol_table(code_object: bytes) -> bytes:
    """The tables are copies of the dynamic ones. They go after the end, so nothing that is loaded moves."""
    source = Elf(code_object)
    if ".symtab" in source.names:
        return code_object
    header = elf.Header(*elf.HEADER.unpack_from(code_object))
    out = bytearray(code_object)
    sections = list(source.sections)
    names = bytearray(source.bodies[header.names_section])

    def append(body: bytes | bytearray) -> int:
        out.extend(bytes(-len(out) % _ALIGNMENT))
        out.extend(body)
        return len(out) - len(body)

    def add_copy(original: str, name: str, kind: int, link: int) -> None:
        number = source.names.index(original)
        offset = append(source.bodies[number])
        copy: Section = sections[number]._replace(name=len(names), kind=kind, flags=0, address=0)
        sections.append(copy._replace(offset=offset, link=link))
        names.extend(name.encode() + b"\0")

    add_copy(".dynsym", ".symtab", elf.SYMBOL_TABLE, link=len(sections) + 1)
    add_copy(".dynstr", ".strtab", elf.STRINGS, link=0)
    sections[header.names_section] = sections[header.names_section]._replace(offset=append(names), size=len(names))
    table = append(b"".join(elf.SECTION.pack(*section) for section in sections))
    elf.HEADER.pack_into(out, 0, *header._replace(section_table=table, section_count=len(sections)))
    return bytes(out)
