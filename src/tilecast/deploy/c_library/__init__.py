"""A compiled module as a C library.

The module's own code and weights go in unchanged. Around them goes generated code that does what the Python runtime
does: it checks the CPU and the sizes, finds memory and threads, and puts failures into words.
"""

from pathlib import Path

from tilecast.codegen.llvm.cpu import machine
from tilecast.codegen.llvm.objects import cached_object
from tilecast.deploy.c_library.binaries import Parts, relocatable_object, shared_object
from tilecast.deploy.c_library.entries import Entries
from tilecast.deploy.c_library.freestanding import FreestandingEntries
from tilecast.deploy.c_library.header import header
from tilecast.deploy.c_library.hosted import HostedEntries
from tilecast.deploy.c_library.interface import Interface
from tilecast.errors import InputError
from tilecast.runtime.elf import Elf
from tilecast.runtime.module import Module
from tilecast.support.files import PathLike, replacing

SUFFIXES = (".so", ".o")


def save_library(module: Module, path: PathLike, *, freestanding: bool = False) -> None:
    """Write a shared library (.so) or an object (.o), and its header beside it. Its stem starts every C name.

    A `freestanding` object has one thread and takes all its memory from the caller, so it needs no operating system.
    """
    path = Path(path)
    archive = module.archive
    if path.suffix not in (SUFFIXES[1:] if freestanding else SUFFIXES):
        wanted = "a freestanding library must end in .o" if freestanding else "a C library must end in .so or .o"
        raise InputError(f"cannot write {path}: the name of {wanted}")
    interface = Interface(archive.manifest, path, freestanding)
    entries: Entries = FreestandingEntries(interface) if freestanding else HostedEntries(interface)
    text = entries.llvm()
    parts = Parts(archive, Elf(cached_object(text, lambda: text, machine(interface.architecture))()), entries)
    contents = shared_object(parts) if path.suffix == ".so" else relocatable_object(parts)
    with replacing(path.with_suffix(".h")) as declarations, replacing(path) as binary:
        declarations.write(header(interface, entries.static_bytes).encode())
        declarations.flush()  # A full disk must show before either file takes its place.
        binary.writelines(contents)
