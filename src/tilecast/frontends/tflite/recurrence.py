"""What recurrent layers share: their inputs by position, and their state, which they keep from call to call."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tilecast import ops
from tilecast.frontends.tflite.grid import Grid
from tilecast.frontends.tflite.node import Node
from tilecast.frontends.tflite.products import by_rows, quantized_on_the_fly
from tilecast.ir.expr import Expr
from tilecast.ir.graph.tensors import Tensor

Step = Callable[..., list[Tensor]]  # From the inputs' share of each gate and the state, to the next state.
INPUT, FORGET, CELL, OUTPUT = range(4)  # An LSTM's gates.


@dataclass(frozen=True)
class Layer:
    """An operator's inputs go by their positions."""

    node: Node
    inputs: Sequence[Tensor | None]
    gives_codes: bool = False  # Otherwise quantised inputs come in floats.

    def get(self, position: int | None) -> Tensor | None:
        if position is None or position >= len(self.inputs) or (x := self.inputs[position]) is None:
            return None
        if x.size.value == 0 and x.is_constant:
            return None
        return x if self.gives_codes else self.node.real(position, x)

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
        grid = None if self.gives_codes else self.node.grid(position)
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
