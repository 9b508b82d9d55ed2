"""Finding the weights that a model stores in few bits, so that they are not folded into wide ones.

Whatever spelled it, such a weight is a constant that a short formula makes of 8-bit or smaller codes.
"""

from tilecast.ir.expr import TRUE, Expr
from tilecast.ir.expr.patterns import anchor_of, decoded, lookups_in
from tilecast.ir.expr.rewrite import cost, find, substitute
from tilecast.ir.graph import Graph
from tilecast.ir.graph.tensors import Compute, Tensor, stored
from tilecast.passes.integer_products import is_dequantized
from tilecast.passes.operands import FEWEST_WEIGHTS, Operands
from tilecast.support.dtypes import BOOL

DEAREST_FORMULA = 64  # Instructions.


def keep_encoded(graph: Graph) -> Graph:
    if not any(tensor.is_constant and _is_code(tensor) for tensor in graph.tensors):
        return graph
    weights = {x for reader in graph.tensors if isinstance(reader, Compute) for x in _weights_of(reader)}

    def rule(tensor: Compute, body: Expr) -> Tensor:
        formula = _in_codes(tensor, body) if tensor in weights and tensor.dtype.is_float else None
        return tensor.with_body(body) if formula is None else stored(tensor.shape, formula, tensor.locations)

    return graph.rewrite(rule)


def _is_code(tensor: Tensor) -> bool:
    return tensor.dtype.bytes == 1 and tensor.dtype is not BOOL


def _bits(tensor: Tensor) -> int:
    return int(tensor.size.value * tensor.dtype.width)


def _weights_of(reader: Compute) -> list[Tensor]:
    """The constants that it multiplies with, or looks rows up in."""
    if reader.is_constant:
        return []
    if (anchor := anchor_of(reader.body)) is None:
        return [read.tensor for read in reader.reads if read.tensor.is_constant and lookups_in(read)]
    operands = Operands.of(anchor)
    # A convolution whose data is quantised too is there for speed, which Winograd's method gives only to floats.
    is_for_speed = operands.sliding and is_dequantized(operands.data)
    return [operands.weight.tensor] if operands.has_weights and not is_for_speed else []


def _in_codes(weight: Compute, formula: Expr) -> Expr | None:
    """None unless that saves a quarter of the weight's bits."""
    if weight.reductions or weight.size.value < FEWEST_WEIGHTS:
        return None
    while steps := {read: value for read in find(formula, "element") if (value := _step(weight, read)) is not None}:
        formula = substitute(formula, steps)
        if cost(formula) > DEAREST_FORMULA:
            return None
    reads = find(formula, "element")
    codes = [read for read in reads if _is_code(read.tensor) and read.tensor.size.value >= weight.size.value]
    is_small = 4 * sum(_bits(read.tensor) for read in reads) <= 3 * _bits(weight)
    if not codes or not is_small or any(read.mask is not TRUE or lookups_in(read) for read in reads):
        return None
    return decoded(formula, codes[0].dtype)


def _step(weight: Tensor, read: Expr) -> Expr | None:
    """The formula behind a read, if that is of a step between the codes and the weight."""
    source = read.tensor
    if not isinstance(source, Compute) or source.reductions or _is_code(source) or read.mask is not TRUE:
        return None
    if source.size.value < weight.size.value:
        return None
    value = source.at(read.indices)
    return value.args[0] if value.op == "decoded" else value
