"""The roofs of a roofline, measured on the module's device with kernels of our own."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tilecast import ops
from tilecast.compiler.compile import compile
from tilecast.frontends.program import Boundary, constant_of
from tilecast.ir.graph.recording import recording
from tilecast.ir.graph.tensors import Tensor
from tilecast.runtime.module import Module
from tilecast.support.dtypes import F32

_PRECISIONS = {"bf16": "bf16", "f16": "f16", "tf32": "tf32", "i8": "int8", "ui8": "int8"}  # By operand type.
_SIDES = {True: 768, False: 4096}  # Of the matrices, by whether the device is a CPU.
_STREAMED = 16384, 4096  # 256 MiB, which few caches hold.


@dataclass(frozen=True)
class Roofs:
    flops: float  # A second, in a large matrix product.
    bytes: float  # A second, in a sum of a large tensor.
    operands: str  # The product's type.


def measure_roofs(module: Module, costliest_dispatch: str) -> Roofs:
    precision = _PRECISIONS.get(costliest_dispatch.rpartition("_")[2].partition("x")[0])

    def best_seconds(shape: tuple[int, int], function: Callable[[Tensor], Tensor]) -> float:
        with recording():
            boundary = Boundary()
            program = boundary.program([function(boundary.input("x", shape, F32))], ["y"])
        probe = compile(
            program, target=module.target, device=module.device, threads=module.threads, precision=precision
        )
        spans = probe.profile([np.ones(shape, np.float32)], runs=30).spans
        return max(int(np.diff(span.nanoseconds).min()) for span in spans) / 1e9

    side = _SIDES[module.device == "cpu"]
    weights = np.random.default_rng(0).standard_normal((side, side), np.float32)
    product = best_seconds((side, side), lambda x: ops.matmul(x, constant_of(weights)))
    stream = best_seconds(_STREAMED, lambda x: ops.reduce("sum", x, [1]))
    return Roofs(2 * side**3 / product, F32.bytes * _STREAMED[0] * _STREAMED[1] / stream, precision or "f32")
