"""Giving each output a dispatch of its own to write it."""

from dataclasses import replace

from tilecast.ir.graph import Compute, Graph, Tensor, positions_for, stored


def own_outputs(graph: Graph) -> Graph:
    """Results are row-major and belong to the caller, so an input, a constant or a repeated output is copied."""
    outputs: list[Tensor] = []
    for tensor in graph.outputs:
        is_row_major = tensor.layout == tuple(range(tensor.rank))
        if not isinstance(tensor, Compute) or tensor.is_constant or tensor in outputs or not is_row_major:
            tensor = stored(tensor.shape, tensor[positions_for(tensor.shape)], tensor.locations)
            tensor.is_constant = False
        outputs.append(tensor)
    return replace(graph, outputs=tuple(outputs))
