"""Turning blocks that jump to each other into branches and loops.

A branch runs each side as far as the first block that both must reach. A loop repeats its blocks for as long as they
lead back to its header. Then they run once more, this time for the way out, which leaves every value in scope.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

from tilecast import ops
from tilecast.errors import InputError, UnsupportedError
from tilecast.frontends.mlir.short_forms import SEGMENTS
from tilecast.frontends.mlir.syntax import Block
from tilecast.ir.expr.rewrite import postorder
from tilecast.ir.graph.recording import current_recording
from tilecast.support.dtypes import BOOL

MOST_BLOCKS = 200
RunBlock = Callable[[Block, Sequence[Any]], list[Any]]  # Gives the operands of the terminator.
Endings = Mapping[Block | None, Callable[..., list[Any]]]  # What to make of reaching a block. None is the return.


def run_blocks(blocks: Sequence[Block], arguments: Sequence[Any], run: RunBlock) -> list[Any]:
    if len(blocks) == 1 and not any(operation.successors for operation in blocks[0].operations[-1:]):
        return run(blocks[0], arguments)
    if len(blocks) > MOST_BLOCKS:
        raise UnsupportedError(f"a region may have {MOST_BLOCKS} blocks, but this has {len(blocks)}")
    return _Flow(blocks, run).enter(blocks[0], arguments, {None: lambda *results: list(results)}, ())


class _Flow:
    def __init__(self, blocks: Sequence[Block], run: RunBlock) -> None:
        labelled = {block.label: block for block in blocks}
        self._run = run
        self._visits = 0
        labels = {block: block.operations[-1].successors if block.operations else [] for block in blocks}
        if unknown := {label for each in labels.values() for label in each} - labelled.keys():
            raise InputError(f"there is no block {min(unknown)}")
        self._next: dict[Block | None, list[Any]] = {b: [labelled[x] for x in labels[b]] or [None] for b in blocks}
        self._next[None] = []

    def _reached(self, starts: Sequence[Any], walls: Collection[Any]) -> list[Any]:
        """Last blocks first. It goes as far as the `walls`, but not through them."""
        return postorder([(x,) for x in starts], lambda x: () if x[0] in walls else [(y,) for y in self._next[x[0]]])

    def _reaches(self, starts: Sequence[Any], goals: Collection[Any], walls: Collection[Any]) -> bool:
        return any(block in goals for (block,) in self._reached(starts, [*goals, *walls]))

    def enter(self, block: Any, arguments: Sequence[Any], endings: Endings, barred: Collection[Block]) -> list[Any]:
        """Jumps to the `barred` blocks are known not to happen."""
        if block in endings:
            return endings[block](*arguments)
        if self._reaches(self._next[block], [block], [*endings, *barred]):
            arguments = self._loop(block, arguments, endings, barred)
            barred = (*barred, block)
        return self._through(block, arguments, endings, barred)

    def _through(
        self, block: Block, arguments: Sequence[Any], endings: Endings, barred: Collection[Block]
    ) -> list[Any]:
        self._visits += 1
        if self._visits > MOST_BLOCKS**2:
            raise UnsupportedError("its blocks jump in a way that is too tangled to follow")
        operands = self._run(block, arguments)
        targets = self._next[block]
        if len(targets) == 1:
            return self.enter(targets[0], operands, endings, barred)
        _, first, _ = (getattr(n, "value", n) for n in block.operations[-1].attributes[SEGMENTS])
        sides = list(zip(targets, (operands[1 : 1 + first], operands[1 + first :]), strict=True))
        possible = [side for side in sides if self._reaches([side[0]], endings, barred)]
        if not possible:
            raise UnsupportedError("a loop has no way out")
        if len(possible) == 1:
            return self.enter(*possible[0], endings, barred)
        common = (x for (x,) in reversed(self._reached(targets, [*endings, *barred])) if x not in (*endings, *barred))
        join = next((x for x in common if not self._reaches(targets, endings, [x, *barred])), None)
        inner: Endings = endings if join is None else {join: lambda *values: list(values)}
        results = ops.branch(operands[0], *(partial(self.enter, *side, inner, barred) for side in sides))
        return results if join is None else self.enter(join, results, endings, barred)

    def _loop(self, header: Block, arguments: Sequence[Any], endings: Endings, barred: Collection[Block]) -> list[Any]:
        reached = (x for (x,) in self._reached([header], [*endings, *barred]))
        outside = [x for x in reached if not self._reaches([x], [header], [*endings, *barred])]

        def turn(_: Any, *values: Any) -> list[Any]:
            states = dict(current_recording().states)

            def leave(*_: Any) -> list[Any]:
                current_recording().states = dict(states)  # The last turn runs again.
                return [ops.full([], False, BOOL), *values]

            ends = dict.fromkeys(outside, leave) | {header: lambda *following: [ops.full([], True, BOOL), *following]}
            return self._through(header, values, ends, barred)

        return ops.loop([ops.full([], True, BOOL), *arguments], lambda goes_on, *_: goes_on, turn)[1:]
