"""An attention nest, taken apart for any kernel that runs it."""

import math
from dataclasses import dataclass

from tilecast.ir.expr import Expr, axis, index, variable
from tilecast.ir.expr.patterns import AttentionParts, anchor_of
from tilecast.ir.expr.reduction import SOFTMAX_ZERO_IF_MASKED, SOFTMAX_ZERO_IF_NAN, axes_of, extent_of, reducer_of
from tilecast.ir.expr.results import Output, log_sum_exp_of, without_further_results
from tilecast.ir.expr.rewrite import substitute
from tilecast.ir.expr.scalar import apply, select
from tilecast.ir.nest import LoopNest, extents, flattened
from tilecast.support.dtypes import F32

# These stand for the product of a query and a key, for a weighted average of values, and for a row's log-sum-exp.
DOT = variable("dot", F32)
AVERAGE = variable("total", F32)
LOG_SUM_EXP = variable("log_sum_exp", F32)


@dataclass(frozen=True)
class Attention:
    batch: list[Expr]
    queries: Expr
    keys: Expr
    depth: Expr  # Of queries and keys.
    column: Expr  # Of values and results.
    query: Expr
    key: Expr
    value: Expr
    score: Expr
    reducer: str
    epilogue: Expr
    offset: Expr
    statistics: list[Output]  # Further results, with an element for each query.

    @classmethod
    def of(cls, nest: LoopNest) -> "Attention":
        attention = anchor_of(nest.value)
        parts = None if attention is None else AttentionParts.of(nest.axes, attention)
        assert attention is not None and parts is not None
        queries, batch = parts.queries_and_batch(nest.axes)
        depth = axis("depth", extent_of(parts.dot))
        column = axis("column", index.product(extents(parts.depth)))
        columns = flattened(parts.depth, column)
        folded = flattened(axes_of(parts.dot), depth) | columns
        query, key, value = (substitute(x, folded) for x in (parts.query, parts.key, parts.value))
        results = substitute(nest.value, {**columns, log_sum_exp_of(attention): LOG_SUM_EXP, attention: AVERAGE})
        epilogue, statistics = without_further_results(results)
        score = substitute(parts.score, {parts.dot: DOT})
        offset = substitute(nest.offset, columns)
        axes = batch, queries, parts.keys, depth, column
        return cls(*axes, query, key, value, score, reducer_of(attention), epilogue, offset, statistics)

    def gives_zeros(self, total: Expr) -> Expr:
        """Whether a row whose weights have this sum does, in place of NaN."""
        conditions = {SOFTMAX_ZERO_IF_NAN: ~(total > 0), SOFTMAX_ZERO_IF_MASKED: total.eq(0)}
        return conditions.get(self.reducer, self.keys.extent.eq(0))


def log_sum_exp(peak: Expr, total: Expr) -> Expr:
    """Of a row with this greatest score, whose weights have this sum when that score's is 1."""
    return select(peak.eq(math.inf), peak, peak + apply("log", total))
