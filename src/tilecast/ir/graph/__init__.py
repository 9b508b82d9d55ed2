"""The graph IR: `tensors` between inputs and outputs, and `steps` beside them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from types import MappingProxyType
from typing import Any

from tilecast.ir.expr import Expr
from tilecast.ir.expr.rewrite import find, postorder, substitute
from tilecast.ir.graph.steps import Requirement, Step
from tilecast.ir.graph.tensors import Compute, Input, Location, State, Tensor

_NONE: Mapping[Any, Any] = MappingProxyType({})


@dataclass(frozen=True)
class Graph:
    inputs: tuple[Input, ...]
    outputs: tuple[Tensor, ...]
    steps: tuple[Step, ...] = ()
    updates: tuple[tuple[State, Tensor], ...] = ()  # What each state holds after the call.
    declined: tuple[tuple[Location, str], ...] = ()  # Why a pass left an operation out of a faster form.
    has_check_result: bool = False  # Whether the first output is the runtime's own; see `passes.check_result`.

    @cached_property
    def roots(self) -> tuple[Tensor, ...]:
        """The tensors that are read from outside the graph, in the order in which they are needed."""
        return (*(x for step in self.steps for x in step.operands), *self.outputs, *(x for _, x in self.updates))

    @property
    def is_straight(self) -> bool:
        """Whether the inputs' shapes alone decide what is launched."""
        return all(isinstance(step, Requirement) for step in self.steps)

    @cached_property
    def tensors(self) -> list[Tensor]:
        """Every live tensor, each after its operands."""
        return postorder(self.roots, lambda tensor: _in_order_of_making(tensor.operands))

    @cached_property
    def users(self) -> dict[Tensor, list[Tensor | None]]:
        """Who reads each tensor. None stands for the outside."""
        users: dict[Tensor, list[Tensor | None]] = {tensor: [] for tensor in self.tensors}
        for tensor in self.tensors:
            for operand in tensor.operands:
                users[operand].append(tensor)
        for root in self.roots:
            users[root].append(None)
        return users

    @cached_property
    def first_step(self) -> dict[Tensor, int]:
        """The number of the step that needs each tensor first. What only the end needs has the last number."""
        numbers: dict[Tensor, int] = {}
        for number, roots in enumerate([*(step.operands for step in self.steps), self.roots]):
            for tensor in postorder(roots, lambda x: () if x in numbers else x.operands):
                numbers.setdefault(tensor, number)
        return numbers

    def declining(self, reasons: Iterable[tuple[Tensor, str]]) -> Graph:
        """With notes on why these tensors are left out of a faster form."""
        return replace(self, declined=(*self.declined, *((at, why) for x, why in reasons for at in x.locations[:1])))

    def further_results(self, owner: Tensor) -> list[Compute]:
        """What else the dispatch of a tensor stores."""
        return [x for x in self.users.get(owner, ()) if isinstance(x, Compute) and x.is_further_result]

    def rewrite(self, rule: Callable[[Compute, Expr], Tensor], replacements: Mapping[Tensor, Tensor] = _NONE) -> Graph:
        """Replace each `Compute` by `rule(tensor, body)`, where `body` already reads its operands' replacements.

        Before that, `replacements` take the places of their keys. They read the tensors of this graph, or each other.
        """

        def sources(tensor: Tensor) -> list[Tensor]:
            return [replacements[tensor]] if tensor in replacements else _in_order_of_making(tensor.operands)

        new: dict[Tensor, Tensor] = {}
        for tensor in postorder(self.roots, sources) if replacements else self.tensors:
            if tensor in replacements:
                new[tensor] = new.get(replacements[tensor], replacements[tensor])
            elif isinstance(tensor, Compute):
                result = rule(tensor, _redirected(tensor.body, tensor.reads, new))
                if result is not tensor:
                    new[tensor] = result
        return self._reading(new)

    def _reading(self, new: Mapping[Tensor, Tensor]) -> Graph:
        """With the new tensors in place of the old ones, wherever the outside reads them."""

        def current(value: Any) -> Any:
            return _redirected(value, find(value, "element"), new) if isinstance(value, Expr) else new.get(value, value)

        steps = (step.map(current) for step in self.steps)
        updates = ((x, current(y)) for x, y in self.updates)
        return replace(self, outputs=tuple(map(current, self.outputs)), steps=tuple(steps), updates=tuple(updates))


def _in_order_of_making(tensors: Iterable[Tensor]) -> list[Tensor]:
    return sorted(tensors, key=lambda tensor: tensor.serial)


def _redirected(expression: Expr, reads: Sequence[Expr], new: Mapping[Tensor, Tensor]) -> Expr:
    changed: dict[Expr, Expr] = {}
    for read in reads:  # Inner reads come first, since they may be the indices of later ones.
        if read.tensor in new:
            *indices, mask = (substitute(arg, changed) if arg.reads_memory else arg for arg in read.args)
            changed[read] = new[read.tensor].element(indices, mask)
    return substitute(expression, changed)
