"""A nest of walks, taken apart for any kernel that runs it. See `reduction.WALKS`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilecast.ir.expr import ZERO, Expr, const
from tilecast.ir.expr.reduction import WALKS, Reducer, axes_of, operands_of, reducer_of
from tilecast.ir.expr.rewrite import substitute
from tilecast.ir.kernel import Builder
from tilecast.ir.nest import LoopNest

LONGEST_UNCHECKED = 8  # Steps. To ask whether shorter walks have ended costs more than it saves.


@dataclass(frozen=True)
class Walks:
    reducer: Reducer
    start: Expr
    step: Expr
    term: Expr
    walk: Expr  # The axis that counts the walks.
    most_steps: int
    place: Expr

    @classmethod
    def of(cls, nest: LoopNest) -> "Walks":
        start, step, term = operands_of(nest.value)
        walk, steps, place = axes_of(nest.value)
        return cls(WALKS[reducer_of(nest.value)], start, step, term, walk, steps.extent.value, place)

    def ends(self, code: Builder, at: Mapping[Expr, Expr], walks: Sequence[Expr]) -> list[Expr]:
        """Take these walks side by side, so that each one's loads wait while the others go on."""
        step = substitute(self.step, at)
        places = [code.local(substitute(self.start, {**at, self.walk: walk})) for walk in walks]

        def advance() -> None:
            for place in places:
                code.assign(place, substitute(step, {self.place: code.bounded(place, self.place.extent)}))

        if self.most_steps <= LONGEST_UNCHECKED:
            with code.loop(self.most_steps):
                advance()
        else:  # No step leads back, so the sum of the places stays only when they all do.
            before = code.local(const(-1))
            now = code.local(sum(places, ZERO))
            with code.repeat_while(before.ne(now)):
                advance()
                code.assign(before, now)
                code.assign(now, sum(places, ZERO))
        return [code.bounded(place, self.place.extent) for place in places]
