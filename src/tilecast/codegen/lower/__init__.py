"""Rewriting a kernel until only what its printer can spell is left. Printers then build no expressions."""

import itertools
from dataclasses import replace

from tilecast.codegen.lower.expressions import expanded, in_lane, is_one_access
from tilecast.codegen.lower.legal import Legal
from tilecast.ir.expr import TRUE, VARIABLES, Expr, lane_of, variable
from tilecast.ir.expr.rewrite import postorder, rebuilt
from tilecast.ir.kernel import Assign, Block, For, Function, If, Perform, Store, While, rearranged, width_of
from tilecast.ir.kernel.verify import verify_function, verify_operation


def lower[Kind: Function](function: Kind, legal: Legal) -> Kind:
    verify_function(function, legal.effects)
    return replace(function, body=_Lowering(function.name, legal).block(function.body))


class _Lowering:
    def __init__(self, name: str, legal: Legal) -> None:
        self._name = name
        self._legal = legal
        self._done: dict[Expr, Expr] = {}
        self._numbers = itertools.count()

    def value(self, root: Expr) -> Expr:
        done = self._done
        if root not in done:
            for node in postorder([root], lambda node: () if node in done or node.op in VARIABLES else node.args):
                if node not in done:
                    done[node] = self._node(node)
        return done[root]

    def _node(self, node: Expr) -> Expr:
        verify_operation(self._name, node)
        simpler = expanded(node, self._legal)
        return rebuilt(node, self._done) if simpler is None else self.value(simpler)

    def block(self, block: Block) -> Block:
        lowered: Block = []
        for statement in block:
            match statement:
                case Assign(target, value):
                    lowered.append(Assign(target, self.value(value)))
                case Store():
                    lowered += self._store(statement)
                case For(axis, count, body):
                    lowered.append(For(axis, self.value(count), self.block(body)))
                case If(condition, body) | While(condition, body):
                    lowered.append(type(statement)(self.value(condition), self.block(body)))
                case Perform(effect, results):
                    lowered.append(Perform(effect.map(self.value), results))
        return lowered

    def _store(self, store: Store) -> Block:
        """A mask that the machine lacks becomes a branch, and a scatter that it lacks a store for each lane."""
        pointer, offset, value, mask = store.operands
        width = width_of(offset, mask)
        is_whole = is_one_access(offset, mask)
        if (mask is TRUE and is_whole) or (width and self._legal.has_masked_vectors):
            return [Store(*map(self.value, store.operands))]
        if not width:
            return self.block([If(mask, [Store(pointer, offset, value, TRUE)])])
        held = variable(f"stored{next(self._numbers)}", value.dtype, lane_of(offset, mask))
        if is_whole:
            return self.block([Assign(held, value), If(mask, [Store(pointer, offset, held, TRUE)])])
        each = (Store(pointer, in_lane(offset, n), rearranged([held], [n]), in_lane(mask, n)) for n in range(width))
        return self.block([Assign(held, value), *each])
