"""The cache of whole models, which lets a second start skip the compiler.

An entry counts only while the model's bytes, and each of its files, have the same digest. It has the module's code, the
recipe for its weights, and where in the model each ingredient lies, so it is small. If many ingredients are not there
as they are, such as those in ONNX's `Constant` nodes, it has the finished weights instead.
"""

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import structs

from tilecast.compiler.options import Options
from tilecast.compiler.tuning import Tuning
from tilecast.errors import TilecastError
from tilecast.frontends.files import ModelFiles, digest_of
from tilecast.runtime.archive import Archive, read_archive, write_archive
from tilecast.runtime.arrays import Array
from tilecast.runtime.machine import address_of
from tilecast.runtime.manifest import Source
from tilecast.runtime.recipe import Recipe, completed, deferred
from tilecast.support import dtypes
from tilecast.support.cache import entry_path, mark_used, writing_entry
from tilecast.targets.cpu import host_cpu


class ModelCache:
    def __init__(self, source: Path | bytes, options: Options) -> None:
        self.files = ModelFiles()  # Those that `load` has checked.
        identity = source.absolute() if isinstance(source, Path) else digest_of(self.files.open(source))
        settings = replace(options, threads=0, device=None)
        self._path = entry_path("models", f"{identity} {host_cpu()} {settings} {Tuning.read()}")

    def load(self) -> Archive | None:
        with contextlib.suppress(TilecastError):  # An entry that is absent, damaged or outdated is made again.
            entry = read_archive(self._path)
            digests = entry.manifest.attachments.pop("digests")
            for path in digests:
                self.files.map(Path(path))
            if self.files.digests == digests:
                mark_used(self._path)
                return completed(entry, self._find) if entry.manifest.recipe else entry
        return None

    def _find(self, source: Source) -> Array:
        file, offset, strides = source.place
        home = self.files.contents[file]
        return np.ndarray(source.shape, dtypes.BY_NAME[source.dtype].numpy, home, offset, strides)

    def store(self, archive: Archive, recipe: Recipe, sources: list[Array], files: ModelFiles) -> None:
        def place(array: Array) -> list[Any] | None:
            offsets = ((n, address_of(array) - address_of(file), len(file)) for n, file in enumerate(files.contents))
            return next(([n, offset, array.strides] for n, offset, length in offsets if 0 <= offset < length), None)

        places = list(map(place, sources))
        elsewhere = sum(array.nbytes for array, where in zip(sources, places, strict=True) if where is None)
        entry = deferred(archive, recipe, sources, places) if 2 * elsewhere < recipe.size else archive
        manifest = structs.replace(entry.manifest, attachments={"digests": files.digests})
        files.require_unchanged()  # Or old code would be stored under a new digest.
        with writing_entry(self._path):
            write_archive(replace(entry, manifest=manifest), self._path, durably=False)
