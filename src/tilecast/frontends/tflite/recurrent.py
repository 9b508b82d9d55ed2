"""TFLite's recurrent layers. Converters are called as described in `node`.

Their products are in floats, of dynamic range, or of codes. In the last case, but for `integer_lstm`, the rest is
worked out in floats, and the state is rounded to its codes after each step.
"""

import operator
from collections.abc import Callable, Sequence

from tilecast import ops
from tilecast.errors import UnsupportedError
from tilecast.frontends.program import Converters
from tilecast.frontends.tflite import integer_lstm
from tilecast.frontends.tflite.node import Node, activation
from tilecast.frontends.tflite.recurrence import CELL, FORGET, INPUT, OUTPUT, Layer
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops import formulas as f

CONVERTERS = Converters()


def _sum(*terms: Tensor | None) -> Tensor:
    return ops.elementwise(lambda first, *others: sum(others, first), *filter(None, terms))


def _clipped(x: Tensor, limit: float) -> Tensor:
    return ops.elementwise(lambda v: f.clamp(v, -limit, limit), x) if limit > 0 else x


def _plain(layer: Layer, x: Tensor, first: int, further: Tensor | None = None, backwards: bool = False) -> Tensor:
    """From `first` on the inputs are the weights, the recurrent weights, the bias and the state."""

    def step(shares: Sequence[Tensor], hidden: Tensor) -> list[Tensor]:
        total = _sum(shares[0], layer.times(hidden, first + 1))
        return [ops.elementwise(activation(layer.option("fused_activation_function")), total)]

    return layer.run(step, [_sum(layer.times(x, first), further, layer[first + 2])], [first + 3], backwards)


def _long_memory(
    layer: Layer,
    x: Tensor,
    first: int,
    state: int,
    norms: int | None = None,
    further: Sequence[Tensor | None] = (None,) * 4,
    backwards: bool = False,
) -> Tensor:
    """From `first` on: 4 weights, 4 recurrent ones, 3 peepholes, 4 biases, and the projection's weights and bias."""
    squash = activation(layer.option("fused_activation_function"))
    peepholes = {gate: layer.get(first + 8 + n) for n, gate in enumerate((INPUT, FORGET, OUTPUT))}
    biases = [layer.get(first + 11 + gate) for gate in range(4)]
    gains = [layer.get(norms and norms + gate) for gate in range(4)]

    def step(shares: Sequence[Tensor | None], hidden: Tensor, memory: Tensor) -> list[Tensor]:
        def gate(number: int, seen: Tensor) -> Tensor:
            peephole = peepholes.get(number)
            peeped = peephole and ops.elementwise(operator.mul, peephole, seen)
            total = _sum(shares[number], layer.times(hidden, first + 4 + number), peeped)
            if gains[number]:
                total = ops.layer_norm(total, [-1], gains[number], biases[number], 1e-8)
            return ops.elementwise(squash if number == CELL else f.sigmoid, total)

        keep = gate(FORGET, memory)
        admit = gate(INPUT, memory) if shares[INPUT] else ops.elementwise(lambda v: 1 - v, keep)
        memory = ops.elementwise(lambda k, old, i, new: k * old + i * new, keep, memory, admit, gate(CELL, memory))
        memory = layer.rounded(state + 1, _clipped(memory, layer.option("cell_clip")))
        shown = ops.elementwise(lambda o, c: o * squash(c), gate(OUTPUT, memory), memory)
        if projected := layer.times(shown, first + 15):
            shown = _clipped(_sum(projected, layer.get(first + 16)), layer.option("proj_clip"))
        return [layer.rounded(state, shown), memory]

    products = [layer.times(x, first + gate) for gate in range(4)]
    shares = [y and _sum(y, further[n], None if gains[n] else biases[n]) for n, y in enumerate(products)]
    return layer.run(step, shares, [state, state + 1], backwards)


@CONVERTERS.of("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN")
def _rnn(*inputs: Tensor | None, fused_activation_function: int, node: Node) -> Tensor:
    layer = Layer(node, inputs)
    return _plain(layer, layer[0], 1)


@CONVERTERS.of("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
def _lstm(*inputs: Tensor | None, kernel_type: int = 0, fused_activation_function: int, node: Node) -> Tensor:
    if kernel_type:
        raise UnsupportedError("its basic kernel is not implemented; convert the model again")
    layer = Layer(node, inputs)
    if integer_lstm.takes(layer):
        return integer_lstm.run(layer)
    return layer.result(_long_memory(layer, layer[0], 1, state=18, norms=20))


def _both_ways(layer: Layer, other: int, run: Callable[[Tensor, Tensor | None, bool], Tensor]) -> list[Tensor]:
    """The `other` input adds to both directions if there are weights for it, and else is the backward one's own."""
    second = layer.get(other)
    is_added = any(layer.get(position) for position in range(other + 1, len(layer.inputs)))
    added = second if is_added else None
    ways = [run(layer[0], added, False), run(second if second and not is_added else layer[0], added, True)]
    return [ops.concatenate(ways, -1)] if layer.option("merge_outputs") else ways


@CONVERTERS.of("BIDIRECTIONAL_SEQUENCE_RNN")
def _bidirectional_rnn(*inputs: Tensor | None, fused_activation_function: int, node: Node) -> list[Tensor]:
    layer = Layer(node, inputs)

    def run(x: Tensor, added: Tensor | None, backwards: bool) -> Tensor:
        further = added and layer.times(added, 11 if backwards else 10)
        return _plain(layer, x, 5 if backwards else 1, further, backwards)

    return _both_ways(layer, 9, run)


@CONVERTERS.of("BIDIRECTIONAL_SEQUENCE_LSTM")
def _bidirectional_lstm(*inputs: Tensor | None, fused_activation_function: int, node: Node) -> list[Tensor]:
    layer = Layer(node, inputs)

    def run(x: Tensor, added: Tensor | None, backwards: bool) -> Tensor:
        first, state, added_first = (18, 37, 44) if backwards else (1, 35, 40)
        further = [added and layer.times(added, added_first + gate) for gate in range(4)]
        return _long_memory(layer, x, first, state, None, further, backwards)

    return _both_ways(layer, 39, run)


@CONVERTERS.of("SVDF")
def _svdf(*inputs: Tensor | None, rank: int, fused_activation_function: int, node: Node) -> Tensor:
    """Each filter remembers its last features, and weighs them over time. A unit adds up `rank` filters."""
    layer = Layer(node, inputs)
    batch = layer[0].shape[0]
    features = layer.rounded(4, _sum(layer.times(layer[0], 1)))
    kept = ops.slice_axis(ops.reshape(layer[4], [batch, *layer[2].shape]), -1, 1, None)
    memory = ops.concatenate([kept, ops.unsqueeze(features, -1)], -1)
    layer.store(4, ops.reshape(memory, layer[4].shape))
    weighted = ops.reduce("sum", ops.elementwise(operator.mul, memory, layer[2]), [-1])
    total = _sum(ops.reduce("sum", ops.reshape(weighted, [batch, -1, rank]), [-1]), layer.get(3))
    return layer.result(ops.elementwise(activation(fused_activation_function), total))
