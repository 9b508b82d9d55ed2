"""The LSTM that the converter writes for int8, in LiteRT's fixed-point arithmetic.

A recurrence carries each rounding on to the next step, so floats would drift by several codes. The gates' inputs have
12 bits of fraction and their values 15. The memory's scale is a power of two.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tilecast import ops
from tilecast.frontends.tflite.fixed_point import halves_away, short, times
from tilecast.frontends.tflite.logistic_tables import logistic_table, tanh_table
from tilecast.frontends.tflite.products import by_rows
from tilecast.frontends.tflite.recurrence import CELL, FORGET, INPUT, OUTPUT, Layer
from tilecast.ir.expr import Expr
from tilecast.ir.graph.tensors import Constant, Tensor
from tilecast.ops import formulas as f
from tilecast.runtime.arrays import Array
from tilecast.support.dtypes import I8, I16, I32, INDEX

_WEIGHTS, _RECURRENT_WEIGHTS, _BIASES, _HIDDEN, _MEMORY = 1, 5, 12, 18, 19  # Positions among the inputs.
_EXTRAS = (9, 10, 11, 16, 20, 21, 22, 23)  # Peepholes, the projection and the gains of norms.


def takes(layer: Layer) -> bool:
    is_of_codes = layer.node.dtype() is I8 and len(layer.node.operator.intermediates) == 5
    return is_of_codes and layer.get(_WEIGHTS) is not None and not any(map(layer.get, _EXTRAS))


def _looked_up(table: Array, codes: Tensor) -> Tensor:
    values = Constant(table)
    return ops.elementwise(lambda code: values[f.clamp(code.to(INDEX) + 2**15, 0, 2**16 - 1)].to(I32), codes)


def run(given: Layer) -> Tensor:
    layer = replace(given, gives_codes=True)
    node = layer.node
    hidden = node.plain_grid(node.operator.intermediates[4])
    memory_scale = node.input_grid(_MEMORY).scale
    whole_bits = 15 + round(math.log2(memory_scale))
    limit = min(int(layer.option("cell_clip") / memory_scale), 2**15 - 1)

    def share(x: Tensor, data: int, weights: int, bias: Tensor) -> Tensor:
        grids = node.input_grid(data), node.input_grid(weights)
        factor = float(grids[0].scale * grids[1].scale / np.float32(2**-12))
        totals = by_rows(grids[0].centred(x), grids[1].centred(layer[weights]))
        return ops.elementwise(lambda total, b: times(total.to(I32) + b, factor), totals, bias)

    def step(shares: Sequence[Tensor], shown: Tensor, memory: Tensor) -> list[Tensor]:
        def gate(number: int) -> Tensor:
            fed_back = share(shown, _HIDDEN, _RECURRENT_WEIGHTS + number, ops.full([], 0, I32))
            total = ops.elementwise(lambda a, b: short(a) + b, shares[number], fed_back)
            return _looked_up(tanh_table(3) if number == CELL else logistic_table(), total)

        def remembered(keep: Expr, old: Expr, admit: Expr, new: Expr) -> Expr:
            total = short(halves_away(keep * old.to(I32), 15) + halves_away(admit * new, 15 + whole_bits))
            return (f.clamp(total, -limit, limit) if limit > 0 else total).to(I16)

        def output(opening: Expr, squashed: Expr) -> Expr:
            return hidden.saturated(times(opening * squashed, float(np.float32(2**-30) / hidden.scale)) + hidden.zero)

        memory = ops.elementwise(remembered, gate(FORGET), memory, gate(INPUT), gate(CELL))
        return [ops.elementwise(output, gate(OUTPUT), _looked_up(tanh_table(whole_bits), memory)), memory]

    shares = [share(layer[0], 0, _WEIGHTS + number, layer[_BIASES + number]) for number in range(4)]
    return layer.run(step, shares, [_HIDDEN, _MEMORY], backwards=False)
