"""The expressions that a machine lacks, in terms of simpler ones."""

import itertools
import math
import operator
from collections.abc import Sequence
from functools import reduce

from tilecast.codegen.lower.legal import Legal
from tilecast.ir.expr import FALSE, TRUE, Expr, const, lane, lane_of, maths, narrow_floats
from tilecast.ir.expr.rewrite import substitute
from tilecast.ir.expr.scalar import apply, load, select
from tilecast.ir.kernel import lane_stride, rearranged, shuffle, split_mask, width_of
from tilecast.ir.kernel.runs import Run, runs_of
from tilecast.support.dtypes import BOOL, F32


def expanded(node: Expr, legal: Legal) -> Expr | None:
    """None if it is legal as it is."""
    match node.op:
        case "exp_of_nonpositive" if legal.has_exp2 and node.dtype is F32:
            return apply("exp2", node.args[0] * math.log2(math.e))
        case "sin" | "cos" if legal.has_cheap_branches:
            return maths.sine(node.op, node.args[0], has_shortcuts=True)
        case op if op in maths.EXPANSIONS:
            return maths.EXPANSIONS[op](*node.args)
        case "cast":
            (source,) = node.args
            types = source.dtype, node.dtype
            conversion = None if types in legal.conversions else narrow_floats.CONVERSIONS.get(types)
            return conversion(source) if conversion else None
        case "quotient":
            return _guarded_quotient(*node.args)
        case "reduce_lanes" if not (legal.has_masked_vectors and node.dtype is BOOL and node.attr in ("max", "min")):
            return _folded_lanes(node.attr, *node.args)
        case "load" if not legal.has_masked_vectors and not is_one_access(node.offset, node.mask):
            places = ((in_lane(node.offset, n), in_lane(node.mask, n)) for n in range(width_of(node)))
            return rearranged([load(node.pointer, offset, node.dtype, mask) for offset, mask in places])
        case "load" if width_of(node.offset) and lane_stride(node.offset) != 1 and (runs := runs_of(node.offset)):
            return _from_runs(node, runs)
    return None


def _from_runs(read: Expr, runs: Sequence[Run]) -> Expr:
    """A few plain loads and shuffles, which are many times quicker than a gather."""
    width = width_of(read)
    of_all, of_each = split_mask(read.mask)
    value = const(0, read.dtype)
    for run in runs:
        is_wanted = lane(width) < run.length if of_each is TRUE else _wanted_of(run, of_each)
        vector = load(read.pointer, run.start + lane(width), read.dtype, of_all & is_wanted)
        value = shuffle(value, vector, [width + run.places[n] if n in run.places else n for n in range(width)])
    shares_elements = any(len(set(run.places.values())) < len(run.places) for run in runs)
    return select(of_each, value, 0) if shares_elements else value


def _wanted_of(run: Run, mask: Expr) -> Expr:
    """The elements that any real lane takes."""
    width = width_of(mask)
    takers = [[n for n, own in run.places.items() if own == place] for place in range(width)]
    patterns = itertools.zip_longest(*takers, fillvalue=width)
    return reduce(operator.or_, (shuffle(mask, FALSE, pattern) for pattern in patterns))


def is_one_access(offset: Expr, mask: Expr) -> bool:
    """Whether its lanes are neighbours in memory, and all or none of them are wanted."""
    return not width_of(mask) and (not width_of(offset) or lane_stride(offset) == 1)


def in_lane(value: Expr, number: int) -> Expr:
    vectors = {v: rearranged([v], [number]) for v in value.free if v.op == "variable" and v.args}
    lanes = lane_of(value)
    return value if lanes is None else substitute(value, vectors | {lanes: const(number)})


def _guarded_quotient(a: Expr, b: Expr) -> Expr:
    """The machine traps on a divisor of 0, and on the least integer divided by -1. There a product is right."""
    traps = b.eq(0) if b.dtype.kind == "unsigned" else b.eq(0) | b.eq(-1)
    return select(traps, a * b, apply("unguarded_quotient", a, select(traps, 1, b)))


def _folded_lanes(op: str, vector: Expr) -> Expr:
    while half := width_of(vector) // 2:
        low, high = (rearranged([vector], range(first, first + half)) for first in (0, half))
        vector = apply(op, low, high)
    return vector
