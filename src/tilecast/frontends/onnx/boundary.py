"""A model's inputs and outputs of any kind, as flat tensors and the trees that `runtime.structure` describes."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from tilecast import ops
from tilecast.errors import UnsupportedError
from tilecast.frontends.onnx.tensors import element_type
from tilecast.frontends.onnx.values import Listed, Map, Maybe, Strings, Value, Vocabulary, ZippedMaps
from tilecast.frontends.program import Boundary, Program, bare_or_tuple
from tilecast.ir.expr import Size, size
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops import stacks
from tilecast.ops.stacks import Stack
from tilecast.runtime.structure import Tree
from tilecast.support.dtypes import BOOL, I64, DType

_STRING = onnx.TensorProto.STRING


def _stored_type(code: int) -> DType:
    return I64 if code == _STRING else element_type(code)


def _shape_within(name: str, declared: onnx.TypeProto) -> list[Size]:
    """Of a tensor in a sequence or an optional. It shares no size with other inputs, since it may be absent."""
    if not declared.HasField("tensor_type"):
        raise UnsupportedError("a sequence must hold tensors")
    if not declared.tensor_type.HasField("shape"):
        raise UnsupportedError("its tensors must have a known rank")
    dims = enumerate(declared.tensor_type.shape.dim)
    return [x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else size(f"{name}.dim{n}") for n, x in dims]


class ValueBoundary:
    def __init__(self) -> None:
        self._flat = Boundary()
        self._parameters: dict[str, Tree] = {}
        self._outputs: list[tuple[str, Tensor]] = []
        self._has_strings = False

    @property
    def parts(self) -> set[str]:
        """The names of the flat inputs that are not a caller's numeric tensors."""
        return {x.name for x in self._flat.inputs if "tensor" not in self._parameters.get(x.name, ())}

    def tensor(self, name: str, shape: Sequence[Size], code: int) -> Value:
        value, self._parameters[name] = self._tensor(name, shape, code)
        return value

    def container(self, name: str, declared: onnx.TypeProto) -> Value:
        value, self._parameters[name] = self._input(name, declared)
        return value

    def _tensor(self, name: str, shape: Sequence[Size], code: int) -> tuple[Tensor | Strings, Tree]:
        tree = {"tensor": len(self._flat.inputs)}
        return self._typed(self._flat.input(name, shape, _stored_type(code)), tree, code)

    def _typed(self, value: Any, tree: Tree, code: int) -> tuple[Any, Tree]:
        self._has_strings |= code == _STRING
        return (Strings(value), {"strings": tree}) if code == _STRING else (value, tree)

    def _input(self, name: str, declared: onnx.TypeProto) -> tuple[Value, Tree]:
        first = len(self._flat.inputs)
        match declared.WhichOneof("value"):
            case "optional_type":
                is_present = self._flat.input(f"{name}.is_present", [], BOOL)
                value, tree = self._input(name, declared.optional_type.elem_type)
                return Maybe(is_present, value), {"optional": {"is_present": first, "value": tree}}
            case "sequence_type":
                return self._sequence(name, declared.sequence_type.elem_type)
            case "map_type":
                count = [size(f"{name}.length")]
                keys, key_tree = self._tensor(f"{name}.keys", count, declared.map_type.key_type)
                values, value_tree = self._tensor(name, count, declared.map_type.value_type.tensor_type.elem_type)
                return Map(keys, values), {"map": [key_tree, value_tree]}
            case "tensor_type":
                return self._tensor(name, _shape_within(name, declared), declared.tensor_type.elem_type)
        raise UnsupportedError("a sparse or opaque value is not implemented")

    def _sequence(self, name: str, element: onnx.TypeProto) -> tuple[Value, Tree]:
        first = len(self._flat.inputs)
        count = size(f"{name}.length")
        shape = _shape_within(name, element)
        rows = self._flat.input(name, [count, *shape], _stored_type(element.tensor_type.elem_type))
        extents = [
            None if isinstance(extent, int) else self._flat.input(f"{name}.extents{n}", [count], I64)
            for n, extent in enumerate(shape)
        ]
        whole = Stack(rows, ops.full([], count, I64), tuple(extents))
        return self._typed(whole, _sequence_tree(first, whole), element.tensor_type.elem_type)

    def program(self, outputs: Sequence[tuple[str, Value]], vocabulary: Vocabulary, **given: Any) -> Program:
        result = bare_or_tuple([self._output(name, value) for name, value in outputs])
        if self._has_strings:
            result = {"vocabulary": {"strings": vocabulary.strings, "result": result}}
        names = [name for name, _ in self._outputs]
        tensors = [y for _, y in self._outputs]
        return self._flat.program(tensors, names, parameters=self._parameters, result=result, **given)

    def _add(self, tensors: Mapping[str, Tensor]) -> int:
        """Returns the position of the first."""
        self._outputs += tensors.items()
        return len(self._outputs) - len(tensors)

    def _output(self, name: str, value: Value) -> Tree:
        match value:
            case Strings(codes):
                self._has_strings = True
                return {"strings": self._output(name, codes)}
            case Listed(items):
                return {"list": [self._output(f"{name}.{n}", x) for n, x in enumerate(items)]}
            case Stack():
                whole = stacks.trimmed(value)
                extents = {f"{name}.extents{n}": x for n, x in enumerate(whole.extents) if x}
                return _sequence_tree(self._add({name: whole.rows, **extents}), whole)
            case Maybe(is_present, inner):
                first = self._add({f"{name}.is_present": is_present})
                tree = {"constant": None} if inner is None else self._output(name, inner)
                return {"optional": {"is_present": first, "value": tree}}
            case Map(keys, values):
                return {"map": [self._output(f"{name}.keys", keys), self._output(name, values)]}
            case ZippedMaps(keys, rows):
                return {"zipped": {"keys": list(keys), "rows": self._add({name: rows})}}
        return {"tensor": self._add({name: value})}


def _sequence_tree(first: int, whole: Stack) -> Tree:
    return {"sequence": {"rows": first, "ragged": [n for n, own in enumerate(whole.extents) if own]}}
