"""Looking at data on a GPU, where the host cannot read it.

In a straight program one small dispatch tests every requirement on data, and the host need not wait for the rest. In
any other, each value that a step needs is stored, and the host fetches it.
"""

from dataclasses import replace

from tilecast.ir.expr import TRUE, Expr, const
from tilecast.ir.expr.scalar import select
from tilecast.ir.graph import Graph
from tilecast.ir.graph.tensors import Compute, Location, Storage, Tensor, positions_for
from tilecast.passes.refused_updates import withhold_refused_updates
from tilecast.passes.simplify import with_constants_folded
from tilecast.support.dtypes import I64


def add_check_result(graph: Graph) -> Graph:
    """A new first output holds the number of the requirement that failed, or 0, and then its message's values."""
    if not graph.is_straight:
        return replace(graph, steps=tuple(step.map(_stored_for_the_host) for step in graph.steps))
    if not any(requirement.operands for requirement in graph.steps):
        return graph
    if graph.updates:
        graph = withhold_refused_updates(graph, _stored_alone)
    checked = [(n, requirement) for n, requirement in enumerate(graph.steps, 1) if requirement.operands]
    shape = [1 + max(len(requirement.values) for _, requirement in checked)]
    (word,) = positions_for(shape)
    value = const(0, I64)
    for number, requirement in reversed(checked):
        report = const(number, I64)
        for position, part in enumerate(requirement.values, 1):
            report = select(word.eq(position), part.to(I64), report)
        value = select(requirement.condition, value, report)
    remaining = tuple(replace(step, condition=TRUE, values=()) if step.operands else step for step in graph.steps)
    return replace(graph, outputs=(_for_the_host(shape, value), *graph.outputs), steps=remaining, has_check_result=True)


def _for_the_host(shape: list[int], value: Expr) -> Tensor:
    return Compute(shape, with_constants_folded(value, 0), [Location("check", "of the data")], storage=Storage.FRESH)


def _stored_for_the_host(value: Expr | Tensor) -> Expr | Tensor:
    if isinstance(value, Tensor) or not value.reads_memory:
        return value
    return _stored_alone(value)


def _stored_alone(value: Expr) -> Expr:
    return _for_the_host([], value.to(I64))[()].to(value.dtype)
