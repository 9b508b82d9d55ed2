"""ONNX's operations that reshape, cut and pad. Converters are called as described in `operators`."""

from collections.abc import Sequence

from tilecast import ops
from tilecast.errors import COMPUTED_ZERO, InputError
from tilecast.frontends.onnx.operators import Values, fixed, known, one_of, single
from tilecast.frontends.program import Converters
from tilecast.ir.expr import FALSE, TRUE, ZERO, Expr, as_index, index, is_data_dependent
from tilecast.ir.expr.rewrite import find
from tilecast.ir.expr.scalar import all_of, clamp, maximum, select
from tilecast.ir.graph.recording import compute, require
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops.control import RanksDiffer

CONVERTERS = Converters()
_FAR = 2**61  # Past any dimension, yet differences do not overflow.


@CONVERTERS.of("Reshape")
def _reshape(x: Tensor, shape: Tensor, allowzero: int = 0, *, is_output: bool) -> Tensor:
    """A 0 in the shape copies a dimension of `x`, and that holds for a computed 0 too.

    But `select(n == 0, m, n)` in place of each dynamic `n` would hide from later ops that their sizes agree. So an
    extent that only regroups the dimensions of `x` stays, and the rare call that would copy over it is refused.
    """
    extents = list(map(as_index, known(shape, "the new shape")))
    if allowzero:
        return ops.reshape(x, extents)
    copying = [select(extent.eq(0), old, extent) for extent, old in zip(extents, x.shape, strict=False)]
    copying += extents[x.rank :]
    plain = [copied if extent.value == 0 else extent for extent, copied in zip(extents, copying, strict=True)]
    if is_output and any(extent.value == -1 for extent in extents):  # No op comes later.
        exact = ops.reshape(x, copying)
        doubtful = (new for new, copied in zip(plain, copying, strict=True) if new is not copied)
        if any(index.exact_quotient(x.size, new) is None for new in doubtful):
            return exact
        regrouped = ops.reshape(x, plain)  # Its shape differs only where there are no elements.
        return compute(exact.shape, lambda *i: regrouped[i])
    fits = _fits(plain, x) is TRUE
    chosen = [new if fits or _regroups(new, x) else copied for new, copied in zip(plain, copying, strict=True)]
    is_unambiguous = all_of(map(Expr.eq, chosen, copying)) | ~_fits(copying, x)
    require(is_unambiguous, f"{COMPUTED_ZERO}, which would copy a dimension; export it with allowzero")
    return ops.reshape(x, chosen)


def _fits(extents: Sequence[Expr], x: Tensor) -> Expr:
    given = [extent for extent in extents if extent.value != -1]
    rest = index.product(given)
    return rest.eq(x.size) if len(given) == len(extents) else (x.size % rest).eq(0)


def _regroups(extent: Expr, x: Tensor) -> bool:
    """Whether it is a product or a quotient of the sizes of `x`, and so is 0 only where those are next to nothing."""
    if is_data_dependent(extent) or not extent.free <= x.size.free or find(extent, "mod"):
        return False
    return bool(find(extent, "floordiv")) or len(index.terms(extent)) == 1


@CONVERTERS.of("Flatten")
def _flatten(x: Tensor, axis: int = 1) -> Tensor:
    return ops.reshape(x, [index.product(x.shape[:axis]), index.product(x.shape[axis:])])


@CONVERTERS.of("Squeeze")
def _squeeze(x: Tensor, axes: Values = None) -> Tensor:
    """As in ONNX Runtime, an empty list of axes is as none."""
    if chosen := fixed(axes, "the axes"):
        return ops.squeeze(x, *chosen)
    are_units = [ops.truth(extent.eq(1)) for extent in x.shape]
    for is_unit in are_units:
        if is_unit not in (TRUE, FALSE):
            raise RanksDiffer("with no axes given, its rank hangs on a dynamic dimension", is_unit, ~is_unit)
    return ops.squeeze(x, *(axis for axis, is_unit in enumerate(are_units) if is_unit is TRUE))


@CONVERTERS.of("Expand")
def _expand(x: Tensor, shape: Tensor) -> Tensor:
    return ops.broadcast_to(x, ops.broadcast_shapes(x.shape, [as_index(e) for e in known(shape, "the shape")]))


@CONVERTERS.of("Slice")
def _slice(x: Tensor, starts: Values, ends: Values, axes: Values = None, steps: Values = None) -> Tensor:
    firsts = known(starts, "a slice's start")
    lasts = known(ends, "a slice's end")
    along = [ops.normalize_axis(axis, x.rank) for axis in fixed(axes, "the axes") or range(len(firsts))]
    strides = known(steps, "the steps") or [1] * len(firsts)
    if not len(firsts) == len(lasts) == len(along) == len(strides):
        raise InputError("starts, ends, axes and steps differ in length")
    if len(set(along)) != len(along):
        raise InputError(f"the axes {along} repeat")
    for axis, *bounds in zip(along, firsts, lasts, strides, strict=True):
        first, last, step = map(as_index, bounds)
        # Unlike in Python, a backward slice that starts before the first element still takes that one.
        first = select(step < 0, maximum(first, -x.shape[axis]), first)
        # ONNX Runtime reads the greatest i32 or i64 as "to the end" in either direction.
        if last.value is not None or is_data_dependent(last):  # Arithmetic on dimensions gives no such number.
            last = clamp(last, -_FAR, _FAR)
            last = select(last.eq(2**31 - 1) | last.eq(_FAR), select(step < 0, -_FAR, _FAR), last)
        x = ops.slice_axis(x, axis, first, last, step)
    return x


@CONVERTERS.of("Concat")
def _concat(*parts: Tensor, axis: int) -> Tensor:
    """As in ONNX Runtime, a part that adds nothing need not fit the others."""
    adding = [x for x in parts if not x.rank or x.shape[ops.normalize_axis(axis, x.rank)] is not ZERO]
    return ops.concatenate(adding or parts, axis)


@CONVERTERS.of("Split")
def _split(x: Tensor, split: Values = None, *, axis: int = 0, num_outputs: int = 0, outputs: int) -> list[Tensor]:
    if lengths := known(split, "the lengths"):
        return ops.split(x, axis, lengths)
    return ops.split_evenly(x, axis, outputs, index.ceildiv(x.shape[ops.normalize_axis(axis, x.rank)], outputs))


@CONVERTERS.of("Pad")
def _pad(
    x: Tensor, pads: Values, value: Tensor | float | None = None, axes: Values = None, mode: str = "constant"
) -> Tensor:
    amounts = known(pads, "the padding")
    padded = [ops.normalize_axis(axis, x.rank) for axis in fixed(axes, "the axes") or range(x.rank)]
    if len(amounts) != 2 * len(padded):
        raise InputError(f"{len(padded)} axes need {2 * len(padded)} pads, but there are {len(amounts)}")
    widths = {axis: (amounts[n], amounts[n + len(padded)]) for n, axis in enumerate(padded)}
    fill = single(value) if isinstance(value, Tensor) else value or 0
    how = one_of(mode, ("constant", "edge", "reflect", "wrap"), "mode")
    return ops.pad(x, [widths.get(axis, (0, 0)) for axis in range(x.rank)], how, fill, cuts_first=how != "constant")
