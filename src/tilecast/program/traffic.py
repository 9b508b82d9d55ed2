"""The memory that a dispatch must move, which places it on a roofline."""

from tilecast.ir.expr import ZERO, Expr, index
from tilecast.ir.expr.patterns import axes_in
from tilecast.ir.expr.reduction import extent_of, is_scatter
from tilecast.ir.graph.tensors import Compute
from tilecast.program.dispatches import Dispatch


def bytes_moved(dispatch: Dispatch) -> Expr:
    """Each element that it reads or writes counts once. So a gather counts the rows that it takes, not its table."""
    result = dispatch.result
    if not isinstance(result, Compute) or result.body.op == "only_where":
        return ZERO
    if dispatch.kernel.nest.is_in_place and is_scatter(result.body):
        return 2 * extent_of(result.body) * result.dtype.bytes
    reached = dict.fromkeys(result.operands, ZERO)
    for read in result.reads:
        reached[read.tensor] += index.product(axis.extent for axis in axes_in(read))
    written = sum((x.size * x.dtype.bytes for x in dispatch.targets), ZERO)
    return sum((index.minimum(n, x.size) * x.dtype.bytes for x, n in reached.items()), written)
