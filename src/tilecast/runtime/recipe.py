"""Modules whose weights are made when they are opened: cache entries, and modules with external parameters.

Such an archive has the code that folds and packs the weights. In place of them it has only the ingredients that lie
nowhere else, and its manifest says where the others are.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec import structs

from tilecast.runtime.archive import Archive
from tilecast.runtime.arrays import Array, dense
from tilecast.runtime.cpu.executable import Executable
from tilecast.runtime.machine import Bytes, address_of, allocate, checked_threads
from tilecast.runtime.manifest import RecipeEntry, Source
from tilecast.runtime.memory import refusing_exhaustion, require_memory
from tilecast.runtime.signature import resolved
from tilecast.support import dtypes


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
            Executable(self.setup, checked_threads(None)).run(addresses, resolved(self.setup.manifest.workspace, ()))
        return weights


def deferred(archive: Archive, recipe: Recipe, arrays: Sequence[Array], places: Sequence[Any]) -> Archive:
    """`archive` without its weights. The arrays whose place is None go into it."""
    sources = []
    inside = bytearray()
    for array, place in zip(arrays, places, strict=True):
        dtype = dtypes.from_numpy_name(array.dtype.name).name
        if place is None:
            sources.append(Source(dtype, array.shape, offset=len(inside)))
            inside += array.tobytes()
        else:
            sources.append(Source(dtype, array.shape, place=place))
    manifest = structs.replace(
        archive.manifest,
        recipe=RecipeEntry(
            recipe.size, recipe.copied, recipe.computed, recipe.setup.manifest if recipe.setup else None
        ),
        sources=sources,
        code_bytes=len(archive.code),
        pool_bytes=len(archive.pool),
    )
    parts = [part for part in (archive, recipe.setup) if part]  # They may be for different architectures.
    code = np.concatenate([part.code for part in parts])
    pool = np.concatenate([part.pool for part in parts])
    return Archive(manifest, code, pool, np.frombuffer(inside, np.uint8), archive.kernels)


def completed(archive: Archive, find: Callable[[Source], Array]) -> Archive:
    manifest = archive.manifest
    described = manifest.recipe
    assert described is not None

    def array(x: Source) -> Array:
        if x.offset is None:
            return find(x)
        return np.ndarray(x.shape, dtypes.BY_NAME[x.dtype].numpy, archive.weights, x.offset)

    code, setup_code = np.split(archive.code, [manifest.code_bytes])
    pool, setup_pool = np.split(archive.pool, [manifest.pool_bytes])
    setup = Archive(described.setup, setup_code, setup_pool, archive.weights) if described.setup else None
    weights = Recipe(described.size, described.copied, described.computed, setup).make(
        list(map(array, manifest.sources))
    )
    manifest = structs.replace(manifest, recipe=None, sources=[], code_bytes=0, pool_bytes=0)
    return Archive(manifest, code, pool, weights, archive.kernels)
