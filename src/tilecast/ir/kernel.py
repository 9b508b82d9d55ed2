"""The kernel IR: structured loops, run by one thread, over expressions.

There are no vector types. An expression that mentions a `lane` is a vector, and how a vector is loaded
follows from how its offset depends on the lane. This adds two arrays sixteen floats at a time:

    with code.loop(n // 16) as v:
        i = 16 * v + lane(16)
        code.store(c, i, load(a, i, F32) + load(b, i, F32))
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tilecast.dtypes import INDEX, POINTER, DType
from tilecast.ir.expr import FALSE, ONE, TRUE, ZERO, Expr, Size, as_index, axis, intern, lane_of, variable

# Points at zeros, so that a masked read can be an ordinary read from somewhere else.
ZEROS = intern("symbol", POINTER, (), "zeros")
ZEROS_BYTES = 8192


@dataclass(frozen=True)
class Assign:
    target: Expr
    value: Expr


@dataclass(frozen=True)
class Store:
    pointer: Expr
    offset: Expr
    value: Expr
    mask: Expr


@dataclass(frozen=True)
class For:
    axis: Expr
    body: Block


@dataclass(frozen=True)
class While:
    condition: Expr
    body: Block


@dataclass(frozen=True)
class If:
    condition: Expr
    body: Block


@dataclass(frozen=True)
class Effect:
    """A call, an atomic access, a hint, or `return`: whatever must happen exactly where it stands."""

    name: str
    args: tuple[Expr, ...]
    result: Expr | None


Statement = Assign | Store | For | While | If | Effect
Block = list[Statement]


@dataclass(frozen=True)
class Function:
    """Returns an index: 0, unless a `return` says otherwise."""

    name: str
    parameters: tuple[Expr, ...]
    body: Block


def symbol(name: str) -> Expr:
    """The address of a function that the linker supplies."""
    return intern("symbol", POINTER, (), name)


def shuffle(a: Expr, b: Expr, pattern: Sequence[int]) -> Expr:
    """Lane i takes element `pattern[i]` of `a` followed by `b`."""
    return intern("shuffle", a.dtype, (a, b), tuple(pattern))


class Builder:
    def __init__(self) -> None:
        self.body: Block = []
        self._names = itertools.count()

    def let(self, value: Expr) -> Expr:
        """Evaluate `value` here, once."""
        if value.op == "const":
            return value
        target = variable(
            f"v{next(self._names)}", value.dtype, lane_of(value), value.dtype is POINTER and value.volatile
        )
        self.body.append(Assign(target, value))
        return target

    def bounded(self, position: Expr, extent: Size) -> Expr:
        """Like `let`, for an index that is known to be below `extent`."""
        target = axis(f"n{next(self._names)}", extent)
        if position.op == "const" or target.extent is ONE:
            return ZERO if target.extent is ONE else position
        self.assign(target, position)
        return target

    def local(self, initial: Expr, lanes: Expr | None = None) -> Expr:
        """A variable that `assign` may change."""
        target = variable(f"m{next(self._names)}", initial.dtype, lanes, mutable=True)
        self.assign(target, initial)
        return target

    def assign(self, target: Expr, value: Expr) -> None:
        self.body.append(Assign(target, value))

    def store(self, pointer: Expr, offset: Size, value: Expr, mask: Expr = TRUE) -> None:
        if mask is not FALSE:
            self.body.append(Store(pointer, as_index(offset), value, mask))

    def effect(self, name: str, *args: Size, returns: DType | None = None) -> Expr:
        result = None if returns is None else variable(f"v{next(self._names)}", returns, mutable=returns is POINTER)
        self.body.append(Effect(name, tuple(map(as_index, args)), result))
        return ZERO if result is None else result

    def call(self, function: Expr, *args: Size) -> Expr:
        return self.effect("call", function, *args, returns=INDEX)

    def allocate(self, size_bytes: int) -> Expr:
        """Memory on the stack."""
        return self.effect("allocate", size_bytes, returns=POINTER)

    @contextmanager
    def _nested(self) -> Iterator[Block]:
        outer, self.body = self.body, []
        yield self.body
        self.body = outer

    @contextmanager
    def loop(self, count: Size) -> Iterator[Expr]:
        counter = axis(f"n{next(self._names)}", count)
        with self._nested() as body:
            yield ZERO if counter.extent is ONE else counter
        if counter.extent is ONE:
            self.body += body
        elif counter.extent.high > 0:
            self.body.append(For(counter, body))

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        with self._nested() as body:
            yield
        if condition is TRUE:
            self.body += body
        elif condition is not FALSE:
            self.body.append(If(condition, body))

    @contextmanager
    def repeat_while(self, condition: Expr) -> Iterator[None]:
        with self._nested() as body:
            yield
        self.body.append(While(condition, body))
