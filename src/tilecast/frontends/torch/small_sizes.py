"""Finding where a trace stops being the model, though export has no guard to say so.

Export takes every dynamic size to be at least 2, so `if x.shape[0] == 1:` is false and leaves no trace. Refusing all
sizes of 0 and 1 would refuse the commonest calls. So this notes each question that the model's own code asks of a size,
and looks for small sizes at which the answer changes. There it runs the model and the trace: often the other path gives
the same numbers, as when attention drops the mask of a single query. Where it does not, the answer becomes a guard.
"""

import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import sympy
import torch
from torch.export import ExportedProgram

from tilecast.frontends.torch.guards import as_python, input_symbols, shape_environment, traced_guards
from tilecast.frontends.torch.nodes import calls, example_of
from tilecast.frontends.torch.traced import formula_of
from tilecast.frontends.torch.trial import Sizes, Trial, value_at

_LARGEST_TRIED = 256  # A size that follows from it, as a feature map's does, may still be 1.
# The methods that compare, with the comparison that decides each. SymPy drops the branch of a max that cannot win.
_ASKING = {"__eq__": "==", "__ne__": "!=", "__lt__": "<", "__le__": "<=", "__gt__": ">", "__ge__": ">="}
_ASKING |= {"__bool__": "!=", "__sym_max__": "<", "__sym_min__": ">"}
_COMPARISONS = {"==": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le, ">": operator.gt}
_COMPARISONS[">="] = operator.ge
_OPPOSITES = {"==": "!=", "!=": "==", "<": ">=", "<=": ">", ">": "<=", ">=": "<"}
# Under export, Python's `max` and `min` reach a size through these.
_GO_BETWEENS = ("torch", "torch.overrides", "torch._export.non_strict_utils")


@dataclass(frozen=True)
class Question:
    """The sides are kept apart, since SymPy would answer `n == 0` at once."""

    left: Any
    comparison: str
    right: Any

    def answer(self, sizes: Sizes) -> bool | None:
        try:
            return bool(_COMPARISONS[self.comparison](value_at(self.left, sizes), value_at(self.right, sizes)))
        except (ArithmeticError, AssertionError, TypeError):
            return None

    def guard(self, example: Sizes) -> str:
        comparison = self.comparison if self.answer(example) else _OPPOSITES[self.comparison]
        return f"{as_python(self.left)} {comparison} {as_python(self.right)}"


def _is_asked_by_the_model() -> bool:
    frame: Any = sys._getframe(2)
    while frame.f_globals.get("__name__") in _GO_BETWEENS or frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    source = frame.f_code.co_filename
    if source.startswith("<eval_with_key>") or (source == "<string>" and "L" in frame.f_locals):
        return False  # Torch wrote it: a traced graph, or the guards of one.
    package, *within = frame.f_globals.get("__name__", "").split(".")
    return bool(package != "torch" or within[:1] == ["nn"])


@contextmanager
def noting_questions() -> Iterator[dict[Question, None]]:
    questions: dict[Question, None] = {}

    def noting(method: Callable[..., Any], comparison: str) -> Callable[..., Any]:
        def ask(*numbers: Any) -> Any:
            left, right, *_ = *numbers, 0
            if isinstance(right, int | float | torch.SymInt | torch.SymFloat) and _is_asked_by_the_model():
                sides = [x.node.expr if hasattr(x, "node") else sympy.sympify(x) for x in (left, right)]
                questions[Question(sides[0], comparison, sides[1])] = None
            return method(*numbers)

        return ask

    with ExitStack() as patches:
        for kind in torch.SymInt, torch.SymFloat:
            for name, comparison in _ASKING.items():
                patches.enter_context(mock.patch.object(kind, name, noting(getattr(kind, name), comparison)))
        yield questions


def _questions_of_slices(program: ExportedProgram) -> Iterator[Question]:
    """Export worked their lengths out for sizes of 2 or more, and the model may have used those as numbers."""
    numbers = (node.meta.get("val") for node in calls(program) if not isinstance(node.target, torch._ops.OpOverload))
    computed = {number.node.expr for number in numbers if isinstance(number, torch.SymInt)}
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.slice.Tensor):
        operand, axis, *bounds = (*node.args, 0)[: max(len(node.args), 2)]
        extent, length = example_of(operand).shape[axis], example_of(node).shape[axis]
        if isinstance(length, torch.SymInt) and length.node.expr in computed:
            yield Question(length.node.expr, ">=", sympy.Integer(0))
        elif isinstance(length, int) and length and isinstance(extent, torch.SymInt):
            reach = max((abs(n) for n in bounds[:2] if isinstance(n, int) and n < sys.maxsize), default=0)
            yield Question(extent.node.expr, ">=", sympy.Integer(min(reach, 2)))


def _questions_of_shapes(program: ExportedProgram) -> Iterator[Question]:
    """`is_same_size` compares sizes where Python cannot see it."""
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.is_same_size.default):
        for extents in zip(*(example_of(x).shape for x in node.args), strict=False):
            left, right = (sympy.sympify(formula_of(n)) for n in extents)
            yield Question(left, "==", right)


def guards_of_slices(program: ExportedProgram) -> list[str]:
    """For a program whose module cannot be tried."""
    example = input_symbols(program)
    questions = _questions_of_slices(program) if example else ()
    return [each.guard(example) for each in questions if each.left.free_symbols <= example.keys()]


def guards_for_small_sizes(program: ExportedProgram, questions: Sequence[Question], trial: Trial) -> Iterator[str]:
    example = input_symbols(program)
    environment = shape_environment(program)
    guards = traced_guards(program)
    least = {symbol: int(low) if (low := environment.var_to_range[symbol].lower) > 2 else 0 for symbol in example}

    def is_accepted(sizes: Sizes) -> bool:
        return all(Question(guard, "==", sympy.true).answer(sizes) for guard in guards)

    for asked in (
        dict.fromkeys([*questions, *_questions_of_slices(program), *_questions_of_shapes(program)]) if example else ()
    ):
        question = Question(environment.replace(asked.left), asked.comparison, environment.replace(asked.right))
        symbols = question.left.free_symbols | question.right.free_symbols
        if not symbols <= example.keys():
            continue
        answer = question.answer(example)

        def departs(sizes: Sizes, question: Question = question, answer: bool | None = answer) -> bool:
            return question.answer(sizes) != answer and is_accepted(sizes)

        suspects = [{symbol: max(low, 1) for symbol, low in least.items()}]
        for symbol in sorted(symbols, key=str):
            values = range(min(example[symbol], _LARGEST_TRIED) - 1, max(least[symbol] - 1, 1), -1)
            suspects.append({**example, symbol: max(least[symbol], 1)})
            suspects.append(next(filter(departs, ({**example, symbol: n} for n in values)), example))
            empty = {**example, symbol: least[symbol]}
            if not least[symbol] and departs(empty) and not trial.agrees(empty):
                yield f"{symbol} != 0"
        if not all(map(trial.agrees, filter(departs, suspects))):
            yield question.guard(example)
