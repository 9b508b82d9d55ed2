"""A small linker: ELF relocatable objects in, one position-independent image out."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tilecast.codegen.link.relocations import SECOND_OF_A_PAIR, relocate
from tilecast.errors import InternalError
from tilecast.runtime.elf import ALLOCATED, NO_BITS, WRITABLE, Elf


@dataclass(frozen=True)
class Image:
    """Code and read-only data that run from any page-aligned address."""

    code: bytes
    symbols: dict[str, int]


class _Use(NamedTuple):
    machine: int
    kind: int
    target: int | str  # Its address, or its name if another object defines it.
    addend: int


class Linker:
    def __init__(self) -> None:
        self.code = bytearray()
        self.symbols: dict[str, int] = {}  # Offsets from the start of the code. They may lie outside it.
        self._uses: dict[int, _Use] = {}

    def place(self, contents: bytes, alignment: int) -> int:
        self.code += bytes(-len(self.code) % max(alignment, 1)) + contents
        return len(self.code) - len(contents)

    def add(self, elf: Elf, renamed: Mapping[str, str]) -> None:
        starts = {}
        for number, section in enumerate(elf.sections):
            if section.flags & ALLOCATED:
                if section.flags & WRITABLE or section.kind == NO_BITS:
                    raise InternalError("generated code has writable data")
                starts[number] = self.place(elf.bodies[number], section.alignment)
        for symbol in elf.symbols:
            if symbol.section in starts and symbol.is_global:
                self.symbols[renamed.get(symbol.name, symbol.name)] = starts[symbol.section] + symbol.value
        for home, offset, kind, symbol, addend in elf.relocations():
            target = starts[symbol.section] + symbol.value if symbol.section in starts else symbol.name
            self._uses[starts[home] + offset] = _Use(elf.machine, kind, target, addend)

    def _target(self, place: int) -> int:
        *_, target, addend = self._uses[place]
        if isinstance(target, str) and target not in self.symbols:
            raise InternalError(f"generated code calls {target}, which is not defined")
        return (self.symbols[target] if isinstance(target, str) else target) + addend

    def finish(self) -> Image:
        for offset, (machine, kind, *_) in self._uses.items():
            place = self._target(offset) if (machine, kind) == SECOND_OF_A_PAIR else offset
            relocate(self.code, offset, machine, kind, self._target(place), place)
        return Image(bytes(self.code), self.symbols)


def link(objects: Iterable[tuple[bytes, Mapping[str, str]]], data: Mapping[str, bytes]) -> Image:
    """Each object comes with new names for symbols that it defines. `data` defines further symbols."""
    linker = Linker()
    linker.symbols |= {name: linker.place(contents, 64) for name, contents in data.items()}
    for contents, renamed in objects:
        linker.add(Elf(contents), renamed)
    return linker.finish()
