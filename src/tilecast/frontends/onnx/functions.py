"""The nodes of a function, as one call of it has them."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from tilecast.errors import UnsupportedError
from tilecast.frontends.onnx.checks import as_input_errors
from tilecast.frontends.onnx.values import Value, declared_type

Attributes = Mapping[str, onnx.AttributeProto]


def copied(node: onnx.NodeProto) -> onnx.NodeProto:
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    return copy


def without_inputs(node: onnx.NodeProto, absent: set[str]) -> onnx.NodeProto:
    if not absent.isdisjoint(node.input):
        node = copied(node)
        node.input[:] = ["" if name in absent else name for name in node.input]
    return node


def with_attributes(node: onnx.NodeProto, given: Attributes) -> onnx.NodeProto:
    """Fill in the attributes that a node in a function takes from the call."""
    if not any(attribute.ref_attr_name for attribute in node.attribute):
        return node
    filled = copied(node)
    del filled.attribute[:]
    for attribute in node.attribute:
        if (source := given.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute) is not None:
            filled.attribute.append(source)
            filled.attribute[-1].name = attribute.name
    return filled


def definition(schema: Any, node: onnx.NodeProto, inputs: Sequence[Value | None], version: int) -> onnx.FunctionProto:
    """The standard's own definition of an op in terms of others."""
    if schema.has_function:
        versions = schema.function_opset_versions
        text = schema.get_function_with_opset_version(max([v for v in versions if v <= version] or versions[:1]))
    else:
        types = [declared_type(x).SerializeToString() for x in inputs]
        with as_input_errors():
            text = schema.get_context_dependent_function(node.SerializeToString(), types)
    if not text:
        raise UnsupportedError("not implemented for these inputs")
    function = onnx.FunctionProto()
    function.ParseFromString(text)
    return function
