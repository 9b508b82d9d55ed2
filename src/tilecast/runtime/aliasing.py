"""What a call asks of its arguments' memory, beside their values.

Generated code reads dense inputs that do not change while it runs, and updates reach the caller afterwards. That is
what the source does too, unless an updated argument overlaps another, or the model depends on an argument's storage.
"""

import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from tilecast.errors import InputError
from tilecast.runtime.arrays import Array, is_torch, numpy_to_torch, to_numpy, torch_to_numpy
from tilecast.runtime.manifest import InputLayout, Manifest

_MOST_CANDIDATES = 2**16  # Deciding exactly whether strided arrays overlap is NP-complete.


def _footprint(value: Any, name: str) -> Array:
    """An array at the argument's addresses. They may be a GPU's, so it must not be read."""
    if not is_torch(value):
        return to_numpy(value, name, may_copy=True)
    width = value.element_size()
    interface = {
        "version": 3,
        "data": (value.data_ptr() or width, False),  # NumPy takes no null address, which an empty tensor has.
        "typestr": f"|V{width}",
        "shape": tuple(value.shape),
        "strides": tuple(width * stride for stride in value.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _overlap(a: Array, b: Array) -> bool:
    try:
        return bool(np.shares_memory(a, b, max_work=_MOST_CANDIDATES))
    except np.exceptions.TooHardError:
        return True


def _overlaps_itself(x: Array) -> bool:
    if x.flags.forc:
        return False
    # If two elements meet, so do two that differ first along some axis, with one of them at its start.
    fronts = (x[(0,) * axis] for axis in range(x.ndim))
    return any(_overlap(front[:1], front[1:]) for front in fronts)


def _obstacle_to_update(position: int, value: Any, footprints: Sequence[Array], names: Sequence[str]) -> str | None:
    own = footprints[position]
    if not own.flags.writeable:
        return "it is read-only"
    if is_torch(value) and value.is_inference() and not sys.modules["torch"].is_inference_mode_enabled():
        return "it was made in inference mode"
    if _overlaps_itself(own):
        return "some of its elements share their memory"
    for n, other in enumerate(footprints):
        if n != position and _overlap(own, other):
            return f"it shares memory with input '{names[n]}'; pass a copy"
    return None


def _check_layout(layout: InputLayout, value: Any, footprint: Array, name: str) -> None:
    refusal = f"the model depends on the storage of input '{name}', so that must"
    if not footprint.transpose(layout.order).flags.c_contiguous:
        raise InputError(f"{refusal} be dense, with its axes in the order {layout.order}")
    if is_torch(value) and layout.offset not in (None, value.storage_offset()):
        raise InputError(f"{refusal} begin at offset {layout.offset}, but it begins at {value.storage_offset()}")


def check_memory(manifest: Manifest, tensors: Sequence[Any]) -> None:
    names = [entry.name for entry in manifest.inputs]
    footprints = list(map(_footprint, tensors, names))
    for position, _ in manifest.updates:
        if obstacle := _obstacle_to_update(position, tensors[position], footprints, names):
            raise InputError(f"the model updates input '{names[position]}' in place, but {obstacle}")
    for layout in manifest.layouts:
        position = layout.input
        if footprints[position].ndim == len(layout.order):  # The check of the shapes words the other case.
            _check_layout(layout, tensors[position], footprints[position], names[position])


def write_back(argument: Any, name: str, value: Any) -> None:
    """Torch copies into its own tensors, since it knows their conjugate and negative bits, and counts versions."""
    if is_torch(argument):
        argument.detach().copy_(value if is_torch(value) else numpy_to_torch(value))
    else:
        to_numpy(argument, name)[...] = torch_to_numpy(value.cpu()) if is_torch(value) else value
