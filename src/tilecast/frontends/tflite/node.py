"""An operator as its converter sees it.

A converter takes the operator's inputs by position, with None for an absent one, and those of its options that it has
parameters for, by their names in the schema. A parameter `node` is given the `Node`. The importer applies the fused
activation, unless the converter takes it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from flatbuffers import flexbuffers

from tilecast import ops
from tilecast.errors import InputError, UnsupportedError
from tilecast.frontends.program import Converter, parameters_of
from tilecast.frontends.tflite.flatbuffer import Declaration, Operator, Subgraph
from tilecast.frontends.tflite.grid import BlockGrid, Grid, grid_of
from tilecast.frontends.tflite.tensors import element_type
from tilecast.frontends.tflite.variables import Variables
from tilecast.ir.expr import Expr
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops import formulas as f
from tilecast.support.dtypes import DType

# By `ActivationFunctionType`: none, RELU, RELU_N1_TO_1 and RELU6.
RANGES = [(-math.inf, math.inf), (0, math.inf), (-1, 1), (0, 6)]
_TANH = 4


class Evaluator(Protocol):
    variables: Variables

    def subgraph(self, number: int) -> Subgraph: ...

    def call(self, number: int, *inputs: Any) -> list[Any]: ...


@dataclass(frozen=True)
class Node:
    operator: Operator
    tensors: Sequence[Declaration]  # Those of its subgraph.
    evaluator: Evaluator

    def dtype(self, output: int = 0) -> DType:
        return element_type(self.operator.outputs[output])

    def grid(self, position: int) -> Grid | BlockGrid | None:
        """That of an input, if it is quantised."""
        inputs = self.operator.inputs
        return grid_of(inputs[position] if position < len(inputs) else None, self.tensors)

    def plain_grid(self, declared: Declaration | None) -> Grid:
        grid = grid_of(declared, self.tensors)
        if not isinstance(grid, Grid):
            raise InputError(f"tensor '{declared and declared.name}' needs a scale and a zero point")
        return grid

    def input_grid(self, position: int = 0) -> Grid:
        return self.plain_grid(self.operator.inputs[position])

    def output_grid(self, position: int = 0) -> Grid:
        return self.plain_grid(self.operator.outputs[position])

    def is_quantized(self, output: int = 0) -> bool:
        return grid_of(self.operator.outputs[output], self.tensors) is not None

    def real(self, position: int, x: Any) -> Any:
        """An input in floats, if it is quantised."""
        return grid.real(x) if (grid := self.grid(position)) else x

    def run(self, converter: Converter, inputs: Sequence[Any], options: dict[str, Any] | None = None) -> list[Any]:
        """The results of a converter. Its options are by default the operator's."""
        given: dict[str, Any] = (self.operator.options if options is None else options) | {"node": self}
        made = converter(*inputs, **{name: value for name, value in given.items() if name in parameters_of(converter)})
        results = list(made) if isinstance(made, list | tuple) else [made]
        if "fused_activation_function" not in parameters_of(converter) and given.get("fused_activation_function"):
            return [ops.elementwise(activation(given["fused_activation_function"]), *results)]
        return results


def activation(kind: int) -> f.Formula:
    if kind == _TANH:
        return f.tanh
    low, high = activation_range(kind)
    return lambda x: f.clamp(x, max(low, x.dtype.limits[0]), min(high, x.dtype.limits[1]))


def activation_range(kind: int) -> tuple[float, float]:
    if not 0 <= kind < len(RANGES):
        raise UnsupportedError(f"the fused activation {kind} is not implemented")
    return RANGES[kind]


def flexible(converter: Converter) -> Converter:
    """For a custom operator that has its options in a FlexBuffer."""
    return lambda *inputs, node: node.run(converter, inputs, flexbuffers.Loads(node.operator.custom_options))


def single(x: Tensor) -> Expr:
    return ops.reshape(x, [])[()]


def mapping(formula: f.Formula) -> Converter:
    return lambda *inputs: ops.elementwise(formula, *inputs)
