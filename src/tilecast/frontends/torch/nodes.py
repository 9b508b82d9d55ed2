"""What a node of a graph is called, and whose memory its result may be."""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

DROPOUTS = frozenset({"alpha_dropout", "dropout", "feature_alpha_dropout", "feature_dropout"})
# These may return their operand itself, though their schemas do not say so.
MAY_ALIAS = DROPOUTS | {
    "conj_physical",
    "einsum",
    "type_as",
    "_unsafe_view",
    "unsafe_chunk",
    "unsafe_split",
    "unsafe_split_with_sizes",
}


def name_of(target: Any) -> str:
    if isinstance(target, torch._ops.OpOverload):
        return str(target.overloadpacket).removeprefix("aten.")
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"higher_order.{target.name()}"
    return f"python.{getattr(target, '__name__', target)}"


def is_in_place(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def converter_name(node: Node) -> str:
    """An in-place op shares the converter of its functional twin."""
    name = name_of(node.target)
    if not is_in_place(node):
        return name
    return f"__{name[3:]}" if name.startswith("__i") else re.sub(r"_$", "", name)


def is_fresh(node: Node) -> bool:
    """Whether the node's result certainly shares no memory with its operands."""
    if not isinstance(node.target, torch._ops.OpOverload) or name_of(node.target) in MAY_ALIAS:
        return False
    return not any(result.alias_info for result in node.target._schema.returns)


def calls(program: ExportedProgram) -> Iterator[Node]:
    """Those of its subgraphs too."""
    graphs = (each.graph for each in program.graph_module.modules() if isinstance(each, GraphModule))
    return (node for graph in graphs for node in graph.nodes if node.op == "call_function")


@contextmanager
def copied(program: ExportedProgram) -> Iterator[ExportedProgram]:
    """A program whose graphs may be edited within the block. The original may be the caller's."""

    def copy_of(module: GraphModule) -> GraphModule:
        twin = GraphModule(module, copy.deepcopy(module.graph))
        twin.meta = module.meta
        for name, child in list(twin.named_children()):
            setattr(twin, name, copy_of(child) if isinstance(child, GraphModule) else child)
        return twin

    changed = copy.copy(program)
    changed._graph_module = copy_of(program.graph_module)
    yield changed
    for module in changed.graph_module.modules():
        if isinstance(module, GraphModule):
            module.recompile()


def placeholders(program: ExportedProgram) -> list[Node]:
    return [node for node in program.graph.nodes if node.op == "placeholder"]


def example_of(argument: Any) -> Any:
    """What export recorded for an argument: a fake tensor or a symbolic number. A constant stands for itself."""
    return argument.meta["val"] if isinstance(argument, Node) else argument
