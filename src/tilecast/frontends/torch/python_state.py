"""Refusing a model whose calls depend on what earlier ones left in Python, which export does not record.

After `self.hidden = self.hidden + x` the trace repeats the first call for ever. But most attributes that a call sets
are caches or logs, and harmless. So a model that changes any is run, to see whether later calls notice.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.export import ExportedProgram

from tilecast.errors import InputError, UnsupportedError
from tilecast.frontends.torch.nodes import calls
from tilecast.frontends.torch.snapshot import Snapshot
from tilecast.frontends.torch.trial import Trial, is_newly_seeded

_MOST_NAMED = 5


def _buffer_names(module: torch.nn.Module) -> set[str]:
    return {name for name, _ in module.named_buffers(remove_duplicate=False)}


@contextmanager
def noting_changes(module: torch.nn.Module) -> Iterator[set[str]]:
    """What the call that export makes changes. Afterwards all is put back, since export leaves fake tensors behind."""
    changed: set[str] = set()
    starts: list[Snapshot] = []

    def start(*_: Any) -> None:  # By now export has swapped its own tensors in.
        starts.append(Snapshot(module))

    def end(*_: Any) -> None:
        changed.update(starts.pop().changes())
        if created := _buffer_names(module) - buffers:  # The trace would store it into one of the inputs.
            raise InputError(f"a call creates the buffer '{min(created)}'; call the model once before you compile it")

    buffers = _buffer_names(module)
    original = Snapshot(module)
    try:
        with module.register_forward_pre_hook(start, prepend=True), module.register_forward_hook(end):
            yield changed
    finally:
        original.restore()


def require_no_python_state(program: ExportedProgram, changed: set[str], trial: Trial) -> None:
    """Call it straight after export. That draws no numbers, so a seed that the model has set is still unused."""
    may_draw = any(torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) for node in calls(program))
    if may_draw and is_newly_seeded() and trial.draws_after_seeding():
        raise UnsupportedError("the model seeds torch's generator, which torch.export loses; use `module.seed` instead")
    recorded = {f"`self.{name}`" for name in program.graph_signature.buffers}
    # A recurrent layer keeps a second list of its parameters.
    suspects = sorted(name for name in changed - recorded if "._flat_weight" not in name)
    if suspects and not trial.forgets_calls():
        raise UnsupportedError(
            f"a call changes {', '.join(suspects[:_MOST_NAMED])}, and later ones may depend on that, which "
            "torch.export loses; keep state in a buffer, or pass it as an input"
        )
