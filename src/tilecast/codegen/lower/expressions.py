"""The expressions that a machine lacks, in terms of simpler ones."""

import math

from tilecast.codegen.lower.legal import Legal
from tilecast.ir.expr import Expr, const, lane_of, maths, narrow_floats
from tilecast.ir.expr.rewrite import substitute
from tilecast.ir.expr.scalar import apply, load, select
from tilecast.ir.kernel import lane_stride, rearranged, width_of
from tilecast.support.dtypes import BOOL, F32


def expanded(node: Expr, legal: Legal) -> Expr | None:
    """None if it is legal as it is."""
    match node.op:
        case "exp_of_nonpositive" if legal.has_exp2 and node.dtype is F32:
            return apply("exp2", node.args[0] * math.log2(math.e))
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
    return None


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
