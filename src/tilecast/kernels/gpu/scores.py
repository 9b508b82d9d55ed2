"""Taking an attention score apart: the conditions under which it is -inf, and a scale that exp2 can absorb."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tilecast.ir.expr import ONE, TRUE, Expr, index
from tilecast.ir.expr.rewrite import substitute
from tilecast.ir.expr.scalar import all_of
from tilecast.kernels.attention import DOT
from tilecast.support.dtypes import INDEX


@dataclass(frozen=True)
class Score:
    hidden: tuple[Expr, ...]  # If any of them holds, the key has no weight.
    value: Expr
    scale: float  # The score is the value times this, which is positive.

    @classmethod
    def of(cls, score: Expr) -> "Score":
        hidden: list[Expr] = []
        while (peeled := _without_mask(score)) is not None:
            hidden += _alternatives(peeled[0])
            score = peeled[1]
        match score:
            case Expr("mul", (a, b)) if DOT in (a, b) and 0 < ((factor := b if a is DOT else a).value or 0) < math.inf:
                return cls(tuple(hidden), DOT, factor.value)
            case Expr("div", (a, b)) if a is DOT and 0 < (b.value or 0) < math.inf:
                return cls(tuple(hidden), DOT, 1 / b.value)
        return cls(tuple(hidden), score, 1)

    def visible_keys(self, queries: Expr, keys: Expr, last_query: Expr) -> Iterator[Expr]:
        """Bounds on the keys that the queries up to `last_query` can see."""
        for condition in filter(lambda c: _is_affine(c, [queries, keys]), self.hidden):
            difference = condition.args[0]
            slope = index.stride(difference, queries)
            if index.stride(-difference, keys) is ONE and slope is not None and slope.low >= 0:
                yield substitute(difference + keys + 1, {queries: last_query})

    def hides_any(self, spans: Mapping[Expr, Sequence[Expr]]) -> Expr:
        """Whether some score may be hidden in a block, whose axes each have a first and a last position."""
        if not all(_is_affine(condition, list(spans)) for condition in self.hidden):
            return TRUE
        corners = [dict(zip(spans, corner, strict=True)) for corner in itertools.product(*spans.values())]
        return ~all_of(~substitute(condition, corner) for condition in self.hidden for corner in corners)


def _without_mask(score: Expr) -> tuple[Expr, Expr] | None:
    match score:
        case Expr("select", (condition, a, b)) if DOT not in condition.free and -math.inf in (a.value, b.value):
            return (condition, b) if a.value == -math.inf else (~condition, a)
    return None


def _alternatives(condition: Expr) -> list[Expr]:
    match condition:
        case Expr("or", parts):
            return [each for part in parts for each in _alternatives(part)]
        case Expr("not", (Expr("and", parts),)):
            return [each for part in parts for each in _alternatives(~part)]
    return [condition]


def _is_affine(condition: Expr, axes: Sequence[Expr]) -> bool:
    if (
        condition.op != "lt"
        or condition.reads_memory
        or condition.args[1].value != 0
        or condition.args[0].dtype is not INDEX
    ):
        return False
    strides = [index.stride(condition.args[0], a) for a in axes]
    return all(stride is not None and stride.op == "const" for stride in strides)
