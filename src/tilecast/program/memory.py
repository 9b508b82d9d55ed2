"""Where tensors live: weights and state in a block each, and intermediates in an arena or in growable buffers.

A growable buffer is an address and a capacity that the host program keeps. It serves a tensor whose size is known only
while running, and one that is assigned: an assignment exchanges two buffers, and copies nothing.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

from tilecast.ir.expr import ZERO, Expr, index, is_data_dependent
from tilecast.ir.expr.rewrite import estimate
from tilecast.ir.graph.steps import Assignment
from tilecast.ir.graph.tensors import Tensor
from tilecast.program.timeline import Action, last_reads, written_by
from tilecast.runtime.abi import ALIGNMENT


@dataclass(frozen=True)
class Block:
    """Byte offsets into one allocation. They are expressions where sizes are dynamic."""

    offsets: dict[Tensor, Expr]
    size: Expr


def footprint(tensor: Tensor) -> Expr:
    return index.ceildiv(tensor.size * tensor.dtype.bytes, ALIGNMENT) * ALIGNMENT


def _side_by_side(groups: Iterable[Sequence[Tensor]]) -> Block:
    offsets: dict[Tensor, Expr] = {}
    end = ZERO
    for group in groups:
        offsets |= dict.fromkeys(group, end)
        end += reduce(index.maximum, dict.fromkeys(map(footprint, group)))
    return Block(offsets, end)


def lay_out(tensors: Iterable[Tensor]) -> Block:
    """In the order of their first use, so that a call reads the block from front to back."""
    return _side_by_side([tensor] for tensor in dict.fromkeys(tensors))


def plan_memory(
    events: Sequence[Action], homes: Mapping[Tensor, Tensor], arguments: Collection[Tensor]
) -> tuple[Block, dict[Tensor, int]]:
    """The arena, and the numbers of the growable buffers. Neither holds the `arguments`, which are the caller's."""
    uses = [(x, position) for position, event in enumerate(events) for x in written_by(event)]
    lives: dict[Tensor, tuple[int, int]] = {}
    written = {x for x, _ in uses}
    for x, position in [*uses, *last_reads(events).items()]:
        if (home := homes.get(x, x)) in written:
            first, last = lives.get(home, (position, position))
            lives[home] = min(first, position), max(last, position)
    assigned = (x for event in events if isinstance(event, Assignment) for x in (*event.values, *event.targets))
    growing = {homes.get(x, x) for x in assigned} | {x for x in lives if is_data_dependent(*x.shape)}
    growables = _slots({x: life for x, life in lives.items() if x in growing})
    arena = _slots({x: life for x, life in lives.items() if x not in growing and x not in arguments})
    return _side_by_side(arena), {x: number for number, tenants in enumerate(growables) for x in tenants}


def _slots(lives: Mapping[Tensor, tuple[int, int]]) -> list[list[Tensor]]:
    """Give each tensor a slot that no live tensor occupies. A slot is as large as its largest tenant."""
    slots: list[list[Tensor]] = []
    capacity: list[int] = []
    ending: dict[int, list[int]] = defaultdict(list)
    free: list[int] = []  # The most recently freed come first, since they are the likeliest to be in cache.
    now = 0
    for tensor, (first, last) in lives.items():
        for position in range(now, first):
            free[:0] = ending.pop(position, ())
        now = first
        needed = estimate(footprint(tensor))
        if not free:
            free.append(len(slots))
            slots.append([])
            capacity.append(0)
        misfits = [(capacity[n] < needed, abs(capacity[n] - needed)) for n in free]
        slot = free.pop(misfits.index(min(misfits)))
        slots[slot].append(tensor)
        capacity[slot] = max(capacity[slot], needed)
        ending[last].append(slot)
    return slots
