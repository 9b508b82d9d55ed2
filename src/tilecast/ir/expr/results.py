"""Several results from one dispatch.

The body of one tensor, the *owner*, says what else is stored on the way. Each further tensor only names its owner:

    %3: f32[8, 64] = also<1>(%0[i0, i1] - mean, i0, mean)
    %4: f32[8] = result<1>(%3[0, 0])
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tilecast.ir.expr import Expr, intern, variable
from tilecast.ir.expr.rewrite import transform
from tilecast.support.dtypes import POINTER, DType


def also(value: Expr, number: int, offset: Expr, other: Expr) -> Expr:
    """`value`, while `other` goes to this offset of the further result with this number."""
    return intern("also", value.dtype, (value, offset, other), number)


def further_result(owner: Expr, number: int, dtype: DType) -> Expr:
    """The body of a further result. `owner` is any read of that tensor."""
    return intern("result", dtype, (owner,), number)


def result_pointer(number: int) -> Expr:
    return variable(f"result{number or ''}", POINTER)


@dataclass(frozen=True)
class Output:
    """What a kernel stores for one result."""

    pointer: Expr
    offset: Expr
    value: Expr

    def map(self, change: Callable[[Expr], Expr]) -> "Output":
        return replace(self, value=change(self.value))


def without_further_results(value: Expr) -> tuple[Expr, list[Output]]:
    outputs = []

    def peeled(node: Expr) -> Expr:
        if node.op != "also":
            return node
        own, offset, other = node.args
        outputs.append(Output(result_pointer(node.attr), offset, other))
        return own

    return transform(value, peeled), outputs


def log_sum_exp_of(attention: Expr) -> Expr:
    """That of an attention's scores, which its kernel has at hand."""
    return intern("log_sum_exp", attention.dtype, (attention,))
