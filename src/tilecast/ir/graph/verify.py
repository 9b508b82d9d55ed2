"""Checking a graph's types and scopes."""

from tilecast.errors import InternalError
from tilecast.ir.graph import Graph
from tilecast.ir.graph.tensors import Compute
from tilecast.support.dtypes import BOOL, INDEX


def _fault_of(tensor: Compute) -> str | None:
    if strays := [
        str(variable) for variable in tensor.body.free if variable.op != "size" and variable not in tensor.axes
    ]:
        return f"reads {min(strays)}, which is not one of its axes"
    if sorted(tensor.layout) != list(range(tensor.rank)):
        return f"has the layout {tensor.layout}, but rank {tensor.rank}"
    for read in tensor.reads:
        if [arg.dtype for arg in read.args] != [INDEX] * read.tensor.rank + [BOOL]:
            return "reads a tensor without a value of the type index for each dimension, and a mask"
        if read.dtype is not read.tensor.dtype:
            return f"reads a tensor of {read.tensor.dtype} as {read.dtype}"
    return None


def verify_graph(graph: Graph, stage: str) -> None:
    for tensor in graph.tensors:
        if isinstance(tensor, Compute) and (fault := _fault_of(tensor)):
            sources = ", ".join(repr(location.node) for location in tensor.locations) or "a pass"
            raise InternalError(f"the graph is malformed after {stage}: the tensor from {sources} {fault}")
