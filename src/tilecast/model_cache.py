"""The cache of whole models, which lets a second compile of a file skip its front end and the passes.

An entry has the module's code, the recipe for its weights, and where in the model's files each ingredient lies.
So it is small, and the weights are made afresh. It counts only while every one of those files has the same digest.
"""

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from tilecast import dtypes
from tilecast.errors import TilecastError
from tilecast.frontends.program import ModelFiles
from tilecast.host.weights import Recipe
from tilecast.llvm.cache import entry_path, writing_entry
from tilecast.runtime.archive import Archive, read_archive, write_archive
from tilecast.runtime.arrays import Array
from tilecast.runtime.machine import Bytes, address_of

MOST_COPIED_BYTES = 2**20  # Constants that lie in no file as they are, such as those of a node's attributes.


def _digest(contents: Bytes) -> str:
    return xxhash.xxh3_128_hexdigest(contents.data)


class ModelCache:
    def __init__(self, model: Path, settings: str) -> None:
        self._path = entry_path("models", f"{model.absolute()} {settings}")

    def load(self) -> Archive | None:
        with contextlib.suppress(TilecastError):  # An entry that is absent, damaged or outdated is made again.
            entry, files = read_archive(self._path), ModelFiles()
            manifest = entry.manifest
            if all(_digest(files.map(Path(path))) == digest for path, digest in manifest["files"].items()):
                homes = [*files.values(), entry.weights]
                sources = [
                    np.ndarray(shape, dtypes.BY_NAME[dtype].numpy, homes[home], offset, strides)
                    for dtype, shape, home, offset, strides in manifest["sources"]
                ]
                code, setup_code = np.split(entry.code, [manifest["code_bytes"]])
                setup = manifest["setup"] and replace(entry, manifest=manifest["setup"], code=setup_code)
                weights = Recipe(**manifest["recipe"], setup=setup).make(sources)
                return Archive(
                    manifest["module"],
                    code,
                    entry.pool if "gpu" not in manifest["module"] else entry.pool[:0],
                    weights,
                    entry.kernels,
                )
        return None

    def store(self, archive: Archive, recipe: Recipe, sources: list[Array], files: ModelFiles) -> None:
        spans, copied = [(address_of(contents), len(contents)) for contents in files.values()], bytearray()
        places: list[list[Any]] = []
        for array in sources:
            offsets = [address_of(array) - start for start, _ in spans]
            home = next((n for n, (_, length) in enumerate(spans) if 0 <= offsets[n] < length), len(spans))
            place = [offsets[home], array.strides] if home < len(spans) else [len(copied), None]
            places.append([dtypes.from_numpy_name(array.dtype.name).name, array.shape, home, *place])
            if home == len(spans):
                if len(copied) + array.nbytes > MOST_COPIED_BYTES:
                    return
                copied += array.tobytes()
        manifest = {
            "files": {str(path): _digest(contents) for path, contents in files.items()},
            "sources": places,
            "module": archive.manifest,
            "code_bytes": len(archive.code),
            "setup": recipe.setup and recipe.setup.manifest,
            "recipe": {name: value for name, value in vars(recipe).items() if name != "setup"},
        }
        code = np.concatenate([part.code for part in (archive, recipe.setup) if part])
        with writing_entry(self._path):
            write_archive(
                Archive(
                    manifest, code, (recipe.setup or archive).pool, np.frombuffer(copied, np.uint8), archive.kernels
                ),
                self._path,
            )
