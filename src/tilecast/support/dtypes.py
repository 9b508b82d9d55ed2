"""Element types, shared by the compiler and the runtime."""

from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from typing import Any, Literal

import numpy as np

from tilecast.errors import UnsupportedError


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    name: str
    kind: Literal["bool", "signed", "unsigned", "float", "coded float", "coded integer", "complex", "index", "pointer"]
    bits: int  # As stored.
    numpy_name: str

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self is BF16 or self.is_coded:
            import_module("ml_dtypes")  # Only now, since that takes longer than most modules take to load and run.
        return np.dtype(self.numpy_name)

    @cached_property
    def bytes(self) -> int:
        return self.bits // 8

    @cached_property
    def width(self) -> int:
        """The bits that mean something, which for the smallest types are fewer than are stored."""
        return int(self.name.lstrip("uif")[0]) if self.is_coded or self is BOOL else self.bits

    @cached_property
    def is_float(self) -> bool:
        return self.kind == "float"

    @cached_property
    def is_integer(self) -> bool:
        return self.kind in ("signed", "unsigned")

    @cached_property
    def is_coded(self) -> bool:
        """Whether it is only stored and converted, with a byte for each value; see `ir.byte_codes`."""
        return self.kind.startswith("coded")

    @cached_property
    def is_complex(self) -> bool:
        return self.kind == "complex"

    @cached_property
    def real(self) -> "DType":
        """The type of a complex number's parts."""
        return {C64: F32, C128: F64}.get(self, self)

    @cached_property
    def widened(self) -> "DType":
        """The type that arithmetic runs in: narrow floats are only stored and converted."""
        return F32 if self.is_float and self.bytes < 4 else self

    @cached_property
    def limits(self) -> tuple[float, float]:
        """The least and the greatest value."""
        if self.is_float:
            return -np.inf, np.inf
        if self is BOOL:
            return False, True
        if self.is_coded:
            library = import_module("ml_dtypes")
            form = library.finfo(self.numpy) if self.kind == "coded float" else library.iinfo(self.numpy)
            return float(form.min), float(form.max)
        return int(np.iinfo(self.numpy).min), int(np.iinfo(self.numpy).max)

    def __repr__(self) -> str:
        return self.name


BOOL = DType("i1", "bool", 8, "bool")
I8 = DType("i8", "signed", 8, "int8")
I16 = DType("i16", "signed", 16, "int16")
I32 = DType("i32", "signed", 32, "int32")
I64 = DType("i64", "signed", 64, "int64")
U8 = DType("ui8", "unsigned", 8, "uint8")
U16 = DType("ui16", "unsigned", 16, "uint16")
U32 = DType("ui32", "unsigned", 32, "uint32")
U64 = DType("ui64", "unsigned", 64, "uint64")
F16 = DType("f16", "float", 16, "float16")
BF16 = DType("bf16", "float", 16, "bfloat16")
F32 = DType("f32", "float", 32, "float32")
F64 = DType("f64", "float", 64, "float64")
C64 = DType("complex64", "complex", 64, "complex64")
C128 = DType("complex128", "complex", 128, "complex128")
_FORMS = {8: "e3m4 e4m3 e4m3fn e4m3fnuz e4m3b11fnuz e5m2 e5m2fnuz e8m0fnu", 6: "e2m3fn e3m2fn", 4: "e2m1fn"}
CODED = (
    *(DType(f"f{n}{form}", "coded float", 8, f"float{n}_{form}") for n in _FORMS for form in _FORMS[n].split()),
    *(DType(f"{sign}i{bits}", "coded integer", 8, f"{sign}int{bits}") for sign in ("", "u") for bits in (2, 4)),
)

# Sizes and positions. Unlike i64 they never wrap, so the compiler may reason about their bounds.
INDEX = DType("index", "index", 64, "int64")
POINTER = DType("ptr", "pointer", 64, "uint64")

# A precision that f32 values are rounded to. No tensor has this type.
TF32 = DType("tf32", "float", 32, "float32")

BY_NAME = {t.name: t for t in (BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64, C64, C128, *CODED)}
_BY_NUMPY_NAME = {t.numpy_name: t for t in BY_NAME.values()}


def unsigned(bits: int) -> DType:
    return BY_NAME[f"ui{bits}"]


def from_numpy_name(name: str) -> DType:
    """The type that NumPy, and PyTorch too, call `name`."""
    if name not in _BY_NUMPY_NAME:
        raise UnsupportedError(f"the element type {name} is not supported")
    return _BY_NUMPY_NAME[name]
