"""Choosing the float type that each operand of a contraction is stored in.

An operand is rounded if `precision` asks for it. A 16-bit operand that is broadcast, and that no instruction takes
as it is, is widened beforehand: once, rather than at every use. Where all readers of a tensor want the same, its
producer converts it; otherwise a copy does.
"""

from functools import reduce

from tilecast.dtypes import F32, DType
from tilecast.ir import index
from tilecast.ir.expr import Expr
from tilecast.ir.graph import Compute, Graph, Tensor, positions_for, stored
from tilecast.ir.patterns import anchor_of, is_attention, without_casts
from tilecast.ir.reduction import extent_of, is_scatter, operands_of
from tilecast.ir.rewrite import estimate, find, substitute
from tilecast.passes.operands import Operands
from tilecast.targets.atoms import find_atom
from tilecast.targets.cpu import Cpu

SMALLEST_WIDENED = 2**22  # Multiply-adds.
LEAST_REUSE = 16

Conversion = tuple[DType, ...]  # The types to pass through.


def convert_operands(graph: Graph, cpu: Cpu, rounding: DType | None) -> Graph:
    if rounding is None and all(tensor.dtype.widened is tensor.dtype for tensor in graph.tensors):
        return graph
    wanted = {t: _conversions(t, t.body, cpu, rounding) for t in graph.tensors if isinstance(t, Compute)}
    by_producer: dict[Tensor, Conversion] = {}
    for tensor, users in graph.users.items():
        if (
            isinstance(tensor, Compute)
            and tensor.dtype is F32
            and tensor.body.op != "scan"
            and not is_scatter(tensor.body)
        ):
            asked = {wanted[u].get(r, ()) for u in users if isinstance(u, Compute) for r in u.reads if r.attr is tensor}
            if len(asked) == 1 and None not in users and (conversion := asked.pop()):
                by_producer[tensor] = conversion
    converted: dict[tuple[Tensor, Conversion], Tensor] = {}
    finished: set[Tensor] = set()

    def rule(tensor: Compute, body: Expr) -> Tensor:
        changed = {}
        for read, conversion in _conversions(tensor, body, cpu, rounding).items():
            if (source := read.attr) not in finished:
                if (source, conversion) not in converted:
                    value = reduce(Expr.to, conversion, source[positions_for(source.shape)])
                    converted[source, conversion] = stored(source.shape, value, tensor.locations[:1])
                changed[read] = (
                    converted[source, conversion].element(read.args[:-1], read.args[-1]).to(read.dtype.widened)
                )
        body = substitute(body, {old.to(old.dtype.widened): new for old, new in changed.items()})
        if tensor not in by_producer:
            return tensor.with_body(body)
        result = stored(tensor.shape, reduce(Expr.to, by_producer[tensor], body), tensor.locations)
        finished.add(result)
        view = Compute(tensor.shape, result[positions_for(tensor.shape)].to(tensor.dtype), ())
        view.is_view = True
        return view

    return graph.rewrite(rule)


def _conversions(tensor: Compute, body: Expr, cpu: Cpu, rounding: DType | None) -> dict[Expr, Conversion]:
    anchor = None if tensor.is_constant else anchor_of(body)
    if anchor is None or anchor.dtype is not F32:
        return {}
    product = find(anchor, "reduce")[0]
    operands = Operands.of(product)
    reads = operands.data, operands.weight
    steps: dict[Expr, Conversion] = {read: (rounding,) if rounding and read.dtype is F32 else () for read in reads}
    first, second = ((read.dtype, *steps[read])[-1] for read in reads)
    atom = find_atom(cpu, first, second, F32)
    is_native = atom is not None and (extent_of(product) % atom.group).value == 0
    broadcast = [] if is_native else list(reads)
    if is_attention(anchor):
        broadcast.append(value := without_casts(operands_of(anchor)[1]))
        steps.setdefault(value, ())
    elif atom is not None and operands.sums_in_groups(tensor, atom.group):
        broadcast = []
    else:
        broadcast = [operands.data] if operands.has_weights else []
    if estimate(tensor.size * extent_of(anchor)) >= SMALLEST_WIDENED:
        for read in broadcast:
            reuse = estimate(tensor.size) // max(
                estimate(index.product(a.extent for a in tensor.axes if a in read.free)), 1
            )
            if (read.dtype, *steps[read])[-1] is not F32 and reuse >= LEAST_REUSE:
                steps[read] += (F32,)
    return {read: conversion for read, conversion in steps.items() if conversion}
