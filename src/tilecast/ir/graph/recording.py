"""Building a graph: the tensors and steps that a front end's calls to `ops` make."""

from __future__ import annotations

import itertools
import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from tilecast.errors import InputError
from tilecast.ir.expr import (
    FALSE,
    TRUE,
    Expr,
    Size,
    as_index,
    data_dependent_size,
)
from tilecast.ir.graph.steps import Requirement, Step
from tilecast.ir.graph.tensors import (
    Complex,
    Compute,
    Location,
    State,
    Tensor,
    inlined,
    positions_for,
)


@dataclass
class Recording:
    """What a front end's calls to `ops` leave behind beside tensors."""

    location: Location | None = None
    steps: list[Step] = field(default_factory=list)
    # What earlier steps, in this branch or around it, have checked or have read into a size.
    known: ChainMap[Expr, Expr] = field(default_factory=ChainMap)
    numbers: Iterator[int] = field(default_factory=itertools.count)
    inlines: bool = False  # Whether tensors stand for single elements of a larger formula.
    states: dict[State, Tensor] = field(default_factory=dict)  # What those that have been changed hold by now.
    consulted: list[Expr] = field(default_factory=list)  # The data that sizes and branches depend on.
    seed: int = 0
    generators: dict[int, State] = field(default_factory=dict)  # Of random numbers, by seed.

    def new_size(self, least: float = 0, greatest: float = math.inf) -> Expr:
        """Each branch or loop counts its own, so that like loops have like kernels."""
        return data_dependent_size(f"late{len(self.known.maps)}_{next(self.numbers)}", least, greatest)


_recording: ContextVar[Recording] = ContextVar("recording")


def current_recording() -> Recording:
    return _recording.get(None) or Recording()


@contextmanager
def recording() -> Iterator[Recording]:
    token = _recording.set(Recording())
    try:
        yield _recording.get()
    finally:
        _recording.reset(token)


@contextmanager
def attributed_to(locations: Sequence[Location]) -> Iterator[None]:
    """Let a pass call `ops` on behalf of a source operation."""
    with recording() as recorded:
        recorded.location = next(iter(locations), None)
        yield


def compute(shape: Sequence[Size], formula: Callable[..., Expr]) -> Tensor:
    """The tensor whose element at `*indices` is `formula(*indices)`."""
    current = current_recording()
    body = formula(*positions_for(shape))
    locations = [current.location] if current.location else []
    parts = body.args if body.dtype.is_complex else [body]
    tensors = [inlined(shape, part) if current.inlines else Compute(shape, part, locations) for part in parts]
    return Complex(*tensors) if body.dtype.is_complex else tensors[0]


def require(condition: Expr, message: str, *values: Size) -> None:
    """Refuse the model now if `condition` is false, or else any call for which it is."""
    if condition is FALSE:
        raise InputError(message.format(*values))
    current = current_recording()
    if condition is not TRUE and condition not in current.known:
        place = f"{current.location}: " if current.location else ""
        current.known[condition] = TRUE
        current.steps.append(Requirement(condition, tuple(map(as_index, values)), message=literally(place) + message))


def literally(text: str) -> str:
    """As part of a requirement's message."""
    return text.replace("{", "{{").replace("}", "}}")
