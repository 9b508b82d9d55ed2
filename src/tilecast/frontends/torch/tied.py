"""Stored tensors that share memory which the model changes. Each becomes a view of the one that holds them all."""

import copy
from collections.abc import Mapping, Sequence

import torch
from torch.export import ExportedProgram

from tilecast.errors import UnsupportedError
from tilecast.frontends.torch.functional import possibly_changed_tensors
from tilecast.frontends.torch.nodes import copied, placeholders
from tilecast.frontends.torch.weights import identity, is_dense, stored_tensors

Tensors = dict[str, torch.Tensor]


def with_shared_memory_as_views(programs: Sequence[ExportedProgram]) -> list[ExportedProgram]:
    held = list(map(_in_memory, programs))
    changed = [
        own[name]
        for each, own in zip(programs, held, strict=True)
        for name in possibly_changed_tensors(each) & own.keys()
    ]
    bases: list[dict[str, str]] = [{} for _ in programs]
    for tensor in changed:
        groups = [{name: x for name, x in own.items() if _meet(_span(x), _span(tensor))} for own in held]
        base = identity(_base_of({name: x for group in groups for name, x in group.items()}))
        for group, found in zip(groups, bases, strict=True):
            holder = next((name for name, x in group.items() if identity(x) == base), None)
            if holder is None and group:
                raise UnsupportedError(f"one function has '{min(group)}', but not the buffer that it is a view of")
            found |= {name: str(holder) for name in group if name != holder}
    return [_with_views(each, found) if found else each for each, found in zip(programs, bases, strict=True)]


def _in_memory(program: ExportedProgram) -> Tensors:
    return {name: x for name, x in stored_tensors(program).items() if is_dense(x) and x.numel() and not x.is_meta}


def _span(x: torch.Tensor) -> range:
    """From its first byte to its last."""
    last = sum((extent - 1) * stride for extent, stride in zip(x.shape, x.stride(), strict=True))
    return range(x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size())


def _meet(a: range, b: range) -> bool:
    return a.start < b.stop and b.start < a.stop


def _covers(base: torch.Tensor, view: torch.Tensor) -> bool:
    """Whether `view` is an `as_strided` of `base`."""
    if identity(base) == identity(view):
        return True
    is_plain = base.is_contiguous() and not any(x.is_conj() or x.is_neg() for x in (base, view))
    return is_plain and base.dtype == view.dtype and _span(view)[0] in _span(base) and _span(view)[-1] in _span(base)


def _base_of(group: Tensors) -> torch.Tensor:
    for base in group.values():
        if all(_covers(base, view) for view in group.values()):
            return base
    first, second, *_ = group
    raise UnsupportedError(
        f"the model changes memory that '{first}' and '{second}' share, "
        "so it needs a row-major buffer of their type that holds both"
    )


def _with_views(program: ExportedProgram, bases: Mapping[str, str]) -> ExportedProgram:
    """The program with each of these tensors taken as a view of its base, which torch's decomposition understands."""
    stored = stored_tensors(program)
    signature = program.graph_signature
    declared = {spec.target for spec in signature.output_specs}
    with copied(program) as changed:
        nodes = placeholders(changed)
        by_name = {spec.target: node for spec, node in zip(signature.input_specs, nodes, strict=True)}
        for name in [name for name in bases if name in by_name and by_name[name].users]:
            if name in declared or bases[name] not in by_name:
                raise UnsupportedError(f"'{name}' is a view of '{bases[name]}', but the program changes it on its own")
            view = stored[name]
            base = by_name[bases[name]]
            start = (view.data_ptr() - stored[bases[name]].data_ptr()) // view.element_size()
            arguments = base, list(view.shape), list(view.stride()), base.meta["val"].storage_offset() + start
            alias = base
            if identity(view) != identity(stored[bases[name]]):
                with changed.graph.inserting_after(nodes[-1]):
                    alias = changed.graph.call_function(torch.ops.aten.as_strided.default, arguments)
                alias.meta = by_name[name].meta
            by_name[name].replace_all_uses_with(alias)
    # Torch cannot decompose a program whose stored tensors overlap, even if it reads only one of them.
    changed._state_dict, changed._constants = (
        {name: copy.deepcopy(x) if name in bases else x for name, x in tensors.items()}
        for tensors in (program.state_dict, program.constants)
    )
    return changed
