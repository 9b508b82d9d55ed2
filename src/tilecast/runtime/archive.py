"""The .tcm file: a header, a JSON manifest, the module's code, the thread pool's code, weights, GPU kernels.

The header holds the magic number, the format version, an XXH3 checksum of everything after it, and the
sections' lengths. Each section starts on a page, which aligns the weights. The manifest is that of the first function,
and lists those of the `others`. Version 1 lacks the last section.
"""

import os
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

from tilecast.errors import InputError, UnsupportedError
from tilecast.runtime.machine import Bytes, allocate
from tilecast.runtime.manifest import FORMAT_VERSION, Manifest, encode, migrate
from tilecast.runtime.memory import require_memory
from tilecast.support.files import PathLike, reading, replacing

MAGIC = b"TILECAST"

_PREFIX = struct.Struct("<8sQQ")
_LENGTHS = {1: struct.Struct("<4Q")} | dict.fromkeys(range(2, FORMAT_VERSION + 1), struct.Struct("<5Q"))  # By version.
_HEADER_BYTES = _PREFIX.size + _LENGTHS[FORMAT_VERSION].size
_PAGE = 4096


@dataclass(frozen=True)
class Archive:
    manifest: Manifest
    code: Bytes
    pool: Bytes
    weights: Bytes
    kernels: Bytes = field(default_factory=lambda: np.empty(0, np.uint8))
    # If the weights were made from external parameters: the archive without them, which is what is saved, and those.
    stored_form: "Archive | None" = None
    parameters: dict[str, Any] = field(default_factory=dict)

    def __setstate__(self, fields: dict[str, Any]) -> None:
        """A copy that `pickle` or `deepcopy` makes has the weights at any address, but kernels need them aligned."""
        weights = allocate(len(fields["weights"]))
        weights[:] = fields["weights"]
        vars(self).update(fields, weights=weights)


def _extents(lengths: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Where each section starts and ends."""
    end = _PAGE
    for length in lengths:
        start = end + -end % _PAGE
        end = start + length
        yield start, end


def write_archive(archive: Archive, path: PathLike, durably: bool = True) -> None:
    sections = [
        encode(archive.manifest),
        *(part.data for part in (archive.code, archive.pool, archive.weights, archive.kernels)),
    ]
    lengths = [len(section) for section in sections]
    parts: list[Any] = [_LENGTHS[FORMAT_VERSION].pack(*lengths)]
    written = _PREFIX.size + len(parts[0])
    for section, (start, end) in zip(sections, _extents(lengths), strict=True):
        parts += [bytes(start - written), section]
        written = end
    checksum = xxhash.xxh3_64()
    for part in parts:
        checksum.update(part)
    with replacing(path, durably) as file:
        file.writelines([_PREFIX.pack(MAGIC, FORMAT_VERSION, checksum.intdigest()), *parts])


def read_archive(path: PathLike) -> Archive:
    """The file is read whole. Even a private mapping would change, or fault, when the file is written over."""
    with reading(path) as file:
        header = file.read(_HEADER_BYTES)
        if not header.startswith(MAGIC) or len(header) < _HEADER_BYTES:
            raise InputError(f"{path} is not a Tilecast module, or it is damaged")
        _, version, checksum = _PREFIX.unpack_from(header)
        if version not in _LENGTHS:
            raise UnsupportedError(
                f"{path} has format version {version}, but this Tilecast reads versions up to {FORMAT_VERSION}"
            )
        extents = list(_extents(_LENGTHS[version].unpack_from(header, _PREFIX.size)))
        length = os.fstat(file.fileno()).st_size
        if length != extents[-1][1]:
            raise InputError(f"{path} is damaged: it has {length} bytes, but should have {extents[-1][1]}")
        require_memory(length)
        contents = allocate(length)
        file.seek(0)
        file.readinto(contents.data)  # type: ignore[attr-defined]
    if xxhash.xxh3_64_intdigest(contents[_PREFIX.size :].data) != checksum:
        raise InputError(f"{path} is damaged: its checksum does not match")
    text, code, pool, weights, *kernels = (contents[start:end] for start, end in extents)
    try:
        manifest = migrate(text.tobytes(), version)  # The checksum does not cover the version.
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}") from None
    return Archive(manifest, code, pool, weights, kernels[0] if kernels else code[:0])
