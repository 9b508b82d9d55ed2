"""TFLite's recurrent layers. Converters are called as described in `node`.

A layer keeps its state in variable tensors, from call to call. Its products are in floats, of dynamic range, or of
codes. In the last case the gates are worked out in floats, and the state is rounded to its codes after each step.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tilecast import ops
from tilecast.errors import UnsupportedError
from tilecast.frontends.program import Converters
from tilecast.frontends.tflite.grid import Grid
from tilecast.frontends.tflite.node import Node, activation
from tilecast.frontends.tflite.products import by_rows, quantized_on_the_fly
from tilecast.ir.expr import Expr
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops import formulas as f

CONVERTERS = Converters()
Step = Callable[..., list[Tensor]]  # From the inputs' share of each gate and the state, to the next state.
_INPUT, _FORGET, _CELL, _OUTPUT = range(4)  # An LSTM's gates.


def _sum(*terms: Tensor | None) -> Tensor:
    return ops.elementwise(lambda first, *others: sum(others, first), *filter(None, terms))


def _clipped(x: Tensor, limit: float) -> Tensor:
    return ops.elementwise(lambda v: f.clamp(v, -limit, limit), x) if limit > 0 else x


@dataclass(frozen=True)
class _Layer:
    """An operator's inputs go by their positions."""

    node: Node
    inputs: Sequence[Tensor | None]

    def get(self, position: int | None) -> Tensor | None:
        """In floats."""
        if position is None or position >= len(self.inputs) or (x := self.inputs[position]) is None:
            return None
        return None if x.size.value == 0 and x.is_constant else self.node.real(position, x)

    def __getitem__(self, position: int) -> Tensor:
        if (x := self.get(position)) is None:
            raise LookupError(f"input {position} is absent")
        return x

    def option(self, name: str) -> Any:
        return self.node.operator.options.get(name, 0)

    def times(self, x: Tensor, position: int) -> Tensor | None:
        """The product with the weights at `position`, if there are any."""
        if (weight := self.get(position)) is None:
            return None
        if weight.rank == 1:  # They are a diagonal.
            return ops.elementwise(operator.mul, x, weight)
        if self.node.grid(position) and not self.node.grid(0):
            x = quantized_on_the_fly(x, [-1], self.option("asymmetric_quantize_inputs"))
        return by_rows(x, weight)

    def rounded(self, position: int, x: Tensor) -> Tensor:
        """As the input at `position` would hold it."""
        grid = self.node.grid(position)
        return grid.real(grid.codes(x)) if isinstance(grid, Grid) else x

    def store(self, position: int, x: Tensor) -> None:
        declared = self.node.operator.inputs[position]
        grid = self.node.grid(position)
        if declared is not None and declared.is_variable:
            self.node.evaluator.variables.write(declared, grid.codes(x) if isinstance(grid, Grid) else x)

    def result(self, y: Tensor) -> Tensor:
        return self.node.output_grid().codes(y) if self.node.is_quantized() else y

    def run(self, step: Step, shares: Sequence[Tensor | None], states: Sequence[int], backwards: bool) -> Tensor:
        """The first state after each step. `shares` have a time axis, unless the layer makes a single step."""
        first = [self[position] for position in states]
        rank = max(x.rank for x in shares if x)
        time_axis = 0 if self.option("time_major") else 1
        batch = self[0].shape[0 if rank == 2 else 1 - time_axis]
        first = [ops.reshape(x, [batch, -1]) for x in first]

        def turn(time: Expr, *old: Tensor) -> list[Tensor]:
            new = step([x and ops.pick(x, time_axis, time) for x in shares], *old)
            return [*new, new[0]]

        if rank == 2:
            last = step(shares, *first)
            shown = last[0]
        else:
            *last, stacked = ops.scan(self[0].shape[time_axis], first, turn, backwards=backwards)
            shown = ops.swap_axes(stacked, 0, time_axis)
        for position, value in zip(states, last, strict=True):
            self.store(position, ops.reshape(value, self[position].shape))
        return shown


def _plain(layer: _Layer, x: Tensor, first: int, further: Tensor | None = None, backwards: bool = False) -> Tensor:
    """From `first` on the inputs are the weights, the recurrent weights, the bias and the state."""

    def step(shares: Sequence[Tensor], hidden: Tensor) -> list[Tensor]:
        total = _sum(shares[0], layer.times(hidden, first + 1))
        return [ops.elementwise(activation(layer.option("fused_activation_function")), total)]

    return layer.run(step, [_sum(layer.times(x, first), further, layer[first + 2])], [first + 3], backwards)


def _long_memory(
    layer: _Layer,
    x: Tensor,
    first: int,
    state: int,
    norms: int | None = None,
    further: Sequence[Tensor | None] = (None,) * 4,
    backwards: bool = False,
) -> Tensor:
    """From `first` on: 4 weights, 4 recurrent ones, 3 peepholes, 4 biases, and the projection's weights and bias."""
    squash = activation(layer.option("fused_activation_function"))
    peepholes = {gate: layer.get(first + 8 + n) for n, gate in enumerate((_INPUT, _FORGET, _OUTPUT))}
    biases = [layer.get(first + 11 + gate) for gate in range(4)]
    gains = [layer.get(norms and norms + gate) for gate in range(4)]

    def step(shares: Sequence[Tensor | None], hidden: Tensor, memory: Tensor) -> list[Tensor]:
        def gate(number: int, seen: Tensor) -> Tensor:
            peephole = peepholes.get(number)
            peeped = peephole and ops.elementwise(operator.mul, peephole, seen)
            total = _sum(shares[number], layer.times(hidden, first + 4 + number), peeped)
            if gains[number]:
                total = ops.layer_norm(total, [-1], gains[number], biases[number], 1e-8)
            return ops.elementwise(squash if number == _CELL else f.sigmoid, total)

        keep = gate(_FORGET, memory)
        admit = gate(_INPUT, memory) if shares[_INPUT] else ops.elementwise(lambda v: 1 - v, keep)
        memory = ops.elementwise(lambda k, old, i, new: k * old + i * new, keep, memory, admit, gate(_CELL, memory))
        memory = layer.rounded(state + 1, _clipped(memory, layer.option("cell_clip")))
        shown = ops.elementwise(lambda o, c: o * squash(c), gate(_OUTPUT, memory), memory)
        if projected := layer.times(shown, first + 15):
            shown = _clipped(_sum(projected, layer.get(first + 16)), layer.option("proj_clip"))
        return [layer.rounded(state, shown), memory]

    products = [layer.times(x, first + gate) for gate in range(4)]
    shares = [y and _sum(y, further[n], None if gains[n] else biases[n]) for n, y in enumerate(products)]
    return layer.run(step, shares, [state, state + 1], backwards)


@CONVERTERS.of("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN")
def _rnn(*inputs: Tensor | None, fused_activation_function: int, node: Node) -> Tensor:
    layer = _Layer(node, inputs)
    return _plain(layer, layer[0], 1)


@CONVERTERS.of("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
def _lstm(*inputs: Tensor | None, kernel_type: int = 0, fused_activation_function: int, node: Node) -> Tensor:
    if kernel_type:
        raise UnsupportedError("its basic kernel is not implemented; convert the model again")
    layer = _Layer(node, inputs)
    return layer.result(_long_memory(layer, layer[0], 1, state=18, norms=20))


def _both_ways(layer: _Layer, other: int, run: Callable[[Tensor, Tensor | None, bool], Tensor]) -> list[Tensor]:
    """The `other` input adds to both directions if there are weights for it, and else is the backward one's own."""
    second = layer.get(other)
    is_added = any(layer.get(position) for position in range(other + 1, len(layer.inputs)))
    added = second if is_added else None
    ways = [run(layer[0], added, False), run(second if second and not is_added else layer[0], added, True)]
    return [ops.concatenate(ways, -1)] if layer.option("merge_outputs") else ways


@CONVERTERS.of("BIDIRECTIONAL_SEQUENCE_RNN")
def _bidirectional_rnn(*inputs: Tensor | None, fused_activation_function: int, node: Node) -> list[Tensor]:
    layer = _Layer(node, inputs)

    def run(x: Tensor, added: Tensor | None, backwards: bool) -> Tensor:
        further = added and layer.times(added, 11 if backwards else 10)
        return _plain(layer, x, 5 if backwards else 1, further, backwards)

    return _both_ways(layer, 9, run)


@CONVERTERS.of("BIDIRECTIONAL_SEQUENCE_LSTM")
def _bidirectional_lstm(*inputs: Tensor | None, fused_activation_function: int, node: Node) -> list[Tensor]:
    layer = _Layer(node, inputs)

    def run(x: Tensor, added: Tensor | None, backwards: bool) -> Tensor:
        first, state, added_first = (18, 37, 44) if backwards else (1, 35, 40)
        further = [added and layer.times(added, added_first + gate) for gate in range(4)]
        return _long_memory(layer, x, first, state, None, further, backwards)

    return _both_ways(layer, 39, run)


@CONVERTERS.of("SVDF")
def _svdf(*inputs: Tensor | None, rank: int, fused_activation_function: int, node: Node) -> Tensor:
    """Each filter remembers its last features, and weighs them over time. A unit adds up `rank` filters."""
    layer = _Layer(node, inputs)
    batch = layer[0].shape[0]
    features = layer.rounded(4, _sum(layer.times(layer[0], 1)))
    kept = ops.slice_axis(ops.reshape(layer[4], [batch, *layer[2].shape]), -1, 1, None)
    memory = ops.concatenate([kept, ops.unsqueeze(features, -1)], -1)
    layer.store(4, ops.reshape(memory, layer[4].shape))
    weighted = ops.reduce("sum", ops.elementwise(operator.mul, memory, layer[2]), [-1])
    total = _sum(ops.reduce("sum", ops.reshape(weighted, [batch, -1, rank]), [-1]), layer.get(3))
    return layer.result(ops.elementwise(activation(fused_activation_function), total))
