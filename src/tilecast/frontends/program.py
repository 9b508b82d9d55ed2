"""What all front ends produce, and how they report what they cannot translate."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np

from tilecast import ops
from tilecast.errors import DataDependenceError, InputError, UnsupportedError
from tilecast.ir.expr import Size
from tilecast.ir.expr.rewrite import find
from tilecast.ir.graph import Graph
from tilecast.ir.graph.recording import Recording, current_recording
from tilecast.ir.graph.tensors import Constant, Input, Location, Tensor, inputs_behind
from tilecast.runtime.arrays import Array
from tilecast.runtime.manifest import InputLayout
from tilecast.runtime.module import Restructure
from tilecast.runtime.structure import Tree
from tilecast.support.dtypes import U8, DType

Converter = Callable[..., Any]

_NODES_NAMED = 3
_ADVICE = "Export it again with other operations in their place, or without that part."


@dataclass(frozen=True)
class Program:
    """A graph, and how a caller's arguments and results map onto its flat inputs and outputs."""

    graph: Graph
    output_names: tuple[str, ...]
    parameters: dict[str, Tree]
    result: Tree
    updates: tuple[tuple[int, int], ...] = ()  # (input, the output that replaces its contents)
    restructure: Restructure | None = None
    # The positions of the complex inputs and outputs. To the graph they are real, with a last dimension of 2.
    complex_inputs: frozenset[int] = frozenset()
    complex_outputs: frozenset[int] = frozenset()
    # For `tilecast run --compare`: what the source's values became, by name; and the program that torch can run.
    values: Mapping[str, Any] = field(default_factory=dict)
    source: Any = None
    layouts: tuple[InputLayout, ...] = ()  # Of the inputs whose memory it addresses; see `runtime.aliasing`.
    required: tuple[str, ...] = ()  # Fixed arguments that a call may not leave out.
    overridable: tuple[str, ...] = ()  # Inputs with a default. Each is a constant, unless it was asked for as an input.

    def keeping(self, names: Sequence[str]) -> "Program":
        """With only those of the named outputs that it has. One comes bare, and several as a tuple."""
        kept = [self.output_names.index(name) for name in names if name in self.output_names]
        positions = list(dict.fromkeys([*kept, *(output for _, output in self.updates)]))
        return replace(
            self,
            graph=replace(self.graph, outputs=tuple(self.graph.outputs[n] for n in positions)),
            output_names=tuple(self.output_names[n] for n in positions),
            result=bare_or_tuple([{"tensor": n} for n in range(len(kept))]),
            updates=tuple((target, positions.index(output)) for target, output in self.updates),
            restructure=None,
            complex_outputs=frozenset(n for n, old in enumerate(positions) if old in self.complex_outputs),
        )


def bare_or_tuple(results: list[Tree]) -> Tree:
    return results[0] if len(results) == 1 else {"tuple": results}


Model = dict[str, Program]  # The entry functions by name. A module's own calls go to the first.


class Boundary:
    """Collects a function's inputs, and makes a program of them and its results."""

    def __init__(self) -> None:
        self.inputs: list[Input] = []
        self._complex: set[int] = set()
        self._sizes: set[int] = set()

    def size(self, name: str, value: Size) -> Tree:
        """Let the caller pass a size as a number."""
        self._sizes.add(len(self.inputs))
        self.inputs.append(Input(name, [0, value], U8))
        return {"size": len(self.inputs) - 1}

    def input(self, name: str, shape: Sequence[Size], dtype: DType) -> Tensor:
        if dtype.is_complex:
            self._complex.add(len(self.inputs))
        real_shape = [*shape, 2] if dtype.is_complex else shape
        self.inputs.append(Input(name, real_shape, dtype.real))
        return ops.as_complex(self.inputs[-1]) if dtype.is_complex else self.inputs[-1]

    def program(
        self,
        outputs: Sequence[Tensor],
        names: Sequence[str],
        **given: Any,
    ) -> Program:
        """By default it takes the inputs as they are. One result comes bare, and several as a tuple."""
        real = tuple(ops.as_real(y) if y.dtype.is_complex else y for y in outputs)
        updates = tuple((state, value) for state, value in current_recording().states.items() if value is not state)
        leaves: list[Tree] = [{"tensor": position} for position in range(len(outputs))]
        defaults: dict[str, Any] = {
            "parameters": {x.name: {"size" if n in self._sizes else "tensor": n} for n, x in enumerate(self.inputs)},
            "result": bare_or_tuple(leaves),
            "complex_inputs": frozenset(self._complex),
            "complex_outputs": frozenset(n for n, y in enumerate(outputs) if y.dtype.is_complex),
        }
        graph = Graph(tuple(self.inputs), real, tuple(current_recording().steps), updates)
        return Program(graph, tuple(names), **defaults | given)


def constant_of(array: Array, names: Sequence[str] = ()) -> Tensor:
    if array.dtype.kind == "c":
        return ops.as_complex(Constant(np.asarray(array, order="C")[..., None].view(array.real.dtype)))
    return Constant(array, names)


class Converters(dict[str, Converter]):
    """A source's operations by name."""

    def of[Function: Converter](self, *names: str) -> Callable[[Function], Function]:
        def register(converter: Function) -> Function:
            self.update(dict.fromkeys(names, converter))
            return converter

        return register


@cache
def parameters_of(converter: Converter) -> frozenset[str]:
    return frozenset(inspect.signature(converter).parameters)


class Incomplete(Exception):
    """A subgraph has a node that is unsupported, and that has been noted."""


class Translation:
    """Goes on past unsupported operations, so that one message can name them all."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._unsupported: dict[tuple[str, str], dict[Location, None]] = {}
        self._needed_inputs: list[frozenset[str]] = []

    @contextmanager
    def at(self, location: Location, passing: type[Exception] = Incomplete) -> Iterator[None]:
        """`passing` is an error that the caller deals with."""
        outer = self._recording.location
        self._recording.location = location
        try:
            yield
        except passing:
            raise
        except UnsupportedError as error:
            self._unsupported.setdefault((location.op, str(error)), {})[location] = None
            self._needed_inputs.append(error.inputs if isinstance(error, DataDependenceError) else frozenset())
        except InputError as error:
            raise InputError(f"{location}: {error}") from None
        finally:
            self._recording.location = outer

    def finish(self, unfixable: Collection[str] = ()) -> None:
        """`unfixable` are inputs that a caller could not turn into constants."""
        lines = []
        for (op, reason), locations in self._unsupported.items():
            nodes = [f"'{at.node}'" + (f" ({at.line})" if at.line else "") for at in list(locations)[:_NODES_NAMED]]
            more = f" and {len(locations) - _NODES_NAMED} more" if len(locations) > _NODES_NAMED else ""
            lines.append(f"  {op} at node {', '.join(nodes)}{more}: {reason}")
        message = "\n".join(["the model has operations that are not supported:", *lines])
        # With fixed values for the inputs that decide its structure, the model might be supported.
        deciding = inputs_behind(read.tensor for value in self._recording.consulted for read in find(value, "element"))
        inputs = deciding.union(*self._needed_inputs)
        if lines and (deciding or all(self._needed_inputs)) and inputs.isdisjoint(unfixable):
            hint = f" It may compile with constants for {', '.join(map(repr, sorted(inputs)))}." if inputs else ""
            raise DataDependenceError(f"{message}\n{_ADVICE}{hint}", inputs)
        if lines:
            raise UnsupportedError(f"{message}\n{_ADVICE}")
