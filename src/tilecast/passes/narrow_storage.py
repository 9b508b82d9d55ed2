"""Storing a tensor in 16 bits where fusion has cut on the wide side of a conversion. No value changes."""

from tilecast.ir.expr import Expr
from tilecast.ir.expr.reduction import stands_alone
from tilecast.ir.expr.rewrite import walk
from tilecast.ir.graph import Graph
from tilecast.ir.graph.tensors import Compute, Tensor, inlined, positions_for, stored
from tilecast.support.dtypes import DType


def store_narrow(graph: Graph) -> Graph:
    uses: dict[Tensor, set[DType]] = {root: {root.dtype} for root in graph.roots}  # What its readers convert it to.
    for reader in (tensor for tensor in graph.tensors if isinstance(tensor, Compute)):
        pairs = [(node, arg) for node in walk(reader.body) for arg in node.args if arg.op == "element"]
        if reader.body.op == "element":
            pairs.append((reader.body, reader.body))
        for node, read in pairs:
            uses.setdefault(read.tensor, set()).add(node.dtype if node.op == "cast" else read.dtype)

    def rule(tensor: Compute, body: Expr) -> Tensor:
        kept = [source.dtype for source in body.args if body.op == "cast"]
        if len(uses[tensor]) == 1:
            kept += uses[tensor]
        narrow = next((dtype for dtype in kept if dtype is not dtype.widened is tensor.dtype), None)
        if narrow is None or tensor in graph.roots or stands_alone(body):
            return tensor.with_body(body)
        result = stored(tensor.shape, body.to(narrow), tensor.locations)
        return inlined(tensor.shape, result[positions_for(tensor.shape)].to(tensor.dtype))

    return graph.rewrite(rule)
