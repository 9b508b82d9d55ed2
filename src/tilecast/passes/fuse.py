"""Fusion: deciding which tensors are stored, and inlining the rest into their readers.

Working back from the outputs, each stored tensor grows a *group* by absorbing producers that only the group
reads. A group ends as one of three things, each of which some kernel runs in a single pass:

- a map, with no reduction;
- a row operation, whose reductions all belong to the same rows (softmax, the norms, pooling);
- one contraction with an epilogue.
"""

import heapq
from collections.abc import Iterable

from tilecast.ir.expr import ONE, TRUE, Expr, index
from tilecast.ir.expr.patterns import axes_in, is_contraction
from tilecast.ir.expr.reduction import axes_of, is_fourier, is_sealed, stands_alone
from tilecast.ir.expr.rewrite import cost, estimate, find, postorder
from tilecast.ir.graph import Graph
from tilecast.ir.graph.tensors import Compute, Tensor, inlined, stored
from tilecast.ir.nest import extents, split_axes

LARGEST_GROUP = 96
MOST_READS_OF_ONE_TENSOR = 8
FEWEST_LANES = 8
MOST_FUSED_GATHERS = 128
MOST_DIVISIONS = 32  # In the indices of a read. Past that a copy is quicker, both to run and to compile.
# Instructions for each element that are better recomputed than stored. Rows may afford one exp.
RECOMPUTE_BUDGET = 6
ROW_RECOMPUTE_BUDGET = 28
# A row operation runs its rows in parallel, so one with few rows must be small.
FEWEST_ROWS = 2
LARGEST_SERIAL_SIZE = 2**18


def fuse(graph: Graph) -> Graph:
    facts = _Facts(graph)
    groups: dict[Tensor, list[Compute]] = {}
    absorbed: set[Tensor] = set()
    for tensor in reversed(graph.tensors):
        if isinstance(tensor, Compute) and tensor not in absorbed:
            groups[tensor] = _Group(tensor, facts).grow()
            absorbed.update(groups[tensor][1:])

    def rule(tensor: Compute, body: Expr) -> Tensor:
        if tensor in absorbed:
            return inlined(tensor.shape, body)
        locations = dict.fromkeys(place for member in reversed(groups[tensor]) for place in member.locations)
        return stored(tensor.shape, body, list(locations))

    return graph.rewrite(rule)


class _Facts:
    def __init__(self, graph: Graph) -> None:
        self.users = graph.users
        self.position = {tensor: position for position, tensor in enumerate(graph.tensors)}
        self.gathers = sum(isinstance(x, Compute) and any(map(_is_gather, x.reads)) for x in graph.tensors)
        # Tensors that elementwise steps alone lead to from a contraction, and from a plain reduction.
        self.epilogues: set[Tensor] = set()
        self.statistics: set[Tensor] = set()
        for tensor in graph.tensors:
            if not isinstance(tensor, Compute):
                continue
            if is_fourier(tensor.body):
                continue
            if tensor.reductions:
                (self.epilogues if is_contraction(tensor.reductions[0]) else self.statistics).add(tensor)
                continue
            own = [x for x in tensor.operands if x.size is tensor.size and x.is_constant == tensor.is_constant]
            if any(x in self.epilogues for x in own):
                self.epilogues.add(tensor)
            if any(x in self.statistics for x in own):
                self.statistics.add(tensor)


def _count(axes: Iterable[Expr]) -> int:
    return estimate(index.product(extents(list(axes))))


def _is_gather(read: Expr) -> bool:
    return any(position.reads_memory for position in read.args)


def _is_tangled(read: Expr) -> bool:
    """Whether a long chain of views lies behind the read."""
    moving = postorder([read], lambda node: [arg for arg in node.args if axes_in(arg)])
    return sum(node.op in ("floordiv", "mod") for node in moving) > MOST_DIVISIONS


class _Group:
    def __init__(self, root: Compute, facts: _Facts, is_trial: bool = False) -> None:
        self.root = root
        self.facts = facts
        self.is_trial = is_trial
        self.axes = frozenset(axis for axis in root.axes if axis.extent is not ONE)
        self.members: dict[Compute, None] = {}
        self.reads: dict[Tensor, dict[Expr, None]] = {}  # How the group reads each tensor, in the root's axes.
        self.frontier: list[tuple[int, Tensor]] = []
        self.contracted: set[Expr] = set()  # The axes that the group's contraction sums over.
        self.rows: frozenset[Expr] | None = None  # The axes that its other reductions depend on.
        self.recomputed = 0.0
        self._absorb(root, [root.body], self.axes)

    def grow(self) -> list[Compute]:
        while self.frontier and len(self.members) < LARGEST_GROUP:
            _, producer = heapq.heappop(self.frontier)
            reads = list(self.reads[producer])
            if isinstance(producer, Compute) and self._accepts(producer, reads):
                formulas = [producer.at(read.indices, read.mask) for read in reads]
                self._absorb(producer, formulas, axes_in(reads[0]))
        return list(self.members)

    def reaches_contraction(self) -> bool:
        self.grow()
        return bool(self.contracted)

    def _absorb(self, member: Compute, formulas: list[Expr], rows: frozenset[Expr]) -> None:
        self.members[member] = None
        for reduction in () if is_sealed(member.body) else member.reductions:
            if is_contraction(reduction):
                self.contracted.update(axes_of(reduction))
            else:
                self.rows = rows
        for read in (read for formula in formulas for read in find(formula, "element")):
            if read.tensor not in self.reads:
                heapq.heappush(self.frontier, (-self.facts.position[read.tensor], read.tensor))
            self.reads.setdefault(read.tensor, {})[read] = None

    def _accepts(self, producer: Compute, reads: list[Expr]) -> bool:
        if producer.is_constant != self.root.is_constant or stands_alone(producer.body):
            return False
        if is_sealed(self.root.body) and not self._is_signal(producer, reads):
            return False
        is_private = all(user in self.members for user in self.facts.users[producer])
        is_factor = any(read.free & self.contracted for read in reads)
        if not is_private or is_factor or len(reads) > MOST_READS_OF_ONE_TENSOR or any(map(_is_tangled, reads)):
            return False
        if producer in self.facts.epilogues:
            is_second_anchor = producer.reductions and self.contracted
            if self.rows is None and not is_second_anchor and self._is_reshuffle(producer, reads):
                return True
            # Something must be stored after a contraction, so it may as well be the end of its epilogue.
            if self.is_trial or _Group(producer, self.facts, is_trial=True).reaches_contraction():
                return False
        if producer.reductions:
            return self._is_row_statistic(producer, reads)
        return self._is_row_shaped(producer, reads) or self._affords_recomputing(producer, reads)

    def _is_signal(self, producer: Compute, reads: list[Expr]) -> bool:
        """Whether it is a map that a Fourier transform reads once, and not the table that all rows share."""
        is_map = (
            not producer.reductions and producer not in self.facts.epilogues and producer not in self.facts.statistics
        )
        return is_fourier(self.root.body) and is_map and all(axes_in(read) & self.axes for read in reads)

    def _is_reshuffle(self, producer: Compute, reads: list[Expr]) -> bool:
        """Whether each element of the root reads its own element of `producer`, by an index that tiles well."""
        read = reads[0]
        if len(reads) > 1 or axes_in(read) != self.axes or read.mask is not TRUE:
            return False
        if _count(self.axes) > estimate(producer.size) or _is_gather(read):
            return False
        axes, read = split_axes([axis for axis in self.root.axes if axis in self.axes], read)
        stays_planar = None in self.facts.users[self.root] or _count(self.root.axes[1:2]) < FEWEST_LANES
        if stays_planar and axes and axes[-1] not in self.axes and axes[-1].extent.high < FEWEST_LANES:
            return False  # Its results would be stored one by one.
        slopes = [[index.stride(position, axis) for position in read.indices if axis in position.free] for axis in axes]
        return all(len(slope) == 1 and slope[0] is not None for slope in slopes)

    def _is_row_shaped(self, producer: Compute, reads: list[Expr]) -> bool:
        """Whether the group reads one element of a reduction's result for each of its rows."""
        read = reads[0]
        rows = axes_in(reads[0])
        if producer not in self.facts.statistics or len(reads) > 1 or self.contracted or self.root.body.op == "scan":
            return False
        if not rows <= self.axes or self.rows not in (None, rows) or read.mask is not TRUE:
            return False
        return _count(rows) <= estimate(producer.size) and not _is_gather(read)

    def _is_row_statistic(self, producer: Compute, reads: list[Expr]) -> bool:
        rows = axes_in(reads[0])
        is_parallel = rows == self.axes or _count(rows) >= FEWEST_ROWS or _count(self.axes) <= LARGEST_SERIAL_SIZE
        return is_parallel and self._is_row_shaped(producer, reads)

    def _affords_recomputing(self, producer: Compute, reads: list[Expr]) -> bool:
        def points(read: Expr) -> Iterable[Expr]:
            """Both sides of a choice are computed together, as are the parts of a complex number."""
            return (
                axis
                for axis in self.axes
                if axis in read.free or axis is not self.root.axes[-1] or axis.extent.value != 2
            )

        passes = [
            _count((self.rows or frozenset()) | axes_in(r) if axes_in(r) - self.axes else points(r)) for r in reads
        ]
        if sum(passes) >= estimate(producer.size) and all(any(map(_is_gather, x)) for x in (reads, producer.reads)):
            return False  # Chained gathers wait for each other's cache misses, and scatter ever more widely.
        is_part = len(reads) == 1 and reads[0].mask is not TRUE and self.rows is None
        if is_part and producer.body.op == "element" and _is_gather(producer.body):
            # As a part of a concatenation it is not repeated. But each such part is code of its own.
            return self.facts.gathers <= MOST_FUSED_GATHERS
        repeated = max(sum(passes) - estimate(producer.size), 0) / max(*passes, 1)
        waste = self.recomputed + repeated * max(cost(producer.body), 1)
        if waste > (RECOMPUTE_BUDGET if self.rows in (None, self.axes) else ROW_RECOMPUTE_BUDGET):
            return False
        self.recomputed = waste
        return True
