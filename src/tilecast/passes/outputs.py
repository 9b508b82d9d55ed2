"""Giving each output a dispatch of its own to write it."""

from dataclasses import replace

from tilecast.ir.expr import is_data_dependent
from tilecast.ir.graph import Graph
from tilecast.ir.graph.steps import Collective
from tilecast.ir.graph.tensors import Compute, Tensor, Variable, copy_of, positions_for


def own_outputs(graph: Graph) -> Graph:
    """Results are row-major and belong to the caller, so an input, a constant or a repeated output is copied."""
    outputs: list[Tensor] = []
    for tensor in map(_without_plain_copy, graph.outputs):
        # The runtime copies out whatever has a size from data, so such a variable needs no copy before that.
        is_own = isinstance(tensor, Compute) or (isinstance(tensor, Variable) and is_data_dependent(*tensor.shape))
        if not is_own or tensor.is_constant or tensor in outputs or not tensor.is_row_major:
            tensor = copy_of(tensor)
        outputs.append(tensor)
    # A state may be overwritten before another is updated from it.
    updates = tuple((state, value if isinstance(value, Compute) else copy_of(value)) for state, value in graph.updates)
    steps = (
        replace(s, values=tuple(x if x.is_row_major else copy_of(x) for x in s.values))
        if isinstance(s, Collective)
        else s
        for s in graph.steps
    )
    return replace(graph, outputs=tuple(outputs), steps=tuple(steps), updates=updates)


def _without_plain_copy(tensor: Tensor) -> Tensor:
    """A scan cannot be fused into a view of all of it, but can write the result itself."""
    if not isinstance(tensor, Compute) or tensor.body.op != "element":
        return tensor
    source = tensor.body.tensor
    is_scan = isinstance(source, Compute) and source.body.op == "scan" and source.shape == tensor.shape
    return source if is_scan and tensor.body is source[positions_for(tensor.shape)] else tensor
