"""Branches, loops, and sizes that come from data. These record steps; see `ir.graph.steps`."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from tilecast.errors import InputError, UnsupportedError
from tilecast.ir.expr import FALSE, TRUE, ZERO, Expr, Size
from tilecast.ir.expr.printing import show_shape
from tilecast.ir.expr.rewrite import postorder
from tilecast.ir.expr.scalar import maximum, select
from tilecast.ir.graph.recording import current_recording, literally
from tilecast.ir.graph.steps import Assignment, End, Leave, Repeat, Requirement, Step, When
from tilecast.ir.graph.tensors import Complex, Compute, State, Tensor, Variable, next_serial, planes, positions_for
from tilecast.ops.core import elementwise, evaluated, full, read_size
from tilecast.ops.indexing import overwrite
from tilecast.ops.views import narrow, pad, reshape, unsqueeze
from tilecast.support.dtypes import BOOL, INDEX

Body = Callable[..., Sequence[Tensor]]
Value = Tensor | Expr  # What a loop carries. An expression is an index, which the host program keeps itself.
FIRST_CAPACITY = 64  # Rows that a loop makes room for when it cannot know how many it will give.


class RanksDiffer(UnsupportedError):
    """A rank hangs on `condition`. Where `truth` knows that condition, the same operation succeeds."""

    def __init__(self, message: str, condition: Expr, usually: Expr) -> None:
        super().__init__(message)
        self.condition = condition
        self.usually = usually  # The condition or its opposite, whichever keeps more dimensions.


class RankChanges(UnsupportedError):
    """A turn of a loop gives a value of another rank than it took."""


def truth(condition: Tensor | Expr) -> Expr:
    """A constant, if a requirement or an enclosing branch has settled it."""
    holds = condition if isinstance(condition, Expr) else evaluated(reshape(condition, [])[()]).to(BOOL)
    known = current_recording().known
    if holds in known:
        return TRUE
    return FALSE if ~holds in known else holds


@contextmanager
def _scope() -> Iterator[list[Step]]:
    """Record steps aside. What they establish is forgotten afterwards, as is what they do to the states."""
    current = current_recording()
    outer = current.steps, current.known, current.numbers, current.states
    current.steps = []
    current.known = current.known.new_child()
    current.numbers = itertools.count()
    current.states = dict(current.states)
    try:
        yield current.steps
    finally:
        current.steps, current.known, current.numbers, current.states = outer


def _held(states: Iterable[State], by: Mapping[State, Tensor]) -> list[Tensor]:
    return [by.get(state, state) for state in states]


def _changed(before: Mapping[State, Tensor], *later: Mapping[State, Tensor]) -> list[State]:
    return list(dict.fromkeys(x for after in later for x, value in after.items() if before.get(x, x) is not value))


def _keep_states(states: Sequence[State], values: Sequence[Any]) -> list[Any]:
    """States travel at the end of a branch's or a loop's values. Returns the others."""
    count = len(values) - len(states)
    current_recording().states.update(zip(states, values[count:], strict=True))
    return list(values[:count])


def _captured(steps: Sequence[Step], first_serial: int) -> tuple[Tensor, ...]:
    reached = postorder((x for step in steps for x in step.operands), lambda x: x.operands * (x.serial > first_serial))
    return tuple(
        x for x in reached if x.serial < first_serial and isinstance(x, Compute) and not (x.is_constant or x.is_view)
    )


def _variable_like(x: Tensor, varies: Sequence[bool]) -> Tensor:
    shape = [current_recording().new_size() if own else extent for extent, own in zip(x.shape, varies, strict=True)]
    parts = [Variable(shape, part.dtype) for part in planes([x])]
    return Complex(*parts) if x.dtype.is_complex else parts[0]


def _pairs(
    targets: Sequence[Value], values: Sequence[Value], varying: Sequence[Sequence[bool]]
) -> dict[str, tuple[Value, ...]]:
    """The fields of an assignment, in which the sizes that vary go along with their tensors."""
    pairs: list[tuple[Value, Value]] = []
    for target, value, varies in zip(targets, values, varying, strict=True):
        if isinstance(target, Expr) or isinstance(value, Expr):
            pairs.append((target, value))
        else:
            pairs += zip(planes([target]), planes([value]), strict=True)
            pairs += [(target.shape[n], value.shape[n]) for n, own in enumerate(varies) if own]
    return {"targets": tuple(pair[0] for pair in pairs), "values": tuple(pair[1] for pair in pairs)}


def _differences(first: Sequence[Value], second: Sequence[Value], role: str) -> list[list[bool]]:
    """For each pair, the dimensions that may differ."""
    if len(first) != len(second):
        raise InputError(f"{role} must be equally many, but they are {len(first)} and {len(second)}")
    for a, b in zip(first, second, strict=True):
        if a.dtype is not b.dtype:
            raise InputError(f"{role} must be of one type, but they are {a.dtype} and {b.dtype}")
        if isinstance(a, Tensor) and isinstance(b, Tensor) and a.rank != b.rank:
            raise RankChanges(
                f"{role} must have one rank, but their shapes are {show_shape(a.shape)} and {show_shape(b.shape)}"
            )
    shapes = ((getattr(x, "shape", ()) for x in pair) for pair in zip(first, second, strict=True))
    return [[m is not n for m, n in zip(*pair, strict=True)] for pair in shapes]


def opaque(x: Tensor, hidden: Sequence[bool]) -> Tensor:
    """The same tensor, of which the compiler knows neither the values nor the `hidden` dimensions."""
    result = _variable_like(x, hidden)
    current_recording().steps.append(Assignment(TRUE, **_pairs([result], [x], [hidden])))
    return result


def branch(condition: Tensor | Expr, if_true: Body, if_false: Body) -> list[Tensor]:
    """A branch that is invalid for these shapes is no fault until it is taken."""
    holds = truth(condition)
    current = current_recording()
    first_serial = next_serial()
    if holds.op == "const":
        return list(if_true() if holds.value else if_false())
    if current.inlines:
        return [
            elementwise(lambda a, b: select(holds, a, b), *pair) for pair in zip(if_true(), if_false(), strict=True)
        ]
    current.consulted.append(holds)
    sides: list[list[Step]] = []
    valid: list[tuple[list[Step], Sequence[Tensor], dict[State, Tensor]]] = []
    for body, premise in (if_true, holds), (if_false, ~holds):
        with _scope() as steps:
            sides.append(steps)
            current.known[premise] = TRUE
            try:
                valid.append((steps, body(), current.states))
            except InputError as error:
                if premise is not holds and not valid:
                    raise
                steps[:] = [Requirement(FALSE, message=literally(str(error)))]
    changed = _changed(current.states, *(states for _, _, states in valid))
    given = [[*values, *_held(changed, states)] for _, values, states in valid]
    _require_equal_ranks(given[0], given[-1], holds)
    own = {target for steps in sides for step in steps for target in step.targets}  # Not known outside the branch.
    varying = [
        [differs or not own.isdisjoint(extent.free) for differs, extent in zip(row, x.shape, strict=True)]
        for row, x in zip(_differences(given[0], given[-1], "the results of the branches"), given[0], strict=True)
    ]
    results = list(map(_variable_like, given[0], varying))
    choice = read_size(holds.to(INDEX))
    for (steps, _, _), values in zip(valid, given, strict=True):
        steps.append(Assignment(TRUE, **_pairs(results, values, varying)))
    captured = _captured([*sides[0], *sides[1]], first_serial)
    current.steps += [When(choice.ne(0), captured), *sides[0], End(), When(choice.eq(0)), *sides[1], End()]
    return _keep_states(changed, results)


def _require_equal_ranks(if_true: Sequence[Tensor], if_false: Sequence[Tensor], holds: Expr) -> None:
    for a, b in zip(if_true, if_false, strict=False):
        if a.rank != b.rank:
            shapes = f"{show_shape(a.shape)} and {show_shape(b.shape)}"
            message = f"the results of the branches must have one rank, but their shapes are {shapes}"
            raise RanksDiffer(message, holds, holds if a.rank > b.rank else ~holds)


def loop(
    initial: Sequence[Value], goes_on: Callable[..., Tensor | Expr], body: Callable[..., Sequence[Value]]
) -> list[Any]:
    """While `goes_on(*values)`, the values become `body(*values)`. Their shapes may change from turn to turn.

    The body is traced again whenever it shows a further dimension to vary, or a further state to change.
    """
    current = current_recording()
    first_serial = next_serial()
    if current.inlines:
        raise UnsupportedError("a loop cannot be part of a formula for single elements")
    first = list(initial)
    varying = _differences(initial, initial, "")
    states: list[State] = []

    def variables() -> list[Value]:
        pairs = zip(first, varying, strict=True)
        return [current.new_size() if isinstance(x, Expr) else _variable_like(x, varies) for x, varies in pairs]

    while True:
        results = variables()
        with _scope() as steps:
            carried = variables()
            own = _keep_states(states, carried)
            before = dict(current.states)
            stops = ~truth(goes_on(*own))
            current.consulted.append(stops)
            if _changed(before, current.states):
                raise UnsupportedError("the condition of a loop cannot change the module's state")
            steps.append(Leave(stops, **_pairs(results, carried, varying)))
            following = [*body(*own), *_held(states, current.states)]
            further = [state for state in _changed(before, current.states) if state not in states]
        changed = _differences(carried, following, "the values that a loop takes and gives")
        if any(unchanged := list(map(_is_passed_on, own, following))):
            return _loop_around(initial, unchanged, goes_on, body)
        widened = [list(map(max, *rows)) for rows in zip(varying, changed, strict=True)]
        if widened == varying and not further:
            break
        states = states + further
        first = first + _held(further, current.states)
        varying = widened + [[False] * state.rank for state in further]
    steps.append(Assignment(TRUE, **_pairs(carried, following, varying)))
    start = Assignment(TRUE, **_pairs(carried, first, varying))
    current.steps += [start, Repeat(TRUE, _captured(steps, first_serial), start.targets), *steps, End()]
    return _keep_states(states, results)


def _is_passed_on(taken: Value, given: Value) -> bool:
    if isinstance(taken, Expr) or isinstance(given, Expr):
        return False
    return taken.shape == given.shape and taken[positions_for(taken.shape)] is given[positions_for(taken.shape)]


def _loop_around(
    initial: Sequence[Value],
    unchanged: Sequence[bool],
    goes_on: Callable[..., Tensor | Expr],
    body: Callable[..., Sequence[Value]],
) -> list[Value]:
    """A loop that reads the unchanged values from outside. TensorFlow's carry their weights, which would hide them."""

    def changing(values: Sequence[Value]) -> list[Value]:
        return [x for x, stays in zip(values, unchanged, strict=True) if not stays]

    def whole(values: Sequence[Value]) -> list[Value]:
        rest = iter(values)
        return [x if stays else next(rest) for x, stays in zip(initial, unchanged, strict=True)]

    return whole(loop(changing(initial), lambda *x: goes_on(*whole(x)), lambda *x: changing(body(*whole(x)))))


def scan(
    count: Size | None,
    initial: Sequence[Tensor],
    body: Body,
    goes_on: Callable[..., Tensor] | None = None,
    backwards: bool = False,
) -> list[Tensor]:
    """Run `body(step, *state)`, which gives the next state and then any rows. Returns the state and the stacked rows.

    It ends after `count` steps, or as soon as `goes_on(*state)` fails.
    """
    length = None if count is None else maximum(count, 0)
    kept = len(initial)
    with _scope() as trial:
        own = current_recording().new_size()
        rows = body(own, *initial)[kept:]
    inner = {own, *(target for step in trial for target in step.targets)}
    shapes = [[extent if inner.isdisjoint(extent.free) else ZERO for extent in row.shape] for row in rows]
    are_known = all(row.shape == tuple(shape) for row, shape in zip(rows, shapes, strict=True))
    grows = length is None or length is ZERO or goes_on is not None or not are_known
    empty = [
        full([0 if grows or length is None else length, *shape], 0, row.dtype)
        for row, shape in zip(rows, shapes, strict=True)
    ]

    def continues(step: Expr, *values: Tensor) -> Expr:
        has_turns = TRUE if length is None else step < length
        if goes_on is None:
            return has_turns
        if length is not None and length.value is None:  # It may be any i64, which a GPU's kernel takes for a size.
            has_turns = read_size(has_turns.to(INDEX)).ne(0)
        return has_turns & truth(goes_on(*values[:kept]))

    def turn(step: Expr, *values: Tensor) -> list[Value]:
        if length is None:
            time = step
        elif backwards:
            time = maximum(length - 1 - step, 0)
        else:
            time = step
        results = body(time, *values[:kept])
        stacks = list(values[kept:])
        if stacks and grows:
            enlarged = partial(map, _enlarged, stacks, results[kept:])
            stacks = branch(step >= stacks[0].shape[0], lambda: list(enlarged()), lambda: values[kept:])
        filled = (
            overwrite(stack, unsqueeze(row, 0), [time, *[ZERO] * row.rank], is_whole=True)
            for stack, row in zip(stacks, results[kept:], strict=True)
        )
        return [step + 1, *results[:kept], *filled]

    steps, *final = loop([ZERO, *initial, *empty], continues, turn)
    return [*final[:kept], *(narrow(x, 0, 0, steps) if grows else x for x in final[kept:])]


def _enlarged(stack: Tensor, row: Tensor) -> Tensor:
    """Doubling keeps the copying linear. Only the first row shows what shape they have."""
    widths = [maximum(want - have, 0) for have, want in zip(stack.shape[1:], row.shape, strict=True)]
    return pad(stack, [(0, more) for more in (maximum(stack.shape[0], FIRST_CAPACITY), *widths)])
