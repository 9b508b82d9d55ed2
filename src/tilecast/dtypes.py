"""Element types, shared by the compiler and the runtime."""

from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np

from tilecast.errors import UnsupportedError


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    name: str
    kind: Literal["bool", "signed", "unsigned", "float", "index", "pointer"]
    numpy: np.dtype[Any]

    @property
    def bytes(self) -> int:
        return self.numpy.itemsize

    @property
    def bits(self) -> int:
        return 8 * self.numpy.itemsize

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("signed", "unsigned")

    @property
    def widened(self) -> "DType":
        """The type that arithmetic runs in: narrow floats are only stored and converted."""
        return F32 if self.is_float and self.bytes < 4 else self

    @property
    def limits(self) -> tuple[float, float]:
        """The least and the greatest value."""
        if self.is_float:
            return -np.inf, np.inf
        if self is BOOL:
            return False, True
        return int(np.iinfo(self.numpy).min), int(np.iinfo(self.numpy).max)

    def __repr__(self) -> str:
        return self.name


BOOL = DType("i1", "bool", np.dtype(np.bool_))
I8 = DType("i8", "signed", np.dtype(np.int8))
I16 = DType("i16", "signed", np.dtype(np.int16))
I32 = DType("i32", "signed", np.dtype(np.int32))
I64 = DType("i64", "signed", np.dtype(np.int64))
U8 = DType("ui8", "unsigned", np.dtype(np.uint8))
U16 = DType("ui16", "unsigned", np.dtype(np.uint16))
U32 = DType("ui32", "unsigned", np.dtype(np.uint32))
U64 = DType("ui64", "unsigned", np.dtype(np.uint64))
F16 = DType("f16", "float", np.dtype(np.float16))
BF16 = DType("bf16", "float", np.dtype(ml_dtypes.bfloat16))
F32 = DType("f32", "float", np.dtype(np.float32))
F64 = DType("f64", "float", np.dtype(np.float64))

# Sizes and positions. Unlike i64 they never wrap, so the compiler may reason about their bounds.
INDEX = DType("index", "index", np.dtype(np.int64))
POINTER = DType("ptr", "pointer", np.dtype(np.uint64))

BY_NAME = {t.name: t for t in (BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64)}
_BY_NUMPY_NAME = {t.numpy.name: t for t in BY_NAME.values()}


def from_numpy_name(name: str) -> DType:
    """The type that NumPy, and PyTorch too, call `name`."""
    if name not in _BY_NUMPY_NAME:
        raise UnsupportedError(f"the element type {name} is not supported")
    return _BY_NUMPY_NAME[name]
