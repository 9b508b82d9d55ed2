"""Translating nodes in order, where a rank hangs on a condition that only a call settles.

Exporters spell `x.squeeze(1)` on a dynamic axis as an `If` whose branches differ in rank, and a `Squeeze` without axes
drops whatever is 1. A tensor has one rank here, so the nodes that follow move into both sides of a branch, until the
ranks agree again, or until one side proves invalid:

    z = If(n == 1, Squeeze(x), x)        y = branch(n == 1, Reshape(Squeeze(x), [-1]),
    y = Reshape(z, [-1])                                    Reshape(x, [-1]))

If the ranks still differ in the model's outputs, a call must give those that the model declares.
"""

from collections import ChainMap, deque
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import onnx

from tilecast.errors import RANK_IS_FIXED, InputError, UnsupportedError
from tilecast.frontends.onnx import forms
from tilecast.frontends.onnx.values import Value
from tilecast.frontends.program import Incomplete
from tilecast.ir.expr import Expr, is_data_dependent
from tilecast.ir.graph.recording import literally, require
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops.control import RanksDiffer

MOST_OPEN_CONDITIONS = 5  # Each one doubles the code.
_NODES_TRIED_SINGLY = 16

# A value is None when the node that makes it is unsupported.
Scope = MutableMapping[str, Value | None]
Ranks = Mapping[str, int | None]  # By the name of a value. None is any rank.


def uses(node: onnx.NodeProto) -> list[str]:
    """A node's graphs may use values from around it."""
    graphs = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
    inner = (name for graph in graphs for each in graph.node for name in uses(each))
    return [*node.input, *inner, *(value.name for graph in graphs for value in graph.output)]


@dataclass(frozen=True)
class Walk:
    translate: Callable[[onnx.NodeProto, Scope], None]  # Adds a node's results to the scope, or raises `RanksDiffer`.
    results: Ranks  # What is needed after the last node.
    is_outermost: bool
    open_conditions: int = 0

    def run(self, nodes: Sequence[onnx.NodeProto], scope: Scope) -> None:
        pending = deque(nodes)
        while pending:
            node = pending.popleft()
            try:
                self.translate(node, scope)
            except RanksDiffer as fork:
                self._fork(fork, node, pending, scope)

    def _fork(self, fork: RanksDiffer, first: onnx.NodeProto, pending: deque[onnx.NodeProto], scope: Scope) -> None:
        """Take nodes from `pending` until a branch over those that depend on `first` has results of one rank."""
        if self.open_conditions == MOST_OPEN_CONDITIONS:
            raise UnsupportedError(
                f"at node '{first.name or first.output[0]}', ranks hang on more than {MOST_OPEN_CONDITIONS} conditions"
            )
        region = [first]
        made = set(first.output) - {""}
        while True:
            later = {name for node in pending for name in uses(node)}
            live = [name for node in region for name in node.output if name in later or name in self.results]
            with suppress(RanksDiffer):
                return self._branch(fork.condition, region, dict.fromkeys(filter(None, live)), scope)
            if not pending:
                return self._settle(fork, region, {name: self.results[name] for name in filter(None, live)}, scope)
            # A branch hides its results' values, so it should end early. Doubling keeps the attempts linear in all.
            is_short = len(region) < _NODES_TRIED_SINGLY and not self.open_conditions
            wanted = len(region) + 1 if is_short else 2 * len(region)
            while pending and len(region) < wanted:
                node = pending.popleft()
                if not (made.isdisjoint(uses(node)) and self._translates(node, scope)):
                    region.append(node)
                    made.update(filter(None, node.output))

    def _translates(self, node: onnx.NodeProto, scope: Scope) -> bool:
        try:
            self.translate(node, scope)
        except RanksDiffer:
            return False
        return True

    def _branch(self, condition: Expr, region: Sequence[onnx.NodeProto], live: Ranks, scope: Scope) -> None:
        def side() -> list[Value]:
            inner: Scope = ChainMap({}, scope)
            replace(self, results=live, open_conditions=self.open_conditions + 1).run(region, inner)
            return [_of_rank(inner[name], rank, name) for name, rank in live.items()]

        scope.update(dict.fromkeys(live))
        with suppress(Incomplete):
            scope.update(zip(live, forms.branch(condition, side, side), strict=True))

    def _settle(self, fork: RanksDiffer, region: Sequence[onnx.NodeProto], live: Ranks, scope: Scope) -> None:
        """The ranks differ to the end. An enclosing walk may go further, and otherwise some calls must be refused."""
        is_known_outside = not (self.is_outermost or fork.condition.reads_memory or is_data_dependent(fork.condition))
        if is_known_outside:
            raise fork
        if any(rank is not None for rank in live.values()):
            with suppress(RanksDiffer, InputError):  # Declarations are often wrong.
                return self._branch(fork.condition, region, live, scope)
        if self.open_conditions:
            raise fork
        names = literally(", ".join(map(repr, live)))
        require(fork.usually, f"this call would change the rank of {names}, but {RANK_IS_FIXED}")
        return self.run(region, scope)


def _of_rank(x: Value | None, rank: int | None, name: str) -> Value:
    if x is None:
        raise Incomplete
    if isinstance(x, Tensor) and rank not in (None, x.rank):
        raise InputError(f"this call would give '{name}' {x.rank} dimensions and not {rank}, but {RANK_IS_FIXED}")
    return x
