"""What one call of generated code has for itself, so that calls can overlap: its record, buffers and services."""

import ctypes
import weakref
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

from tilecast.errors import InputError
from tilecast.runtime.abi import FAILED, Call, Request
from tilecast.runtime.manifest import Manifest

Entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)
Allocator = Callable[[int], tuple[object, int]]  # Gives whatever keeps the memory alive, and its address.
Services = Mapping[int, Callable[..., int | None]]  # By request. Each takes the rest of the message.

_WORDS_AFTER = {Request.POLL: 0, Request.RESERVE: 2, Request.FETCH: 1, Request.LAUNCH: 1, Request.COLLECTIVE: 5}


class _Word(int):
    """In a requirement's message, `{:float}` shows a word as the f64 that its bits spell."""

    def __format__(self, spec: str) -> str:
        return f"{ctypes.c_double.from_buffer(ctypes.c_int64(self)).value:.9g}" if spec == "float" else str(int(self))


def refusal(message: str, words: Sequence[int]) -> InputError:
    return InputError(message.format(*map(_Word, words)))


class Record:
    """See `abi`."""

    def __init__(self, manifest: Manifest) -> None:
        self._messages = manifest.requirements
        arguments = len(manifest.inputs) + len(manifest.outputs) + bool(manifest.check_result_words)
        self.sizes_at = Call.ARGUMENTS + arguments
        self.derived_at = self.sizes_at + len(manifest.sizes)
        self.words: Any = (ctypes.c_int64 * (self.derived_at + manifest.derived_count))()
        self.address = ctypes.addressof(self.words)

    @property
    def derived_sizes(self) -> list[int]:
        derived_sizes: list[int] = self.words[self.derived_at :]
        return derived_sizes

    def failure(self, status: int) -> BaseException:
        return refusal(self._messages[status - 1], self.derived_sizes)


class Context(Record):
    def __init__(self, manifest: Manifest, allocate: Allocator, services: Services) -> None:
        super().__init__(manifest)
        self._allocate = allocate
        self.services = services
        self._locals: Any = (ctypes.c_int64 * manifest.local_count)()
        self._memory: dict[int, object] = {}  # That of the growable buffers, by address.
        self._raised: list[BaseException] = []
        server = _serve(weakref.proxy(self), self._raised)
        next(server)
        self._service = Entry(server.send)
        self.words[Call.LOCALS] = ctypes.addressof(self._locals)
        self.words[Call.SERVICE] = ctypes.c_int64.from_buffer(self._service).value  # `cast` would make a cycle.

    def failure(self, status: int) -> BaseException:
        return self._raised.pop() if status == FAILED else super().failure(status)

    def address_in(self, growable: int) -> int:
        address: int = self._locals[2 * growable]
        return address

    def serve_request(self) -> None:
        message = ctypes.cast(self.words[Call.MESSAGE], ctypes.POINTER(ctypes.c_int64))
        words = message[1 : 1 + _WORDS_AFTER[message[0]]]
        if message[0] == Request.RESERVE:
            self._reserve(*words)
        elif message[0] != Request.POLL:
            message[0] = self.services[message[0]](*words) or 0

    def _reserve(self, growable: int, size: int) -> None:
        old, capacity = self._locals[2 * growable : 2 * growable + 2]
        size = max(size, capacity * 3 // 2)
        memory, address = self._allocate(size)
        self._memory[address] = memory
        self._locals[2 * growable : 2 * growable + 2] = address, size
        self._memory.pop(old, None)


def _serve(context: Context, raised: list[BaseException]) -> Generator[int, object]:
    """A generator, since Python raises a pending Ctrl-C as a function begins, before any `try` within it."""
    status = 0
    while True:
        try:
            while True:
                yield status
                context.serve_request()
                status = 0
        except GeneratorExit:
            return
        except BaseException as error:
            raised.append(error)
            status = FAILED
