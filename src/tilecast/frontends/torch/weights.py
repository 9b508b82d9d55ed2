"""A model's stored tensors. What is one tensor in torch is one here, and so is memory that a buffer shares."""

import copy
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.export import ExportedProgram

from tilecast.errors import UnsupportedError
from tilecast.frontends.program import constant_of
from tilecast.frontends.torch.functional import changed_tensors, possibly_changed_tensors
from tilecast.frontends.torch.nodes import copied, placeholders
from tilecast.frontends.torch.operators import element_type
from tilecast.ir.graph import Constant, State, Tensor, inlined, positions_for
from tilecast.runtime.arrays import torch_to_numpy


def stored_tensors(program: ExportedProgram) -> dict[str, Any]:
    return {**program.state_dict, **program.constants}


def constant(value: object, names: Sequence[str] = ()) -> Tensor:
    if not isinstance(value, torch.Tensor) or value.is_meta or value.layout != torch.strided:
        raise UnsupportedError("weights must be dense tensors that hold data")
    element_type(value.dtype)
    with unset_fake_temporarily():  # torch.compile calls its back end while it traces.
        return constant_of(torch_to_numpy(value.cpu()), names)


def _is_dense(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.layout == torch.strided


def _identity(x: Any) -> tuple[Any, ...]:
    return (x.device, x.data_ptr(), x.dtype, x.shape, x.stride(), x.is_conj(), x.is_neg()) if _is_dense(x) else (id(x),)


class Weights:
    """The stored tensors of all of a model's functions."""

    def __init__(self, programs: Collection[ExportedProgram], keeps_names: bool, stored: Mapping[str, Any]) -> None:
        self._changed = {name for program in programs for name in changed_tensors(program)}
        self._stored = stored
        self._made: dict[Any, Tensor] = {}
        self._names: dict[Any, dict[str, None]] = defaultdict(dict)
        for program in programs if keeps_names else ():
            for name, tensor in program.state_dict.items():
                self._names[_identity(tensor)][name] = None

    def get(self, name: str, tensor: Any) -> Tensor:
        if (narrow := self._stored.get(name, tensor)) is not tensor:
            kept = self.get(name, narrow)
            return inlined(kept.shape, kept[positions_for(kept.shape)].to(element_type(tensor.dtype)))
        key = name if name in self._changed else _identity(tensor)
        if key not in self._made:
            self._made[key] = made = constant(tensor, list(self._names[_identity(tensor)]))
            if name in self._changed:
                if not isinstance(made, Constant):
                    raise UnsupportedError("a complex buffer cannot be changed")
                initial = made if made.names or made.array.reshape(-1).view(np.uint8).any() else None
                self._made[key] = State(name, made.shape, made.dtype, initial)
        return self._made[key]


def _span(x: torch.Tensor) -> range:
    """From its first byte to its last."""
    last = sum((extent - 1) * stride for extent, stride in zip(x.shape, x.stride(), strict=True))
    return range(x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size())


def _meet(a: range, b: range) -> bool:
    return a.start < b.stop and b.start < a.stop


def _covers(base: torch.Tensor, view: torch.Tensor) -> bool:
    """Whether `view` is an `as_strided` of `base`."""
    is_plain = base.is_contiguous() and not any(x.is_conj() or x.is_neg() for x in (base, view))
    return is_plain and base.dtype == view.dtype and _span(view)[0] in _span(base) and _span(view)[-1] in _span(base)


def tied_to_changed(programs: Collection[ExportedProgram]) -> dict[str, str]:
    """For each tensor whose memory changes under another name too, the tensor that it is a view of."""
    tensors: dict[str, torch.Tensor] = {}
    used = set()
    for program in programs:
        stored = stored_tensors(program)
        for node, spec in zip(placeholders(program), program.graph_signature.input_specs, strict=True):
            x = stored.get(str(spec.target))
            if _is_dense(x) and x.numel() and not x.is_meta:  # type: ignore[union-attr]
                tensors[str(spec.target)] = x  # type: ignore[assignment]
                used |= {str(spec.target)} if node.users else set()
    changed = {name for program in programs for name in possibly_changed_tensors(program)}
    spans = {name: _span(x) for name, x in tensors.items()} if changed else {}
    bases: dict[str, str] = {}
    for name in sorted(changed & tensors.keys()):
        group = [other for other in tensors if _meet(spans[name], spans[other])]
        views = [other for other in group if other in used or other == name]
        if len(group) > 1:
            widest_first = sorted(group, key=lambda other: -len(spans[other]))
            base = next((x for x in widest_first if all(_covers(tensors[x], tensors[y]) for y in views)), None)
            if base is None:
                raise UnsupportedError(
                    f"the model changes memory that '{group[0]}' and '{group[1]}' share, "
                    "so it needs a row-major buffer of their type that holds both"
                )
            bases |= {view: base for view in group if view != base}
    return bases


def with_views(program: ExportedProgram, bases: Mapping[str, str]) -> ExportedProgram:
    """The program with each of these tensors taken as a view of its base, which torch's decomposition understands."""
    stored, signature = stored_tensors(program), program.graph_signature
    declared = {spec.target for spec in signature.output_specs}
    with copied(program) as changed:
        nodes = placeholders(changed)
        by_name = {spec.target: node for spec, node in zip(signature.input_specs, nodes, strict=True)}
        for name in [name for name in bases if name in by_name and by_name[name].users]:
            if name in declared or bases[name] not in by_name:
                raise UnsupportedError(f"'{name}' is a view of '{bases[name]}', but the program changes it on its own")
            view, base = stored[name], by_name[bases[name]]
            start = (view.data_ptr() - stored[bases[name]].data_ptr()) // view.element_size()
            arguments = base, list(view.shape), list(view.stride()), base.meta["val"].storage_offset() + start
            with changed.graph.inserting_after(nodes[-1]):
                strided = changed.graph.call_function(torch.ops.aten.as_strided.default, arguments)
            by_name[name].replace_all_uses_with(strided, propagate_meta=True)
    # Torch cannot decompose a program whose stored tensors overlap, even if it reads only one of them.
    changed._state_dict, changed._constants = (
        {name: copy.deepcopy(x) if name in bases else x for name, x in tensors.items()}
        for tensors in (program.state_dict, program.constants)
    )
    return changed
