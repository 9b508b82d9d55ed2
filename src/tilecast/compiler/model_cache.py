"""The cache of whole models, which lets a second compile of a file skip its front end and the passes.

An entry has the module's code, the recipe for its weights, and where in the model's files each ingredient lies.
So it is small, and the weights are made afresh. It counts only while every one of those files has the same digest.
"""

import contextlib
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from tilecast.errors import TilecastError
from tilecast.frontends.program import ModelFiles
from tilecast.runtime.archive import Archive, read_archive, write_archive
from tilecast.runtime.arrays import Array
from tilecast.runtime.machine import Bytes, address_of
from tilecast.runtime.recipe import Recipe, completed, deferred
from tilecast.support import dtypes
from tilecast.support.cache import entry_path, mark_used, writing_entry

MOST_COPIED_BYTES = 2**20  # Constants that lie in no file as they are, such as those of a node's attributes.


def _digest(contents: Bytes) -> str:
    return xxhash.xxh3_128_hexdigest(contents.data)


class ModelCache:
    def __init__(self, model: Path, settings: str) -> None:
        self._path = entry_path("models", f"{model.absolute()} {settings}")

    def load(self) -> Archive | None:
        with contextlib.suppress(TilecastError):  # An entry that is absent, damaged or outdated is made again.
            entry = read_archive(self._path)
            files = ModelFiles()
            digests = entry.manifest.attachments.pop("digests")
            if all(_digest(files.map(Path(path))) == digest for path, digest in digests.items()):
                mark_used(self._path)
                homes = list(files.values())
                return completed(
                    entry,
                    lambda x: np.ndarray(x.shape, dtypes.BY_NAME[x.dtype].numpy, homes[x.place[0]], *x.place[1:]),
                )
        return None

    def store(self, archive: Archive, recipe: Recipe, sources: list[Array], files: ModelFiles) -> None:
        def place(array: Array) -> list[Any] | None:
            offsets = ((n, address_of(array) - address_of(file), len(file)) for n, file in enumerate(files.values()))
            return next(([n, offset, array.strides] for n, offset, length in offsets if 0 <= offset < length), None)

        places = list(map(place, sources))
        if (
            sum(array.nbytes for array, where in zip(sources, places, strict=True) if where is None)
            <= MOST_COPIED_BYTES
        ):
            entry = deferred(archive, recipe, sources, places)
            entry.manifest.attachments = {"digests": {str(path): _digest(data) for path, data in files.items()}}
            with writing_entry(self._path):
                write_archive(entry, self._path)
