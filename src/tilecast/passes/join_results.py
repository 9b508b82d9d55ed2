"""Storing several tensors from one loop nest, where fusion had to keep them apart because others read them too.

So an optimiser's update is one pass over memory, and so is a residual sum with its norm and that norm's statistics.
Each member of a *joint* has an element for each point of the largest one, its root, or else for each of its rows.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from tilecast.ir.expr import ONE, TRUE, ZERO, Expr, index
from tilecast.ir.expr.patterns import anchor_of, axes_in, lookups_in
from tilecast.ir.expr.reduction import stands_alone
from tilecast.ir.expr.results import also
from tilecast.ir.expr.rewrite import cost, estimate, substitute, walk
from tilecast.ir.graph import Graph
from tilecast.ir.graph.tensors import Compute, Tensor, further, positions_for
from tilecast.ir.nest import extents
from tilecast.passes.fuse import FEWEST_ROWS, LARGEST_SERIAL_SIZE

MOST_MEMBERS = 8
MOST_NODES = 500
RECOMPUTE_BUDGET = 12  # Instructions that each pass over a row may repeat.
MOST_PASSES = 3


@dataclass(frozen=True)
class _Member:
    """In the root's axes."""

    offset: Expr
    value: Expr


@dataclass(frozen=True)
class _Joint:
    root: Compute
    members: Mapping[Compute, _Member]

    @classmethod
    def of(cls, root: Compute) -> "_Joint":
        return cls(root, {root: _Member(root.offset(positions_for(root.shape)), root.body)})

    @property
    def axes(self) -> list[Expr]:
        return [self.root.axes[d] for d in self.root.layout if self.root.shape[d] is not ONE]

    @property
    def nodes(self) -> list[Expr]:
        return walk(*(member.value for member in self.members.values()))

    def with_producer(self, producer: Compute) -> "_Joint | None":
        reads = [node for node in self.nodes if node.op == "element" and node.tensor is producer]
        in_order = [read for read in reads if self._covers(read)]
        if len(in_order) != 1 or any(read.mask is not TRUE for read in reads):
            return None
        again = [read for read in reads if read not in in_order]
        is_cheap = not producer.reductions and cost(producer.body) <= RECOMPUTE_BUDGET and len(again) <= MOST_PASSES
        if again and not (is_cheap and all(self._is_a_pass(read) for read in again)):
            return None
        formulas = {read: producer.at(read.indices) for read in reads}
        members = {x: replace(each, value=substitute(each.value, formulas)) for x, each in self.members.items()}
        (read,) = in_order
        return _Joint(self.root, {**members, producer: _Member(producer.offset(read.indices), formulas[read])})

    def _covers(self, read: Expr) -> bool:
        """Whether some of the root's axes go through all of a tensor, in the order of its memory."""
        axes = [axis for axis in self.axes if axis in read.free]
        is_in_order = read.tensor.offset(read.indices) is index.ravel(axes, extents(axes))
        return is_in_order and index.product(extents(axes)) is read.tensor.size

    def _is_a_pass(self, read: Expr) -> bool:
        """Whether reductions make the read, and only once for each element."""
        axes = axes_in(read)
        return not axes <= set(self.axes) and index.product(axis.extent for axis in axes) is read.tensor.size

    def with_consumer(self, consumer: Compute) -> "_Joint | None":
        """One that takes members element by element, as a conversion or a reshaped copy does."""
        own = consumer.offset(positions_for(consumer.shape))
        reads = [read for read in consumer.reads if read.tensor in self.members]
        sources = {read: self.members[x] for read in reads if isinstance(x := read.tensor, Compute)}
        offsets = {source.offset for source in sources.values()}
        if consumer.reductions or len(offsets) != 1:
            return None
        if any(x.tensor.size is not consumer.size or x.tensor.offset(x.indices) is not own for x in reads):
            return None
        if any(read.mask is not TRUE for read in reads):
            return None
        (offset,) = offsets
        places = index.unravel(offset, [consumer.shape[d] for d in consumer.layout])
        axes = {consumer.axes[d]: place for d, place in zip(consumer.layout, places, strict=True)}
        value = substitute(consumer.body, axes | {read: source.value for read, source in sources.items()})
        return _Joint(self.root, {**self.members, consumer: _Member(offset, value)})

    @property
    def is_one_loop_nest(self) -> bool:
        """Whether all its reductions belong to the same rows, and each member either to those or to all points."""
        nodes = self.nodes
        everything = frozenset(self.axes)
        rows = {axes_in(node) for node in nodes if node.op == "reduce"}
        if len(rows) > 1 or len(nodes) > MOST_NODES or len(self.members) > MOST_MEMBERS:
            return False
        if any(node.op == "element" and node.tensor in self.members for node in nodes):  # It would read itself.
            return False
        # Chained gathers wait for each other's cache misses.
        gathering = [x for x in self.members if any(map(lookups_in, x.reads))]
        if any(x in gathering for member in gathering for x in member.operands):
            return False
        for axes in rows - {everything}:
            count = estimate(index.product(axis.extent for axis in axes))
            if not axes <= everything or (count < FEWEST_ROWS and estimate(self.root.size) > LARGEST_SERIAL_SIZE):
                return False
        return all(axes_in(member.offset) in {everything, *rows} for member in self.members.values())


def join_results(graph: Graph) -> Graph:
    joiner = _Joiner(graph)
    replacements: dict[Tensor, Tensor] = {}
    for root in sorted(joiner.free, key=lambda x: (estimate(x.size), joiner.position[x]), reverse=True):
        if root in joiner.free and len((joint := joiner.grown(root)).members) > 1:
            joiner.settle(joint)
            replacements |= _stored_together(joint, graph)
    return graph.rewrite(Compute.with_body, replacements) if replacements else graph


class _Joiner:
    """A joint runs where its root did. So a member's other readers must come later, and its other operands earlier."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.position = {tensor: position for position, tensor in enumerate(graph.tensors)}
        self.free = {x for x in graph.tensors if isinstance(x, Compute) and _is_plain(x)}

    def settle(self, joint: _Joint) -> None:
        self.free -= joint.members.keys()
        self.position |= dict.fromkeys(joint.members, self.position[joint.root])

    def grown(self, root: Compute) -> _Joint:
        joint = self._with_consumers(_Joint.of(root), root)
        tried = set(joint.members)
        while producers := [x for member in joint.members for x in member.operands if x not in tried]:
            producer = max(producers, key=self.position.__getitem__)
            tried.add(producer)  # type: ignore[arg-type]
            if isinstance(producer, Compute) and self._is_shared(producer) and self._may_join(producer, root):
                larger = joint.with_producer(producer)
                larger = larger and self._with_consumers(larger, producer)
                if larger and larger.is_one_loop_nest and self._keeps_the_order(larger):
                    joint = larger
                    tried.update(joint.members)
        return joint

    def _with_consumers(self, joint: _Joint, member: Compute) -> _Joint:
        for user in self.graph.users[member] if self._is_shared(member) else ():
            if isinstance(user, Compute) and user not in joint.members and self._may_join(user, joint.root):
                larger = joint.with_consumer(user)
                if larger and larger.is_one_loop_nest and self._keeps_the_order(larger, user):
                    joint = larger
        return joint

    def _is_shared(self, tensor: Tensor) -> bool:
        """If not, it is stored because some pass wanted that."""
        return len(self.graph.users[tensor]) > 1

    def _may_join(self, tensor: Compute, root: Compute) -> bool:
        return tensor in self.free and self.graph.first_step[tensor] == self.graph.first_step[root]

    def _keeps_the_order(self, joint: _Joint, *only: Compute) -> bool:
        here = self.position[joint.root]
        members = only or joint.members
        operands = (x for member in members for x in member.operands if x not in joint.members)
        users = (x for member in members for x in self.graph.users[member] if x and x not in joint.members)
        return all(self.position[x] < here for x in operands) and all(self.position[x] > here for x in users)


def _is_plain(tensor: Compute) -> bool:
    is_special = stands_alone(tensor.body) or (tensor.reductions and anchor_of(tensor.body) is not None)
    return not (is_special or tensor.is_constant or tensor.size is ZERO)


def _stored_together(joint: _Joint, graph: Graph) -> dict[Tensor, Tensor]:
    root = joint.root
    others = [x for x in joint.members if x is not root and any(y not in joint.members for y in graph.users[x])]
    body = joint.members[root].value
    for number, tensor in enumerate(others, 1):
        body = also(body, number, joint.members[tensor].offset, joint.members[tensor].value)
    locations = dict.fromkeys(place for x in sorted(joint.members, key=lambda x: x.serial) for place in x.locations)
    owner = Compute(root.shape, body, list(locations), root.layout, root.storage)
    return {root: owner, **{tensor: further(owner, number, tensor) for number, tensor in enumerate(others, 1)}}
