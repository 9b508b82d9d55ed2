"""Refusing an ONNX model that is malformed, or that passes a limit."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import onnx

from tilecast.errors import InputError, UnsupportedError
from tilecast.frontends.onnx.values import Maybe, Value, declared_type, type_name
from tilecast.frontends.program import Converter
from tilecast.ir.graph.tensors import Tensor

DEEPEST_NESTING = 32
MOST_NODES = 2**20
# A loop's body is translated more than once, to learn what varies in it.
_TRANSLATIONS = {"Loop": 3, "Scan": 2}


def check_graph(
    graph: onnx.GraphProto, functions: Mapping[Any, onnx.FunctionProto], callee: Callable[[onnx.NodeProto], Any]
) -> None:
    """Before any of it is translated, since a few functions that each call the next twice make any number of nodes."""
    known: dict[tuple[Any, int], int] = {}

    def in_graph(graph: onnx.GraphProto, depth: int) -> int:
        _require_text(value.name for part in (graph.input, graph.output, graph.initializer) for value in part)
        _require_text(dim.dim_param for value in graph.input for dim in value.type.tensor_type.shape.dim)
        return count(graph.node, depth)

    def count(nodes: Iterable[onnx.NodeProto], depth: int) -> int:
        if depth > DEEPEST_NESTING:
            raise InputError(f"functions and branches nest more than {DEEPEST_NESTING} deep")
        total = 0
        for node in nodes:
            _require_text([node.op_type, node.domain, node.name, *node.output, *(each.name for each in node.attribute)])
            inner = sum(in_graph(each.g, depth + 1) for each in node.attribute if each.HasField("g"))
            total += 1 + inner * _TRANSLATIONS.get(node.op_type, 1)
            if (name := callee(node)) in functions:
                if (name, depth) not in known:
                    known[name, depth] = count(functions[name].node, depth + 1)
                total += known[name, depth]
        return total

    if (total := in_graph(graph, 0)) > MOST_NODES:
        raise UnsupportedError(
            f"with its functions and loops, it comes to {total:,} nodes; the limit is {MOST_NODES:,}"
        )


def _require_text(names: Iterable[str | bytes]) -> None:
    for name in names:
        if isinstance(name, bytes):  # Protobuf gives those that it cannot decode.
            raise InputError(f"the name {name[:60]!r} is not UTF-8")


def check_with_onnx(node: onnx.NodeProto, inputs: Sequence[Value | None], schema: Any) -> None:
    """After a converter has failed: ask onnx's shape inference whether the node is at fault."""
    given = {name: x for name, x in zip(node.input, inputs, strict=True) if x is not None}
    with as_input_errors():
        onnx.shape_inference.infer_node_outputs(schema, node, {name: declared_type(x) for name, x in given.items()})


@contextmanager
def as_input_errors() -> Iterator[None]:
    try:
        yield
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise InputError(str(error).partition("] ")[2] or str(error)) from None


def check_arguments(converter: Converter, inputs: Sequence[Value | None], options: Mapping[str, Any]) -> None:
    """For an op that has no schema in onnx, its converter's signature is one."""
    signature = inspect.signature(converter)
    try:
        given = signature.bind(*inputs, **options).arguments
    except TypeError as error:
        raise InputError(f"its inputs or attributes do not fit: {error}") from None
    if others := [type_name(x) for x in inputs if x and not isinstance(x, Tensor)]:
        raise UnsupportedError(f"not implemented for {others[0]}")
    for name, value in given.items():
        if value is None and signature.parameters[name].default is inspect.Parameter.empty:
            raise InputError(f"its input {name} is missing")


def check_against_schema(node: onnx.NodeProto, inputs: Sequence[Value | None], schema: Any) -> None:
    if not schema.min_input <= len(inputs) <= schema.max_input:
        raise InputError(f"it cannot take {len(inputs)} inputs")
    present = {attribute.name: attribute.type for attribute in node.attribute}
    if unknown := present.keys() - schema.attributes.keys():
        raise InputError(f"it has no attribute '{min(unknown)}' in this opset")
    for name, expected in schema.attributes.items():
        if name not in present and expected.required:
            raise InputError(f"the attribute '{name}' is missing")
        if present.get(name, int(expected.type)) != int(expected.type):
            raise InputError(f"the attribute '{name}' must be of type {expected.type.name}")
    bound: dict[str, Value] = {}
    for position, x in enumerate(inputs):
        formal = schema.inputs[min(position, len(schema.inputs) - 1)]
        if x is None:
            if formal.option.name != "Optional":
                raise InputError(f"its input {formal.name} is missing")
        elif isinstance(x, Maybe):  # Only ops that take anything get one.
            continue
        elif formal.types.isdisjoint((name := type_name(x), f"optional({name})")):
            raise InputError(f"its input {formal.name} cannot be of type {_shown(x)}")
        elif formal.is_homogeneous and type_name(first := bound.setdefault(formal.type_str, x)) != name:
            raise InputError(f"its inputs must be of one type, but they are {_shown(first)} and {_shown(x)}")


def _shown(x: Value) -> str:
    return str(x.dtype) if isinstance(x, Tensor) else type_name(x)
