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

from tilecast.ir.expr import FALSE, ONE, TRUE, ZERO, Expr, Size, as_index, axis, index, intern, lane, lane_of, variable
from tilecast.ir.expr.scalar import all_of, conjuncts
from tilecast.ir.kernel.effects import Allocate, Call, Effect
from tilecast.support.dtypes import POINTER, U32, DType

# Points at zeros, so that a masked read can be an ordinary read from somewhere else.
ZEROS = intern("symbol", POINTER, (), "zeros")
ZEROS_BYTES = 8192

SHARED = variable("shared", POINTER, mutable=True)  # The memory that the threads of a GPU's block share.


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

    @property
    def operands(self) -> tuple[Expr, Expr, Expr, Expr]:
        return self.pointer, self.offset, self.value, self.mask


@dataclass(frozen=True)
class For:
    axis: Expr
    count: Expr  # Its extent, which `lower` may spell otherwise.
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
class Perform:
    effect: Effect
    results: tuple[Expr, ...] = ()


Statement = Assign | Store | For | While | If | Perform
Block = list[Statement]


@dataclass(frozen=True)
class Function:
    """Returns an index: 0, unless a `Return` says otherwise."""

    name: str
    parameters: tuple[Expr, ...]
    body: Block


@dataclass(frozen=True)
class GpuFunction(Function):
    """What each thread of a GPU kernel runs."""

    threads: int  # Of a block.
    shared_bytes: int
    cluster: int  # How many neighbouring blocks run together, and reach each other's shared memory.
    resident: int  # How many blocks a compute unit must have registers for, or 0 to leave that open.
    accumulators: int  # The registers of a thread that only matrix instructions write in its main loop.
    index: DType  # What indices are computed in.
    constants: frozenset[Expr]  # The pointers to memory that no kernel writes.
    tensor_maps: frozenset[Expr]  # The parameters that describe tensors to TMA.


def symbol(name: str) -> Expr:
    """The address of a function that the linker supplies."""
    return intern("symbol", POINTER, (), name)


def shuffle(a: Expr, b: Expr, pattern: Sequence[int]) -> Expr:
    """Lane i takes element `pattern[i]` of `a` followed by `b`."""
    if not width_of(a, b) and a is b:
        return a
    return intern("shuffle", a.dtype, (a, b), tuple(pattern))


def width_of(*expressions: Expr) -> int:
    """The number of lanes, or 0 for scalars."""
    lanes = lane_of(*expressions)
    return 0 if lanes is None else int(lanes.extent.value)


def split_mask(mask: Expr) -> tuple[Expr, Expr]:
    """Its tests that hold for all lanes or none, and those that differ from lane to lane."""
    tests = conjuncts(mask)
    return all_of(test for test in tests if not width_of(test)), all_of(filter(width_of, tests))


def lane_stride(position: Expr) -> int | None:
    """How far an index moves from one lane to the next, or None unless that is a constant."""
    if (lanes := lane_of(position)) is None:
        return 0
    terms = index.terms(position)
    is_uneven = any(lanes in atom.free for monomial in terms if monomial != (lanes,) for atom in monomial)
    return None if is_uneven else terms.get((lanes,), 0)


def lanes_for(width: int) -> Expr:
    """The positions in a vector of this width. That of 1 is a scalar."""
    return lane(width) if width > 1 else ZERO


def rearranged(parts: Sequence[Expr], pattern: Sequence[int] | None = None) -> Expr:
    """Lane i takes element `pattern[i]` of `parts` laid end to end. By default it takes element i."""
    whole = range(sum(max(width_of(part), 1) for part in parts))
    pattern = tuple(whole if pattern is None else pattern)
    if len(parts) == 1 and pattern == tuple(whole):
        return parts[0]
    return intern("rearrange", parts[0].dtype, (*parts, lanes_for(len(pattern))), pattern)


def elements(vector: Expr) -> list[Expr]:
    return [rearranged([vector], [n]) for n in range(max(width_of(vector), 1))]


def words(vector: Expr) -> Expr:
    """The same bits in 32-bit lanes."""
    return intern("words", U32, (vector, lanes_for(max(width_of(vector), 1) * vector.dtype.bytes // 4)))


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

    def emit(self, effect: Effect) -> Expr:
        """Returns its result, or 0 if it has none."""
        if effect.result is None:
            self.update([], effect)
            return ZERO
        dtype, width = effect.result
        result = variable(f"v{next(self._names)}", dtype, lane(width) if width > 1 else None, dtype is POINTER)
        self.update([result], effect)
        return result

    def update(self, targets: Sequence[Expr], effect: Effect) -> None:
        """An effect whose results go to variables that exist."""
        self.body.append(Perform(effect, tuple(targets)))

    def call(self, function: Expr, *args: Size) -> Expr:
        return self.emit(Call(function, args))

    def allocate(self, size_bytes: int) -> Expr:
        return self.emit(Allocate(size_bytes))

    @contextmanager
    def _nested(self) -> Iterator[Block]:
        outer = self.body
        self.body = []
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
            self.body.append(For(counter, counter.extent, body))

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
