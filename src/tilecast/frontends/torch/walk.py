"""Translating a graph of ATen operations, node by node."""

import operator
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import PurePath
from typing import Any

import torch
from torch.fx import GraphModule, Node

from tilecast import ops
from tilecast.errors import UnsupportedError
from tilecast.frontends.program import Incomplete, Translation, parameters_of
from tilecast.frontends.torch.converters import CONVERTERS
from tilecast.frontends.torch.nodes import converter_name, name_of
from tilecast.frontends.torch.operators import element_type, result_type
from tilecast.frontends.torch.strided import Memory
from tilecast.frontends.torch.weights import constant
from tilecast.ir.graph.tensors import Location, Tensor

MISSING = object()  # The value of a node that is unsupported, or that depends on one.

# Keyword arguments that change nothing in a result's values, or that the recorded result type already reflects.
_PLACEMENT = ("device", "dtype", "layout", "memory_format", "non_blocking", "pin_memory")


def _location(node: Node) -> Location:
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if "/torch/" not in frame[0]] or frames
    line = f"{PurePath(own[-1][0]).name}:{own[-1][1]}" if own else ""
    is_aten = isinstance(node.target, torch._ops.OpOverload)
    return Location(str(node.target) if is_aten else name_of(node.target).removeprefix("python."), node.name, line)


def run_graph(module: GraphModule, memory: Memory, translation: Translation) -> Sequence[Any]:
    """`memory.values` starts with those of the placeholders, and ends with those of all nodes."""
    values = memory.values
    for node in module.graph.nodes:
        if node.op == "call_function":
            values[node] = MISSING
            with translation.at(_location(node)), suppress(Incomplete):
                values[node] = _translate(node, memory)
        elif node.op == "get_attr":
            stored = operator.attrgetter(node.target)(module)
            is_tensor = isinstance(stored, torch.Tensor)
            values[node] = constant(stored) if is_tensor else partial(_run_subgraph, stored, memory, translation)
    results: Any = torch.fx.map_arg(module.graph.output_node().args[0], values.get)
    return list(results) if isinstance(results, Sequence) else [results]


def _run_subgraph(module: GraphModule, outer: Memory, translation: Translation, *arguments: Any) -> Sequence[Any]:
    values = dict(zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True))
    results = run_graph(module, Memory(outer.sizes, values), translation)
    if any(result is MISSING for result in results):
        raise Incomplete
    return results


def _translate(node: Node, memory: Memory) -> Any:
    values = memory.values
    args: Any = torch.fx.map_arg(node.args, values.__getitem__)
    if (converter := CONVERTERS.get(converter_name(node))) is None:
        raise UnsupportedError("not implemented")
    if any(values[operand] is MISSING for operand in node.all_input_nodes):
        return MISSING
    if node.target is operator.getitem and args[1] >= len(args[0]):
        if node.users:
            raise UnsupportedError(f"result {args[1]} of {node.all_input_nodes[0].target} is not implemented")
        return MISSING
    given: Any = torch.fx.map_arg(node.kwargs, values.__getitem__)
    parameters = parameters_of(converter)
    options = {name: x for name, x in given.items() if name not in _PLACEMENT and (x is not None or name in parameters)}
    if unknown := options.keys() - parameters:
        raise UnsupportedError(f"the argument '{min(unknown)}' is not implemented")
    context = {name: x for name, x in (("node", node), ("memory", memory)) if name in parameters}
    return _as_recorded(converter(*args, **options, **context), node)


def _as_recorded(result: Any, node: Node) -> Any:
    if isinstance(result, Tensor):
        return ops.cast(result, result_type(node))
    examples = node.meta.get("val")
    if isinstance(result, list | tuple) and isinstance(examples, list | tuple):
        pairs = zip(result, examples, strict=False)
        return [ops.cast(x, element_type(like.dtype)) if isinstance(like, torch.Tensor) else x for x, like in pairs]
    return result
