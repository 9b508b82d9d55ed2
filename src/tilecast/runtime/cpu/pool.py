"""The process's one thread pool. Its code is generated (see `program.pool`), and comes with the first module."""

import ctypes
import os
import threading

import numpy as np

from tilecast.runtime import abi
from tilecast.runtime.machine import Bytes, address_of, allocate, map_code
from tilecast.runtime.system import system

_lock = threading.Lock()
_pool: "ThreadPool | None" = None


def _kept_forever(memory: Bytes) -> Bytes:
    """Workers outlive the interpreter's shutdown, so their memory must too."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(memory))
    return memory


class ThreadPool:
    def __init__(self, code: Bytes, symbols: dict[str, int]) -> None:
        start = address_of(_kept_forever(map_code(code)))
        self.launch = start + symbols["launch"]
        self._work = start + symbols["work"]
        self._words = _kept_forever(allocate(8 * (abi.Pool.WORKERS + abi.MOST_THREADS * abi.Worker.WORDS))).view(
            np.int64
        )
        self.address = address_of(self._words)
        self.reset()

    def reset(self) -> None:
        self.threads = 1
        self._words[:] = 0
        for word, value in system.pool_services().items():
            self._words[word] = value

    def grow(self, threads: int) -> None:
        """If the system refuses a thread, the others take over its share."""
        with _lock:
            for number in range(self.threads, threads):
                worker = self._words[abi.Pool.WORKERS + number * abi.Worker.WORDS :]
                worker[abi.Worker.POOL] = self.address
                worker[abi.Worker.NUMBER] = number
                worker[abi.Worker.SCRATCH] = address_of(_kept_forever(allocate(abi.SCRATCH_BYTES)))
                system.start_worker(self._work, address_of(worker), address_of(worker[abi.Worker.SEMAPHORE :]))
            self.threads = max(self.threads, threads)


def shared_pool(code: Bytes, symbols: dict[str, int]) -> ThreadPool:
    global _pool
    with _lock:
        _pool = _pool or ThreadPool(code, symbols)
        return _pool


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    if _pool is not None:
        _pool.reset()


os.register_at_fork(after_in_child=_after_fork)
