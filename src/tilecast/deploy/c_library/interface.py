"""A module's functions as C sees them: their names and parameters, or the reason why C cannot call them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

from tilecast.errors import UnsupportedError
from tilecast.runtime import structure
from tilecast.runtime.abi import TILE_CHECK, UNSEEDED_STATE
from tilecast.runtime.manifest import Dimension, Input, Manifest, Output, Quantity
from tilecast.runtime.signature import TensorSpec
from tilecast.runtime.system import HOST_ARCHITECTURE
from tilecast.support import dtypes
from tilecast.targets.architectures import ARCHITECTURES, X86_64

# The words of C and C++, and the lowercase macros of their compilers and common headers.
_RESERVED = """alignas alignof and and_eq asm assert auto bitand bitor bool break case catch char class co_await
co_return co_yield compl complex concept const const_cast consteval constexpr constinit continue decltype default
delete do double dynamic_cast else enum errno explicit export extern false float for friend goto i386 if imaginary
inline int linux long math_errhandling mutable namespace new noexcept noreturn not not_eq nullptr operator or or_eq
private protected public register reinterpret_cast requires restrict return short signed sizeof static static_assert
static_cast stderr stdin stdout struct switch template this thread_local throw true try typedef typeid typename typeof
typeof_unqual union unix unsigned using virtual void volatile while xor xor_eq"""


class Status(IntEnum):
    OK = 0
    BAD_INPUT = 1
    OUT_OF_MEMORY = 2
    UNSUPPORTED_CPU = 3


def _identifier(name: str, fallback: str) -> str:
    word = "_".join(re.findall(r"[A-Za-z0-9]+", name))
    return word if word[:1].isalpha() else f"{fallback}_{word}".rstrip("_")


class _Names:
    """Hands out C identifiers, each once."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)

    def fresh(self, name: str, fallback: str) -> str:
        word = stem = _identifier(name, fallback).lower()  # Macros are in capitals.
        number = 1
        while word in self._taken or word.endswith("_t"):
            word = f"{stem}_{(number := number + 1)}"
        self._taken.add(word)
        return word


@dataclass(frozen=True)
class Buffer:
    name: str  # In C.
    spec: TensorSpec
    shape: Sequence[Quantity | Dimension]
    is_written: bool


class EntryFunction:
    def __init__(self, manifest: Manifest, suffixes: list[str]) -> None:
        self.manifest = manifest
        self.suffixes = suffixes  # It goes by one name for each suffix.
        names = _Names(["model", *_RESERVED.split()])
        self.updates: dict[int, int] = dict(manifest.updates)  # From an input to the output that is its new value.

        def buffer(entry: Input | Output, fallback: str, is_written: bool) -> Buffer:
            spec = TensorSpec.from_manifest(entry)
            return Buffer(names.fresh(spec.name, fallback), spec, entry.shape, is_written)

        self.inputs = [buffer(entry, "input", n in self.updates) for n, entry in enumerate(manifest.inputs)]
        self.outputs = [buffer(entry, "output", True) for entry in manifest.outputs]
        self.sizes = [names.fresh(size.name, "size") for size in manifest.sizes]
        hidden = set(self.updates.values()) - set(structure.positions(manifest.result))
        self.results = [y for n, y in enumerate(self.outputs) if n not in hidden]
        self.shaped_results = {names.fresh(f"{y.name}_shape", ""): y for y in self.results if y.shape}


class Interface:
    def __init__(self, manifest: Manifest, path: Path, is_freestanding: bool) -> None:
        self.manifest = manifest
        self.is_freestanding = is_freestanding
        self.path = path
        self.prefix = _identifier(path.stem, "model")
        self.architecture = ARCHITECTURES[manifest.architecture]
        self.features = list(dict.fromkeys(feature for each in manifest.functions for feature in each.features))
        self.draws_numbers = any(entry.name == UNSEEDED_STATE for entry in manifest.state)
        manifests = manifest.functions
        if obstacle := next(filter(None, map(self._obstacle, manifests)), None):
            raise UnsupportedError(f"cannot write {path}: {obstacle}")
        names = _Names()
        suffixes = [[f"_{names.fresh(each.name, 'function')}"] if manifest.others else [] for each in manifests]
        suffixes[0].insert(0, "")
        self.functions = list(map(EntryFunction, manifests, suffixes))

    def _obstacle(self, manifest: Manifest) -> str | None:
        function = f"function '{manifest.name}'"
        if manifest.gpu:
            return f"a C library runs on a CPU, but the module is for the GPU {manifest.target}"
        if manifest.recipe:
            return "a C library holds its weights, but the module's parameters are external"
        if manifest.collectives:
            return f"{function} has collectives, which need torch.distributed"
        if structure.vocabulary(manifest.result):
            return f"{function} takes or gives strings, and a C library only numbers"
        for entry in manifest.outputs:
            if entry.growable is not None:
                return f"only running {function} tells the shape of '{entry.name}', so a caller cannot make room"
        if self.is_freestanding and manifest.growable_count:
            return f"{function} has loops, branches or sizes read from data, which need an allocator"
        if self.is_freestanding and TILE_CHECK in manifest.entries:
            return f"{function} uses AMX, which needs a system's permission; compile it for x86-64-v4-bf16"
        if self.architecture is X86_64 and X86_64.name != HOST_ARCHITECTURE:  # llvmlite assembles only natively.
            return "the check of an x86 CPU's features can only be compiled on x86"
        return None


def c_type(dtype: dtypes.DType) -> str:
    """Types that C lacks go as their bits, and complex numbers as their parts."""
    names = {dtypes.BOOL: "bool", dtypes.F32: "float", dtypes.F64: "double"}
    return names.get(dtype.real, f"{'' if dtype.kind == 'signed' else 'u'}int{dtype.bits}_t")
