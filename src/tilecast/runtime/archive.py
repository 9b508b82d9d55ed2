"""The .tcm file: a header, a JSON manifest, the module's code, the thread pool's code, and the weights.

The header holds the magic number, the format version, an XXH3 checksum of everything after it, and the four
sections' lengths. Each section starts on a page, so that the weights can be used straight from a mapping.
"""

import json
import mmap
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from tilecast.errors import InputError, UnsupportedError
from tilecast.files import PathLike, refusing_os_errors, replacing
from tilecast.runtime.machine import Bytes

MAGIC = b"TILECAST"
FORMAT_VERSION = 1

_PREFIX = struct.Struct("<8sQQ")
_LENGTHS = struct.Struct("<4Q")
_PAGE = 4096


@dataclass(frozen=True)
class Archive:
    manifest: dict[str, Any]
    code: Bytes
    pool: Bytes
    weights: Bytes


def _extents(lengths: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Where each section starts and ends."""
    end = _PREFIX.size + _LENGTHS.size
    for length in lengths:
        start = end + -end % _PAGE
        end = start + length
        yield start, end


def write_archive(archive: Archive, path: PathLike) -> None:
    sections = [json.dumps(archive.manifest).encode(), archive.code.data, archive.pool.data, archive.weights.data]
    lengths = [len(section) for section in sections]
    parts: list[Any] = [_LENGTHS.pack(*lengths)]
    written = _PREFIX.size + _LENGTHS.size
    for section, (start, end) in zip(sections, _extents(lengths), strict=True):
        parts += [bytes(start - written), section]
        written = end
    checksum = xxhash.xxh3_64()
    for part in parts:
        checksum.update(part)
    with replacing(path) as file:
        file.writelines([_PREFIX.pack(MAGIC, FORMAT_VERSION, checksum.intdigest()), *parts])


def read_archive(path: PathLike) -> Archive:
    with refusing_os_errors("read", path), open(path, "rb") as file:
        header = file.read(_PREFIX.size + _LENGTHS.size)
        if not header.startswith(MAGIC) or len(header) < _PREFIX.size + _LENGTHS.size:
            raise InputError(f"{path} is not a Tilecast module")
        mapping = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE | mmap.MAP_POPULATE, mmap.PROT_READ)
    _, version, checksum = _PREFIX.unpack_from(header)
    if version != FORMAT_VERSION:
        raise UnsupportedError(f"{path} has format version {version}, but this Tilecast reads version {FORMAT_VERSION}")
    extents = list(_extents(_LENGTHS.unpack_from(header, _PREFIX.size)))
    contents = np.frombuffer(mapping, np.uint8)
    if len(contents) != extents[-1][1]:
        raise InputError(f"{path} is damaged: it has {len(contents)} bytes, but should have {extents[-1][1]}")
    if xxhash.xxh3_64_intdigest(contents[_PREFIX.size :].data) != checksum:
        raise InputError(f"{path} is damaged: its checksum does not match")
    # Let go of the pages, so that those of an embedding table count as ours only once they are used.
    mapping.madvise(mmap.MADV_DONTNEED)
    manifest, code, pool, weights = (contents[start:end] for start, end in extents)
    return Archive(json.loads(manifest.tobytes()), code, pool, weights)
