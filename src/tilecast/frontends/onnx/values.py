"""ONNX's values that are no numeric tensors. Each is a record over such tensors, so nothing later knows of them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx

from tilecast import ops
from tilecast.errors import InputError
from tilecast.frontends.onnx.tensors import type_code, type_of
from tilecast.ir.graph.recording import require
from tilecast.ir.graph.tensors import Constant, Tensor
from tilecast.ops.stacks import Stack
from tilecast.runtime.arrays import Array
from tilecast.support.dtypes import BOOL, DType


@dataclass(frozen=True)
class Listed:
    """A sequence of a static length. One of a dynamic length is a `Stack`."""

    items: tuple[Tensor, ...]
    dtype: DType
    stack: Stack | None = None  # The same tensors, for positions that are dynamic.


@dataclass(frozen=True)
class Strings:
    """A tensor of strings, or a sequence of those, as i64 codes. See `Vocabulary`."""

    codes: Tensor | Listed | Stack


@dataclass(frozen=True)
class Maybe:
    """An optional."""

    is_present: Tensor
    value: "Value | None"  # None if it is never present.


@dataclass(frozen=True)
class Map:
    """Two vectors, in the order of the keys."""

    keys: Tensor | Strings
    values: Tensor | Strings


@dataclass(frozen=True)
class ZippedMaps:
    """A sequence of maps with the same keys: one for each row."""

    keys: tuple[int, ...] | tuple[str, ...]
    rows: Tensor


Value = Tensor | Listed | Stack | Strings | Maybe | Map | ZippedMaps


class Vocabulary:
    """The strings that a model mentions. A code is a position among them, and a call gives later ones to other strings.

    The empty string has the code 0, which is what padding fills with.
    """

    def __init__(self) -> None:
        self._codes = {"": 0}

    @property
    def strings(self) -> list[str]:
        return list(self._codes)

    def codes(self, strings: Iterable[bytes | str]) -> Array:
        known = self._codes
        return np.array([known.setdefault(text_of(each), len(known)) for each in strings], np.int64)

    def constant(self, tensor: onnx.TensorProto) -> Strings:
        if min(tensor.dims, default=0) < 0 or len(tensor.string_data) != math.prod(tensor.dims):
            raise InputError(
                f"tensor '{tensor.name}' has {len(tensor.string_data)} strings, which do not fit its shape"
            )
        return Strings(Constant(self.codes(tensor.string_data).reshape(tuple(tensor.dims))))


def text_of(string: bytes | str) -> str:
    return string.decode(errors="replace") if isinstance(string, bytes) else string


def codes_of(x: Tensor | Strings) -> Tensor:
    """Of a tensor of strings. One of numbers is returned as it is."""
    codes = x.codes if isinstance(x, Strings) else x
    assert isinstance(codes, Tensor)
    return codes


def optional(value: Value | None) -> Maybe:
    return value if isinstance(value, Maybe) else Maybe(ops.full([], value is not None, BOOL), value)


def required(value: Value) -> Value:
    """What an optional holds. Any other value is returned as it is."""
    if not isinstance(value, Maybe):
        return value
    require(ops.truth(value.is_present), "an optional value is needed, but it is absent")
    if value.value is None:
        raise InputError("an optional value is needed, but it is absent")
    return value.value


def type_name(value: Value) -> str:
    """As the schemas spell it. An optional goes by what it holds."""
    match value:
        case Strings(codes):
            return type_name(codes).replace("int64", "string")
        case Listed(dtype=dtype) | Stack(dtype=dtype):
            return f"seq({type_name(Tensor([], dtype))})"
        case Maybe(_, inner):
            return type_name(inner) if inner else "nothing"
        case Map(keys, values):
            return f"map({type_name(keys).removeprefix('tensor(').removesuffix(')')},{type_name(values)})"
        case ZippedMaps(keys):
            return f"seq(map({'string' if isinstance(keys[0], str) else 'int64'},tensor(float)))"
    return f"tensor({onnx.TensorProto.DataType.Name(type_code(value)).lower()})"


def declared_type(value: Value | None) -> onnx.TypeProto:
    """For onnx's own checks and definitions. It is left blank where they have no use for it."""
    match value:
        case Strings(codes):
            declared = declared_type(codes)
            element = declared if isinstance(codes, Tensor) else declared.sequence_type.elem_type
            element.tensor_type.elem_type = onnx.TensorProto.STRING
            return declared
        case Listed(dtype=dtype) | Stack(dtype=dtype):
            return onnx.helper.make_sequence_type_proto(
                onnx.helper.make_tensor_type_proto(type_code(Tensor([], dtype)), None)
            )
    return type_of(value if isinstance(value, Tensor) else None)
