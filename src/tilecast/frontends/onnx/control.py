"""ONNX's branches and loops. Conditions and trip counts are known when compiling, and loops are unrolled.

Converters are called as described in `operators`. A graph arrives as a function of its inputs.
"""

import itertools
from collections.abc import Callable, Sequence

from tilecast import ops
from tilecast.dtypes import BOOL, I64
from tilecast.errors import InputError, UnsupportedError
from tilecast.frontends.onnx.operators import fixed
from tilecast.frontends.program import Converters
from tilecast.ir.expr import Size, as_index
from tilecast.ir.graph import Tensor

CONVERTERS = Converters()
MOST_STEPS = 1024
Body = Callable[..., list[Tensor]]


def steps(count: Size, backwards: bool = False) -> range:
    if (number := as_index(count).value) is None or not 0 < number <= MOST_STEPS:
        raise UnsupportedError(f"a loop is unrolled, so it needs a fixed count of 1 to {MOST_STEPS} steps, not {count}")
    return range(number)[:: -1 if backwards else 1]


@CONVERTERS.of("If")
def _if(condition: Tensor, then_branch: Body, else_branch: Body) -> list[Tensor]:
    return then_branch() if any(fixed(condition, "the condition")) else else_branch()


@CONVERTERS.of("Loop")
def _loop(count: Tensor | None, condition: Tensor | None, *carried: Tensor, body: Body) -> list[Tensor]:
    state, rows, goes_on = list(carried), [], condition or ops.full([], True, BOOL)
    for step in itertools.count() if count is None else range(*fixed(count, "the trip count")):
        if condition is not None and not any(fixed(goes_on, "the condition")):
            break
        steps(step + 1)
        goes_on, *results = body(ops.full([], step, I64), goes_on, *state)
        state = results[: len(state)]
        rows.append(results[len(state) :])
    return [*state, *(ops.stack(column, 0) for column in zip(*rows, strict=True))]


@CONVERTERS.of("Scan")
def _scan(
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    opset: int,
) -> list[Tensor]:
    if opset < 9:
        raise UnsupportedError("its form in opset 8 is not implemented; use opset 9 or later")
    if not 0 < num_scan_inputs <= len(inputs):
        raise InputError(f"{num_scan_inputs} of {len(inputs)} inputs cannot be scanned")
    state, rows = list(inputs[:-num_scan_inputs]), []
    scanned = list(zip(inputs[-num_scan_inputs:], [*scan_input_axes, *[0] * num_scan_inputs], strict=False))
    lengths = [x.shape[ops.normalize_axis(axis, x.rank)] for x, axis in scanned]
    for length in lengths:
        ops.same_extent(length, lengths[0], "the lengths of the scanned inputs")
    for step in steps(lengths[0]):
        directed = itertools.zip_longest(scanned, scan_input_directions)
        results = body(*state, *(ops.pick(x, axis, ~step if back else step) for (x, axis), back in directed))
        state = results[: len(state)]
        rows.append(results[len(state) :])
    columns = itertools.zip_longest(zip(*rows, strict=True), scan_output_axes, scan_output_directions)
    return [*state, *(ops.stack(column[:: -1 if back else 1], axis or 0) for column, axis, back in columns)]
