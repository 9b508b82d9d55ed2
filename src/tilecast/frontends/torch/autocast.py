"""Turning autocast into plain casts.

Export records the type that each op gave under autocast, but not the casts that led to it, and decomposing loses some.
"""

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils import _pytree as pytree

from tilecast.frontends.torch.nodes import calls, copied, example_of, is_in_place, name_of

_REGION = "higher_order.wrap_with_autocast"
_ENABLED = 2  # Among a region's arguments.
_ELIGIBLE = (torch.float32, torch.float16, torch.bfloat16)


def with_plain_casts(program: ExportedProgram) -> ExportedProgram:
    """Call it with autocast off. Autocast around the whole export left no region, so the types must tell."""
    if not any(_is_enabled_region(node) or _operands_to_cast(node) for node in calls(program)):
        return program
    with copied(program) as changed:
        for node in list(calls(changed)):
            if _is_enabled_region(node):
                node.update_arg(_ENABLED, False)
            for operand in _operands_to_cast(node):
                _cast(operand, node)
    return changed


def _is_enabled_region(node: Node) -> bool:
    return name_of(node.target) == _REGION and bool(node.args[_ENABLED])


def _first_type(value: Any) -> torch.dtype | None:
    first = value[0] if isinstance(value, list | tuple) and value else value
    return first.dtype.to_real() if isinstance(first, torch.Tensor) else None


def _was_autocast(node: Any) -> bool:
    """Either autocast has a rule for the op, or for one of those that it is made of."""
    device = pytree.tree_leaves(example_of(node))[0].device.type.upper()
    if device in ("CPU", "CUDA") and torch._C._dispatch_has_kernel_for_dispatch_key(
        node.target.name(), f"Autocast{device}"
    ):
        return True
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), example_of)
    try:
        return _first_type(node.target(*args, **kwargs)) != _first_type(example_of(node))
    except RuntimeError:  # It takes no operands of mixed types.
        return True


def _operands_to_cast(node: Node) -> list[Node]:
    if not isinstance(node.target, torch._ops.OpOverload) or is_in_place(node):
        return []
    dtype = _first_type(node.meta.get("val"))
    types = {operand: getattr(operand.meta.get("val"), "dtype", None) for operand in node.all_input_nodes}
    others = [operand for operand, own in types.items() if own in _ELIGIBLE and own != dtype]
    return others if others and dtype in _ELIGIBLE and _was_autocast(node) else []


def _cast(operand: Node, node: Node) -> None:
    dtype = _first_type(example_of(node))
    with node.graph.inserting_before(node):
        cast = node.graph.call_function(torch.ops.aten._to_copy.default, (operand,), {"dtype": dtype})
    cast.meta = node.meta | {"val": example_of(operand).to(dtype)}
    node.replace_input_with(operand, cast)
