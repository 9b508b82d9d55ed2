"""Refusing a model whose calls depend on what earlier ones left in Python, which export does not record.

After `self.hidden = self.hidden + x` the trace repeats the first call for ever. But most attributes that a call sets
are caches or logs, and harmless. So a model that changes any is run, to see whether a second call notices.
"""

import pickle
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from tilecast.errors import UnsupportedError
from tilecast.frontends.torch.nodes import calls
from tilecast.frontends.torch.trial import Trial, is_newly_seeded

# Export swaps tensors into these. A recurrent layer lists its parameters a second time.
_TORCHS_OWN = {*vars(torch.nn.Module()), "_flat_weights", "_flat_weight_refs"}


def _state(module: torch.nn.Module) -> dict[str, list[Any]]:
    state: dict[str, list[Any]] = {}
    for prefix, part in module.named_modules(prefix="self"):
        for name in vars(part).keys() - _TORCHS_OWN:
            state[f"`{prefix}.{name}`"] = pytree.tree_leaves(vars(part)[name])
    state["Python's random numbers"] = [hash(random.getstate())]
    state["NumPy's random numbers"] = [hash(pickle.dumps(np.random.get_state(legacy=False)))]
    return state


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and isinstance(old, int | float | str) and old == new)


@contextmanager
def noting_changes(module: torch.nn.Module) -> Iterator[list[str]]:
    """What a call changes. It looks as the call ends, since export then puts the attributes back."""
    changed: list[str] = []

    def note(*_: Any) -> None:
        for name, new in _state(module).items():
            old = before.get(name, [])
            if len(old) != len(new) or not all(map(_is_same, old, new)):
                changed.append(name)

    before = _state(module)
    names = {part: set(vars(part)) for part in module.modules()}
    try:
        with module.register_forward_hook(note):
            yield changed
    finally:
        for part, own in names.items():
            for name in vars(part).keys() - own:  # Export leaves new attributes, with fake tensors in them.
                delattr(part, name)


def require_no_python_state(program: ExportedProgram, changed: Sequence[str], trial: Trial) -> None:
    """Call it straight after export. That draws no numbers, so a seed that the model has set is still unused."""
    may_draw = any(torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) for node in calls(program))
    if may_draw and is_newly_seeded() and trial.draws_after_seeding():
        raise UnsupportedError("the model seeds torch's generator, which torch.export loses; use `module.seed` instead")
    if changed and trial.remembers_calls():
        raise UnsupportedError(
            f"a call changes {', '.join(sorted(changed)[:5])}, and the next one depends on that, which torch.export "
            "loses; keep state in a buffer, or pass it as an input"
        )
