"""The host program's `run`, in kernel IR: launches, checks, branches and loops."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from tilecast.ir.expr import ZERO, Expr, Size, as_index, const, variable
from tilecast.ir.expr.scalar import load, select
from tilecast.ir.graph.steps import Assignment, Collective, End, Leave, Repeat, Requirement, Step, When
from tilecast.ir.graph.tensors import Tensor
from tilecast.ir.kernel import Builder, Function, effects, symbol
from tilecast.program.dispatches import Dispatch
from tilecast.program.host import CALL, LOCALS, HostProgram
from tilecast.program.memory import footprint
from tilecast.runtime.abi import Call, Request
from tilecast.support.dtypes import F64, INDEX, POINTER

ACTIONS_OF_A_PART = 64  # LLVM's time grows faster than a function does.
LARGEST_TENSOR = 2**48  # Bytes. No machine has them, and sizes from data could otherwise wrap around.
# In operations. The caller gets a chance to cancel about ten times a second.
WORK_BETWEEN_POLLS = 2**33
WORK_OF_A_TURN = 2**16
_LEFT = -2  # What the body of a loop returns to end it.

Action = Dispatch | Step
Nested = tuple[Action, list["Nested"]]


def _nested(actions: Iterator[Action]) -> list[Nested]:
    inside = itertools.takewhile(lambda action: not isinstance(action, End), actions)
    return [(action, _nested(actions) if isinstance(action, When | Repeat) else []) for action in inside]


def _unless_zero(code: Builder, status: Expr) -> None:
    with code.when(status.ne(0)):
        code.emit(effects.Return(status))


def request(code: Builder, *words: Size) -> Expr:
    """Ask the runtime's service, and return its reply."""
    message = code.allocate(8 * len(words))
    for n, word in enumerate(words):
        code.store(message, n, as_index(word))
    code.store(CALL, Call.MESSAGE, message)
    _unless_zero(code, code.call(load(CALL, Call.SERVICE, POINTER), CALL))
    return code.let(load(message, 0, INDEX))


def _spend() -> Function:
    code = Builder()
    work = variable("work", INDEX)
    spent = load(CALL, Call.SPENT, INDEX)
    code.store(CALL, Call.SPENT, spent + work)
    with code.when((spent > WORK_BETWEEN_POLLS) & load(CALL, Call.POLLS, INDEX).ne(0)):
        code.store(CALL, Call.SPENT, ZERO)
        request(code, Request.POLL)
    return Function("spend", (CALL, work), code.body)


def spend(code: Builder, work: Size) -> None:
    _unless_zero(code, code.call(symbol("spend"), CALL, work))


class RunWriter(ABC):
    def __init__(self, host: HostProgram) -> None:
        self.host = host
        self.numbers = {dispatch: number for number, dispatch in enumerate(host.dispatches)}
        self.loops = 0  # Those around the action that is being written.
        self._functions: list[Function] = []

    @abstractmethod
    def launch(self, code: Builder, dispatch: Dispatch) -> None: ...

    @abstractmethod
    def read(self, code: Builder, value: Expr) -> Expr:
        """A value that may be made of tensors' elements."""

    def functions(self, outputs: Sequence[Tensor]) -> list[Function]:
        code = self.host.begin()
        self._sequence(code, _nested(action for action in self.host.actions if action not in self.host.planned))
        for extent in dict.fromkeys(e for y in outputs if y in self.host.growables for e in y.shape if e.value is None):
            self.host.reply(code, self.host.derive(extent), self.host.now(extent))
        return [_spend(), *self._functions, Function("run", (CALL,), code.body)]

    def define(self, make: Callable[[str], Function]) -> Expr:
        """Add a function to the program, under a name of its own."""
        self._functions.append(make(f"part_{len(self._functions)}"))
        return symbol(self._functions[-1].name)

    def _define(self, code: Builder) -> Expr:
        return self.define(lambda name: Function(name, (CALL,), code.body))

    def _sequence(self, code: Builder, actions: Sequence[Nested]) -> None:
        for first in range(0, len(actions), ACTIONS_OF_A_PART):
            part = self.host.begin()
            for action, inside in actions[first : first + ACTIONS_OF_A_PART]:
                self._act(part, action, inside)
            _unless_zero(code, code.call(self._define(part), CALL))

    def _act(self, code: Builder, action: Action, inside: Sequence[Nested]) -> None:
        host = self.host
        match action:
            case Dispatch():
                for result in action.targets:
                    self._reserve(code, result)
                self.launch(code, action)
            case Requirement():
                host.check(code, action, partial(self.read, code))
            case When():
                with code.when(self.read(code, action.condition)):
                    self._sequence(code, inside)
            case Repeat():
                turn = Builder()
                status = code.local(ZERO)
                self.loops += 1
                self._sequence(turn, inside)
                self.loops -= 1
                spend(turn, WORK_OF_A_TURN)
                with code.repeat_while(status.eq(0)):
                    code.assign(status, code.call(self._define(turn), CALL))
                with code.when(status.ne(_LEFT)):
                    code.emit(effects.Return(status))
            case Leave():
                with code.when(self.read(code, action.condition)):
                    self._assign(code, action)
                    code.emit(effects.Return(_LEFT))
            case Assignment():
                self._assign(code, action)
            case Collective(values=(source,), targets=(target,)):
                self._reserve(code, target)
                spans = (host.now(part) for x in (source, target) for part in (host.pointer(x), x.size))
                request(code, Request.COLLECTIVE, host.collectives.index(action), *spans)

    def _reserve(self, code: Builder, tensor: Tensor) -> None:
        if (growable := self.host.growables.get(tensor)) is None:
            return
        roughly = math.prod((extent.to(F64) for extent in tensor.shape), start=const(tensor.dtype.bytes, F64))
        needed = code.let(self.host.now(select(roughly < LARGEST_TENSOR, footprint(tensor), LARGEST_TENSOR)))
        with code.when(load(LOCALS, 2 * growable + 1, INDEX) <= needed):
            request(code, Request.RESERVE, growable, needed + 1)  # Even an empty tensor has an address.

    def _assign(self, code: Builder, assignment: Assignment) -> None:
        host = self.host
        pairs = list(zip(assignment.targets, assignment.values, strict=True))
        words = {
            host.data_dependent_sizes[size]: self.read(code, value) for size, value in pairs if isinstance(size, Expr)
        }
        moves = {host.growables[x]: host.growables[host.home(value)] for x, value in pairs if isinstance(x, Tensor)}
        vacated = [growable for growable in moves.values() if growable not in moves]
        moves |= dict(zip(vacated, [growable for growable in moves if growable not in moves.values()], strict=True))
        words |= {2 * to + n: load(LOCALS, 2 * source + n, INDEX) for to, source in moves.items() for n in range(2)}
        for word, value in [(word, code.let(value)) for word, value in words.items()]:
            code.store(LOCALS, word, value)
