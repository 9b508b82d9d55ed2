"""The files or the bytes that a model is read from."""

import mmap
import os
import sys
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from tilecast.errors import InputError
from tilecast.runtime.machine import Bytes
from tilecast.support.files import reading


def is_instance(value: object, module: str, name: str) -> bool:
    """Whoever holds one has imported its module."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def plain_source(model: Any) -> Any:
    """A path as a `Path`, and an ONNX model in memory as its bytes. Past 2 GiB it has none, and stays as it is."""
    if is_instance(model, "onnx", "ModelProto"):
        from google.protobuf.message import EncodeError

        with suppress(EncodeError, ValueError):
            return model.SerializeToString()
    if isinstance(model, bytearray | memoryview):
        return bytes(model)
    return Path(model) if isinstance(model, str | os.PathLike) else model


def digest_of(contents: Bytes) -> str:
    return xxhash.xxh3_128_hexdigest(contents.data)


class ModelFiles(dict[Path, Bytes]):
    """They are mapped, so that the model's weights are read where they lie."""

    keeps_names = False  # Whether the weights are external parameters, and so go by their names.
    held: Bytes | None = None  # A model that was given as bytes.

    def __init__(self) -> None:
        self._opened: dict[Path, os.stat_result] = {}

    @cached_property
    def digests(self) -> dict[str, str]:
        """Ask once all are open."""
        return {str(path): digest_of(contents) for path, contents in self.items()}

    def require_unchanged(self) -> None:
        """A mapping shows what is written over its file. One that is replaced or deleted stays as it was."""
        for path, then in self._opened.items():
            with suppress(OSError):
                now = path.stat()
                if os.path.samestat(now, then) and (now.st_mtime_ns, now.st_size) != (then.st_mtime_ns, then.st_size):
                    raise InputError(f"{path} was written to while it was being compiled; try again")

    @property
    def contents(self) -> list[Bytes]:
        return [*self.values()] if self.held is None else [self.held, *self.values()]

    def open(self, source: Path | bytes) -> Bytes:
        if isinstance(source, Path):
            return self.map(source)
        self.held = np.frombuffer(memoryview(source), np.uint8)
        return self.held

    def map(self, path: Path, purpose: str = "read") -> Bytes:
        if path.absolute() not in self:
            with reading(path, purpose) as file:
                status = self._opened[path.absolute()] = os.fstat(file.fileno())
                # Privately writable, since torch has no read-only tensors. An empty file cannot be mapped.
                contents = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE) if status.st_size else b""
            self[path.absolute()] = np.frombuffer(contents, np.uint8)
        return self[path.absolute()]
