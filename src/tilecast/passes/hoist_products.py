"""Taking out of a loop the products of a sequence's elements with weights, as in a recurrent layer that is spelled out.

Each turn would read all the weights for a few rows. One product of the whole sequence reads them once.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from tilecast.ir.expr import TRUE, Expr, index
from tilecast.ir.expr.patterns import axes_in, is_contraction
from tilecast.ir.expr.rewrite import find, substitute
from tilecast.ir.graph import Graph
from tilecast.ir.graph.steps import End, Repeat, When
from tilecast.ir.graph.tensors import Compute, Tensor, inlined, positions_for, stored
from tilecast.passes.operands import Operands

LONGEST_SEQUENCE = 2**12  # A longer static one is more likely a table, of which the loop visits little.


def hoist_products(graph: Graph) -> Graph:
    steps = list(graph.steps)
    replacements: dict[Tensor, Tensor] = {}
    for span in _loops(graph):
        changing = _changing(graph, span)
        inside = (x for x in graph.tensors if graph.first_step[x] in span and x not in replacements)
        for tensor in inside:
            if isinstance(tensor, Compute) and (element := _from_whole_sequence(tensor, changing)) is not None:
                replacements[tensor] = inlined(tensor.shape, element)
                steps[span.start] = replace(steps[span.start], values=(*steps[span.start].values, element.tensor))
    return replace(graph, steps=tuple(steps)).rewrite(Compute.with_body, replacements) if replacements else graph


def _loops(graph: Graph) -> list[range]:
    """The numbers of each loop's steps. Inner loops come first."""
    opened = []
    loops = []
    for number, step in enumerate(graph.steps):
        if isinstance(step, When | Repeat):
            opened.append(number)
        elif isinstance(step, End) and isinstance(graph.steps[start := opened.pop()], Repeat):
            loops.append(range(start, number))
    return loops


def _changing(graph: Graph, span: range) -> set[Any]:
    """The tensors and sizes that may differ from turn to turn."""
    changing = {target for number in span for target in graph.steps[number].targets}
    for tensor in graph.tensors:
        if isinstance(tensor, Compute) and any(_changes(x, changing) for x in (tensor.body, *tensor.shape)):
            changing.add(tensor)
    return changing


def _changes(value: Expr, changing: Collection[Any]) -> bool:
    return any(x in changing for x in (*value.free, *(read.tensor for read in find(value, "element"))))


def _from_whole_sequence(product: Compute, changing: Collection[Any]) -> Expr | None:
    """Its element as a read of the product of all the sequence, if it is that of one element with weights."""
    if not is_contraction(product.body) or not (operands := Operands.of(product.body)).has_weights:
        return None
    read = operands.data
    if isinstance(read.tensor, Compute) and read.tensor.body.op == "element":  # A gather.
        read = read.tensor.at(read.indices, read.mask)
    if read.op != "element" or read.mask is not TRUE or read.tensor in changing or read.tensor.is_constant:
        return None
    places = list(zip(read.indices, read.tensor.shape, strict=True))
    moving = [d for d, (position, extent) in enumerate(places) if _changes(position, changing)]
    if len(moving) != 1 or any(_changes(x, changing) for x in (operands.weight, *product.shape)):
        return None
    time, length = places.pop(moving[0])
    # The loop's own requirements will not have been checked, so all else must be in bounds as it is.
    places += zip(operands.weight.indices, operands.weight.tensor.shape, strict=True)
    if axes_in(time) or length.low > LONGEST_SEQUENCE or not all(index.within(*place) for place in places):
        return None
    shape = [length, *product.shape]
    step, *rest = positions_for(shape)
    renamed = dict(zip(product.axes, rest, strict=True))
    indices = [step if d in moving else substitute(i, renamed) for d, i in enumerate(read.indices)]
    body = substitute(product.body, renamed | {operands.data: read.tensor[indices]})
    return stored(shape, body, product.locations)[[time, *positions_for(product.shape)]]
