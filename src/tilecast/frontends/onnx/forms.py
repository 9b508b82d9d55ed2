"""Taking any value through a branch or a loop, which know only tensors.

All the values that meet at one place must come apart into like tensors, which their *form* describes. A list that
grows in a loop starts as `Listed(())`, and after one turn is `Listed((x,))`, so its form is that of a stack. Forms are
learnt by trying: when a value does not fit, its form is widened and the whole is translated again.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from tilecast import ops
from tilecast.errors import InputError, UnsupportedError
from tilecast.frontends.onnx.values import Listed, Map, Maybe, Strings, Value, ZippedMaps, optional
from tilecast.ir.expr import Expr, Size, is_data_dependent
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops import stacks
from tilecast.ops.stacks import Stack
from tilecast.support.dtypes import DType

Body = Callable[..., Sequence[Value]]
Form = Any  # A value that stands for its like, with a `_StackForm` for any stack in it. None is not yet known.


@dataclass(frozen=True)
class _StackForm:
    dtype: DType
    shape: tuple[Expr | None, ...]  # None where it is ragged.


def _lasting(shape: Sequence[Expr | None]) -> tuple[Expr | None, ...]:
    """A size that is read from data may be another in the next turn, or unknown outside a branch."""
    return tuple(None if extent is None or is_data_dependent(extent) else extent for extent in shape)


def _shapes(sequence: Listed | Stack | _StackForm) -> list[tuple[Expr | None, ...]]:
    if isinstance(sequence, Listed):
        return [_lasting(x.shape) for x in sequence.items]
    return [_lasting(sequence.common_shape if isinstance(sequence, Stack) else sequence.shape)]


def _widened(form: Form, value: Value | None) -> Form:
    """The least form that suits both."""
    match form, value:
        case _, None:
            return form
        case Maybe(), _:
            return replace(form, value=_widened(form.value, optional(value).value))
        case _, Maybe():
            return replace(value, value=_widened(form, value.value))
        case None | Strings(), Strings(codes):
            return Strings(_widened(form and form.codes, codes))
        case Listed(), Listed(items) if [x.rank for x in form.items] == [x.rank for x in items]:
            return form
        case (None, Stack()) | (Listed() | _StackForm(), Listed() | Stack()):
            return _stack_form([value] if form is None else [form, value])
        case None, _:
            return value
        case (Tensor(), Tensor()) | (Map(), Map()):
            return form
        case ZippedMaps(), ZippedMaps(keys) if form.keys == keys:
            return form
    raise InputError("the values that meet after a branch or in a loop must be of one kind")


def _stack_form(sequences: Sequence[Any]) -> _StackForm:
    shapes = [shape for sequence in sequences for shape in _shapes(sequence)]
    stacks.require_one_rank(map(len, shapes))
    common = (extents[0] if len(set(extents)) == 1 else None for extents in zip(*shapes, strict=True))
    return _StackForm(sequences[0].dtype, tuple(common))


def _blank(form: Form) -> Value:
    """What travels in the place of an absent value."""
    match form:
        case _StackForm(dtype):
            return Listed((), dtype)
        case Listed(items, dtype):
            return Listed(tuple(map(_zeros, items)), dtype)
        case Tensor():
            return _zeros(form)
        case Strings(codes):
            return Strings(_blank(codes))  # type: ignore[arg-type]
    raise UnsupportedError("an optional map is not implemented")


def _zeros(like: Tensor) -> Tensor:
    return ops.full([0 if extent is None else extent for extent in _lasting(like.shape)], 0, like.dtype)


def _parts(value: Any, form: Form) -> list[Tensor]:
    match form:
        case None:
            return []
        case Maybe(_, inner):
            value = optional(value)
            return [value.is_present, *_parts(value.value or (inner and _blank(inner)), inner)]
        case Strings(codes):
            return _parts(value.codes, codes)
        case Listed():
            return list(value.items)
        case _StackForm(dtype, shape):
            if isinstance(value, Listed):
                value = stacks.of(value.items) if value.items else stacks.empty(shape, dtype)
            return list(value.ragged([extent is None for extent in shape]).tensors)
        case Map(keys, values):
            return [*_parts(value.keys, keys), *_parts(value.values, values)]
        case ZippedMaps():
            return [value.rows]
    return [value]


def _whole(form: Form, parts: Iterator[Tensor]) -> Any:
    match form:
        case None:
            return None
        case Maybe(_, inner):
            return Maybe(next(parts), _whole(inner, parts))
        case Strings(codes):
            return Strings(_whole(codes, parts))
        case Listed(items, dtype):
            return Listed(tuple(islice(parts, len(items))), dtype)
        case _StackForm(_, shape):
            return Stack(next(parts), next(parts), tuple(next(parts) if extent is None else None for extent in shape))
        case Map(keys, values):
            return Map(_whole(keys, parts), _whole(values, parts))
        case ZippedMaps(keys):
            return ZippedMaps(keys, next(parts))
    return next(parts)


class _Widened(Exception):
    """What has been translated with the narrower forms is void."""


class _Passage:
    """The forms of the values at one place."""

    def __init__(self, role: str) -> None:
        self._role = role
        self._forms: list[Form] | None = None

    def apart(self, values: Sequence[Value]) -> list[Tensor]:
        before = self._forms
        if before is not None and len(before) != len(values):
            raise InputError(f"{self._role} must be equally many, but they are {len(before)} and {len(values)}")
        self._forms = list(map(_widened, before or [None] * len(values), values))
        if before not in (None, self._forms):
            raise _Widened
        return [part for value, form in zip(values, self._forms, strict=True) for part in _parts(value, form)]

    def together(self, parts: Iterator[Tensor]) -> list[Any]:
        return [_whole(form, parts) for form in self._forms or ()]


def branch(condition: Tensor | Expr, if_true: Body, if_false: Body) -> list[Value]:
    """As `ops.branch`."""
    holds = ops.truth(condition)
    if holds.op == "const":
        return list(if_true() if holds.value else if_false())
    results = _Passage("the results of the branches")
    while True:
        with suppress(_Widened):
            parts = ops.branch(holds, lambda: results.apart(if_true()), lambda: results.apart(if_false()))
            return results.together(iter(parts))


def scan(
    count: Size | None, initial: Sequence[Value], body: Body, goes_on: Callable[..., Tensor] | None = None
) -> list[Any]:
    """As `ops.scan`, but `goes_on` takes the state's tensors."""
    state = _Passage("the values that a loop takes and gives")
    rows = _Passage("the rows that a loop gives")

    def turn(step: Expr, *parts: Tensor) -> list[Tensor]:
        results = body(step, *state.together(iter(parts)))
        scanned = results[len(initial) :]
        if not all(isinstance(x.codes if isinstance(x, Strings) else x, Tensor) for x in scanned):
            raise InputError("only tensors can be stacked by a loop")
        return [*state.apart(results[: len(initial)]), *rows.apart(scanned)]

    while True:
        with suppress(_Widened):
            parts = iter(ops.scan(count, state.apart(initial), turn, goes_on))
            return [*state.together(parts), *rows.together(parts)]
