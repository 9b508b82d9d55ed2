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
from tilecast.ir.expr.results import Output, without_further_results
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

    def ending_in(self, last: Expr) -> "Reduction":
        """With this axis innermost."""
        return replace(self, axes=(*(a for a in self.axes if a is not last), last))


@dataclass(frozen=True)
class Rows:
    outer: list[Expr]
    inner: list[Expr]
    reductions: list[Reduction]
    value: Expr  # In terms of the reductions' results.
    further: list[Output]  # Likewise.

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
        outer = [a for a in nest.axes if a not in inner]
        return cls(outer, inner, reductions, *without_further_results(substitute(value, results)))

    @property
    def per_row(self) -> list[Output]:
        """The further results that have one element for each outer point, where the first has more."""
        return [output for output in self.further if self.inner and output.offset.free.isdisjoint(self.inner)]

    @property
    def per_point(self) -> list[Output]:
        return [output for output in self.further if output not in self.per_row]

    @property
    def formulas(self) -> list[Expr]:
        """All that a kernel evaluates."""
        reductions = (part for r in self.reductions for part in (r.term, *extents(r.axes)))
        return [self.value, *reductions, *(part for output in self.further for part in (output.offset, output.value))]

    @property
    def taps(self) -> set[Expr]:
        """The axes of all its reductions."""
        return {a for reduction in self.reductions for a in reduction.axes}

    @property
    def is_scan(self) -> bool:
        return self.value.op == "scan"

    @property
    def is_map(self) -> bool:
        return not self.reductions and not self.is_scan

    @property
    def row_cost(self) -> Expr:
        """Roughly the operations at one outer point, with its loads and stores."""
        stores = index.product(extents(self.inner)) * (cost(self.value) + 4 + 4 * len(self.per_point))
        return sum((r.extent * (cost(r.term) + 2) for r in self.reductions), stores)

    def map(self, change: Callable[[Expr], Expr]) -> "Rows":
        reductions = [replace(r, term=change(r.term)) for r in self.reductions]
        return replace(
            self, value=change(self.value), reductions=reductions, further=[x.map(change) for x in self.further]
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
