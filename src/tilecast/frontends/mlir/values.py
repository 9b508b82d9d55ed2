"""MLIR's types and constants as ours. Every number is a tensor here: a scalar has rank 0, and an `index` is an i64."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilecast import ops
from tilecast.errors import InputError, UnsupportedError
from tilecast.frontends.mlir.syntax import Keyword, Number, Type
from tilecast.frontends.program import constant_of
from tilecast.ir.expr import Size
from tilecast.ir.graph.recording import compute
from tilecast.ir.graph.tensors import Constant, Tensor
from tilecast.ops import formulas as f
from tilecast.runtime.arrays import Array
from tilecast.support import dtypes
from tilecast.support.dtypes import BOOL, C64, C128, F64, I64, DType

_TOKEN = re.compile(r"[^\s,\[\]()]+")
_QUANTIZED = re.compile(r"!quant\.uniform<\s*(\w+)(?:<(-?\d+):(-?\d+)>)?:(\w+)(?::(\d+))?\s*,(.*)>", re.DOTALL)
_SPELLINGS = {"index": "i64", "i48": "i64", "!tosa.shape": "i64", "tf32": "f32"}


def element_of(declared: Type) -> Type:
    return declared.members[0] if declared.name in ("tensor", "vector") else declared


def dtype_of(declared: Type) -> DType:
    """For a quantised type, that of the numbers that it stands for."""
    element = element_of(declared)
    if element.name == "complex":
        return C128 if dtype_of(element.members[0]) is F64 else C64
    if (grid := Grid.of(declared)) is not None:
        return grid.expressed
    name = element.name.partition("<")[0].lower()
    if (dtype := dtypes.BY_NAME.get(re.sub("^u(?=\\d)", "ui", _SPELLINGS.get(name, name).removeprefix("s")))) is None:
        raise UnsupportedError(f"the type {element} is not supported")
    return dtype


@dataclass(frozen=True)
class Grid:
    """A quantised type. Its tensors are kept as the floats that they stand for."""

    stored: DType
    expressed: DType
    limits: tuple[float, float]
    axis: int | None
    steps: list[tuple[float, float]]  # Scales and zero points.

    @classmethod
    def of(cls, declared: Type) -> "Grid | None":
        if (parts := _QUANTIZED.fullmatch(element_of(declared).name)) is None:
            return None
        stored, expressed = (dtype_of(Type(parts[n])) for n in (1, 4))
        pairs = [each.partition(":") for each in parts[6].strip(" {}").split(",")]
        limits = (int(parts[2]), int(parts[3])) if parts[2] else stored.limits
        return cls(
            stored,
            expressed,
            limits,
            int(parts[5]) if parts[5] else None,
            [(float(a), float(b or 0)) for a, _, b in pairs],
        )

    def _map(self, formula: f.Formula, x: Tensor) -> Tensor:
        shape = [] if self.axis is None else [-1, *[1] * (x.rank - self.axis - 1)]
        steps = (
            Constant(np.array(column, self.expressed.numpy).reshape(shape)) for column in zip(*self.steps, strict=True)
        )
        return ops.elementwise(formula, ops.cast(x, self.expressed), *steps)

    def integers(self, x: Tensor) -> Tensor:
        return ops.cast(
            self._map(lambda v, scale, zero: f.round_to_even(f.clamp(v / scale + zero, *self.limits)), x), self.stored
        )

    def floats(self, integers: Tensor) -> Tensor:
        return self._map(lambda v, scale, zero: (v - zero) * scale, integers)


def stored_type(declared: Type) -> DType:
    grid = Grid.of(declared)
    return dtype_of(declared) if grid is None else grid.stored


def conformed(x: Tensor, shape: Sequence[Size | None]) -> Tensor:
    """`x`, which must have this shape. None is any extent."""
    ops.require_rank(x, len(shape), "the tensor")
    wanted = [
        have if want is None else ops.same_extent(ops.as_value(want, have.dtype), have, "the dimensions")
        for have, want in zip(x.shape, shape, strict=True)
    ]
    return x if tuple(wanted) == x.shape else compute(wanted, lambda *i: x[i])


def _numbers(tokens: Sequence[str], dtype: DType) -> Array:
    """A float in hexadecimal spells its bits. An integer may be spelled with either signedness."""
    if dtype is BOOL:
        return np.array([token not in ("false", "0") for token in tokens], bool)
    bits = np.dtype(f"u{dtype.bytes}")
    if "float" not in dtype.kind:
        return np.array([int(token, 0 if "x" in token else 10) % 2**dtype.width for token in tokens], bits).view(
            dtype.numpy
        )
    with np.errstate(all="ignore"):
        values = np.array([0 if "x" in token else float(token) for token in tokens], float).astype(dtype.numpy)
    for position in (n for n, token in enumerate(tokens) if "x" in token):
        values.view(bits)[position] = int(tokens[position], 16)
    return values


def array_of(attribute: Keyword, resources: Mapping[str, str]) -> Array:
    """The elements of `dense<...>` and its like. One that stands for all comes alone, with rank 0."""
    declared = attribute.type
    body = attribute.body
    if declared is None or None in declared.shape:
        raise InputError(f"'{attribute.name}' is not a constant of a static shape")
    dtype = stored_type(declared)
    count = math.prod(extent or 0 for extent in declared.shape)
    if attribute.name == "#util.byte_pattern":
        array = np.frombuffer(bytes([int(body)]) * dtype.bytes, dtype.numpy)
    elif attribute.name == "dense_resource" or body.startswith('"'):
        is_resource = attribute.name == "dense_resource"
        if is_resource and body.strip('"') not in resources:
            raise InputError(f"the file lacks the resource '{body}'")
        # A resource begins with its alignment.
        data = np.frombuffer(bytes.fromhex(resources[body.strip('"')][10:] if is_resource else body[3:-1]), np.uint8)
        is_packed = dtype is BOOL and len(data) < count
        array = np.unpackbits(data, bitorder="little")[:count].view(bool) if is_packed else data.view(dtype.numpy)
        array = array[:1] if is_packed and len(data) == 1 and count > 8 else array
    else:
        array = _numbers(_TOKEN.findall(body), dtype.real).view(dtype.numpy)
    if array.size not in (1, count):
        raise InputError(f"the constant has {array.size} elements, but {declared} has {count}")
    return array.reshape(declared.shape if array.size == count else ())  # type: ignore[arg-type]


def tensor_of(attribute: Any, declared: Type | None, resources: Mapping[str, str]) -> Tensor:
    """`declared` is for a number that has no type of its own."""
    if isinstance(attribute, bool):
        return ops.full([], attribute, BOOL)
    if isinstance(attribute, Number):
        dtype = dtype_of(attribute.type or declared or Type("i64"))
        is_bits = "float" in dtype.kind and isinstance(attribute.value, int)
        return constant_of(
            _numbers([hex(int(attribute.value)) if is_bits else str(attribute.value)], dtype).reshape(())
        )
    if not isinstance(attribute, Keyword) or attribute.type is None:
        raise InputError("its value is not a constant")
    x = ops.broadcast_to(constant_of(array_of(attribute, resources)), attribute.type.shape)  # type: ignore[arg-type]
    return x if (grid := Grid.of(attribute.type)) is None else grid.floats(x)


def scalar(size: Size) -> Tensor:
    return ops.full([], size, I64)


def size_in(x: Tensor) -> Any:
    (size,) = ops.sizes_in(x, "a size")
    return size
