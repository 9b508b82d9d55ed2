"""Where tensors live: the weights in one block, and the intermediates in one arena."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce

from tilecast.host.dispatches import Dispatch
from tilecast.ir import index
from tilecast.ir.expr import ZERO, Expr
from tilecast.ir.graph import Tensor
from tilecast.ir.rewrite import estimate
from tilecast.runtime.abi import ALIGNMENT


@dataclass(frozen=True)
class Block:
    """Byte offsets into one allocation. They are expressions where sizes are dynamic."""

    offsets: dict[Tensor, Expr]
    size: Expr


def _footprint(tensor: Tensor) -> Expr:
    return index.ceildiv(tensor.size * tensor.dtype.bytes, ALIGNMENT) * ALIGNMENT


def _side_by_side(groups: Iterable[Sequence[Tensor]]) -> Block:
    offsets: dict[Tensor, Expr] = {}
    end = ZERO
    for group in groups:
        offsets |= dict.fromkeys(group, end)
        end += reduce(index.maximum, dict.fromkeys(map(_footprint, group)))
    return Block(offsets, end)


def lay_out_weights(tensors: Iterable[Tensor]) -> Block:
    """In the order of their first use, so that a call reads the block from front to back."""
    return _side_by_side([tensor] for tensor in dict.fromkeys(tensors) if tensor.is_constant)


def plan_arena(dispatches: Sequence[Dispatch], elsewhere: Collection[Tensor], checked: Collection[Tensor]) -> Block:
    """Give each result a slot that no live tensor occupies. A slot is as large as its largest tenant.

    Tensors that are `checked` by the host program keep their slots to the end.
    """
    last_use: dict[Tensor, Dispatch | None] = {x: dispatch for dispatch in dispatches for x in dispatch.operands}
    last_use |= dict.fromkeys(checked)
    slots: list[list[Tensor]] = []
    capacity: list[int] = []
    slot_of: dict[Tensor, int] = {}
    free: list[int] = []  # The most recently freed come first, since they are the likeliest to be in cache.
    for dispatch in dispatches:
        if dispatch.result not in elsewhere:
            needed = estimate(_footprint(dispatch.result))
            if not free:
                free.append(len(slots))
                slots.append([])
                capacity.append(0)
            misfits = [(capacity[n] < needed, abs(capacity[n] - needed)) for n in free]
            slot = free.pop(misfits.index(min(misfits)))
            slots[slot].append(dispatch.result)
            slot_of[dispatch.result], capacity[slot] = slot, max(capacity[slot], needed)
        ending = dict.fromkeys(
            x for x in (*dispatch.operands, dispatch.result) if last_use.get(x, dispatch) is dispatch
        )
        free[:0] = [slot_of[tensor] for tensor in ending if tensor in slot_of]
    return _side_by_side(slots)
