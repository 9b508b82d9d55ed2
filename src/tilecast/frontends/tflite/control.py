"""TFLite's branches, loops, calls and variables. Converters are called as described in `node`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tilecast import ops
from tilecast.frontends.program import Converters
from tilecast.frontends.tflite.node import Node, single
from tilecast.frontends.tflite.variables import Handle
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops.structured import loop_over, switch

CONVERTERS = Converters(
    READ_VARIABLE=lambda handle, *, node: node.evaluator.variables.read(handle, node.operator.outputs[0]),
    STABLEHLO_COMPOSITE=lambda *inputs, decomposition_subgraph_index, node: node.evaluator.call(
        decomposition_subgraph_index, *inputs
    ),
)


@CONVERTERS.of("IF")
def _if(
    condition: Tensor, *inputs: Any, then_subgraph_index: int, else_subgraph_index: int, node: Node
) -> list[Tensor]:
    sides = (partial(node.evaluator.call, number, *inputs) for number in (then_subgraph_index, else_subgraph_index))
    return ops.branch(condition, *sides)


@CONVERTERS.of("STABLEHLO_CASE")
def _case(chosen: Tensor, *inputs: Any, branches: Sequence[int], node: Node) -> list[Tensor]:
    *cases, last = (partial(node.evaluator.call, number, *inputs) for number in branches)
    return switch(single(chosen), list(enumerate(cases)), last)


@CONVERTERS.of("WHILE", "STABLEHLO_WHILE")
def _while(*initial: Any, cond_subgraph_index: int, body_subgraph_index: int, node: Node) -> list[Any]:
    body = node.evaluator.subgraph(body_subgraph_index)
    varying = [n for n, (old, new) in enumerate(zip(body.inputs, body.outputs, strict=True)) if old is not new]
    return loop_over(
        initial,
        varying,
        lambda *values: node.evaluator.call(cond_subgraph_index, *values)[0],
        partial(node.evaluator.call, body_subgraph_index),
    )


@CONVERTERS.of("VAR_HANDLE")
def _handle(*, container: str, shared_name: str) -> Handle:
    return Handle(f"{container}/{shared_name}" if container else shared_name)


@CONVERTERS.of("ASSIGN_VARIABLE")
def _assign(handle: Handle, value: Tensor, *, node: Node) -> list[Tensor]:
    node.evaluator.variables.write(handle, value)
    return []


@CONVERTERS.of("CALL_ONCE")
def _initialize(*, init_subgraph_index: int, node: Node) -> list[Tensor]:
    with node.evaluator.variables.initializing():
        return node.evaluator.call(init_subgraph_index)
