"""Checking data on a GPU, where the host cannot read it: one small dispatch tests every such requirement."""

from dataclasses import replace

from tilecast.dtypes import I64
from tilecast.ir.expr import TRUE, Expr, const
from tilecast.ir.graph import Graph, Location, Requirement, positions_for, stored
from tilecast.ir.rewrite import transform
from tilecast.ir.scalar import select


def add_verdict(graph: Graph) -> Graph:
    """A new first output holds the number of the requirement that failed, or 0, and then its message's values."""
    checked = [(n, requirement) for n, requirement in enumerate(graph.requirements, 1) if requirement.operands]
    if not checked:
        return graph
    shape = [1 + max(len(requirement.values) for _, requirement in checked)]
    (word,), value = positions_for(shape), const(0, I64)
    for number, requirement in reversed(checked):
        report = const(number, I64)
        for position, part in enumerate(requirement.values, 1):
            report = select(word.eq(position), part.to(I64), report)
        value = select(requirement.condition, value, report)
    verdict = stored(shape, transform(value, _folded), [Location("check", "of the data")])
    verdict.is_constant = False
    remaining = (Requirement(TRUE, r.message) if r.operands else r for r in graph.requirements)
    return replace(graph, outputs=(verdict, *graph.outputs), requirements=tuple(remaining), has_verdict=True)


def _folded(node: Expr) -> Expr:
    """What depends on constants alone is worked out with them."""
    result = stored([], node, ()) if node.op == "reduce" else None
    return result[()] if result is not None and result.is_constant else node
