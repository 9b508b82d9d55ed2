"""A library's entries for no operating system: one thread, the caller's memory, and no symbol from outside."""

from collections.abc import Iterator

from tilecast.deploy.c_library.entries import MODEL, Entries, Own, Slots, address, aligned, leave_if
from tilecast.deploy.c_library.interface import Status
from tilecast.ir.expr import Expr, variable
from tilecast.ir.expr.scalar import advance, load
from tilecast.ir.kernel import Builder, Function, effects, symbol
from tilecast.runtime.abi import ALIGNMENT, Call
from tilecast.support.dtypes import INDEX, POINTER, U8


class FreestandingEntries(Entries):
    creation_failure = "there is no instance: its memory was NULL or too small"

    def _reserve_workspace(self, code: Builder, needed: Expr) -> None:
        lacking = needed - load(MODEL, self.own(Own.WORKSPACE_BYTES), INDEX)
        self.fail(code, Status.OUT_OF_MEMORY, "out of memory: this call needs {} bytes more", lacking)

    def _lifetime(self) -> Iterator[Function]:
        needs = [self._needed(slots, MODEL).value for slots in self.slots]
        self.static_bytes = None if None in needs else max(needs)
        yield from (_launch_in_turn(), self._init())
        for slots in self.slots:
            yield from (self._memory_bytes(slots, suffix) for suffix in slots.function.suffixes)

    def _needed(self, slots: Slots, model: Expr) -> Expr:
        return slots.workspace(model)[-1] + self.scratch_at + self.scratch_bytes + ALIGNMENT - 1

    def _init(self) -> Function:
        code = Builder()
        memory = variable("memory", POINTER, mutable=True)
        size = variable("size", INDEX)
        start = address(code, memory)
        skipped = code.let(aligned(start) - start)
        workspace_at = self.scratch_at + self.scratch_bytes
        leave_if(code, start.eq(0) | (size < skipped + workspace_at), 0)
        self.start(code, model := advance(memory, skipped, U8), 1)
        code.store(model, Call.WORKSPACE, advance(model, workspace_at, U8))
        code.store(model, self.own(Own.WORKSPACE_BYTES), size - skipped - workspace_at)
        code.emit(effects.Return(start + skipped))
        return self.export("init", [memory, size], code)

    def _memory_bytes(self, slots: Slots, suffix: str) -> Function:
        """Plans in a passing instance on the stack."""
        code = Builder()
        model = code.allocate(self.state_at)
        self.start_record(code, model, 1)
        leave_if(code, code.call(symbol(f"plan{slots.number}"), model, *slots.sizes).ne(0), 0)
        code.emit(effects.Return(self._needed(slots, model)))
        return self.export(f"memory_bytes{suffix}", slots.sizes, code)


def _launch_in_turn() -> Function:
    code = Builder()
    kernel = variable("kernel", POINTER)
    arguments = variable("arguments", POINTER, mutable=True)
    dispatch, tasks, threads = (variable(name, INDEX) for name in ("dispatch", "tasks", "threads"))
    with code.loop(tasks) as task:
        code.call(kernel, arguments, task, load(MODEL, Call.SCRATCH, POINTER))
    return Function("launch", (MODEL, dispatch, kernel, arguments, tasks, threads), code.body)
