"""What all front ends produce, and how they report what they cannot translate."""

import inspect
import mmap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tilecast.errors import DataDependenceError, InputError, UnsupportedError
from tilecast.files import refusing_os_errors
from tilecast.ir.graph import Graph, Location, Recording
from tilecast.runtime.machine import Bytes
from tilecast.runtime.structure import Tree

Converter = Callable[..., Any]

_Function = TypeVar("_Function", bound=Converter)
_NODES_NAMED = 3


class ModelFiles(dict[Path, Bytes]):
    """The files that a model is read from. They are mapped, so that its weights are read where they lie."""

    def map(self, path: Path, purpose: str = "read") -> Bytes:
        if path.absolute() not in self:
            with refusing_os_errors(purpose, path), path.open("rb") as file:
                # Privately writable, since torch has no read-only tensors. An empty file cannot be mapped.
                contents = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE) if path.stat().st_size else b""
            self[path.absolute()] = np.frombuffer(contents, np.uint8)
        return self[path.absolute()]


@dataclass(frozen=True)
class Program:
    """A graph, and how a caller's arguments and results map onto its flat inputs and outputs."""

    graph: Graph
    output_names: tuple[str, ...]
    parameters: dict[str, Tree]
    result: Tree
    updates: tuple[tuple[int, int], ...] = ()  # (input, the output that replaces its contents)
    restructure: Callable[[list[Any]], Any] | None = None  # Builds the source's own result classes from leaves.


class Converters(dict[str, Converter]):
    """A source's operations by name."""

    def of(self, *names: str) -> Callable[[_Function], _Function]:
        def register(converter: _Function) -> _Function:
            self.update(dict.fromkeys(names, converter))
            return converter

        return register


@cache
def parameters_of(converter: Converter) -> frozenset[str]:
    return frozenset(inspect.signature(converter).parameters)


class Translation:
    """Goes on past unsupported operations, so that one message can name them all."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._unsupported: dict[tuple[str, str], list[Location]] = {}
        self._needed_inputs: list[frozenset[str]] = []

    @contextmanager
    def at(self, location: Location) -> Iterator[None]:
        outer, self._recording.location = self._recording.location, location
        try:
            yield
        except UnsupportedError as error:
            self._unsupported.setdefault((location.op, str(error)), []).append(location)
            self._needed_inputs.append(error.inputs if isinstance(error, DataDependenceError) else frozenset())
        except InputError as error:
            raise InputError(f"{location}: {error}") from None
        finally:
            self._recording.location = outer

    def finish(self) -> None:
        lines = []
        for (op, reason), locations in self._unsupported.items():
            nodes = [f"'{at.node}'" + (f" ({at.line})" if at.line else "") for at in locations[:_NODES_NAMED]]
            more = f" and {len(locations) - _NODES_NAMED} more" if len(locations) > _NODES_NAMED else ""
            lines.append(f"  {op} at node {', '.join(nodes)}{more}: {reason}")
        message = "\n".join(["the model has operations that are not supported:", *lines])
        if lines and all(self._needed_inputs):
            raise DataDependenceError(message, frozenset().union(*self._needed_inputs))
        if lines:
            raise UnsupportedError(message)
