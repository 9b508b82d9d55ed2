"""Cutting an axis into the pieces in which a formula is simpler.

A concatenation asks each of its parts for every element, and a padded tensor tests every position. But such a test
compares an axis with a size, so on either side of that size its answer is known.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from tilecast.ir.expr import FALSE, TRUE, ZERO, Expr, index
from tilecast.ir.expr.rewrite import estimate, find, substitute, walk
from tilecast.ir.expr.scalar import conjuncts
from tilecast.support.dtypes import INDEX
from tilecast.tiles.totals import Span

# All pieces together may have this many times the nodes of the whole, and some more.
MOST_GROWTH = 3
SPARE_NODES = 300


@dataclass(frozen=True)
class Piece:
    starts: tuple[Expr, ...]  # It begins at the greatest,
    stops: tuple[Expr, ...]  # and ends before the least.
    answers: tuple[dict[Expr, Expr], ...] = ()  # Each may uncover the tests that the next one settles.

    @classmethod
    def whole(cls, axis: Expr) -> "Piece":
        return cls((ZERO,), (axis.extent,))

    @property
    def start(self) -> Expr:
        return reduce(index.maximum, self.starts)

    @property
    def stop(self) -> Expr:
        return reduce(index.minimum, self.stops)

    def simplified(self, formula: Expr) -> Expr:
        return reduce(substitute, self.answers, formula)

    def part_of(self, span: Span, at: Mapping[Expr, Expr] | None = None) -> Span:
        """`at` binds the fixed axes. The span must lie within the axis."""
        start = reduce(index.maximum, (substitute(x, at or {}) for x in self.starts[1:]), span.start)
        stop = reduce(index.minimum, (substitute(x, at or {}) for x in self.stops[1:]), span.start + span.length)
        return Span(start, index.maximum(stop - start, ZERO)) if len(self.starts + self.stops) > 2 else span

    def holds(self, first: Expr, last: Expr) -> Expr:
        return (first >= self.start) & (last < self.stop)


@dataclass(frozen=True)
class _Test:
    node: Expr
    cut: Expr
    before: Expr  # What the node is before the cut.
    after: Expr


def pieces_of(formulas: Sequence[Expr], axis: Expr, in_addresses: bool, fixed: Collection[Expr] = ()) -> list[Piece]:
    """They cover the axis in order, and some may turn out empty. Cuts may depend on the `fixed` axes.

    Tests that only choose an address count `in_addresses`. They are cheap unless lanes run along the axis.
    """
    budget = MOST_GROWTH * len(walk(*formulas)) + SPARE_NODES
    pieces = []
    for piece, own in _cut(Piece.whole(axis), formulas, axis, in_addresses, fixed):
        pieces.append(piece)
        budget -= len(walk(*own))
        if budget < 0:
            return [Piece.whole(axis)]
    return pieces


def _cut(
    piece: Piece, formulas: Sequence[Expr], axis: Expr, in_addresses: bool, fixed: Collection[Expr]
) -> Iterator[tuple[Piece, Sequence[Expr]]]:
    while True:
        tests = list(_tests(formulas, axis, in_addresses, fixed))
        answers = {t.node: t.before for t in tests if any(index.is_nonnegative(t.cut - x) for x in piece.stops)}
        answers |= {t.node: t.after for t in tests if any(index.is_nonnegative(x - t.cut) for x in piece.starts)}
        if not answers:
            break
        piece = replace(piece, answers=(*piece.answers, answers))
        formulas = [substitute(formula, answers) for formula in formulas]
    typical = range(estimate(piece.start) + 1, estimate(piece.stop))
    cuts = sorted({t.cut for t in tests if estimate(t.cut) in typical or not index.is_size(t.cut)}, key=_in_order)
    if not cuts:
        yield piece, formulas
        return
    cut = cuts[len(cuts) // 2]
    for half in (replace(piece, stops=(*piece.stops, cut)), replace(piece, starts=(*piece.starts, cut))):
        yield from _cut(half, formulas, axis, in_addresses, fixed)


def _in_order(cut: Expr) -> tuple[int, int]:
    return estimate(cut), cut.order


def _tests(formulas: Sequence[Expr], axis: Expr, in_addresses: bool, fixed: Collection[Expr]) -> Iterator[_Test]:
    nodes = [node for node in walk(*formulas) if axis in node.free]
    if not in_addresses:
        choices = (node for node in nodes if node.op in ("select", "load") and node.dtype is not INDEX)
        nodes = walk(*(node.mask if node.op == "load" else node.args[0] for node in choices))
    for node in nodes:
        if node.op not in ("lt", "min", "max") or node.args[0].dtype is not INDEX:
            continue
        a, b = node.args
        if_less, otherwise = {"lt": (TRUE, FALSE), "min": (a, b), "max": (b, a)}[node.op]
        if (crossing := _crossing(a if b is ZERO else a - b, axis)) is None:
            continue
        cut, rises = crossing
        if not cut.reads_memory and all(v.op == "size" or v in fixed for v in cut.free):
            yield _Test(node, cut, if_less, otherwise) if rises else _Test(node, cut, otherwise, if_less)


@index.remembered
def _crossing(position: Expr, axis: Expr) -> tuple[Expr, bool] | None:
    """Where along the axis an index changes its sign, and whether it is negative before that."""
    moving = [monomial for monomial in index.terms(position) if any(axis in atom.free for atom in monomial)]
    if len(moving) != 1 or len(moving[0]) != 1:
        return None
    (atom,) = moving[0]
    slope = index.terms(position)[moving[0]]
    rest = position - slope * atom
    cut = index.ceildiv(-rest, slope) if slope > 0 else rest // -slope + 1
    if atom is axis:
        return cut, slope > 0
    if atom.op != "floordiv" or atom.args[1].op != "const":
        return None
    inner = _crossing(atom.args[0] - cut * atom.args[1], axis)
    return None if inner is None else (inner[0], inner[1] == (slope > 0))


def interior_of(formulas: Sequence[Expr], axis: Expr, taps: Collection[Expr]) -> Piece | None:
    """Where along the axis windows meet no padding. None if they never do."""
    piece = Piece.whole(axis)
    answers = {}
    for test in dict.fromkeys(part for x in formulas for read in find(x, "load") for part in conjuncts(read.mask)):
        crossing = _crossing(test.args[0], axis) if test.op == "lt" and test.args[0].dtype is INDEX else None
        if crossing is None or test.reads_memory or not all(v.op == "size" or v in taps for v in crossing[0].free):
            continue
        cut, rises = crossing
        if (bound := index.extreme(cut, -1 if rises else 1)) is not None:
            answers[test] = TRUE
            piece = (
                replace(piece, stops=(*piece.stops, bound)) if rises else replace(piece, starts=(*piece.starts, bound))
            )
    return replace(piece, answers=(answers,)) if answers else None
