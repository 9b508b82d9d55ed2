"""Text for graphs, for people to read."""

from collections.abc import Iterable

from tilecast.ir.expr import TRUE, Expr
from tilecast.ir.expr.printing import show_expression, show_shape
from tilecast.ir.graph import Graph
from tilecast.ir.graph.tensors import Compute, Tensor


def show_graph(graph: Graph) -> str:
    assigned = [*(x for step in graph.steps for x in step.targets), *(state for state, _ in graph.updates)]
    tensors = dict.fromkeys([*graph.inputs, *graph.tensors, *(x for x in assigned if isinstance(x, Tensor))])
    names = {tensor: f"%{number}" for number, tensor in enumerate(tensors)}
    lines = []
    for tensor in tensors:
        head = f"{names[tensor]}: {tensor.dtype}{show_shape(tensor.shape)}"
        if tensor.layout != tuple(range(tensor.rank)):
            head += f" stored as {tensor.layout}"
        if isinstance(tensor, Compute):
            sources = ", ".join(repr(location.node) for location in tensor.locations)
            lines.append(f"{head} = {show_expression(tensor.body, names)}  # {sources}")
        else:
            kind = type(tensor).__name__.lower()
            name = getattr(tensor, "name", None)
            lines.append(f"{head} = {kind} {name!r}" if name else f"{head} = {kind}")

    def show(values: Iterable[Expr | Tensor]) -> str:
        return ", ".join(show_expression(x, names) if isinstance(x, Expr) else names[x] for x in values)

    for step in graph.steps:
        parts = {
            "": "" if step.condition is TRUE else show([step.condition]),
            "with ": show(step.values),
            "into ": show(step.targets),
        }
        lines.append(" ".join([type(step).__name__.lower(), *(word + text for word, text in parts.items() if text)]))
    lines += [f"update {names[state]} to {names[value]}" for state, value in graph.updates]
    return "\n".join([*lines, "return " + ", ".join(names[output] for output in graph.outputs), ""])
