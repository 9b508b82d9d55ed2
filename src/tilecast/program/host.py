"""A function's host program: where everything lies, and `plan`. `runtime.abi` describes how it is called."""

from collections.abc import Callable, Sequence
from functools import partial

from tilecast.ir.expr import Expr, is_data_dependent, variable
from tilecast.ir.expr.reduction import REDUCERS, axes_of, operands_of, reducer_of
from tilecast.ir.expr.rewrite import find, substitute
from tilecast.ir.expr.scalar import advance, load
from tilecast.ir.graph.steps import Collective, End, Repeat, Requirement, When
from tilecast.ir.graph.tensors import Tensor
from tilecast.ir.kernel import Assign, Builder, Function, effects
from tilecast.kernels.cpu.base import THREADS
from tilecast.program.dispatches import Dispatch, Routine
from tilecast.program.memory import Block, plan_memory
from tilecast.runtime.abi import Call
from tilecast.support.dtypes import I8, INDEX, POINTER
from tilecast.tiles.vectors import nested_loops

CALL = variable("call", POINTER, mutable=True)
LOCALS = load(CALL, Call.LOCALS, POINTER)


class HostProgram:
    def __init__(self, routine: Routine, weights: Block, state: Block) -> None:
        self.actions = routine.actions
        self.homes = routine.homes
        self.arguments = [*routine.inputs, *routine.outputs]
        self.sizes = list(dict.fromkeys(size for x in routine.inputs for extent in x.shape for size in extent.free))
        self.arena, self.growables = plan_memory(self.actions, self.homes, set(routine.outputs))
        self.blocks = {Call.WEIGHTS: weights, Call.STATE: state, Call.WORKSPACE: self.arena}
        self.dispatches = [action for action in self.actions if isinstance(action, Dispatch)]
        self.collectives = [action for action in self.actions if isinstance(action, Collective)]
        steps = [action for action in self.actions if not isinstance(action, Dispatch)]
        self.requirements = {step: n for n, step in enumerate((s for s in steps if isinstance(s, Requirement)), 1)}
        self.derived_sizes: dict[Expr, int] = {}
        # The locals are each growable buffer's address and capacity, and then the data-dependent sizes.
        first = 2 * len(set(self.growables.values()))
        from_data = dict.fromkeys(target for step in steps for target in step.targets if isinstance(target, Expr))
        self.data_dependent_sizes = {size: first + n for n, size in enumerate(from_data)}
        self.local_count = first + len(from_data)
        self.planned: dict[Requirement, None] = {}
        depth = 0
        for step in steps:
            depth += isinstance(step, When | Repeat) - isinstance(step, End)
            if isinstance(step, Requirement) and not (
                depth or step.operands or is_data_dependent(step.condition, *step.values)
            ):
                self.planned[step] = None

    def derive(self, quantity: Expr) -> int:
        """Have a quantity worked out, and say which of the derived sizes that will be."""
        return self.derived_sizes.setdefault(quantity, len(self.derived_sizes))

    @property
    def derived_count(self) -> int:
        return max([len(self.derived_sizes), *(len(requirement.values) for requirement in self.requirements)])

    def home(self, tensor: Tensor) -> Tensor:
        return self.homes.get(tensor, tensor)

    def growable_address(self, tensor: Tensor) -> Expr:
        return load(LOCALS, 2 * self.growables[self.home(tensor)], INDEX)

    def pointer(self, tensor: Tensor) -> Expr:
        tensor = self.home(tensor)
        if tensor in self.growables:
            return load(LOCALS, 2 * self.growables[tensor], POINTER)
        for word, block in self.blocks.items():
            if tensor in block.offsets:
                return advance(load(CALL, word, POINTER), block.offsets[tensor], I8)
        return load(CALL, Call.ARGUMENTS + self.arguments.index(tensor), POINTER)

    def now(self, value: Expr) -> Expr:
        """`value`, with the data-dependent sizes as they stand when it is evaluated."""
        return substitute(
            value, {v: load(LOCALS, self.data_dependent_sizes[v], INDEX) for v in value.free if is_data_dependent(v)}
        )

    def evaluate(self, code: Builder, value: Expr) -> Expr:
        """As `now`. Its reductions run as plain loops."""
        totals = {}
        for reduction in find(value, "reduce"):
            reducer = REDUCERS[reducer_of(reduction)]
            totals[reduction] = total = code.local(reducer.start(reduction.dtype))
            with nested_loops(code, axes_of(reduction), lambda extent: code.let(self.now(extent))) as at:
                code.assign(total, reducer.step(total, self.now(substitute(operands_of(reduction)[0], at))))
        return self.now(substitute(value, totals))

    def begin(self) -> Builder:
        code = Builder()
        first = Call.ARGUMENTS + len(self.arguments)
        code.assign(THREADS, load(CALL, Call.THREADS, INDEX))
        code.body += [Assign(size, load(CALL, first + n, INDEX)) for n, size in enumerate(self.sizes)]
        return code

    def reply(self, code: Builder, number: int, value: Expr) -> None:
        code.store(CALL, Call.ARGUMENTS + len(self.arguments) + len(self.sizes) + number, value)

    def check(self, code: Builder, requirement: Requirement, evaluate: Callable[[Expr], Expr]) -> None:
        with code.when(~evaluate(requirement.condition)):
            for n, value in enumerate(requirement.values):
                self.reply(code, n, evaluate(value))
            code.emit(effects.Return(self.requirements[requirement]))

    def derived_from_data(self, quantities: Sequence[Expr]) -> dict[int, Expr]:
        """Those that `plan` cannot give."""
        return {self.derive(x): self.now(x) for x in quantities if x.volatile or is_data_dependent(x)}

    def plan(self) -> Function:
        code = self.begin()
        from_data = self.derived_from_data(list(self.derived_sizes))
        for requirement in self.planned:
            self.check(code, requirement, partial(self.evaluate, code))
        for quantity, number in self.derived_sizes.items():
            if number not in from_data:
                self.reply(code, number, quantity)
        return Function("plan", (CALL,), code.body)
