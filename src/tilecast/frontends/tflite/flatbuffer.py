"""A TFLite file as plain records. All of it is read at once, so damage shows here and nowhere later."""

import inspect
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import tflite
from flatbuffers.number_types import Int32Flags, Uint32Flags

from tilecast.errors import InputError, UnsupportedError, printable
from tilecast.runtime.arrays import Array
from tilecast.runtime.machine import Bytes

_SCHEMA_VERSION = 3
_BUILTIN_CODE_SLOT = 3


def _names_in(enumeration: type) -> dict[int, str]:
    return {number: name for name, number in vars(enumeration).items() if not name.startswith("_")}


# The numbers and the slots here are of what the schema has gained since the `tflite` package was generated.
_OPERATIONS = _names_in(tflite.BuiltinOperator) | {209: "STABLEHLO_CASE"}
_TYPES = _names_in(tflite.TensorType) | {19: "INT2", 20: "UINT4", 21: "FLOAT8_E4M3FN", 22: "FLOAT8_E5M2"}
_BLOCKWISE = 2
_EXTERNAL_BUFFER_SLOT = 10
_CASE_OPTIONS = 23

_OPTIONS = _names_in(tflite.BuiltinOptions)
_FURTHER_OPTIONS = _names_in(tflite.BuiltinOptions2)


@dataclass(frozen=True)
class Blocks:
    """Quantisation with a scale for each run of `size` along the last axis. Scales and zero points are tensors."""

    scales: int
    zero_points: int
    size: int


@dataclass(frozen=True)
class Level:
    """One dimension of a sparse tensor: dense with a `size`, or else in compressed rows."""

    size: int
    segments: Array | None
    indices: Array | None


@dataclass(frozen=True)
class Sparsity:
    traversal_order: list[int]
    block_map: list[int]
    levels: list[Level]


@dataclass(frozen=True, eq=False)
class Declaration:
    """Of a tensor."""

    name: str
    type: str
    shape: list[int]
    signature: list[int]  # The shape, with -1 for what is dynamic.
    data: Bytes
    is_variable: bool
    sparsity: Sparsity | None
    scales: Array = field(default_factory=lambda: np.zeros(0, np.float32))
    zero_points: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    quantized_dimension: int = 0
    blocks: Blocks | None = None
    refusal: str = ""  # Why it cannot be used.


@dataclass(frozen=True)
class Operator:
    name: str
    inputs: list[Declaration | None]
    outputs: list[Declaration]
    intermediates: list[Declaration]
    options: dict[str, Any]
    custom_options: bytes
    version: int


@dataclass(frozen=True)
class Subgraph:
    tensors: list[Declaration]
    inputs: list[Declaration]
    outputs: list[Declaration]
    operators: list[Operator]


@dataclass(frozen=True)
class Signature:
    name: str
    subgraph: Subgraph
    inputs: list[tuple[str, Declaration]]
    outputs: list[tuple[str, Declaration]]


@dataclass(frozen=True)
class File:
    subgraphs: list[Subgraph]
    signatures: list[Signature]


def read_model(contents: Bytes, name: str) -> File:
    if not tflite.Model.ModelBufferHasIdentifier(contents.data, 0):
        raise InputError(f"{name} is not a TFLite model, or it is damaged")
    try:
        return _Reader(contents).file()
    except InputError as error:
        raise InputError(f"{name} is damaged: {error}") from None
    except (struct.error, IndexError, TypeError, ValueError, OverflowError):
        raise InputError(f"{name} is damaged or cut short: it points past its end") from None


def item_at[Item](items: Sequence[Item], position: int, kind: str) -> Item:
    if not 0 <= position < len(items):
        raise InputError(f"there is no {kind} {position}")
    return items[position]


def _text(encoded: bytes | None) -> str:
    return (encoded or b"").decode(errors="replace")


def _vector(table: Any, name: str) -> Array:
    found = getattr(table, f"{name}AsNumpy")()
    return found if isinstance(found, np.ndarray) else np.zeros(0, np.uint8)


def _numbers(table: Any, name: str) -> list[int]:
    return list(_vector(table, name).tolist())


def _tables(table: Any, name: str) -> Any:
    return map(getattr(table, name), range(getattr(table, f"{name}Length")()))


def _member(kind: type, union: Any) -> Any:
    if union is None:
        raise InputError(f"a table of {kind.__name__} is missing")
    table = kind()
    table.Init(union.Bytes, union.Pos)
    return table


def _slot(number: int) -> int:
    return 4 + 2 * number


@cache
def _fields(kind: str) -> dict[str, str]:
    """The accessors of a table of options, by the names of its fields in the schema."""
    members = vars(getattr(tflite, kind))
    accessors = [name for name, member in members.items() if inspect.isfunction(member) and name != "Init"]
    own = [name for name in accessors if not re.search("(AsNumpy|Length|IsNone)$", name)]
    return {re.sub("(?<!^)(?=[A-Z])", "_", name).lower(): name for name in own}


def _options(kind: str | None, union: Any) -> dict[str, Any]:
    if kind in (None, "NONE"):
        return {}
    table = _member(getattr(tflite, str(kind)), union)

    def value(accessor: str) -> Any:
        if hasattr(table, f"{accessor}AsNumpy"):
            return _numbers(table, accessor)
        found = getattr(table, accessor)()
        return _text(found) if isinstance(found, bytes | None) else found

    return {name: value(accessor) for name, accessor in _fields(str(kind)).items()}


def _further_options(operator: Any) -> dict[str, Any]:
    union = operator.BuiltinOptions2()
    if operator.BuiltinOptions2Type() == _CASE_OPTIONS and union is not None:
        return {"branches": union.GetVectorAsNumpy(Int32Flags, union.Offset(_slot(0))).tolist()}
    return _options(_FURTHER_OPTIONS.get(operator.BuiltinOptions2Type()), union)


def _index_vector(kind: int, union: Any) -> Array | None:
    kinds = [tflite.Int32Vector, tflite.Uint16Vector, tflite.Uint8Vector]
    return _vector(_member(item_at(kinds, kind - 1, "kind of vector"), union), "Values") if kind else None


def _level(table: Any) -> Level:
    if table.Format() == tflite.DimensionType.DENSE:
        return Level(table.DenseSize(), None, None)
    segments = _index_vector(table.ArraySegmentsType(), table.ArraySegments())
    return Level(0, segments, _index_vector(table.ArrayIndicesType(), table.ArrayIndices()))


def _sparsity(table: Any) -> Sparsity | None:
    if table is None:
        return None
    levels = list(map(_level, _tables(table, "DimMetadata")))
    return Sparsity(_numbers(table, "TraversalOrder"), _numbers(table, "BlockMap"), levels)


def _quantization(table: Any) -> dict[str, Any]:
    if table is None:
        return {}
    details = table.Details()
    if table.DetailsType() == _BLOCKWISE and details is not None and not details.Offset(_slot(3)):
        return {"blocks": Blocks(*(details.GetSlot(_slot(n), 0, Int32Flags) for n in range(3)))}
    if table.DetailsType():
        return {"refusal": "its kind of quantisation is not implemented; use scales for tensors, channels or rows"}
    return {
        "scales": _vector(table, "Scale"),
        "zero_points": _vector(table, "ZeroPoint"),
        "quantized_dimension": table.QuantizedDimension(),
    }


def _operation(code: Any) -> str:
    """Writers fill either field or both. The package's `BuiltinCode` would take a small number from the older alone."""
    number = max(code._tab.GetSlot(_slot(_BUILTIN_CODE_SLOT), 0, Int32Flags), code.DeprecatedBuiltinCode())
    if number == tflite.BuiltinOperator.CUSTOM:
        return printable(_text(code.CustomCode()))
    return _OPERATIONS.get(number, f"BUILTIN_{number}")


class _Reader:
    def __init__(self, contents: Bytes) -> None:
        self._contents = contents
        self._model = tflite.Model.GetRootAs(contents.data)
        if self._model.Version() != _SCHEMA_VERSION:
            raise UnsupportedError(f"its schema has version {self._model.Version()}, and only 3 is known")
        self._buffers = list(map(self._buffer, _tables(self._model, "Buffers")))
        self._codes = [(_operation(code), code.Version()) for code in _tables(self._model, "OperatorCodes")]

    def file(self) -> File:
        subgraphs = list(map(self._subgraph, _tables(self._model, "Subgraphs")))
        return File(subgraphs, [_signature(table, subgraphs) for table in _tables(self._model, "SignatureDefs")])

    def _appended(self, offset: int, size: int) -> Bytes:
        """A flatbuffer ends at 2 GiB, so a large model keeps its data after it."""
        if offset + size > len(self._contents):
            raise InputError(f"it has {len(self._contents)} bytes, but its data ends at {offset + size}")
        return self._contents[offset : offset + size]

    def _buffer(self, table: Any) -> Bytes:
        return self._appended(table.Offset(), table.Size()) if table.Offset() > 1 else _vector(table, "Data")

    def _declaration(self, number: int, table: Any) -> Declaration:
        shape = _numbers(table, "Shape")
        further = _quantization(table.Quantization())
        if table._tab.GetSlot(_slot(_EXTERNAL_BUFFER_SLOT), 0, Uint32Flags):
            further["refusal"] = "its data is in another file; convert the model with its weights inside"
        return Declaration(
            name=_text(table.Name()) or f"tensor{number}",
            type=_TYPES.get(table.Type(), str(table.Type())),
            shape=shape,
            signature=_numbers(table, "ShapeSignature") or shape,
            data=item_at(self._buffers, table.Buffer(), "buffer") if table.Buffer() else self._contents[:0],
            is_variable=table.IsVariable(),
            sparsity=_sparsity(table.Sparsity()),
            **further,
        )

    def _subgraph(self, table: Any) -> Subgraph:
        tensors = [self._declaration(*pair) for pair in enumerate(_tables(table, "Tensors"))]
        operators = [self._operator(each, tensors) for each in _tables(table, "Operators")]
        return Subgraph(tensors, _listed(table, "Inputs", tensors), _listed(table, "Outputs", tensors), operators)

    def _operator(self, table: Any, tensors: list[Declaration]) -> Operator:
        name, version = item_at(self._codes, table.OpcodeIndex(), "operator code")
        custom_options = _vector(table, "CustomOptions")
        if table.LargeCustomOptionsOffset() > 1:
            custom_options = self._appended(table.LargeCustomOptionsOffset(), table.LargeCustomOptionsSize())
        return Operator(
            name=name,
            inputs=[None if n == -1 else item_at(tensors, n, "tensor") for n in _numbers(table, "Inputs")],
            outputs=_listed(table, "Outputs", tensors),
            intermediates=_listed(table, "Intermediates", tensors),
            options=_options(_OPTIONS.get(table.BuiltinOptionsType()), table.BuiltinOptions())
            | _further_options(table),
            custom_options=custom_options.tobytes(),
            version=version,
        )


def _listed(table: Any, name: str, tensors: list[Declaration]) -> list[Declaration]:
    return [item_at(tensors, n, "tensor") for n in _numbers(table, name)]


def _signature(table: Any, subgraphs: list[Subgraph]) -> Signature:
    subgraph = item_at(subgraphs, table.SubgraphIndex(), "subgraph")
    inputs, outputs = (
        [(_text(each.Name()), item_at(subgraph.tensors, each.TensorIndex(), "tensor")) for each in _tables(table, side)]
        for side in ("Inputs", "Outputs")
    )
    return Signature(_text(table.SignatureKey()), subgraph, inputs, outputs)
