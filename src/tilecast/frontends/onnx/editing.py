"""Changing an ONNX model's inputs and outputs. What no output needs is dropped, so it need not be supported."""

from collections.abc import Sequence
from typing import Any

import onnx

from tilecast.errors import InputError
from tilecast.frontends.dimensions import Dimensions
from tilecast.frontends.edits import Edits
from tilecast.frontends.onnx.ranks import uses
from tilecast.frontends.onnx.signature import dimension_name
from tilecast.ir.expr.rewrite import postorder


def edit(graph: onnx.GraphProto, edits: Edits) -> None:
    inputs = {value.name: value for value in graph.input}
    for name, shape in edits.shapes:
        declared = innermost(inputs[name].type).tensor_type
        declared.CopyFrom(onnx.helper.make_tensor_type_proto(declared.elem_type, shape).tensor_type)
    _fix_dimensions(graph, Dimensions(edits.dims))
    for name, (shape, data) in edits.values:
        code = inputs[name].type.tensor_type.elem_type
        _keep(graph.initializer, [tensor.name != name for tensor in graph.initializer])
        _keep(graph.input, [value.name != name for value in graph.input])
        graph.initializer.add(name=name, dims=shape, data_type=code, raw_data=data)
    if edits.outputs is not None:
        _choose_outputs(graph, edits.outputs)


def innermost(kind: onnx.TypeProto) -> onnx.TypeProto:
    """The type within any sequences and optionals."""
    container = kind.WhichOneof("value")
    return innermost(getattr(kind, container).elem_type) if container in ("sequence_type", "optional_type") else kind


def _fix_dimensions(graph: onnx.GraphProto, dimensions: Dimensions) -> None:
    for value in graph.input:
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            name = dimension_name(value.name, axis, dim)
            if name is not None and (extent := dimensions.extent(name).value) is not None:
                dim.dim_value = extent
    dimensions.require_all_found()


def _choose_outputs(graph: onnx.GraphProto, names: Sequence[str]) -> None:
    declared = {value.name: value for value in graph.output}
    makers = {name: position for position, node in enumerate(graph.node) for name in node.output if name}
    given = {value.name for value in (*graph.input, *graph.initializer)}
    if unknown := [name for name in names if name not in makers and name not in given]:
        raise InputError(f"the model has no value '{unknown[0]}'; its outputs are {', '.join(map(repr, declared))}")

    def makers_of(values: Sequence[str]) -> list[int]:
        return [makers[name] for name in values if name in makers]

    needed = set(postorder(makers_of(names), lambda position: makers_of(uses(graph.node[position]))))
    _keep(graph.node, [position in needed for position in range(len(graph.node))])
    graph.output.extend([declared.get(name, onnx.ValueInfoProto(name=name)) for name in names])
    del graph.output[: -len(names)]


def _keep(entries: Any, stays: Sequence[bool]) -> None:
    """In place, since to list a field's entries anew would copy their weights."""
    for position in reversed(range(len(stays))):
        if not stays[position]:
            del entries[position]
