"""ATen's ops that address memory. Converters are called as described in `operators`.

Tensors here have no addresses. So a storage is rebuilt from the tensor that owns it, in the order that torch recorded.
"""

import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from msgspec import structs
from torch.fx import Node

from tilecast import ops
from tilecast.errors import UnsupportedError
from tilecast.frontends.program import Converters
from tilecast.frontends.torch.guards import Sizes
from tilecast.frontends.torch.nodes import example_of, is_fresh, is_in_place, name_of
from tilecast.ir.expr import Expr, Size, as_index, index
from tilecast.ir.expr.rewrite import postorder
from tilecast.ir.graph.recording import require
from tilecast.ir.graph.tensors import Tensor
from tilecast.runtime.manifest import InputLayout

CONVERTERS = Converters()

# Their results are row-major, however their operands lie.
_ROW_MAJOR = frozenset({"addmm", "bmm", "embedding", "layer_norm", "linear", "matmul", "mm", "softmax"})


def hints(numbers: Sequence[Any]) -> list[int]:
    return [n if isinstance(n, int) else n.node.hint for n in numbers]


def _is_dense(example: torch.Tensor) -> bool:
    like = np.lib.stride_tricks.as_strided(np.empty(0, np.uint8), hints(example.shape), hints(example.stride()))
    return bool(like.transpose(memory_order(example)).flags.c_contiguous)


def memory_order(example: torch.Tensor) -> list[int]:
    """The axes as they are stored, outermost first."""
    strides = hints(example.stride())
    return sorted(range(example.ndim), key=lambda axis: -strides[axis])


def _replayed(node: Node) -> tuple[Node, Any]:
    """The node that owns this one's memory, and this one's example as a view of that one's.

    A file records neither storages nor offsets, so the views are taken again.
    """
    call: Any = node.args[0] if node.target is operator.getitem else node
    if is_fresh(call) or not isinstance(call.target, torch._ops.OpOverload) or not isinstance(call.args[0], Node):
        return node, example_of(node)
    owner, operand = _replayed(call.args[0])
    args, kwargs = torch.fx.map_arg((call.args[1:], call.kwargs), example_of)
    view = operand if is_in_place(call) else call.target(operand, *args, **kwargs)
    view = view if call is node else view[node.args[1]]
    return (owner, view) if view.untyped_storage() is operand.untyped_storage() else (node, example_of(node))


@dataclass
class Memory:
    """The values of a graph's nodes, and the storage behind them. `layouts` collects what that assumes of `inputs`."""

    sizes: Sizes
    values: dict[Node, Any]
    inputs: Sequence[Node] = ()
    layouts: dict[Node, InputLayout] = field(default_factory=dict)
    has_absolute_offsets: bool = False

    def storage(self, node: Node, offset: Size | None) -> tuple[Tensor, Expr]:
        """The owner with its axes in memory order, and where in it `offset` lies, or else the node does."""
        owner, view = _replayed(node)
        example = example_of(owner)
        if view.dtype != example.dtype or view.is_conj() != example.is_conj() or view.is_neg() != example.is_neg():
            raise UnsupportedError("its operand is a view of another type")
        order = memory_order(example)
        stored = ops.transpose(self.values[owner], order)
        for n, axis in enumerate(order):
            is_dense = self.sizes.of(example.stride(axis)).eq(index.product(stored.shape[n + 1 :]))
            if (is_dense | stored.shape[n].eq(1) | stored.size.eq(0)).value is False:
                raise UnsupportedError("its operand is a view of a tensor that is not dense")
        self.assume_layouts(owner)
        if offset is not None:
            self.has_absolute_offsets = True
            if owner in self.layouts:
                self.layouts[owner].offset = int(example.storage_offset())
        start = self.sizes.of(view.storage_offset()) if offset is None else as_index(offset)
        return stored, start - self.sizes.of(example.storage_offset())

    def assume_layouts(self, node: Node) -> None:
        """Of the inputs whose strides may reach this node's. It may be of the program before it was decomposed."""
        sources = postorder([node], lambda each: [] if name_of(each.target) in _ROW_MAJOR else each.all_input_nodes)
        names = {each.name for each in sources}
        for x in self.inputs:
            if x.name in names and _is_dense(example_of(x)):
                self.layouts.setdefault(x, InputLayout(self.inputs.index(x), memory_order(example_of(x)), None))

    def assumed_layouts(self, first: int = 0, updated: Collection[int] = ()) -> tuple[InputLayout, ...]:
        """Decomposing gives an updated input's new value a storage of its own, which begins with it."""
        layouts = [
            structs.replace(self.layouts[x], input=n) for n, x in enumerate(self.inputs, first) if x in self.layouts
        ]
        for layout in layouts:
            if self.has_absolute_offsets and layout.input in updated and layout.offset is None:
                layout.offset = 0
        return tuple(layouts)


def _elements(flat: Tensor, shape: Sequence[Size], strides: Sequence[Size], start: Expr) -> ops.Selection:
    extents = ops.checked_shape(shape)

    def place(at: Sequence[Size]) -> list[Expr]:
        return [start + sum(i * stride for i, stride in zip(at, strides, strict=True))]

    (last,) = place([extent - 1 for extent in extents])
    fits = index.product(extents).eq(0) | ((start >= 0) & (last < flat.size))
    require(fits, "it reaches memory outside its operand")
    return extents, place


@CONVERTERS.of("sym_stride")
def _stride(x: Tensor, axis: int, *, node: Node, memory: Memory) -> Expr:
    return memory.sizes.of(example_of(node.args[0]).stride(axis))


@CONVERTERS.of("as_strided", "as_strided_copy")
def _as_strided(
    x: Tensor, shape: Sequence[Size], strides: Sequence[Size], offset: Any = None, *, node: Node, memory: Memory
) -> Tensor:
    stored, start = memory.storage(node.all_input_nodes[0], offset)
    flat = ops.reshape(stored, [stored.size])
    return ops.gather(flat, _elements(flat, shape, strides, start))


@CONVERTERS.of("as_strided_scatter")
def _as_strided_scatter(
    x: Tensor,
    update: Tensor,
    shape: Sequence[Size],
    strides: Sequence[Size],
    offset: Any = None,
    *,
    node: Node,
    memory: Memory,
) -> Tensor:
    """Torch copies the whole storage, changes that, and takes the same view of it."""
    operand = node.all_input_nodes[0]
    stored, start = memory.storage(operand, offset)
    flat = ops.reshape(stored, [stored.size])
    changed = ops.scatter(flat, _elements(flat, shape, strides, start), update)
    own_strides = list(map(memory.sizes.of, example_of(operand).stride()))
    return ops.gather(changed, _elements(changed, x.shape, own_strides, memory.storage(operand, None)[1]))
