"""Statements as LLVM instructions, on any target."""

from abc import abstractmethod
from collections.abc import Sequence

from tilecast.codegen.llvm.expressions import Expressions
from tilecast.codegen.llvm.text import Value
from tilecast.ir.expr import Expr
from tilecast.ir.kernel import Assign, Block, For, If, Perform, Store, While, width_of
from tilecast.ir.kernel.effects import Effect


class Statements(Expressions):
    loop_notes = ""  # Metadata for the branch that closes a counted loop.

    @abstractmethod
    def _store(self, pointer: Expr, offset: Expr, value: Expr, mask: Expr) -> None: ...

    @abstractmethod
    def _effect(self, effect: Effect, args: list[Value], results: Sequence[Expr]) -> Sequence[Value]:
        """Emit it, given the values of its operands, and return those of its results."""

    def _define(self, target: Expr, value: Value) -> None:
        self.depth.setdefault(target, len(self.depth))
        if not target.volatile:
            self.out.known[target] = value
            return
        if target not in self.slots:
            self.slots[target] = self.out.stack_slot(value.type)
        self.out.line(f"store {value}, {self.slots[target]}")

    def _block(self, block: Block) -> None:
        with self.out.scope():
            for statement in block:
                self.volatile.clear()
                match statement:
                    case Assign(target, value):
                        self._define(target, self.value(value, width_of(target)))
                    case Store(pointer, offset, value, mask):
                        self._store(pointer, offset, value, mask)
                    case For(axis, count, body):
                        self._for(axis, self.value(count), body)
                    case If(condition, body):
                        self._when(condition, body)
                    case While(condition, body):
                        again = self.out.fresh("while")
                        self.out.line(f"br label %{again}")
                        self.out.label(again)
                        self._when(condition, body, then=again)
                    case Perform(effect, results):
                        values = self._effect(effect, list(map(self.value, effect.operands)), results)
                        for target, result in zip(results, values, strict=True):
                            self._define(target, result)

    def _when(self, condition: Expr, body: Block, then: str | None = None) -> None:
        out = self.out
        inside, after = out.fresh("then"), out.fresh("after")
        out.line(f"br {self.value(condition)}, label %{inside}, label %{after}")
        out.label(inside)
        self._block(body)
        out.line(f"br label %{then or after}")
        out.label(after)

    def _for(self, axis: Expr, count: Value, body: Block) -> None:
        out = self.out
        before, loop, latch, after = (out.fresh(word) for word in ("before", "loop", "latch", "after"))
        out.line(f"br {out.binary('icmp sgt', count, self._index(0))}, label %{before}, label %{after}")
        out.label(before)
        out.line(f"br label %{loop}")
        out.label(loop)
        following = out.fresh("%t")
        with out.scope():
            counter = out.effect(count.element, 0, f"phi {count.type} [0, %{before}], [{following}, %{latch}]")
            self._define(axis, counter)
            self._block(body)
        out.line(f"br label %{latch}")
        out.label(latch)
        out.line(f"{following} = add nuw nsw {counter}, 1")
        more = out.effect("i1", 0, f"icmp ne {count.type} {following}, {count.name}")
        out.line(f"br {more}, label %{loop}, label %{after}{self.loop_notes}")
        out.label(after)
