"""Putting a graph's tensors and steps in order, and finding which tensors can take over another's memory."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from tilecast.ir.expr.reduction import is_scatter, operands_of
from tilecast.ir.expr.rewrite import find, postorder
from tilecast.ir.expr.scalar import all_of, in_range
from tilecast.ir.graph import Graph
from tilecast.ir.graph.steps import Assignment, End, Leave, Repeat, Step, When
from tilecast.ir.graph.tensors import Compute, Tensor, Variable, copy_of, positions_for

Event = Compute | Step


@dataclass(frozen=True)
class Timeline:
    events: list[Event]
    homes: dict[Tensor, Tensor]  # For a tensor that is written over another, the first owner of that memory.
    lent: dict[Tensor, Tensor]  # For an output, the input whose memory a caller may give it, if they have one shape.


class Action(Protocol):
    """A tensor's computation, its dispatch, or a step."""

    @property
    def operands(self) -> Sequence[Tensor]: ...

    @property
    def targets(self) -> Sequence[Any]: ...


def written_by(action: Action) -> list[Tensor]:
    return [x for x in action.targets if isinstance(x, Tensor)]


def last_reads(events: Sequence[Action]) -> dict[Tensor, int]:
    """What a loop reads, but does not make, it needs until its end."""
    born: dict[Tensor, int] = {}
    last: dict[Tensor, int] = {}
    scopes: list[tuple[int, list[Tensor]]] = []
    for position, event in enumerate(events):
        for x in event.operands:
            last[x] = position
            loops = (kept for start, kept in scopes if isinstance(events[start], Repeat) and start > born.get(x, -1))
            next(loops, []).append(x)
        for x in written_by(event):
            born[x] = position if isinstance(event, Repeat) else born.get(x, position)
        if isinstance(event, When | Repeat):
            scopes.append((position, []))
        elif isinstance(event, End):
            last |= dict.fromkeys(scopes.pop()[1], position)
    return last


def timeline_of(graph: Graph) -> Timeline:
    ending = Step(values=(*graph.outputs, *(value for _, value in graph.updates)))
    events = _with_movable_values(_in_order(graph, [*graph.steps, ending]))
    homes = _updates_in_place(events, graph)
    copies: dict[Any, Tensor] = {
        copy_of(value): state for state, value in graph.updates if homes.get(value) is not state
    }
    return Timeline([*events, *copies], homes | copies, _outputs_in_place(events, graph))


def _in_order(graph: Graph, steps: Iterable[Step]) -> list[Event]:
    """Each tensor comes just before the first step that needs it. After its branch or loop it is forgotten."""
    events: list[Event] = []
    ready: set[Tensor] = set()
    scopes: list[list[Tensor]] = [[]]

    def missing(tensors: Iterable[Tensor]) -> list[Compute]:
        return [x for x in tensors if isinstance(x, Compute) and x not in ready]

    for step in steps:
        made = postorder(missing(step.operands), lambda x: sorted(missing(x.operands), key=lambda y: y.serial))
        made = [each for x in made if not x.is_further_result for each in (x, *graph.further_results(x))]
        ready.update(made)
        scopes[-1] += [x for x in made if not x.is_constant]
        events += [*made, step]
        if isinstance(step, When | Repeat):
            scopes.append([])
        elif isinstance(step, End):
            ready.difference_update(scopes.pop())
    return events


def _expendable(events: Sequence[Event]) -> dict[Tensor, int]:
    """Where the memory of each tensor that is the program's own may be given away."""
    times_made = Counter(event for event in events if isinstance(event, Compute) and not event.is_constant)
    own = ((x, position) for x, position in last_reads(events).items() if x.is_row_major)
    return {x: at for x, at in own if isinstance(x, Variable) or (isinstance(x, Compute) and times_made[x] == 1)}


def _with_movable_values(events: Sequence[Event]) -> list[Event]:
    """An assignment hands over its values' memory, so those that are needed again are copied first."""
    expendable = _expendable(events)
    result: list[Event] = []
    for position, event in enumerate(events):
        if isinstance(event, Assignment) and not isinstance(event, Leave):
            values = list(event.values)
            for n, value in enumerate(values):
                if isinstance(value, Tensor) and (expendable.get(value) != position or value in values[:n]):
                    values[n] = copy_of(value)
                    result.append(values[n])
            event = replace(event, values=tuple(values))
        result.append(event)
    return result


def _start_of(tensor: Event) -> Tensor | None:
    """The tensor that a scatter starts from, perhaps padded at its ends, if it reads that in no other way."""
    if not isinstance(tensor, Compute) or not is_scatter(tensor.body) or tensor.is_constant:
        return None
    position, start, update = operands_of(tensor.body)
    if start.op != "element" or start.tensor.rank != tensor.rank:
        return None
    at = positions_for(tensor.shape)
    inside = all_of(
        in_range(i, extent) for i, extent in zip(at, start.tensor.shape, strict=True) if i in start.mask.free
    )
    is_read = any(read.tensor is start.tensor for part in (position, update) for read in find(part, "element"))
    return None if is_read or start.tensor.element(at, inside) is not start else start.tensor


def _overwritten_by(tensor: Event) -> Tensor | None:
    start = _start_of(tensor)
    return start if isinstance(tensor, Compute) and start is not None and start.shape == tensor.shape else None


def _outputs_in_place(events: Sequence[Event], graph: Graph) -> dict[Tensor, Tensor]:
    last = last_reads(events)
    lent: dict[Tensor, Tensor] = {}
    for position, event in enumerate(events):
        start = _start_of(event)
        if not isinstance(event, Compute) or start is None or start not in graph.inputs:
            continue
        if event in graph.outputs and last[start] == position and events.count(event) == 1:
            lent[event] = start
    return lent


def _updates_in_place(events: Sequence[Event], graph: Graph) -> dict[Tensor, Tensor]:
    last = last_reads(events)
    expendable = _expendable(events)
    expendable |= {state: last[state] for state, _ in graph.updates if state in last}
    homes: dict[Tensor, Tensor] = {}
    for position, event in enumerate(events):
        base = _overwritten_by(event)
        if base is None or event not in expendable or expendable.get(base) != position or event in graph.outputs:
            continue
        home = homes.get(base, base)
        if all(state is home for state, value in graph.updates if value is event):
            homes[event] = home
    return homes
