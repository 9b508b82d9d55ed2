"""ONNX's recurrent layers. Converters are called as described in `operators`."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tilecast import ops
from tilecast.errors import InputError
from tilecast.frontends.onnx.activations import activation_named
from tilecast.frontends.onnx.operators import one_of
from tilecast.frontends.program import Converter, Converters
from tilecast.ir.expr import ZERO, Expr
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops import formulas as f

Rounding = Callable[[Tensor], Tensor]  # Of the data that goes into a product.


@dataclass(frozen=True)
class _Cell:
    """One direction of a layer. A step takes the input's share of all gates and the state, and gives the next state."""

    weights: Tensor
    bias: Tensor
    peepholes: Tensor | None
    activations: Sequence[f.Formula]
    clip: float | None
    is_variant: bool  # `linear_before_reset` of a GRU, or `input_forget` of an LSTM.
    rounded: Rounding

    def gate(self, activation: int, *terms: Tensor) -> Tensor:
        def formula(first: Expr, *others: Expr) -> Expr:
            total = sum(others, first)
            return self.activations[activation](total if self.clip is None else f.clamp(total, -self.clip, self.clip))

        return ops.elementwise(formula, *terms)

    def recurrence(self, hidden: Tensor) -> Tensor:
        return ops.matmul(self.rounded(hidden), ops.swap_axes(self.weights, 0, 1), self.bias)

    def plain_step(self, x: Tensor, hidden: Tensor) -> list[Tensor]:
        return [self.gate(0, x, self.recurrence(hidden))]

    def gru_step(self, x: Tensor, hidden: Tensor) -> list[Tensor]:
        given = _parts(x, 3)
        fed_back = _parts(self.recurrence(hidden), 3)
        update, reset = (self.gate(0, given[n], fed_back[n]) for n in range(2))
        if self.is_variant:
            remembered = _times(reset, fed_back[2])
        else:
            last = replace(self, weights=_parts(self.weights, 3, 0)[2], bias=_parts(self.bias, 3)[2])
            remembered = last.recurrence(_times(reset, hidden))
        fresh = self.gate(1, given[2], remembered)
        return [ops.elementwise(lambda z, new, old: (1 - z) * new + z * old, update, fresh, hidden)]

    def lstm_step(self, x: Tensor, hidden: Tensor, memory: Tensor) -> list[Tensor]:
        sums = _parts(ops.elementwise(operator.add, x, self.recurrence(hidden)), 4)

        def peeping(n: int, seen: Tensor) -> Tensor:
            return self.gate(0, sums[n], *([_times(_parts(self.peepholes, 3)[n], seen)] if self.peepholes else []))

        admit = peeping(0, memory)
        keep = ops.elementwise(lambda i: 1 - i, admit) if self.is_variant else peeping(2, memory)
        memory = ops.elementwise(lambda k, old, i, new: k * old + i * new, keep, memory, admit, self.gate(1, sums[3]))
        return [_times(peeping(1, memory), ops.elementwise(self.activations[2], memory)), memory]


_times = partial(ops.elementwise, operator.mul)


def _parts(x: Tensor, count: int, axis: int = -1) -> list[Tensor]:
    return ops.split(x, axis, [x.shape[axis] // count] * count)


def _run(
    step: Callable[..., list[Tensor]], x: Tensor, state: list[Tensor], lengths: Tensor | None, backwards: bool
) -> list[Tensor]:
    """All hidden states, and then the last state. Past its length a sequence gives zeros, and keeps its state."""

    def turn(time: Expr, *old: Tensor) -> list[Tensor]:
        new = step(ops.pick(x, 0, time), *old)
        if lengths is None:
            return [*new, new[0]]
        chosen = partial(ops.elementwise, partial(_within, time), ops.unsqueeze(lengths, 1))
        return [*map(chosen, new, old), chosen(new[0], ops.full([], 0, x.dtype))]

    *last, shown = ops.scan(x.shape[0], state, turn, backwards=backwards)
    if lengths is not None:  # As in ONNX Runtime, an empty sequence ends with zeros, and not with its first state.
        zero = ops.full([], 0, x.dtype)
        last = [ops.elementwise(partial(_within, ZERO), ops.unsqueeze(lengths, 1), each, zero) for each in last]
    return [shown, *last]


def _within(time: Expr, length: Expr, inside: Expr, outside: Expr) -> Expr:
    return f.select(length > time.to(length.dtype), inside, outside)


def _layer(
    step: Callable[..., list[Tensor]], states: int, default_activations: Sequence[str], rounded: Rounding = lambda x: x
) -> Converter:
    def convert(
        x: Tensor, weights: Tensor, recurrent: Tensor, *optional: Tensor | None, **options: Any
    ) -> list[Tensor]:
        bias, lengths, *initial, peepholes = [*optional, *[None] * 5][:5]
        ways = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
        directions = ways[one_of(options.get("direction", "forward"), list(ways), "direction")]
        names = options.get("activations") or [*default_activations] * len(directions)
        each = len(default_activations)
        if len(names) < each * len(directions):
            raise InputError(f"it needs {each * len(directions)} activations, but has {len(names)}")
        alphas = iter(options.get("activation_alpha", ()))
        betas = iter(options.get("activation_beta", ()))
        activations = [activation_named(name, alphas, betas) for name in names]
        for tensor in x, weights, recurrent:
            ops.require_rank(tensor, 3, "the input and the weights")
        batch_axis = 0 if options.get("layout") else 1
        x = ops.swap_axes(x, batch_axis, 1)
        zeros = ops.full([len(directions), x.shape[1], recurrent.shape[2]], 0, x.dtype)
        first = [ops.swap_axes(given, batch_axis, 1) if given else zeros for given in initial[:states]]
        biases = _parts(bias or ops.full([len(directions), 2 * weights.shape[1]], 0, x.dtype), 2)
        is_variant = bool(options.get("linear_before_reset") or options.get("input_forget"))
        results = []
        for n, backwards in enumerate(directions):
            w, r, w_bias, r_bias, *state = (ops.pick(t, 0, n) for t in (weights, recurrent, *biases, *first))
            peeps = peepholes and ops.pick(peepholes, 0, n)
            cell = _Cell(r, r_bias, peeps, activations[n * each :], options.get("clip"), is_variant, rounded)
            projected = ops.matmul(rounded(x), ops.swap_axes(w, 0, 1), w_bias)
            results.append(_run(partial(step, cell), projected, state, lengths, backwards))
        sequences, *last = zip(*results, strict=True)
        y = ops.transpose(ops.stack(sequences, 1), [0, 1, 2, 3] if batch_axis else [2, 0, 1, 3])
        return [y, *(ops.stack(parts, 1 - batch_axis) for parts in last)]

    return convert


lstm = partial(_layer, _Cell.lstm_step, 2, ["sigmoid", "tanh", "tanh"])

CONVERTERS = Converters(
    RNN=_layer(_Cell.plain_step, 1, ["tanh"]),
    GRU=_layer(_Cell.gru_step, 1, ["sigmoid", "tanh"]),
    LSTM=lstm(),
)
