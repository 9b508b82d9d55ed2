"""Removing repeated work: common subexpressions and requirements, and scalings of a contraction's operands."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from tilecast.ir.expr import TRUE, Expr
from tilecast.ir.expr.patterns import axes_in, factors, is_read
from tilecast.ir.expr.reduction import axes_of, bind, extent_of
from tilecast.ir.expr.rewrite import substitute, transform
from tilecast.ir.graph import Graph
from tilecast.ir.graph.steps import Requirement, Step
from tilecast.ir.graph.tensors import Compute, Shape, Tensor, stored
from tilecast.ir.nest import with_canonical_reductions

LONGEST_REPEATED_CHECK = 1024


def simplify(graph: Graph) -> Graph:
    seen: dict[tuple[Shape, Expr], Tensor] = {}

    def rule(tensor: Compute, body: Expr) -> Tensor:
        body = _scale_after_summing(body)
        key = tensor.shape, with_canonical_reductions(body) if tensor.reductions else body
        if key not in seen:
            seen[key] = tensor if body is tensor.body else Compute(tensor.shape, body, tensor.locations)
        return seen[key]

    graph = graph.rewrite(rule)
    return replace(graph, steps=tuple(step.map(with_constants_folded) for step in _without_repeats(graph.steps)))


def _without_repeats(steps: Iterable[Step]) -> Iterator[Step]:
    """Layers often require the same of the same data. Any other step may change what a condition means."""
    met: set[Expr] = set()
    for step in steps:
        if not isinstance(step, Requirement):
            met.clear()
            yield step
        elif (condition := with_canonical_reductions(step.condition)) not in met:
            met.add(condition)
            yield step


def with_constants_folded[Value: (Expr, Tensor)](value: Value, longest_kept: int = LONGEST_REPEATED_CHECK) -> Value:
    """A reduction of constants, such as a check of constant indices, is worked out once with the weights."""

    def folded(node: Expr) -> Expr:
        is_long = node.op == "reduce" and not axes_in(node) and extent_of(node).low > longest_kept
        result = stored([], node, ()) if is_long else None
        return result[()] if result is not None and result.is_constant else node

    return transform(value, folded) if isinstance(value, Expr) and value.reads_memory else value


def _scale_after_summing(body: Expr) -> Expr:
    """Turn (q * s) @ k into (q @ k) * s, so that the operand need not be stored a second time."""
    pair = factors(body)
    if pair is None:
        return body
    (a, first), (b, second) = map(_unscaled, pair)
    scales = [scale for scale in (first, second) if scale is not None]
    if not scales:
        return body
    return bind("sum", [a * b], axes_of(body)) * (scales[0] * scales[1] if len(scales) == 2 else scales[0])


def _unscaled(read: Expr) -> tuple[Expr, Expr | None]:
    source = read.tensor if read.op == "element" and read.mask is TRUE else None
    if isinstance(source, Compute) and source.body.op == "mul" and not source.is_constant:
        for operand, scale in (source.body.args, source.body.args[::-1]):
            if is_read(operand) and not scale.reads_memory and not axes_in(scale) and _is_moderate(scale):
                return substitute(operand, dict(zip(source.axes, read.args, strict=False))), scale
    return read, None


def _is_moderate(scale: Expr) -> bool:
    """An extreme scale may be there to keep the sum from overflowing."""
    return scale.value is None or 2**-10 <= abs(scale.value) <= 2**10
