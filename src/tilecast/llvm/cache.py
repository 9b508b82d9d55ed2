"""The disk cache of compiled objects. It holds code only, never weights, so no change of weights can outdate it."""

import contextlib
import os
from collections.abc import Callable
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


def cache_folder() -> Path:
    return Path(os.environ.get("TILECAST_CACHE_DIR") or platformdirs.user_cache_dir("tilecast"))


@cache
def _compiler_identity() -> bytes:
    """A digest of the compiler's own source, which is stricter than its version."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return xxhash.xxh3_128_digest(b"".join([llvmlite.__version__.encode(), *(path.read_bytes() for path in sources)]))


def cached_object(key: str, make_llvm: Callable[[], str]) -> Callable[[], bytes]:
    """Start compiling unless the cache has an object for `key`. Returns a function that waits for the object."""
    name = xxhash.xxh3_128_hexdigest(_compiler_identity() + key.encode())
    path = cache_folder() / "objects" / name

    def digest(contents: bytes) -> bytes:
        return xxhash.xxh3_128_digest(name.encode() + contents)

    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:_DIGEST_BYTES] == digest(entry[_DIGEST_BYTES:]):
            return lambda: entry[_DIGEST_BYTES:]
    pending: Future[bytes] = workers.translate(make_llvm())

    def finish() -> bytes:
        compiled = pending.result()
        with contextlib.suppress(OSError, InputError):  # A cache that cannot be written only costs time.
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with replacing(path) as file:
                file.write(digest(compiled) + compiled)
        return compiled

    return finish
