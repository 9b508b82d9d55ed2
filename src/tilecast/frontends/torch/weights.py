"""A model's stored tensors. What is one tensor in torch is one here."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.export import ExportedProgram

from tilecast.errors import UnsupportedError
from tilecast.frontends.program import constant_of
from tilecast.frontends.torch.functional import changed_tensors
from tilecast.frontends.torch.operators import element_type
from tilecast.ir.graph.tensors import Constant, State, Tensor, inlined, positions_for
from tilecast.runtime.arrays import torch_to_numpy


def stored_tensors(program: ExportedProgram) -> dict[str, Any]:
    return {**program.state_dict, **program.constants}


def constant(value: object, names: Sequence[str] = ()) -> Tensor:
    if not isinstance(value, torch.Tensor) or value.is_meta or value.layout != torch.strided:
        raise UnsupportedError("weights must be dense tensors that hold data")
    element_type(value.dtype)
    with unset_fake_temporarily():  # torch.compile calls its back end while it traces.
        return constant_of(torch_to_numpy(value.cpu()), names)


def is_dense(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.layout == torch.strided


def identity(x: Any) -> tuple[Any, ...]:
    return (x.device, x.data_ptr(), x.dtype, x.shape, x.stride(), x.is_conj(), x.is_neg()) if is_dense(x) else (id(x),)


class Weights:
    """The stored tensors of all of a model's functions."""

    def __init__(self, programs: Collection[ExportedProgram], keeps_names: bool, stored: Mapping[str, Any]) -> None:
        self._changed = [
            (name, stored_tensors(each)[name]) for each in programs for name in sorted(changed_tensors(each))
        ]
        self._stored = stored
        self._made: dict[Any, Tensor] = {}
        self._names: dict[Any, dict[str, None]] = defaultdict(dict)
        for program in programs if keeps_names else ():
            for name, tensor in program.state_dict.items():
                self._names[identity(tensor)][name] = None

    def get(self, name: str, tensor: Any) -> Tensor:
        if (narrow := self._stored.get(name, tensor)) is not tensor:
            kept = self.get(name, narrow)
            return inlined(kept.shape, kept[positions_for(kept.shape)].to(element_type(tensor.dtype)))
        changed = next((pair for pair in self._changed if _is_same_buffer(*pair, name, tensor)), None)
        key = identity(tensor) if changed is None else id(changed)
        if key not in self._made:
            made = constant(tensor, list(self._names[identity(tensor)]))
            self._made[key] = made if changed is None else self._state(changed[0], made)
        return self._made[key]

    def _state(self, name: str, first: Tensor) -> State:
        if not isinstance(first, Constant):
            raise UnsupportedError("a complex buffer cannot be changed")
        namesakes = sum(isinstance(x, State) and x.name.partition("#")[0] == name for x in self._made.values())
        initial = first if first.names or first.array.reshape(-1).view(np.uint8).any() else None
        return State(f"{name}#{namesakes + 1}" if namesakes else name, first.shape, first.dtype, initial)


def _is_same_buffer(name: str, x: Any, other_name: str, other: Any) -> bool:
    """Programs that were loaded apart share no memory, so one name for the same values counts too."""
    if identity(x) == identity(other):
        return name == other_name or x.numel() > 0
    return name == other_name and x.dtype == other.dtype and torch.equal(x.cpu(), other.cpu())
