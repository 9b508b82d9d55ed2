"""The disk cache: where its entries lie, how large it grows, and the entries of compiled objects.

Processes share it without locks. An entry appears whole or not at all, carries a checksum, and may vanish at any time.
"""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextvars import ContextVar
from functools import cache
from pathlib import Path

import llvmlite
import platformdirs
import xxhash

from tilecast.errors import InputError
from tilecast.files import reading, replacing, user_folder
from tilecast.llvm import workers

DEFAULT_MIB = 16 * 1024  # A language model's entry holds its weights.
_DIGEST_BYTES = 16
_SUFFIX = ".entry"
_ENTRY = re.compile(rf"[0-9a-f]{{{2 * _DIGEST_BYTES}}}{re.escape(_SUFFIX)}")  # The folder may hold a user's files too.
_TRIMS_OF_A_FILL = 16  # How often the folder is measured while as many bytes are written as it may hold.

_started: ContextVar[list[Future[bytes]]] = ContextVar("started")


@cache
def _compiler_identity() -> bytes:
    """A digest of the compiler's own source, which is stricter than its version."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return xxhash.xxh3_128_digest(b"".join([llvmlite.__version__.encode(), *(path.read_bytes() for path in sources)]))


def entry_path(kind: str, key: str) -> Path:
    folder = os.environ.get("TILECAST_CACHE_DIR") or user_folder(platformdirs.user_cache_dir)
    return Path(folder, kind, xxhash.xxh3_128_hexdigest(_compiler_identity() + os.fsencode(key)) + _SUFFIX)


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
    entries, room = {}, limit - 2 * limit // _TRIMS_OF_A_FILL
    for path in newest.parents[1].glob(f"*/*{_SUFFIX}"):
        with contextlib.suppress(OSError):
            if _ENTRY.fullmatch(path.name):
                entries[path] = path.stat()
    for path in sorted(entries, key=lambda path: -entries[path].st_mtime_ns):
        if entries[path].st_size <= room:
            room -= entries[path].st_size
        elif path != newest:
            path.unlink(missing_ok=True)


@contextlib.contextmanager
def abandoning_leftovers() -> Iterator[None]:
    """Cancel the objects that are still queued at the end, as after Ctrl-C. The process would await them to exit."""
    token = _started.set([])
    try:
        yield
    finally:
        for pending in _started.get():
            pending.cancel()
        _started.reset(token)


def cached_object(
    key: str, make_llvm: Callable[[], str], machine: workers.Machine = workers.X86, as_assembly: bool = False
) -> Callable[[], bytes]:
    """Start compiling unless the cache has an object for `key`. Returns a function that waits for the object."""
    path = entry_path("objects", f"{machine} {as_assembly} {key}")

    def digest(contents: bytes) -> bytes:
        return xxhash.xxh3_128_digest(path.name.encode() + contents)

    with contextlib.suppress(InputError), reading(path) as file:
        entry = file.read()
        if entry[:_DIGEST_BYTES] == digest(entry[_DIGEST_BYTES:]):
            mark_used(path)
            return lambda: entry[_DIGEST_BYTES:]
    pending: Future[bytes] = workers.translate(make_llvm(), machine, as_assembly)
    _started.get([]).append(pending)

    def finish() -> bytes:
        compiled = pending.result()
        with writing_entry(path), replacing(path, durably=False) as file:
            file.write(digest(compiled) + compiled)
        return compiled

    return finish
