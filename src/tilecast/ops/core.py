"""Making tensors, broadcasting them, and mapping formulas over them."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from tilecast.dtypes import F64, I64, INDEX, DType
from tilecast.errors import DataDependenceError, InputError, UnsupportedError
from tilecast.ir import index
from tilecast.ir.expr import FALSE, ONE, ZERO, Expr, Operand, Size, as_index, const
from tilecast.ir.graph import Compute, Input, Shape, Tensor, compute, require
from tilecast.ir.printing import show_shape
from tilecast.ir.reduction import unrolled
from tilecast.ir.rewrite import find, postorder, transform
from tilecast.ir.scalar import maximum, minimum, select


def as_value(value: Operand, dtype: DType) -> Expr:
    return value.to(dtype) if isinstance(value, Expr) else const(value, dtype)


def full(shape: Sequence[Size], value: Operand, dtype: DType) -> Tensor:
    return compute(checked_shape(shape), lambda *_: as_value(value, dtype))


def checked_shape(shape: Sequence[Size]) -> Shape:
    for extent in shape:
        require(as_index(extent) >= 0, "a dimension would be negative: {}", extent)
    return tuple(maximum(extent, 0) for extent in shape)


def from_sizes(sizes: Sequence[Size]) -> Tensor:
    """The i64 vector of these sizes."""

    def pick(position: Expr) -> Expr:
        return reduce(lambda rest, n: select(position.eq(n), sizes[n], rest), range(len(sizes)), ZERO).to(I64)

    return compute([len(sizes)], pick)


def arange(start: Any, stop: Any, step: Any, dtype: DType) -> Tensor:
    """The bounds are Python numbers or sizes."""
    if not any(isinstance(bound, Expr) for bound in (start, stop, step)):
        if step == 0:
            raise InputError("a range's step cannot be 0")
        if any(isinstance(bound, float) for bound in (start, stop, step)):
            return compute([max(0, math.ceil((stop - start) / step))], lambda i: (i.to(F64) * step + start).to(dtype))
    if any(isinstance(bound, float) and not bound.is_integer() for bound in (start, stop, step)):
        raise UnsupportedError("a range with fractional bounds cannot have a dynamic length")
    first, last, stride = map(as_index, (start, stop, step))
    require(stride.ne(0), "a range's step cannot be 0")
    length = maximum(index.ceildiv(select(stride > 0, last - first, first - last), abs(stride)), 0)
    return compute([length], lambda i: (first + i * stride).to(dtype))


def known_values(x: Tensor, purpose: str) -> list[Any]:
    """The elements of a small tensor that the graph's structure depends on.

    They are Python numbers, or index expressions where they follow from dynamic dimensions.
    """
    if x.size.value is None:
        raise UnsupportedError(f"the length of {purpose} must be known at compile time")
    values = [_evaluate(x[index.unravel(const(n), x.shape)]) for n in range(x.size.value)]
    values = [value.to(INDEX) if value.op == "cast" and value.dtype.is_integer else value for value in values]
    if not all(value.op == "const" or (value.dtype is INDEX and not value.reads_memory) for value in values):
        sources = postorder([x], lambda tensor: tensor.operands)
        raise DataDependenceError(
            f"{purpose} must follow from constants and shapes, but it depends on tensor data",
            frozenset(tensor.name for tensor in sources if isinstance(tensor, Input)),
        )
    return [value if value.value is None else value.value for value in values]


def _evaluate(value: Expr) -> Expr:
    """Inline what `value` reads, as far as that is a few elements at fixed positions."""
    known: dict[Expr, Expr] = {}

    def one_step(node: Expr) -> Expr | None:
        if node.op == "element" and isinstance(node.attr, Compute) and all(arg.op == "const" for arg in node.args[:-1]):
            return transform(node.attr.at(node.args[:-1], node.args[-1]), unrolled)
        return None

    def needs(node: Expr) -> list[Expr]:
        formula = one_step(node)
        return [] if formula is None else find(formula, "element")

    def resolve(formula: Expr) -> Expr:
        return transform(formula, lambda node: known.get(node, node))

    for read in postorder(find(value, "element"), needs):
        formula = one_step(read)
        known[read] = read if formula is None else resolve(formula)
    resolved = resolve(value)
    return resolved if resolved is value else _evaluate(resolved)


def normalize_axis(axis: int, rank: int) -> int:
    if not -max(rank, 1) <= axis < max(rank, 1):
        raise InputError(f"axis {axis} is out of range for a tensor of rank {rank}")
    return axis % max(rank, 1)


def require_rank(x: Tensor, rank: int, role: str) -> None:
    if x.rank != rank:
        raise InputError(f"{role} must have {rank} dimensions, but its shape is {show_shape(x.shape)}")


def same_extent(a: Expr, b: Expr, role: str) -> Expr:
    require(a.eq(b), role + " must be equal, but they are {} and {}", a, b)
    return b if b.op == "const" else a


def _broadcast_extent(a: Expr, b: Expr) -> Expr:
    if a is b or b is ONE:
        return a
    if a is ONE:
        return b
    for cut, whole in ((a, b), (b, a)):
        if _is_cut_from(cut, whole):
            require(cut.eq(whole), "dimensions of {} and {} cannot be broadcast together", a, b)
            return whole
    require(a.eq(b) | a.eq(1) | b.eq(1), "dimensions of {} and {} cannot be broadcast together", a, b)
    return a if a.eq(1) is FALSE else b if b.eq(1) is FALSE else select(a.eq(1), b, a)


def _is_cut_from(cut: Expr, whole: Expr) -> bool:
    """Whether `cut` is min(whole, n) with n > 1, as from table[:length]. It is then 1 only if `whole` is."""
    return cut.op == "min" and whole in cut.args and all(arg is whole or arg.low > 1 for arg in cut.args)


def broadcast_shapes(*shapes: Sequence[Expr]) -> Shape:
    rank = max(map(len, shapes))
    padded = [(ONE,) * (rank - len(shape)) + tuple(shape) for shape in shapes]
    return tuple(reduce(_broadcast_extent, extents) for extents in zip(*padded, strict=True))


def broadcast_indices(shape: Sequence[Expr], indices: Sequence[Expr]) -> list[Expr]:
    """Where a tensor of `shape` is read for the element at `indices` of a broadcast result."""

    def position(extent: Expr, i: Expr) -> Expr:
        if extent is ONE:
            return ZERO
        never_stretched = extent.eq(1) is FALSE or (i.op == "axis" and _is_cut_from(extent, i.extent))
        return i if never_stretched else minimum(i, extent - 1)

    return [position(*pair) for pair in zip(shape, indices[len(indices) - len(shape) :], strict=True)]


def broadcast_to(x: Tensor, shape: Sequence[Size]) -> Tensor:
    target = checked_shape(shape)
    if x.rank > len(target):
        raise InputError(f"shape {show_shape(x.shape)} cannot be broadcast to {show_shape(target)}")
    for have, want in zip(reversed(x.shape), reversed(target), strict=False):
        require(have.eq(want) | have.eq(1), "a dimension of {} cannot be broadcast to {}", have, want)
    return x if x.shape == target else compute(target, lambda *i: x[broadcast_indices(x.shape, i)])


def elementwise(formula: Callable[..., Expr], *operands: Tensor) -> Tensor:
    """Map `formula` over tensors broadcast together. Narrow floats are widened, and the result rounded once."""
    narrow = [x.dtype for x in operands if x.dtype.widened is not x.dtype]

    def element(*indices: Expr) -> Expr:
        value = formula(*(x[broadcast_indices(x.shape, indices)].to(x.dtype.widened) for x in operands))
        return value.to(narrow[0]) if narrow and value.dtype.is_float else value

    return compute(broadcast_shapes(*(x.shape for x in operands)), element)


def cast(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype is dtype else compute(x.shape, lambda *indices: x[indices].to(dtype))
