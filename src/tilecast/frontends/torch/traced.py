"""Graphs of ATen operations as `torch.compile` hands them over: flat, functional, and with sizes as arguments."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from tilecast import ops
from tilecast.frontends.program import Boundary, Program, Translation
from tilecast.frontends.torch.guards import Sizes
from tilecast.frontends.torch.operators import element_type
from tilecast.frontends.torch.strided import Memory
from tilecast.frontends.torch.walk import run_graph
from tilecast.frontends.torch.weights import constant
from tilecast.ir.expr import Expr, size
from tilecast.ir.graph.recording import recording
from tilecast.ir.graph.tensors import Input, Tensor
from tilecast.ops.random import generator
from tilecast.support.dtypes import U64

RANDOM_KEY = "random key"


def formula_of(number: int | torch.SymInt) -> Any:
    """An int, or a SymPy expression."""
    formula = number if isinstance(number, int) else number.node.expr
    return formula if getattr(formula, "free_symbols", None) else int(formula)


def import_traced(
    module: GraphModule,
    tensors: Sequence[Node],
    numbers: Sequence[Node],
    frozen: Mapping[Node, torch.Tensor],
    results: Mapping[Node, Sequence[int]],
) -> Program:
    """A program from `tensors` to `results`, each of which has its axes in the order given.

    Before them come `numbers`, which are sizes. If the graph draws random numbers, a last
    input has the generator's key and counter.
    """
    sizes: dict[str, Expr] = {}

    def extent(number: int | torch.SymInt) -> Expr | int:
        formula = formula_of(number)
        return formula if isinstance(formula, int) else sizes.setdefault(str(formula), size(str(formula)))

    def as_input(name: str, shape: Sequence[Any], dtype: torch.dtype) -> Tensor:
        return boundary.input(name, list(map(extent, shape)), element_type(dtype))

    boundary = Boundary()
    with recording() as recorded:
        for node in numbers:
            boundary.size(node.name, extent(node.meta["val"]))
        key = recorded.states[generator()] = Input(RANDOM_KEY, [3], U64)
        inputs = {node: as_input(node.name, node.meta["val"].shape, node.meta["val"].dtype) for node in tensors}
        values: dict[Node, Any] = {node: constant(tensor) for node, tensor in frozen.items()} | inputs
        for node in module.graph.find_nodes(op="placeholder"):
            if isinstance(node.meta.get("val"), int | torch.SymInt):
                values[node] = extent(node.meta["val"])
        translation = Translation(recorded)
        memory = Memory(Sizes(sizes), values, tensors)
        run_graph(module, memory, translation)
        translation.finish()
        if recorded.states.pop(generator()) is not key:
            boundary.inputs.append(key)
        outputs: list[Tensor] = [ops.transpose(values[node], order) for node, order in results.items()]
        leaves = [{"tensor": position} for position in range(len(outputs))]
        return boundary.program(
            outputs,
            [node.name for node in results],
            result={"tuple": leaves},
            layouts=memory.assumed_layouts(len(numbers)),
        )
