"""The files that a model is read from."""

import mmap
from pathlib import Path

import numpy as np

from tilecast.runtime.machine import Bytes
from tilecast.support.files import reading


class ModelFiles(dict[Path, Bytes]):
    """They are mapped, so that the model's weights are read where they lie."""

    keeps_names = False  # Whether the weights are external parameters, and so go by their names.

    def map(self, path: Path, purpose: str = "read") -> Bytes:
        if path.absolute() not in self:
            with reading(path, purpose) as file:
                # Privately writable, since torch has no read-only tensors. An empty file cannot be mapped.
                contents = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE) if path.stat().st_size else b""
            self[path.absolute()] = np.frombuffer(contents, np.uint8)
        return self[path.absolute()]
