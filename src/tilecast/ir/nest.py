"""Loop nests: what a dispatch computes, with tensors reduced to pointers and offsets.

A nest has canonical names, so the dispatches of twelve equal layers have one nest, and one kernel.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tilecast.ir.expr import FALSE, ONE, ZERO, Expr, axis, index, scalar, variable
from tilecast.ir.expr.patterns import is_attention
from tilecast.ir.expr.reduction import axes_of, bind, operands_of, reducer_of
from tilecast.ir.expr.results import result_pointer
from tilecast.ir.expr.rewrite import estimate, find, substitute, transform, walk
from tilecast.ir.graph.tensors import Compute, Tensor
from tilecast.support.dtypes import POINTER

RESULT = result_pointer(0)


@dataclass(frozen=True)
class LoopNest:
    """Stores `value` for every point of `axes`, in row-major order."""

    axes: tuple[Expr, ...]
    value: Expr
    constants: frozenset[Expr] = frozenset()  # The pointers whose contents the compiler knows.
    laid_out: frozenset[Expr] = frozenset()  # Those of them that must be read as they lie.
    is_in_place: bool = False  # Whether the result of a scatter holds, beforehand, what it starts from.
    in_place_if: Expr = FALSE  # Or else when it does, since a caller has given both the same memory.

    @property
    def offset(self) -> Expr:
        return index.ravel(self.axes, extents(self.axes))

    @property
    def size(self) -> Expr:
        return index.product(extents(self.axes))

    @cached_property
    def results(self) -> list[Expr]:
        """The pointers that it stores to."""
        return [RESULT, *(result_pointer(node.attr) for node in find(self.value, "also"))]

    def __str__(self) -> str:
        loops = ", ".join(f"{a} < {a.extent}" for a in self.axes)
        pointers = {load.pointer for load in find(self.value, "load")}
        kinds = {"constant": self.constants, "laid out": self.laid_out}
        types = sorted(" ".join([str(p), *(kind for kind, own in kinds.items() if p in own)]) for p in pointers)
        text = f"for {loops}: {self.value.dtype} = {self.value} with {', '.join(types)}"
        if self.in_place_if is not FALSE:
            return f"{text} in place if {self.in_place_if}"
        return f"{text} in place" if self.is_in_place else text


def extents(axes: Sequence[Expr]) -> list[Expr]:
    return [a.extent for a in axes]


def operand_pointer(position: int) -> Expr:
    return variable(f"p{position}", POINTER)


def as_loads(value: Expr, pointers: dict[Tensor, Expr]) -> Expr:
    def load(node: Expr) -> Expr:
        if node.op != "element":
            return node
        return scalar.load(pointers[node.tensor], node.tensor.offset(node.indices), node.dtype, node.mask)

    return transform(value, load)


def with_canonical_reductions(value: Expr) -> Expr:
    bound = dict.fromkeys(a for reduction in find(value, "reduce") for a in axes_of(reduction))
    renamed = {a: axis(f"k{n}", a.extent) for n, a in enumerate(bound)}
    return transform(value, lambda node: renamed.get(node, node)) if renamed else value


def nest_of(tensor: Compute) -> LoopNest:
    """Its pointers are numbered as `tensor.operands` are."""
    pointers = {operand: operand_pointer(n) for n, operand in enumerate(tensor.operands)}
    axes = tuple(tensor.axes[d] for d in tensor.layout if tensor.shape[d] is not ONE)
    constants = frozenset(
        pointers[operand] for operand in tensor.operands if operand.is_constant and not tensor.is_constant
    )
    laid_out = frozenset(pointers[operand] for operand in tensor.operands if operand.is_laid_out)
    return LoopNest(axes, with_canonical_reductions(as_loads(tensor.body, pointers)), constants, laid_out)


def _divisions(value: Expr) -> list[Expr]:
    return [node for node in walk(value) if node.op in ("floordiv", "mod")]


def split_axes(axes: Sequence[Expr], value: Expr, least_innermost: int = 1) -> tuple[list[Expr], Expr]:
    """Where `value` divides an axis by a factor of its extent, use two axes instead, which undoes a reshape."""
    axes = list(axes)
    scanned = value.args[1] if value.op == "scan" else None  # A scan runs along one axis, which must stay whole.
    while True:
        for whole, divisor in (node.args for node in _divisions(value) if node.args[0] is not scanned):
            count = index.exact_quotient(whole.extent, divisor) if whole in axes and index.is_size(divisor) else None
            if count is not None and (whole is not axes[-1] or divisor.high >= least_innermost):
                outer, inner = axis(f"{whole.attr}o", count), axis(f"{whole.attr}i", divisor)
                position = axes.index(whole)
                axes[position : position + 1] = [a for a in (outer, inner) if a.extent is not ONE]
                value = substitute(value, {whole: outer * divisor + inner})
                break
        else:
            return axes, value


def flattened(axes: Sequence[Expr], position: Expr) -> dict[Expr, Expr]:
    """What each of `axes` is when one row-major `position` runs over them all."""
    return dict(zip(axes, index.unravel(position, extents(axes)), strict=True))


def merge_axes(axes: Sequence[Expr], value: Expr) -> tuple[list[Expr], Expr]:
    """Run neighbouring axes as one wherever that adds no division to `value`."""
    axes = list(axes)
    for position in reversed(range(len(axes) - 1)):
        pair = axes[position : position + 2]
        whole = axis(f"{pair[0].attr}m", index.product(extents(pair)))
        merged = substitute(value, flattened(pair, whole))
        if not any(whole in node.free for node in _divisions(merged)):
            axes[position : position + 2] = [whole]
            value = merged
    return axes, value


def normalized(nest: LoopNest, least_innermost: int) -> LoopNest:
    """The same nest in as few axes as keep its offsets linear."""

    def normalize_reduction(node: Expr) -> Expr:
        if node.op != "reduce" or is_attention(node):
            return node
        axes, term = merge_axes(*split_axes(axes_of(node), operands_of(node)[0]))
        return bind(reducer_of(node), [term], axes)

    axes, value = split_axes(nest.axes, transform(nest.value, normalize_reduction), least_innermost)
    if value.op != "scan":
        axes, value = merge_axes(axes, value)
    return replace(nest, axes=tuple(axes), value=value)


def stride_of(load: Expr, along: Expr) -> Expr | None:
    """How far apart the elements are that a load reads along an axis, or None if that is uneven."""
    return index.stride(load.offset, along)


def typical_stride(load: Expr, along: Expr) -> int:
    """The size of a load's stride as a number, to order axes by. An uneven one counts as 0."""
    stride = stride_of(load, along)
    return 0 if stride is None else abs(estimate(stride))


def is_streamed(value: Expr, along: Expr) -> bool:
    """Whether all of `value`'s loads are plain vector loads or broadcasts when lanes run along this axis."""
    return all(stride_of(load, along) in (ZERO, ONE) for load in find(value, "load"))
