"""Keeping a refused call from changing the state, on a GPU.

The launches of a straight program go on while the host reads the check result, with the indices at fault clamped. So
what writes to the state reads a flag that says whether the data passed. If not, a scatter aims before its start,
and any other update keeps the old value.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from tilecast.ir.expr import Expr
from tilecast.ir.expr.reduction import axes_of, bind, is_scatter, operands_of, reducer_of
from tilecast.ir.expr.rewrite import postorder
from tilecast.ir.expr.scalar import all_of, select
from tilecast.ir.graph import Graph
from tilecast.ir.graph.steps import Step
from tilecast.ir.graph.tensors import Compute, State, Tensor, positions_for, stored
from tilecast.support.dtypes import INDEX

Store = Callable[[Expr], Expr]  # Gives a value a dispatch of its own, and returns a read of it.


def withhold_refused_updates(graph: Graph, store: Store) -> Graph:
    # A scatter whose result is itself checked can wait only for the checks that come before it, as on a CPU.
    if checked := _scatters_into_state(graph) & _needed_by(graph.steps):
        earlier = [step for step in graph.steps if checked.isdisjoint(_needed_by([step]))]
        graph = _with_guarded_scatters(graph, checked, _passed(earlier, store))
    needed = _needed_by(graph.steps)
    passed = _passed(graph.steps, store)
    graph = _with_guarded_scatters(graph, _scatters_into_state(graph) - needed, passed)

    def guarded(state: State, value: Tensor) -> Tensor:
        if _scatters_from(state, value):
            return value
        at = positions_for(state.shape)
        is_foldable = isinstance(value, Compute) and not value.reductions and graph.users[value] == [None]
        is_foldable = is_foldable and not (isinstance(value, Compute) and value.is_further_result)
        new = value.body if isinstance(value, Compute) and is_foldable else value[at]
        return stored(state.shape, select(passed, new, state[at]), value.locations)

    return replace(graph, updates=tuple((state, guarded(state, value)) for state, value in graph.updates))


def _passed(steps: Sequence[Step], store: Store) -> Expr:
    condition = all_of(step.condition for step in steps if step.operands)
    return store(condition) if condition.reads_memory else condition


def _needed_by(steps: Iterable[Step]) -> set[Tensor]:
    return set(postorder([x for step in steps for x in step.operands], lambda x: x.operands))


def _scatters_from(state: State, value: Tensor) -> list[Tensor]:
    """Those that lead from the state to `value`, if nothing else does."""
    chain: list[Tensor] = []
    while isinstance(value, Compute) and is_scatter(value.body):
        chain.append(value)
        start = operands_of(value.body)[1]
        if start.op != "element" or start.tensor.shape != value.shape:
            return []
        value = start.tensor
        if value[positions_for(value.shape)] is not start:
            return []
    return chain if value is state else []


def _scatters_into_state(graph: Graph) -> set[Tensor]:
    return {scatter for state, value in graph.updates for scatter in _scatters_from(state, value)}


def _with_guarded_scatters(graph: Graph, scatters: set[Tensor], passed: Expr) -> Graph:
    def guarded(tensor: Compute, body: Expr) -> Tensor:
        if tensor in scatters:
            position, *values = operands_of(body)
            body = bind(reducer_of(body), [position - tensor.size * (~passed).to(INDEX), *values], axes_of(body))
        return tensor.with_body(body)

    return graph.rewrite(guarded)
