"""The disk cache: where its entries lie, and those of compiled objects, which no change of weights can outdate."""

import contextlib
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import cache
from pathlib import Path

import llvmlite
import platformdirs
import xxhash

from tilecast.errors import InputError
from tilecast.files import replacing
from tilecast.llvm import workers

_DIGEST_BYTES = 16


@cache
def _compiler_identity() -> bytes:
    """A digest of the compiler's own source, which is stricter than its version."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return xxhash.xxh3_128_digest(b"".join([llvmlite.__version__.encode(), *(path.read_bytes() for path in sources)]))


def entry_path(kind: str, key: str) -> Path:
    folder = os.environ.get("TILECAST_CACHE_DIR") or platformdirs.user_cache_dir("tilecast")
    return Path(folder, kind, xxhash.xxh3_128_hexdigest(_compiler_identity() + os.fsencode(key)))


@contextlib.contextmanager
def writing_entry(path: Path) -> Iterator[None]:
    """A cache that cannot be written only costs time."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with contextlib.suppress(InputError):
        yield


def cached_object(
    key: str, make_llvm: Callable[[], str], machine: workers.Machine = workers.X86, as_assembly: bool = False
) -> Callable[[], bytes]:
    """Start compiling unless the cache has an object for `key`. Returns a function that waits for the object."""
    path = entry_path("objects", f"{machine} {as_assembly} {key}")

    def digest(contents: bytes) -> bytes:
        return xxhash.xxh3_128_digest(path.name.encode() + contents)

    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:_DIGEST_BYTES] == digest(entry[_DIGEST_BYTES:]):
            return lambda: entry[_DIGEST_BYTES:]
    pending: Future[bytes] = workers.translate(make_llvm(), machine, as_assembly)

    def finish() -> bytes:
        compiled = pending.result()
        with writing_entry(path), replacing(path) as file:
            file.write(digest(compiled) + compiled)
        return compiled

    return finish
