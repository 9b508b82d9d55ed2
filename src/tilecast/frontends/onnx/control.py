"""ONNX's branches and loops. Converters are called as described in `operators`; a graph arrives as a function."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tilecast import ops
from tilecast.errors import InputError, UnsupportedError
from tilecast.frontends.onnx import forms
from tilecast.frontends.onnx.forms import Body
from tilecast.frontends.onnx.operators import known
from tilecast.frontends.onnx.values import Value
from tilecast.frontends.program import Converters
from tilecast.ir.expr import TRUE, ZERO, Expr, as_index
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops.control import RankChanges
from tilecast.support.dtypes import BOOL, I64

CONVERTERS = Converters(
    If=lambda condition, then_branch, else_branch: forms.branch(condition, then_branch, else_branch)
)


@dataclass(frozen=True)
class Subgraph:
    run: Body
    ranks: Sequence[int | None]  # Those that it declares for its inputs.

    def __call__(self, *inputs: Value) -> Sequence[Any]:
        return self.run(*inputs)


class _MayStop(Exception):
    """A loop's condition is not true in every turn."""


@CONVERTERS.of("Loop")
def _loop(count: Tensor | None = None, condition: Tensor | None = None, *carried: Value, body: Subgraph) -> list[Value]:
    """As in ONNX Runtime, the body's condition counts even where the node has none to start with."""
    counter_shape, condition_shape = ([1] if rank else [] for rank in [*body.ranks, 0, 0][:2])
    steps = None if count is None else known(ops.reshape(count, []), "the trip count")[0]
    always = ops.full([], True, BOOL)

    def turn(step: Expr, _: Tensor, *state: Value) -> list[Any]:
        following, *results = body(ops.full(counter_shape, step, I64), ops.reshape(always, condition_shape), *state)
        return [ops.reshape(following, []), *results]

    def turns_from(start: int, goes_on: Tensor, *initial: Value) -> list[Value]:
        def counted_turn(step: Expr, *state: Value) -> list[Value]:
            following, *results = turn(start + step, always, *state)
            if ops.truth(following) is not TRUE:
                raise _MayStop
            return results

        left = None if steps is None else steps - start
        if ops.truth(goes_on) is TRUE:  # Exporters spell a counted loop with a condition that stays true.
            with suppress(_MayStop):
                return forms.scan(left, initial, counted_turn)
        return forms.scan(left, [goes_on, *initial], lambda n, *own: turn(start + n, *own), lambda flag, *_: flag)[1:]

    first = ops.reshape(condition or always, [])
    try:
        return turns_from(0, first, *carried)
    except RankChanges as change:
        refusal = change

    # A sum often starts as a single 0, and gets its shape in the first turn. So that turn goes before the loop.
    def peeled() -> list[Value]:
        goes_on, *state = turn(ZERO, always, *carried)
        if len(state) > len(carried):
            raise refusal
        return turns_from(1, goes_on, *state)

    has_turns = TRUE if steps is None else as_index(steps) > 0
    return forms.branch(has_turns & ops.truth(first), peeled, lambda: carried)


@CONVERTERS.of("Scan")
def _scan(
    *inputs: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    directions: Sequence[int] = (),
    opset: int,
) -> list[Tensor]:
    if opset < 9:  # It has a batch in front, and begins with the lengths of the sequences.
        lengths, *batched = inputs
        if lengths is not None:
            raise UnsupportedError("sequences of their own lengths are not implemented in opset 8")
        options = {"body": body, "num_scan_inputs": num_scan_inputs, "scan_input_directions": directions, "opset": 9}
        return ops.scan(batched[0].shape[0], [], lambda n: _scan(*(ops.pick(x, 0, n) for x in batched), **options))
    if not 0 < num_scan_inputs <= len(inputs):
        raise InputError(f"{num_scan_inputs} of {len(inputs)} inputs cannot be scanned")
    state = inputs[:-num_scan_inputs]
    scanned = [
        ops.slice_axis(ops.move_axis(x, axis or 0, 0), 0, None, None, -1 if back else 1)
        for x, axis, back in itertools.zip_longest(inputs[-num_scan_inputs:], scan_input_axes, scan_input_directions)
    ]
    for x in scanned:
        ops.same_extent(x.shape[0], scanned[0].shape[0], "the lengths of the scanned inputs")
    results = ops.scan(scanned[0].shape[0], state, lambda n, *own: body(*own, *(ops.pick(x, 0, n) for x in scanned)))
    stacks = itertools.zip_longest(results[len(state) :], scan_output_axes, scan_output_directions)
    turned = (
        ops.move_axis(ops.slice_axis(y, 0, None, None, -1 if back else 1), 0, axis or 0) for y, axis, back in stacks
    )
    return [*results[: len(state)], *turned]
