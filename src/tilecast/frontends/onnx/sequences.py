"""ONNX's sequences and optionals. Converters are called as described in `operators`."""

from dataclasses import replace

import onnx

from tilecast import ops
from tilecast.errors import InputError
from tilecast.frontends.onnx.operators import known
from tilecast.frontends.onnx.tensors import element_type
from tilecast.frontends.onnx.values import Listed, Strings, Value, optional, required
from tilecast.frontends.program import Converters
from tilecast.ir.expr import ONE, Expr, as_index, const, index
from tilecast.ir.expr.scalar import clamp, select
from tilecast.ir.graph.recording import require
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops import stacks
from tilecast.ops.stacks import Stack
from tilecast.support.dtypes import I64

MOST_LISTED = 256  # A split into more parts is taken for dynamic, so that each need not be translated.
# These take an optional as it is. Any other op gets what it holds.
ON_OPTIONALS = {"Identity", "Loop", "OptionalGetElement", "OptionalHasElement"}

Items = Listed | Stack

CONVERTERS = Converters(
    Optional=lambda x=None, type=None: optional(x),
    OptionalHasElement=lambda x=None: optional(x).is_present,
    OptionalGetElement=required,
    SequenceConstruct=lambda *items: Listed(items, items[0].dtype),
    SequenceLength=lambda items: ops.full([], _count(items), I64),
)


def with_stack(value: Value) -> Value:
    """For a sequence that a loop reads, so that it is stacked once, and not in each turn."""
    if isinstance(value, Strings) and isinstance(value.codes, Listed):
        return Strings(with_stack(value.codes))  # type: ignore[arg-type]
    if isinstance(value, Listed) and len({x.rank for x in value.items}) == 1:
        return replace(value, stack=_as_stack(value))
    return value


def _as_stack(items: Items) -> Stack:
    return items if isinstance(items, Stack) else items.stack or stacks.of(items.items)


def _count(items: Items) -> Expr:
    return items.count if isinstance(items, Stack) else const(len(items.items))


def _position(items: Items, given: Tensor | None, may_be_end: bool = False) -> Expr:
    """By default, the last."""
    count = _count(items)
    last = count if may_be_end else count - 1
    if given is None:
        require(last >= 0, "the sequence is empty")
        return last
    position = as_index(known(ops.reshape(given, []), "the position")[0])
    fits = (position >= -count) & (position <= last)
    require(fits, "position {} is out of range for a sequence of {}", position, count)
    if count is const(0) and not may_be_end:
        raise InputError("the sequence is empty")
    return ops.read_size(clamp(select(position < 0, position + count, position), 0, last))


@CONVERTERS.of("SequenceEmpty")
def _empty(dtype: int = onnx.TensorProto.FLOAT) -> Value:
    return Strings(Listed((), I64)) if dtype == onnx.TensorProto.STRING else Listed((), element_type(dtype))


@CONVERTERS.of("SequenceAt")
def _at(items: Items, position: Tensor) -> Tensor:
    place = _position(items, position)
    if isinstance(items, Listed) and place.value is not None:
        return items.items[int(place.value)]
    return stacks.at(_as_stack(items), place)


@CONVERTERS.of("SequenceInsert")
def _insert(items: Items, x: Tensor, position: Tensor | None = None) -> Items:
    if x.dtype is not items.dtype:
        raise InputError(f"a tensor of {x.dtype} cannot go into a sequence of {items.dtype}")
    place = _position(items, position, may_be_end=True)
    if isinstance(items, Listed) and place.value is not None:
        return Listed((*items.items[: place.value], x, *items.items[place.value :]), items.dtype)
    if place is _count(items):
        return stacks.appended(_as_stack(items), x)
    return stacks.inserted(_as_stack(items), place, x)


@CONVERTERS.of("SequenceErase")
def _erase(items: Items, position: Tensor | None = None) -> Items:
    place = _position(items, position)
    if isinstance(items, Listed) and place.value is not None:
        return Listed(tuple(ops.replaced(items.items, place.value)), items.dtype)
    return stacks.erased(_as_stack(items), place)


@CONVERTERS.of("ConcatFromSequence")
def _concatenate(items: Items, axis: int, new_axis: int = 0) -> Tensor:
    if isinstance(items, Stack):
        return stacks.stacked(items, axis) if new_axis else stacks.concatenated(items, axis)
    if not items.items:
        raise InputError("an empty sequence cannot be joined")
    return ops.stack(items.items, axis) if new_axis else ops.concatenate(items.items, axis)


@CONVERTERS.of("SplitToSequence")
def _split(x: Tensor, split: Tensor | None = None, axis: int = 0, keepdims: int = 1) -> Items:
    """As in ONNX Runtime, `keepdims` counts for a single width of 1 too."""
    if not x.rank:
        raise InputError("a scalar cannot be split")
    axis = ops.normalize_axis(axis, x.rank)
    if split is not None and split.rank:
        ops.require_rank(split, 1, "the lengths")
        if split.size.value is None or split.size.value > MOST_LISTED:
            return stacks.of_parts(x, axis, ops.cast(split, I64))
        return Listed(tuple(ops.split(x, axis, known(split, "the lengths"))), x.dtype)
    width = ONE if split is None else as_index(known(split, "the width")[0])
    require(width > 0, "the width of the parts must be positive, but it is {}", width)
    width = ops.read_size(clamp(width, 1, 2**56))
    drops_axis = width is ONE and not keepdims
    whole = stacks.of_slices(x, axis) if drops_axis else stacks.of_chunks(x, axis, width)
    count = index.ceildiv(x.shape[axis], width).value
    if not count or count > MOST_LISTED:
        return whole
    parts = ops.split_evenly(x, axis, count, width)
    return Listed(tuple(ops.squeeze(part, axis) if drops_axis else part for part in parts), x.dtype, whole)
