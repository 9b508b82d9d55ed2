"""Kernel IR functions as LLVM modules."""

from collections.abc import Sequence

from tilecast.dtypes import INDEX
from tilecast.ir.expr import TRUE, Expr
from tilecast.ir.kernel import ZEROS, Assign, Block, Effect, For, Function, If, Store, While
from tilecast.llvm.expressions import Expressions, width_of
from tilecast.llvm.text import Value, constant, register_type, vector_type
from tilecast.targets.cpu import Cpu

TRIPLE = "x86_64-unknown-linux-gnu"

# Instructions for effects, by name. {n} is an argument with its type.
_EFFECTS = {
    "prefetch": "call void @llvm.prefetch({0}, i32 0, i32 2, i32 1)",
    "pause": "call void @llvm.x86.sse2.pause()",
    "atomic_load": "load atomic i64, {0} seq_cst, align 8",
    "atomic_add": "atomicrmw add {0}, {1} seq_cst",
    "atomic_exchange": "atomicrmw xchg {0}, {1} seq_cst",
}


def to_llvm(functions: Sequence[Function], cpu: Cpu) -> str:
    lines = [f'target triple = "{TRIPLE}"']
    symbols: dict[str, None] = {}
    for function in functions:
        emitter = _FunctionEmitter(cpu)
        lines += ["", *emitter.function(function)]
        symbols |= emitter.symbols
    lines.append("")
    for name in sorted(symbols.keys() - {function.name for function in functions}):
        lines.append(
            f"@{name} = external hidden constant i8, align 64"
            if name == ZEROS.attr
            else f"declare hidden i64 @{name}()"
        )
    features = ",".join(f"+{feature}" for feature in cpu.features)
    bits = 8 * cpu.vector_bytes
    lines.append(
        f'attributes #0 = {{ nounwind "no-builtins" "target-cpu"="x86-64" "tune-cpu"="{cpu.name}" '
        f'"target-features"="{features}" "prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}" }}'
    )
    return "\n".join(lines) + "\n"


class _FunctionEmitter(Expressions):
    def function(self, function: Function) -> list[str]:
        parameters = [Value(register_type(p.dtype), 0, f"%{p.attr[0]}") for p in function.parameters]
        for parameter, value in zip(function.parameters, parameters, strict=True):
            self._define(parameter, value)
        self._block(function.body)
        head = f"define hidden i64 @{function.name}({', '.join(map(str, parameters))}) #0 align 64 {{"
        return [head, *self.out.entry, *self.out.lines, "  ret i64 0", "}"]

    def _define(self, target: Expr, value: Value) -> None:
        self.depth.setdefault(target, len(self.depth))
        if not target.volatile:
            self.out.known[target] = value
            return
        if target not in self.slots:
            self.slots[target] = self.out.stack_slot(vector_type(register_type(target.dtype), width_of(target)))
        self.out.line(f"store {value}, {self.slots[target]}")

    def _block(self, block: Block) -> None:
        with self.out.scope():
            for statement in block:
                self.volatile.clear()
                match statement:
                    case Assign(target, value):
                        self._define(target, self.value(value, width_of(target)))
                    case Store(pointer, offset, value, mask) if mask is TRUE or width_of(offset):
                        self.store(pointer, offset, value, mask)
                    case Store(pointer, offset, value, mask):
                        self._when(mask, [Store(pointer, offset, value, TRUE)])
                    case For(axis, body):
                        self._for(axis, body)
                    case If(condition, body):
                        self._when(condition, body)
                    case While(condition, body):
                        again = self.out.fresh("while")
                        self.out.line(f"br label %{again}")
                        self.out.label(again)
                        self._when(condition, body, then=again)
                    case Effect():
                        self._effect(statement)

    def _when(self, condition: Expr, body: Block, then: str | None = None) -> None:
        out = self.out
        inside, after = out.fresh("then"), out.fresh("after")
        out.line(f"br {self.value(condition)}, label %{inside}, label %{after}")
        out.label(inside)
        self._block(body)
        out.line(f"br label %{then or after}")
        out.label(after)

    def _for(self, axis: Expr, body: Block) -> None:
        out, count = self.out, self.value(axis.extent)
        before, loop, latch, after = (out.fresh(word) for word in ("before", "loop", "latch", "after"))
        out.line(f"br {out.binary('icmp sgt', count, constant(0, INDEX))}, label %{before}, label %{after}")
        out.label(before)
        out.line(f"br label %{loop}")
        out.label(loop)
        following = out.fresh("%t")
        with out.scope():
            counter = out.effect("i64", 0, f"phi i64 [0, %{before}], [{following}, %{latch}]")
            self._define(axis, counter)
            self._block(body)
        out.line(f"br label %{latch}")
        out.label(latch)
        out.line(f"{following} = add nuw nsw {counter}, 1")
        more = out.effect("i1", 0, f"icmp ne i64 {following}, {count.name}")
        out.line(f"br {more}, label %{loop}, label %{after}")
        out.label(after)

    def _effect(self, effect: Effect) -> None:
        out, args = self.out, [self.value(arg) for arg in effect.args]
        if effect.name == "return":
            out.line(f"ret {args[0]}")
            out.label(out.fresh("unreachable"))
            return
        if effect.name == "allocate":
            assert effect.result is not None
            self._define(effect.result, out.stack_slot(f"[{args[0].name} x i8], align 64"))
            return
        if effect.name == "call":
            instruction = f"call i64 {args[0].name}({', '.join(map(str, args[1:]))})"
        else:
            instruction = _EFFECTS[effect.name].format(*args)
        if effect.result is None:
            out.line(instruction)
        else:
            self._define(effect.result, out.effect(register_type(effect.result.dtype), 0, instruction))
