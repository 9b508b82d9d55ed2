"""The pool of LLVM processes. They start when first needed, and end with this process."""

import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, NamedTuple

from tilecast.errors import InternalError
from tilecast.runtime.machine import available_cores
from tilecast.runtime.system.linux import libc

MOST_WORKERS = 8
_MFD_CLOEXEC = 1  # Some builds of Python lack `os.memfd_create`.

# LLVM's options hold for a whole process, so each architecture has workers of its own.
_OPTIONS = {
    # Register tiles fill every register, and a constant hoisted past one of them makes its whole loop spill.
    **{architecture: ["-disable-machine-licm"] for architecture in ("x86_64", "aarch64", "riscv64")},
    "nvptx64": ["-nvptx-short-ptr"],
    # A kernel can then ask for its sums to be in accumulation registers, and they stay whole there.
    "amdgcn": ["-amdgpu-mfma-vgpr-form=0", "-amdgpu-codegenprepare-break-large-phis=0"],
}


class Machine(NamedTuple):
    triple: str
    chip: str = ""
    features: str = ""
    level: int = 1  # Of optimisation.


X86 = Machine("x86_64-unknown-linux-gnu")


def _stop(process: subprocess.Popen[bytes], errors: IO[bytes], parent: int) -> None:
    if os.getpid() == parent:  # A forked child must leave its parent's workers alone.
        process.kill()
        process.wait()
    errors.close()


class _Worker:
    def __init__(self, options: list[str]) -> None:
        self._errors = open(libc().memfd_create(b"llvm-errors", _MFD_CLOEXEC), "w+b")  # noqa: SIM115
        their_input, requests = os.pipe()
        replies, their_output = os.pipe()
        command = [sys.executable, "-P", str(Path(__file__).with_name("worker.py")), *options]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        self._process = subprocess.Popen(
            command, stdin=their_input, stdout=their_output, stderr=self._errors, env=environment
        )
        os.close(their_input)
        os.close(their_output)
        self._requests = Connection(requests, readable=False)
        self._replies = Connection(replies, writable=False)
        weakref.finalize(self, _stop, self._process, self._errors, os.getpid())

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def translate(self, text: str, machine: Machine, as_assembly: bool) -> bytes:
        try:
            self._requests.send((text, tuple(machine), as_assembly))
            return self._replies.recv_bytes()
        except (EOFError, OSError):
            status = self._process.wait()
            self._errors.seek(0)
            raise InternalError(f"LLVM ended with status {status}: {self._errors.read().decode()[:2000]}") from None


class _Pool(threading.local):
    def __init__(self) -> None:
        self._workers: dict[str, _Worker] = {}

    def translate(self, text: str, machine: Machine, as_assembly: bool) -> bytes:
        architecture = machine.triple.partition("-")[0]
        if architecture not in self._workers or not self._workers[architecture].is_alive():
            self._workers[architecture] = _Worker(_OPTIONS[architecture])
        return self._workers[architecture].translate(text, machine, as_assembly)


@cache
def _pool(process_id: int) -> tuple[ThreadPoolExecutor, _Pool]:
    """Keyed by the process, since a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(min(available_cores(), MOST_WORKERS), "tilecast-llvm"), _Pool()


def translate(text: str, machine: Machine = X86, as_assembly: bool = False) -> Future[bytes]:
    """Compile LLVM text to a relocatable object, or to assembly."""
    threads, pool = _pool(os.getpid())
    return threads.submit(pool.translate, text, machine, as_assembly)
