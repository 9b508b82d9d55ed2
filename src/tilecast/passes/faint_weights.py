"""Making zeros of the weights that training has decayed to next to nothing.

An Intel CPU takes over a hundred cycles to multiply with a subnormal number, or to make one. Some published models have
them in a quarter of a layer's weights.
"""

from tilecast.ir.expr import Expr
from tilecast.ir.expr.patterns import is_contraction
from tilecast.ir.expr.rewrite import substitute
from tilecast.ir.expr.scalar import select
from tilecast.ir.graph import Graph
from tilecast.ir.graph.tensors import Compute, Constant, Tensor, stored_formula
from tilecast.passes.operands import Operands
from tilecast.support.dtypes import F32

FAINT = 2.0**-126  # The least normal number.
ORDINARY = 2.0**-30  # A tensor with no weight this large is meant to be small, and stays as it is.
SAMPLES = 509  # Enough to find faint weights that are many enough to matter, without reading the others from disk.


def drop_faint_weights(graph: Graph) -> Graph:
    def rule(tensor: Compute, body: Expr) -> Tensor:
        read = next((Operands.of(x).weight for x in tensor.reductions if is_contraction(x)), None)
        if read is None or not _has_faint_weights(source := read.tensor):
            return tensor.with_body(body)
        cleaned = stored_formula(source.shape, lambda *i: select(abs(source[i]) < FAINT, 0, source[i]))
        return tensor.with_body(substitute(body, {read: cleaned.element(read.indices, read.mask)}))

    return graph.rewrite(rule)


def _has_faint_weights(tensor: Tensor) -> bool:
    if not isinstance(tensor, Constant) or tensor.names or tensor.dtype is not F32:
        return False
    sizes = abs(tensor.sample(SAMPLES))
    return bool(((sizes > 0) & (sizes < FAINT)).any() and (sizes > ORDINARY).any())
