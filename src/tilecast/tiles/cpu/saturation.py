"""Exact sums with an instruction that adds pairs of products in 16 bits that saturate.

The weights tell which steps could overflow; see `products`. Those go last, and the two terms of each pair one after the
other. Integer sums may take any order, and a list of the steps spares the loops a branch.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tilecast.ir.expr import ZERO, Expr
from tilecast.ir.expr.scalar import load
from tilecast.ir.kernel import Builder
from tilecast.support.dtypes import I32, INDEX

WHOLE = (0xFFFFFFFF,)
HALVES = 0x00FF00FF, 0xFF00FF00


@dataclass(frozen=True)
class StepOrder:
    """For each tap, the number of safe steps and then all steps, the safe ones first."""

    table: Expr
    depth: Expr

    def _row(self, tap: Expr) -> Expr:
        return tap * (self.depth + 1)

    def fill(self, code: Builder, tap: Expr, may_saturate: Callable[[Expr], Expr]) -> None:
        safe = code.local(ZERO)
        with code.loop(self.depth) as k:
            for place in safe, self.depth - 1 - (k - safe):  # The wrong one of the two is overwritten later.
                code.store(self.table, self._row(tap) + 1 + place, k.to(I32))
            code.assign(safe, safe + (~may_saturate(k)).to(I32).to(INDEX))
        code.store(self.table, self._row(tap), safe.to(I32))

    def steps(self, code: Builder, tap: Expr) -> Iterator[tuple[Expr, Expr, tuple[int, ...]]]:
        """In loops that this opens: the turn, its step, and a mask of the weights for each time that it is taken."""
        safe = code.let(load(self.table, self._row(tap), I32).to(INDEX))
        for first, count, masks in (ZERO, safe, WHOLE), (safe, self.depth - safe, HALVES):
            with code.loop(count) as n:
                yield first + n, code.let(load(self.table, self._row(tap) + 1 + first + n, I32).to(INDEX)), masks
