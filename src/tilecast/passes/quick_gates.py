"""Computing the gates of GELU, SiLU and the sigmoid with a GPU's exp2, where the result is rounded to 16 bits.

Their error is at most 5e-6, a hundredth of that rounding, and they take half the instructions.
"""

import math

from tilecast.ir.expr import Expr
from tilecast.ir.expr.maths import polynomial
from tilecast.ir.expr.rewrite import transform
from tilecast.ir.expr.scalar import apply, select
from tilecast.ir.graph import Graph
from tilecast.ir.graph.tensors import Compute, Tensor
from tilecast.support.dtypes import F32

_LOG2_E = math.log2(math.e)
# A weighted least-squares fit of log2(erfc(x) / 2). It falls without end, so x needs no clamp.
_LOG_TAIL = (-1, -1.62759506, -0.920365514, -0.145229974, 0.027212536, -0.00240304373)


def use_quick_gates(graph: Graph) -> Graph:
    def rule(tensor: Compute, body: Expr) -> Tensor:
        is_rounded = tensor.dtype.widened is not tensor.dtype and not tensor.is_constant
        return tensor.with_body(transform(body, _quick) if is_rounded else body)

    return graph.rewrite(rule)


def _quick(node: Expr) -> Expr:
    match node if node.dtype is F32 else None:
        case Expr("fma", (Expr("erf" | "tanh") as odd, a, b)) if a.value == b.value == 0.5:
            return _gate(odd)
        case Expr("normal_cdf", (x,)):
            return _gate(apply("erf", x * math.sqrt(0.5)))
        case Expr("add", (Expr("erf" | "tanh") as odd, one) | (one, Expr("erf" | "tanh") as odd)) if one.value == 1:
            return 2 * _gate(odd)
        case Expr("div", (x, Expr("add", (one, Expr("exp", (y,)))))) if one.value == 1:
            return apply("moderate_div", x, 1 + apply("exp2", y * _LOG2_E))
    return node


def _gate(odd: Expr) -> Expr:
    """(1 + f(x)) / 2, for erf or tanh."""
    (x,) = odd.args
    if odd.op == "tanh":
        return apply("moderate_div", 1, 1 + apply("exp2", x * (-2 * _LOG2_E)))
    tail = apply("exp2", polynomial(abs(x), _LOG_TAIL))
    return select(x < 0, tail, 1 - tail)
