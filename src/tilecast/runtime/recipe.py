"""Modules whose weights are made when they are opened: cache entries, and modules with external parameters.

Such an archive has the code that folds and packs the weights. In place of them it has only the ingredients that lie
nowhere else, and its manifest says where the others are.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilecast.runtime.archive import Archive
from tilecast.runtime.arrays import Array, dense
from tilecast.runtime.executable import Executable
from tilecast.runtime.machine import Bytes, address_of, allocate, checked_threads
from tilecast.runtime.memory import refusing_exhaustion, require_memory
from tilecast.support import dtypes

Source = dict[str, Any]  # An ingredient's `dtype`, its `shape`, and its `place` or else its `offset` in the archive.


@dataclass(frozen=True)
class Recipe:
    """How to fill a module's block of weights. Each value is written once, from the model's own memory."""

    size: int
    copied: list[int]  # The offsets that the first few sources go to unchanged.
    computed: list[int]  # The offsets of the results of `setup`, which reads the other sources.
    setup: Archive | None

    @refusing_exhaustion()
    def make(self, sources: Sequence[Array]) -> Bytes:
        require_memory(self.size)
        weights = allocate(self.size)
        for offset, array in zip(self.copied, sources, strict=False):
            np.ndarray(array.shape, array.dtype, weights, offset)[...] = array
        if self.setup is not None:
            inputs = list(map(dense, sources[len(self.copied) :]))
            addresses = [*map(address_of, inputs), *(address_of(weights) + offset for offset in self.computed)]
            Executable(self.setup, checked_threads(None)).run(addresses, self.setup.manifest["workspace"])
        return weights


def deferred(archive: Archive, recipe: Recipe, arrays: Sequence[Array], places: Sequence[Any]) -> Archive:
    """`archive` without its weights. The arrays whose place is None go into it."""
    sources = []
    inside = bytearray()
    for array, place in zip(arrays, places, strict=True):
        where = {"offset": len(inside)} if place is None else {"place": place}
        sources.append({"dtype": dtypes.from_numpy_name(array.dtype.name).name, "shape": array.shape, **where})
        inside += array.tobytes() if place is None else b""
    described = vars(recipe) | {"setup": recipe.setup and recipe.setup.manifest}
    lengths = {"code_bytes": len(archive.code), "pool_bytes": len(archive.pool)}
    manifest = archive.manifest | {"recipe": described, "sources": sources, **lengths}
    parts = [part for part in (archive, recipe.setup) if part]  # They may be for different architectures.
    code = np.concatenate([part.code for part in parts])
    pool = np.concatenate([part.pool for part in parts])
    return Archive(manifest, code, pool, np.frombuffer(inside, np.uint8), archive.kernels)


def completed(archive: Archive, find: Callable[[Source], Array]) -> Archive:
    manifest = dict(archive.manifest)
    described, sources, code_bytes = map(manifest.pop, ("recipe", "sources", "code_bytes"))
    arrays = [
        find(x)
        if "place" in x
        else np.ndarray(x["shape"], dtypes.BY_NAME[x["dtype"]].numpy, archive.weights, x["offset"])
        for x in sources
    ]
    code, setup_code = np.split(archive.code, [code_bytes])
    pool, setup_pool = np.split(archive.pool, [manifest.pop("pool_bytes")])
    setup = described["setup"] and replace(archive, manifest=described["setup"], code=setup_code, pool=setup_pool)
    weights = Recipe(**described | {"setup": setup}).make(arrays)
    return Archive(manifest, code, pool, weights, archive.kernels)
