"""Compiled objects, from the disk cache or else from LLVM."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextvars import ContextVar

from tilecast.codegen.llvm import workers
from tilecast.support.cache import entry_path, read_entry, write_entry

_started: ContextVar[list[Future[bytes]]] = ContextVar("started")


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
    if (stored := read_entry(path)) is not None:
        return lambda: stored
    pending: Future[bytes] = workers.translate(make_llvm(), machine, as_assembly)
    _started.get([]).append(pending)

    def finish() -> bytes:
        compiled = pending.result()
        write_entry(path, compiled)
        return compiled

    return finish
