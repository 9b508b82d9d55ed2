"""Exporting an `nn.Module`, with the guards that make the trace true to it."""

import inspect
from typing import Any
from unittest import mock

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from tilecast.errors import InputError
from tilecast.frontends.torch.guards import Assumptions
from tilecast.frontends.torch.python_state import noting_changes, require_no_python_state
from tilecast.frontends.torch.sharded import is_sharded, own_share
from tilecast.frontends.torch.small_sizes import guards_for_small_sizes, noting_questions
from tilecast.frontends.torch.trial import Trial


def export_module(
    module: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any, may_run: bool = False
) -> ExportedProgram:
    """`may_run` needs real weights. See `small_sizes` and `python_state` for what running the module finds."""
    if args is None and kwargs is None:
        raise InputError("compiling an nn.Module needs example inputs, as in compile(net, (x,))")
    args = (args,) if isinstance(args, torch.Tensor) else tuple(args or ())
    try:
        with torch.no_grad(), noting_questions() as questions, mock.patch.object(torch, "max_pool1d", _max_pool1d):
            args, kwargs = _kept_apart(module, (args, kwargs or {}))
            if is_sharded(module):
                module = own_share(module, args, kwargs, dynamic_shapes is not None)
            with noting_changes(module) as changed:
                program = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)
    except Exception as error:  # Export runs the user's own code.
        raise InputError(f"torch.export could not trace the module: {error}") from error
    # Export's own list is not needed: `traced_guards` finds the same, and can tell those that concern only strides.
    guards: list[str] = []
    if may_run:
        trial = Trial(module, program, (args, kwargs))
        require_no_python_state(program, changed, trial)
        guards += guards_for_small_sizes(program, list(questions), trial)
    Assumptions(
        guards, has_tried_small_sizes=may_run, changed_defaults=_changed_defaults(module, args, kwargs)
    ).attach_to(program)
    return program


def _changed_defaults(module: torch.nn.Module, args: Any, kwargs: Any) -> tuple[str, ...]:
    signature = inspect.signature(module.forward)
    given = dict(zip(signature.parameters, args, strict=False)) | kwargs

    def is_changed(name: str) -> bool:
        if name not in signature.parameters:  # One of **kwargs, whose default only the model's code knows.
            return True
        default = signature.parameters[name].default
        return default is not inspect.Parameter.empty and repr(default) != repr(given[name])

    return tuple(name for name in given if isinstance(given[name], int | float | str | None) and is_changed(name))


def _max_pool1d(*arguments: Any, **named: Any) -> torch.Tensor:
    """Without gradients, torch's own takes a short cut that fixes the length."""
    return torch.max_pool1d_with_indices(*arguments, **named)[0]


def _kept_apart(module: torch.nn.Module, examples: Any) -> Any:
    """Export takes examples that share memory, with each other or with a weight, to do so in every call."""

    def storage_of(x: torch.Tensor) -> int:
        is_plain = type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout == torch.strided
        return x.untyped_storage()._cdata if is_plain else id(x)

    seen = set(map(storage_of, (*module.parameters(), *module.buffers())))

    def own(x: torch.Tensor) -> torch.Tensor:
        # Nor may it count on a conjugate bit, since a call resolves that.
        x = x.clone() if storage_of(x) in seen or x.is_conj() or x.is_neg() else x
        seen.add(storage_of(x))
        return x

    leaves, structure = pytree.tree_flatten(examples)
    apart = [own(x) if isinstance(x, torch.Tensor) else x for x in leaves]
    return examples if all(a is b for a, b in zip(leaves, apart, strict=True)) else structure.unflatten(apart)
