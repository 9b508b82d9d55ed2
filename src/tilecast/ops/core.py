"""Making tensors, broadcasting them, and mapping formulas over them."""

import math
import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import reduce
from typing import Any

from tilecast.errors import DataDependenceError, InputError, UnsupportedError
from tilecast.ir.expr import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Expr,
    Operand,
    Size,
    as_index,
    const,
    index,
    is_data_dependent,
    reduction,
)
from tilecast.ir.expr.printing import show_shape
from tilecast.ir.expr.reduction import unrolled
from tilecast.ir.expr.rewrite import find, postorder, transform
from tilecast.ir.expr.scalar import apply, bitcast, maximum, minimum, select
from tilecast.ir.graph.recording import compute, current_recording, require
from tilecast.ir.graph.steps import Assignment
from tilecast.ir.graph.tensors import Compute, Shape, Tensor, inputs_behind, positions_for
from tilecast.ops.complex_formulas import counterpart
from tilecast.support.dtypes import BOOL, F64, I64, INDEX, DType, unsigned

has_row_kernels: ContextVar[bool] = ContextVar("has_row_kernels", default=False)  # As the target says.


def as_value(value: Operand, dtype: DType) -> Expr:
    return value.to(dtype) if isinstance(value, Expr) else const(value, dtype)


def full(shape: Sequence[Size], value: Operand, dtype: DType) -> Tensor:
    return compute(checked_shape(shape), lambda *_: as_value(value, dtype))


def checked_shape(shape: Sequence[Size]) -> Shape:
    for extent in shape:
        require(as_index(extent) >= 0, "a dimension would be negative: {}", extent)
    return tuple(settled(maximum(extent, 0)) for extent in shape)


def read_size(value: Expr) -> Expr:
    """An index that may depend on data, as a size that the host program works out before it is needed."""
    current = current_recording()
    if value.op in ("const", "size") or not (value.reads_memory or is_data_dependent(value)) or current.inlines:
        return value
    if value not in current.known:
        current.consulted.append(value)
        current.known[value] = named_size(value, value.low, value.high)
    return current.known[value]


def named_size(value: Expr, least: float, greatest: float) -> Expr:
    """A size that the host program works out here, so that kernels need not know its formula."""
    size = current_recording().new_size(least, greatest)
    current_recording().steps.append(Assignment(TRUE, (value,), (size,)))
    return size


def settled(size: Expr) -> Expr:
    """A formula in data-dependent sizes as one size, which keeps kernels' indices simple and bounded."""
    return read_size(size) if is_data_dependent(size) else size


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
    if any(
        bound.dtype.is_float if isinstance(bound, Expr) else isinstance(bound, float) and not bound.is_integer()
        for bound in (start, stop, step)
    ):
        first, last, stride = (as_value(bound, F64) for bound in (start, stop, step))
        require(stride.ne(0), "a range's step cannot be 0")
        length = read_size(maximum(apply("ceil", (last - first) / stride).to(INDEX), 0))
        return compute([length], lambda i: (i.to(F64) * stride + first).to(dtype))
    first, last, stride = map(as_index, (start, stop, step))
    require(stride.ne(0), "a range's step cannot be 0")
    length = settled(maximum(index.ceildiv(select(stride > 0, last - first, first - last), abs(stride)), 0))
    return compute([length], lambda i: (first + i * stride).to(dtype))


def elements_of(x: Tensor, purpose: str) -> list[Expr]:
    """Those of a small tensor. Whole numbers come as indices."""
    if x.size.value is None:
        raise UnsupportedError(f"the length of {purpose} must be known at compile time")
    if x.size.value > 2**16:
        raise UnsupportedError(f"{purpose} has {x.size} elements; the limit is 65,536")
    values = [evaluated(x[index.unravel(const(n), x.shape)]) for n in range(x.size.value)]
    return [value.to(INDEX) if value.dtype.is_integer and value.op != "const" else value for value in values]


def sizes_in(x: Tensor, purpose: str) -> list[Any]:
    """The elements of a small tensor of integers, as Python numbers or else as sizes."""
    return [read_size(value) if value.value is None else value.value for value in elements_of(x, purpose)]


def known_values(x: Tensor, purpose: str) -> list[Any]:
    """The elements of a small tensor that the graph's structure depends on.

    They are Python numbers, or index expressions where they follow from dynamic dimensions.
    """
    values = elements_of(x, purpose)
    if not all(value.op == "const" or (value.dtype is INDEX and not value.reads_memory) for value in values):
        raise DataDependenceError(
            f"{purpose} must follow from constants and shapes, but it depends on tensor data",
            inputs_behind([x]),
        )
    return [value if value.value is None else value.value for value in values]


def evaluated(value: Expr) -> Expr:
    """`value` in terms of sizes alone, if it follows from a few elements at fixed positions, or else as it is."""
    known: dict[Expr, Expr] = {}

    def one_step(node: Expr) -> Expr | None:
        if node.op == "element" and isinstance(node.tensor, Compute) and all(arg.op == "const" for arg in node.indices):
            return transform(node.tensor.at(node.indices, node.mask), unrolled)
        return None

    def needs(node: Expr) -> list[Expr]:
        formula = one_step(node)
        return [] if formula is None else find(formula, "element")

    def resolve(formula: Expr) -> Expr:
        return transform(formula, lambda node: known.get(node, node))

    for read in postorder(find(value, "element"), needs):
        formula = one_step(read)
        result = read if formula is None else resolve(formula)
        if result.reads_memory and formula is not None and result is not formula:  # An index has become known.
            result = evaluated(result)
        known[read] = result if not result.reads_memory and not find(result, "reduce") else read
    resolved = resolve(value)
    return resolved if resolved is value else evaluated(resolved)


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
        if cut.op == "min" and whole in cut.args:  # As a mask that is cut to the keys' length. It cannot be the longer.
            fits = cut.eq(whole) if _is_cut_from(cut, whole) else cut.eq(whole) | cut.eq(1)
            require(fits, "dimensions of {} and {} cannot be broadcast together", a, b)
            return whole
    require(a.eq(b) | a.eq(1) | b.eq(1), "dimensions of {} and {} cannot be broadcast together", a, b)
    if a.eq(1) is FALSE:
        return a
    if b.eq(1) is FALSE:
        return b
    return settled(select(a.eq(1), b, a))


def _is_cut_from(cut: Expr, whole: Expr) -> bool:
    """Whether `cut` is min(whole, n) with n > 1, as from table[:length]. It is then 1 only if `whole` is."""
    return cut.op == "min" and whole in cut.args and all(arg is whole or arg.low > 1 for arg in cut.args)


def require_all(holds: Tensor, message: str) -> None:
    """Refuse any call in which an element of `holds` is false."""
    everywhere = holds[positions_for(holds.shape)]
    if everywhere is not TRUE:
        require(reduction.reduce("min", holds.shape, lambda *at: holds[at]), message)


def require_divisor(divisor: Tensor) -> None:
    """For sources in which dividing integers by zero is an error."""
    if divisor.dtype.is_integer:
        require_all(elementwise(lambda v: v.ne(0), divisor), "an integer is divided by zero")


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
    if any(x.dtype.is_complex for x in operands):
        formula = counterpart(formula)
    narrow = [x.dtype for x in operands if x.dtype.widened is not x.dtype]

    def element(*indices: Expr) -> Expr:
        value = formula(*(x[broadcast_indices(x.shape, indices)].to(x.dtype.widened) for x in operands))
        return value.to(narrow[0]) if narrow and value.dtype.is_float else value

    return compute(broadcast_shapes(*(x.shape for x in operands)), element)


def cast(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype is dtype else compute(x.shape, lambda *indices: x[indices].to(dtype))


def reinterpret(x: Tensor, dtype: DType) -> Tensor:
    """The same bits. A narrower type adds a last axis, and a wider one takes the last axis, least significant first."""
    ratio = max(x.dtype.width, dtype.width) // min(x.dtype.width, dtype.width)
    wide = unsigned(max(x.dtype.bits, dtype.bits))
    if dtype.is_complex or x.dtype.is_complex:
        raise UnsupportedError("not implemented for complex numbers")

    def bits(*i: Size) -> Expr:
        return (x[i] if x.dtype is BOOL else bitcast(x[i], unsigned(x.dtype.bits))).to(wide)

    def value(word: Expr) -> Expr:
        word = word & 2**dtype.width - 1 if dtype.width < 8 else word
        return word.to(BOOL) if dtype is BOOL else bitcast(word.to(unsigned(dtype.bits)), dtype)

    if dtype.width == x.dtype.width:
        return compute(x.shape, lambda *i: value(bits(*i)))
    if dtype.width < x.dtype.width:
        return compute([*x.shape, ratio], lambda *i: value(apply("shr", bits(*i[:-1]), (i[-1] * dtype.width).to(wide))))
    require(x.shape[-1].eq(ratio), f"{ratio} elements make one {dtype}, but there are {{}}", x.shape[-1])
    return compute(
        x.shape[:-1], lambda *i: value(reduce(operator.or_, (bits(*i, n) << n * x.dtype.width for n in range(ratio))))
    )
