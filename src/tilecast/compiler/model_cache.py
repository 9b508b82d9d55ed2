"""The cache of whole models, which lets a second start skip the compiler.

An entry for a file counts only while each of the model's files has the same digest. Where the weights lie in those as
they are, it has the recipe for packing them, and where each ingredient lies, so it is small. Otherwise, and for a model
in memory, it is the whole module.
"""

import contextlib
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import xxhash
from msgspec import structs

from tilecast.compiler.options import Options
from tilecast.compiler.tuning import Tuning
from tilecast.errors import TilecastError
from tilecast.frontends.files import ModelFiles
from tilecast.runtime.archive import Archive, read_archive, write_archive
from tilecast.runtime.arrays import Array
from tilecast.runtime.machine import Bytes, address_of
from tilecast.runtime.manifest import Source
from tilecast.runtime.recipe import Recipe, completed, deferred
from tilecast.support import dtypes
from tilecast.support.cache import entry_path, mark_used, writing_entry
from tilecast.targets.cpu import host_cpu


def _digest(contents: Bytes) -> str:
    return xxhash.xxh3_128_hexdigest(contents.data)


def digest_in_memory(model: Any) -> str | None:
    """Of an ONNX model or its bytes. Other objects have none."""
    if "onnx" in sys.modules and isinstance(model, sys.modules["onnx"].ModelProto):
        from google.protobuf.message import EncodeError

        with contextlib.suppress(EncodeError, ValueError):  # Past 2 GiB it has no bytes.
            model = model.SerializeToString()
    return xxhash.xxh3_128_hexdigest(model) if isinstance(model, bytes | memoryview) else None


class ModelCache:
    def __init__(self, key: str) -> None:
        self._path = entry_path("models", key)
        self.files = ModelFiles()  # Those that `load` has checked.

    @classmethod
    def of(cls, model: Any, options: Options) -> Self | None:
        identity = model.absolute() if isinstance(model, Path) else digest_in_memory(model)
        if identity is None or options.dump is not None or options.external_parameters:
            return None
        return cls(f"{identity} {host_cpu()} {replace(options, threads=0, device=None)} {Tuning.read()}")

    def load(self) -> Archive | None:
        with contextlib.suppress(TilecastError):  # An entry that is absent, damaged or outdated is made again.
            entry = read_archive(self._path)
            digests = entry.manifest.attachments.pop("digests")
            if all(_digest(self.files.map(Path(path))) == digest for path, digest in digests.items()):
                mark_used(self._path)
                return completed(entry, self._find) if entry.manifest.recipe else entry
        return None

    def _find(self, source: Source) -> Array:
        file, offset, strides = source.place
        home = list(self.files.values())[file]
        return np.ndarray(source.shape, dtypes.BY_NAME[source.dtype].numpy, home, offset, strides)

    def store(self, archive: Archive, recipe: Recipe, sources: list[Array], files: ModelFiles) -> None:
        def place(array: Array) -> list[Any] | None:
            offsets = ((n, address_of(array) - address_of(file), len(file)) for n, file in enumerate(files.values()))
            return next(([n, offset, array.strides] for n, offset, length in offsets if 0 <= offset < length), None)

        places = list(map(place, sources))
        elsewhere = sum(array.nbytes for array, where in zip(sources, places, strict=True) if where is None)
        entry = deferred(archive, recipe, sources, places) if 2 * elsewhere < recipe.size else archive
        digests = {str(path): _digest(contents) for path, contents in files.items()}
        manifest = structs.replace(entry.manifest, attachments={"digests": digests})
        with writing_entry(self._path):
            write_archive(replace(entry, manifest=manifest), self._path, durably=False)
