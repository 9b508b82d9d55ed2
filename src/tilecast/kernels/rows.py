"""Seeing a loop nest as rows, each with its reductions and then its results.

The axes that the reductions depend on are *outer*, and run in parallel. At each outer point the reductions run
one after another, and then a loop over the remaining, *inner* axes stores the results. For a softmax over
[rows, n], that is: for each row, the maximum, the sum, and n stores. A map has only outer axes, and a scan's
one inner axis is the one that it runs along.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tilecast.ir.expr import Expr, index, variable
from tilecast.ir.expr.patterns import axes_in
from tilecast.ir.expr.reduction import axes_of, operands_of, reducer_of, reduces
from tilecast.ir.expr.rewrite import cost, find, substitute, transform
from tilecast.ir.expr.scalar import apply
from tilecast.ir.nest import LoopNest, extents


@dataclass(frozen=True)
class Reduction:
    reducer: str
    axes: tuple[Expr, ...]
    term: Expr  # In terms of earlier reductions' results.
    result: Expr

    @property
    def extent(self) -> Expr:
        return index.product(extents(self.axes))


@dataclass(frozen=True)
class Rows:
    outer: list[Expr]
    inner: list[Expr]
    reductions: list[Reduction]
    value: Expr  # In terms of the reductions' results.

    @classmethod
    def of(cls, nest: LoopNest) -> "Rows":
        value = transform(nest.value, _with_cheaper_softmax)
        found = find(value, "reduce")
        results: dict[Expr, Expr] = {}
        reductions = []
        for n, node in enumerate(found):
            term = substitute(operands_of(node)[0], results)
            results[node] = variable(f"total{n}", node.dtype)
            reductions.append(Reduction(reducer_of(node), axes_of(node), term, results[node]))
        if value.op == "scan":
            inner = [value.args[1]]
        else:
            inner = [a for a in nest.axes if found and not any(a in node.free for node in found)]
        return cls([a for a in nest.axes if a not in inner], inner, reductions, substitute(value, results))

    @property
    def is_scan(self) -> bool:
        return self.value.op == "scan"

    @property
    def is_map(self) -> bool:
        return not self.reductions and not self.is_scan

    @property
    def row_cost(self) -> Expr:
        """Roughly the operations at one outer point, with its loads and stores."""
        stores = index.product(extents(self.inner)) * (cost(self.value) + 4)
        return sum((r.extent * (cost(r.term) + 2) for r in self.reductions), stores)

    def map(self, change: Callable[[Expr], Expr]) -> "Rows":
        return replace(
            self, value=change(self.value), reductions=[replace(r, term=change(r.term)) for r in self.reductions]
        )


def _with_cheaper_softmax(node: Expr) -> Expr:
    """Within a softmax, exp's argument is at most 0, and the sum is at least 1, so that its reciprocal is safe."""
    match node:
        case Expr("exp", (Expr("sub", (x, peak)),)):
            if any(reduces(peak, "max", x, along) for along in axes_in(x)):
                return apply("exp_of_nonpositive", x - peak)
        case Expr("div", (Expr("exp_of_nonpositive") as weight, total)):
            if any(reduces(total, "sum", weight, along) for along in axes_in(weight)):
                return weight * (1 / total)
    return node
