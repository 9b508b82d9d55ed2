"""The operations of StableHLO that the converters from JAX and PyTorch leave in a TFLite file.

Their options have the names of StableHLO's attributes, so the MLIR front end's converters take them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tilecast import ops
from tilecast.frontends.mlir.importer import CONVERTERS as MLIR_CONVERTERS
from tilecast.frontends.mlir.node import Formulas, on_elements
from tilecast.frontends.mlir.node import Node as MlirNode
from tilecast.frontends.mlir.syntax import Operation, Place, Type
from tilecast.frontends.program import Converters
from tilecast.frontends.tflite.node import Node
from tilecast.ir.graph.tensors import Tensor

_NAMES = "ABS ADD AND CBRT CLAMP CONCATENATE CONVERT COSINE DIVIDE DYNAMIC_SLICE DYNAMIC_UPDATE_SLICE EXPONENTIAL FLOOR"
_NAMES += " GATHER LOG LOGISTIC MAXIMUM MINIMUM MULTIPLY NEGATE OR PAD POWER REDUCE REDUCE_WINDOW REMAINDER"
_NAMES += " RSQRT SCATTER SELECT SHIFT_LEFT SUBTRACT TANH"
_THREEFRY = 2  # Of `RngAlgorithm`.


@dataclass(frozen=True)
class _Node(MlirNode):
    source: Node

    def fields(self, *names: str) -> dict[str, Any]:
        return {name: x if isinstance(x, list) else [x] for name, x in self.operation.attributes.items()}

    def formulas(self, *_: Any, **__: Any) -> Formulas:
        (number,) = (x for name, x in self.operation.attributes.items() if name.endswith("subgraph_index"))
        return on_elements(partial(self.source.evaluator.call, number))


def _convert(*inputs: Tensor, node: Node) -> Any:
    return _by_mlir(node, inputs, node.operator.options, [y.shape for y in node.operator.outputs])


def _by_mlir(node: Node, inputs: Sequence[Tensor], attributes: dict[str, Any], shapes: Sequence[Sequence[int]]) -> Any:
    name = node.operator.name.lower().replace("_", ".", 1)
    operation = Operation(name, Place("", "", 0), attributes=attributes, regions=[[]])
    operation.returns(*(Type("tensor", (Type(node.dtype(n).name),), tuple(shape)) for n, shape in enumerate(shapes)))
    no_evaluator: Any = None
    return MLIR_CONVERTERS[name](_Node(operation, no_evaluator, node), *inputs)


CONVERTERS = Converters({f"STABLEHLO_{name}": _convert for name in _NAMES.split()})


@CONVERTERS.of("STABLEHLO_RNG_BIT_GENERATOR")
def _random_bits(state: Tensor, *, algorithm: int = 0, node: Node) -> list[Tensor]:
    """LiteRT fills the result in row-major order, whatever its shape."""
    shape = node.operator.outputs[1].shape
    attributes = {"algorithm": "THREE_FRY" if algorithm == _THREEFRY else "PHILOX"}
    following, bits = _by_mlir(node, [state], attributes, [[], [math.prod(shape)]])
    return [following, ops.reshape(bits, shape)]
