"""Turning autocast into plain casts.

Export records the type that each op gave under autocast, but not the casts that led to it, and decomposing loses some.
"""

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from tilecast.frontends.torch.nodes import calls, copied, example_of, is_in_place, name_of

DEVICES = ("cpu", "cuda")
_REGION = "higher_order.wrap_with_autocast"
_ENABLED = 2  # Among a region's arguments.
_ELIGIBLE = (torch.float32, torch.float16, torch.bfloat16)


def with_plain_casts(program: ExportedProgram, is_all_autocast: bool) -> ExportedProgram:
    """Call it with autocast off. `is_all_autocast` says that it was on around the whole program."""
    if not is_all_autocast and not any(name_of(n.target) == _REGION and n.args[_ENABLED] for n in calls(program)):
        return program
    with copied(program) as changed:
        for node in list(calls(changed)):
            if name_of(node.target) == _REGION:
                node.update_arg(_ENABLED, False)
            elif isinstance(node.target, torch._ops.OpOverload) and not is_in_place(node):
                _cast_operands(node)
    return changed


def _first_type(value: Any) -> torch.dtype | None:
    first = value[0] if isinstance(value, list | tuple) and value else value
    return first.dtype.to_real() if isinstance(first, torch.Tensor) else None


def _was_autocast(node: Any) -> bool:
    """Either autocast has a rule for the op, or for one of those that it is made of."""
    keys = (f"Autocast{device.upper()}" for device in DEVICES)
    if any(torch._C._dispatch_has_kernel_for_dispatch_key(node.target.name(), key) for key in keys):
        return True
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), example_of)
    try:
        return _first_type(node.target(*args, **kwargs)) != _first_type(example_of(node))
    except RuntimeError:  # It takes no operands of mixed types.
        return True


def _cast_operands(node: Node) -> None:
    dtype = _first_type(node.meta.get("val"))
    examples = {x: x.meta.get("val") for x in node.all_input_nodes}
    others = [x for x, like in examples.items() if getattr(like, "dtype", None) in _ELIGIBLE and like.dtype != dtype]  # type: ignore[union-attr]
    if dtype not in _ELIGIBLE or not others or not _was_autocast(node):
        return
    for operand in others:
        with node.graph.inserting_before(node):
            cast = node.graph.call_function(torch.ops.aten._to_copy.default, (operand,), {"dtype": dtype})
        cast.meta = node.meta | {"val": example_of(operand).to(dtype)}
        node.replace_input_with(operand, cast)
