"""The host program: `plan` and `run`, in kernel IR. `runtime.abi` describes how they are called."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tilecast.dtypes import I8, INDEX, POINTER
from tilecast.host.dispatches import Dispatch
from tilecast.host.memory import Block
from tilecast.ir.expr import Expr, variable
from tilecast.ir.graph import Requirement, Tensor
from tilecast.ir.kernel import Assign, Builder, Function, symbol
from tilecast.ir.nest import as_loads
from tilecast.ir.reduction import REDUCERS, axes_of, operands_of, reducer_of
from tilecast.ir.rewrite import find, substitute
from tilecast.ir.scalar import advance, load, select
from tilecast.kernels.base import Kernel
from tilecast.kernels.cpu.base import THREADS, CpuKernel
from tilecast.runtime.abi import Call
from tilecast.tiles.vectors import nested_loops

STEPS_OF_A_PART = 64  # LLVM's time grows faster than a function does.

_CALL = variable("call", POINTER, mutable=True)


@dataclass
class HostProgram:
    arguments: Sequence[Tensor]  # The inputs, then the outputs.
    sizes: Sequence[Expr]
    dispatches: Sequence[Dispatch]
    requirements: Sequence[Requirement]
    weights: Block
    arena: Block
    answers: dict[Expr, int] = field(default_factory=dict)

    def answer(self, quantity: Expr) -> int:
        """Have `plan` work out a quantity, and say which of its answers that will be."""
        return self.answers.setdefault(quantity, len(self.answers))

    @property
    def answer_count(self) -> int:
        return max([len(self.answers), *(len(requirement.values) for requirement in self.requirements)])

    def _begin(self) -> Builder:
        code, first = Builder(), Call.ARGUMENTS + len(self.arguments)
        code.body += [Assign(size, load(_CALL, first + n, INDEX)) for n, size in enumerate(self.sizes)]
        return code

    def _reply(self, code: Builder, values: Sequence[Expr]) -> None:
        for n, value in enumerate(values):
            code.store(_CALL, Call.ARGUMENTS + len(self.arguments) + len(self.sizes) + n, value)

    def _check(self, code: Builder, number: int, pointers: dict[Tensor, Expr]) -> None:
        requirement = self.requirements[number].map(lambda part: as_loads(part, pointers))
        with code.when(~_reduced(code, requirement.condition)):
            self._reply(code, [_reduced(code, value) for value in requirement.values])
            code.effect("return", number + 1)

    def plan(self) -> Function:
        code = self._begin()
        for number, requirement in enumerate(self.requirements):
            if not requirement.operands:
                self._check(code, number, {})
        self._reply(code, list(self.answers))
        return Function("plan", (_CALL,), code.body)

    def _pointers(self) -> dict[Tensor, Expr]:
        pointers = {tensor: load(_CALL, Call.ARGUMENTS + n, POINTER) for n, tensor in enumerate(self.arguments)}
        for word, block in ((Call.WEIGHTS, self.weights), (Call.WORKSPACE, self.arena)):
            pointers |= {x: advance(load(_CALL, word, POINTER), offset, I8) for x, offset in block.offsets.items()}
        return pointers

    def _steps(self) -> list[tuple[int, Dispatch | Requirement]]:
        """The dispatches in order, with data checked as soon as it exists. Each comes with its number."""
        made_by = {dispatch.result: number for number, dispatch in enumerate(self.dispatches)}
        steps: list[tuple[float, int, Dispatch | Requirement]] = [(n, n, d) for n, d in enumerate(self.dispatches)]
        for number, requirement in enumerate(self.requirements):
            if requirement.operands:
                steps.append((max(made_by.get(x, -1) for x in requirement.operands) + 0.5, number, requirement))
        return [(number, step) for _, number, step in sorted(steps, key=lambda step: step[0])]

    def run(self, kernel_names: Mapping[Kernel, str]) -> list[Function]:
        steps, pointers, run, parts = self._steps(), self._pointers(), Builder(), []
        for first in range(0, len(steps), STEPS_OF_A_PART):
            code = self._begin()
            code.assign(THREADS, load(_CALL, Call.THREADS, INDEX))
            arguments = code.allocate(8 * max((len(kernel.parameters) for kernel in kernel_names), default=1))
            for number, step in steps[first : first + STEPS_OF_A_PART]:
                if isinstance(step, Requirement):
                    self._check(code, number, pointers)
                    continue
                kernel = step.kernel
                assert isinstance(kernel, CpuKernel)
                for n, parameter in enumerate(kernel.parameters):
                    code.store(
                        arguments, n, pointers[step.tensors[parameter]] if parameter.dtype is POINTER else parameter
                    )
                work = (
                    symbol(kernel_names[kernel]),
                    arguments,
                    kernel.tasks,
                    select(kernel.is_worth_sharing, THREADS, 1),
                )
                code.call(load(_CALL, Call.LAUNCH, POINTER), _CALL, number, *work)
            parts.append(Function(f"run_from_{first}", (_CALL,), code.body))
            status = run.call(symbol(parts[-1].name), _CALL)
            with run.when(status.ne(0)):
                run.effect("return", status)
        return [*parts, Function("run", (_CALL,), run.body)]


def _reduced(code: Builder, value: Expr) -> Expr:
    """Run the reductions in `value` as plain loops."""
    totals = {}
    for reduction in find(value, "reduce"):
        reducer = REDUCERS[reducer_of(reduction)]
        totals[reduction] = total = code.local(reducer.start(reduction.dtype))
        with nested_loops(code, axes_of(reduction)) as at:
            code.assign(total, reducer.step(total, substitute(operands_of(reduction)[0], at)))
    return substitute(value, totals)
