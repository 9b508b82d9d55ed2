"""The disk cache: where its entries lie, and how large it grows.

Processes share it without locks. An entry appears whole or not at all, carries a checksum, and may vanish at any time.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import platformdirs
import xxhash

from tilecast.errors import InputError
from tilecast.support.files import reading, replacing, user_folder

DEFAULT_MIB = 16 * 1024  # A language model's entry holds its weights.
DIGEST_BYTES = 16
_SUFFIX = ".entry"
_ENTRY = re.compile(rf"[0-9a-f]{{{2 * DIGEST_BYTES}}}{re.escape(_SUFFIX)}")  # The folder may hold a user's files too.
_TRIMS_OF_A_FILL = 16  # How often the folder is measured while as many bytes are written as it may hold.


@cache
def _compiler_identity() -> bytes:
    """A digest of the compiler's own source, which is stricter than its version."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    llvm = find_spec("llvmlite")  # Its version is read as a file, since a warm start imports none of it.
    sources += Path(llvm.origin).parent.glob("_version.py") if llvm and llvm.origin else ()
    return xxhash.xxh3_128_digest(b"".join(path.read_bytes() for path in sources))


def entry_path(kind: str, key: str) -> Path:
    folder = os.environ.get("TILECAST_CACHE_DIR") or user_folder(platformdirs.user_cache_dir)
    return Path(folder, kind, xxhash.xxh3_128_hexdigest(_compiler_identity() + os.fsencode(key)) + _SUFFIX)


def read_entry(path: Path) -> bytes | None:
    """What `write_entry` stored, unless it is absent or damaged."""
    with contextlib.suppress(InputError), reading(path) as file:
        entry = file.read()
        if entry[:DIGEST_BYTES] == _checksum(path, entry[DIGEST_BYTES:]):
            mark_used(path)
            return entry[DIGEST_BYTES:]
    return None


def write_entry(path: Path, contents: bytes) -> None:
    with writing_entry(path), replacing(path, durably=False) as file:
        file.write(_checksum(path, contents) + contents)


def _checksum(path: Path, contents: bytes) -> bytes:
    return xxhash.xxh3_128_digest(path.name.encode() + contents)


def mark_used(path: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(path)


@contextlib.contextmanager
def writing_entry(path: Path) -> Iterator[None]:
    """A cache that cannot be written only costs time."""
    limit = _limit()
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with contextlib.suppress(InputError, OSError):
        yield
        # The name is as good as a random number, so processes need keep no count of what they have written.
        if int(path.stem, 16) % max(limit // _TRIMS_OF_A_FILL, 1) < path.stat().st_size:
            _trim(path, limit)


def _limit() -> int:
    setting = os.environ.get("TILECAST_CACHE_MIB") or str(DEFAULT_MIB)
    if not setting.isdecimal():
        raise InputError(f"TILECAST_CACHE_MIB must be a whole number, but is {setting!r}")
    return int(setting) * 2**20


def _trim(newest: Path, limit: int) -> None:
    """Keep the entries that were used last, and leave room for those that will come before the next time.

    The newest stays whatever its size, or a model larger than the cache would be compiled at every use.
    """
    entries = {}
    room = limit - 2 * limit // _TRIMS_OF_A_FILL
    for path in newest.parents[1].glob(f"*/*{_SUFFIX}"):
        with contextlib.suppress(OSError):
            if _ENTRY.fullmatch(path.name):
                entries[path] = path.stat()
    for path in sorted(entries, key=lambda path: -entries[path].st_mtime_ns):
        if entries[path].st_size <= room:
            room -= entries[path].st_size
        elif path != newest:
            path.unlink(missing_ok=True)
