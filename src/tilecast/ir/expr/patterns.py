"""Recognising contractions and attention from how an expression indexes, whatever op it came from."""

from collections.abc import Collection
from dataclasses import dataclass

from tilecast.ir.expr import Expr, axis, index, intern
from tilecast.ir.expr.reduction import SOFTMAX_REDUCERS, axes_of, operands_of, reducer_of
from tilecast.ir.expr.rewrite import estimate, find
from tilecast.support.dtypes import DType

MOST_TERMS_ALONG_ROWS = 160  # Of a convolution on a CPU. Past this, copying or transposing its data pays.
FEWEST_QUERIES = 4  # For lanes that run across them.


def without_casts(value: Expr) -> Expr:
    while value.op == "cast":
        value = value.args[0]
    return value


def decoded(formula: Expr, stored_as: DType) -> Expr:
    """A weight that a few instructions make of what is stored. It counts as a read."""
    return intern("decoded", formula.dtype, (formula,), stored_as)


def stored_type(factor: Expr) -> DType:
    """That of a read, or of the codes behind a decoded weight."""
    read = without_casts(factor)
    dtype: DType = read.attr if read.op == "decoded" else read.dtype
    return dtype


def only_where(condition: Expr, value: Expr) -> Expr:
    """`value`, as the body of a tensor that is read only where `condition` holds. A kernel may skip the rest."""
    return intern("only_where", value.dtype, (condition, value))


def is_read(value: Expr) -> bool:
    """Whether it is a value from memory, converted at most once."""
    return (value.args[0] if value.op == "cast" else value).op in ("element", "load", "decoded")


def lookups_in(read: Expr) -> list[Expr]:
    """The parts of a read's position that come from memory."""
    positions = read.indices if read.op == "element" else [read.offset]
    atoms = (atom for x in positions if x.reads_memory for monomial in index.terms(x) for atom in monomial)
    return list(dict.fromkeys(atom for atom in atoms if atom.reads_memory))


def axes_in(value: Expr) -> frozenset[Expr]:
    return frozenset(variable for variable in value.free if variable.op == "axis")


def factors(reduction: Expr) -> tuple[Expr, Expr] | None:
    """The two operands, if `reduction` sums products of things read from memory."""
    if reduction.op != "reduce" or reducer_of(reduction) != "sum":
        return None
    match operands_of(reduction):
        case (Expr("mul", (a, b)),) if is_read(a) and is_read(b):
            return a, b
    return None


def is_contraction(reduction: Expr) -> bool:
    """Whether it is a sum of products that reuses an operand: some result axis appears in only one of them."""
    pair = factors(reduction)
    return pair is not None and bool((axes_in(pair[0]) ^ axes_in(pair[1])) - set(axes_of(reduction)))


def is_attention(reduction: Expr) -> bool:
    return reduction.op == "reduce" and reducer_of(reduction) in SOFTMAX_REDUCERS


def anchor_of(value: Expr) -> Expr | None:
    """The contraction or attention in a dispatch's value. The rest of the value is its epilogue."""
    reductions = find(value, "reduce")
    if reductions and is_attention(reductions[-1]):
        return reductions[-1]
    is_anchor = len(reductions) == 1 and is_contraction(reductions[0]) and axes_in(value) <= reductions[0].free
    return reductions[0] if is_anchor else None


@dataclass(frozen=True)
class Roles:
    """The result's axes, by which of a contraction's operands they index. One that chooses from a table is batch."""

    batch: tuple[Expr, ...]
    left: tuple[Expr, ...]
    right: tuple[Expr, ...]

    @classmethod
    def of(cls, axes: Collection[Expr], left: Expr, right: Expr) -> "Roles":
        reads = (read for side in (left, right) for op in ("element", "load") for read in find(side, op))
        choosers = {a for read in reads for lookup in lookups_in(read) for a in lookup.free}
        own = [
            tuple(a for a in axes if a in one.free and a not in other.free and a not in choosers)
            for one, other in ((left, right), (right, left))
        ]
        return cls(tuple(a for a in axes if a not in own[0] and a not in own[1]), *own)


@dataclass(frozen=True)
class AttentionParts:
    score: Expr
    dot: Expr  # The reduction within the score, of query * key.
    query: Expr
    key: Expr
    value: Expr
    keys: Expr  # The axis of the softmax.
    queries: tuple[Expr, ...]  # Result axes along which keys and values stay the same.
    depth: tuple[Expr, ...]  # Result axes along which the scores stay the same.

    @classmethod
    def of(cls, axes: Collection[Expr], attention: Expr) -> "AttentionParts | None":
        score, value = operands_of(attention)
        (keys,) = axes_of(attention)
        dots = find(score, "reduce")
        pair = factors(dots[0]) if len(dots) == 1 else None
        if pair is None or (keys in pair[0].free) == (keys in pair[1].free):
            return None
        query, key = pair if keys in pair[1].free else pair[::-1]
        queries = tuple(a for a in axes if a in query.free and a not in key.free and a not in value.free)
        depth = tuple(a for a in axes if a in value.free and a not in score.free)
        return cls(score, dots[0], query, key, value, keys, queries, depth) if depth else None

    def queries_and_batch(self, axes: Collection[Expr]) -> tuple[Expr, list[Expr]]:
        """The axis that kernels cut into blocks of queries, and the result axes that are neither it nor depth."""
        longest = max(self.queries, key=lambda a: estimate(a.extent), default=axis("query", 1))
        return longest, [a for a in axes if a is not longest and a not in self.depth]
