"""Parameters that stay outside a module, in safetensors files or in a mapping of names to arrays."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from tilecast.errors import InputError
from tilecast.runtime.archive import Archive
from tilecast.runtime.arrays import Array, to_numpy
from tilecast.runtime.manifest import Source
from tilecast.runtime.memory import refusing_exhaustion
from tilecast.runtime.recipe import completed
from tilecast.support import dtypes
from tilecast.support.files import PathLike, blamed_on, reading, replacing

Parameters = PathLike | Sequence[PathLike] | Mapping[str, Any]


def _read(path: PathLike, wanted: set[str]) -> dict[str, Array]:
    import_module("ml_dtypes")  # It teaches NumPy the name bfloat16.
    try:
        with reading(path), safetensors.safe_open(path, "numpy") as file:
            return {name: file.get_tensor(name) for name in wanted.intersection(file.keys())}
    except (safetensors.SafetensorError, AttributeError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a safetensors file, or it is damaged: {error}") from None


@refusing_exhaustion()
def with_parameters(archive: Archive, parameters: Parameters) -> Archive:
    """The place of a source is a list of names, since tied weights are stored under any one of theirs."""
    if archive.manifest.recipe is None:
        raise InputError("the module holds its own weights; compile it with external parameters to give it others")
    if not isinstance(parameters, Mapping):
        wanted = {name for source in archive.manifest.sources for name in source.place or ()}
        paths = [parameters] if isinstance(parameters, str | os.PathLike) else parameters
        with blamed_on(", ".join(map(str, paths)) or None):
            return with_parameters(archive, {name: x for path in paths for name, x in _read(path, wanted).items()})
    found: dict[str, Array] = {}

    def find(source: Source) -> Array:
        if (name := next((name for name in source.place if name in parameters), None)) is None:
            raise InputError(f"the parameter '{source.place[0]}' is missing")
        array = to_numpy(parameters[name], name, may_copy=True)
        dtype = dtypes.BY_NAME[source.dtype].numpy
        if (array.dtype, list(array.shape)) != (dtype, list(source.shape)):
            wanted = f"{dtype}{list(source.shape)}"
            raise InputError(f"the parameter '{name}' must be {wanted}, but is {array.dtype}{list(array.shape)}")
        found[name] = array
        return array

    return replace(completed(archive, find), stored_form=archive, parameters=found)


def write_parameters(archive: Archive, path: PathLike) -> None:
    if archive.stored_form is None:
        raise InputError("the module has no external parameters to write")
    with replacing(path) as file:
        file.write(safetensors.numpy.save({name: np.asarray(x, order="C") for name, x in archive.parameters.items()}))
