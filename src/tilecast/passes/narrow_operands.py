"""Choosing the float type that each operand of a contraction is stored in.

An operand is rounded if `precision` asks for it. On a CPU, a 16-bit operand that is broadcast, and that no
instruction takes as it is, is widened beforehand: once, rather than at every use. Where all readers of a tensor want
the same, its producer converts it; otherwise a copy does.
"""

from collections.abc import Callable, Iterable
from functools import reduce

from tilecast.ir.expr import Expr, index
from tilecast.ir.expr.narrow_floats import rounded_to_tf32
from tilecast.ir.expr.patterns import anchor_of, decoded, is_attention, lookups_in, stored_type, without_casts
from tilecast.ir.expr.reduction import extent_of, operands_of, stands_alone
from tilecast.ir.expr.rewrite import estimate, find, substitute
from tilecast.ir.graph import Graph
from tilecast.ir.graph.tensors import Compute, Tensor, inlined, positions_for, stored
from tilecast.passes.operands import Operands
from tilecast.support.dtypes import F32, TF32, DType
from tilecast.targets.atoms import cpu_atoms
from tilecast.targets.cpu import Cpu

SMALLEST_WIDENED = 2**22  # Multiply-adds.
LEAST_REUSE = 16

Conversion = tuple[DType, ...]  # The types to pass through.
Policy = Callable[[Compute, Expr, DType | None], dict[Expr, Conversion]]  # From a tensor, its anchor and the rounding.


def _converted(value: Expr, dtype: DType) -> Expr:
    if value.op == "decoded":
        return decoded(_converted(value.args[0], dtype), stored_type(value))
    return rounded_to_tf32(value) if dtype is TF32 else value.to(dtype)


def convert_operands(graph: Graph, rounding: DType | None, conversions: Policy) -> Graph:
    """`conversions` is `for_matrix_units` or `for_vector_units`."""
    if rounding is None and all(tensor.dtype.widened is tensor.dtype for tensor in graph.tensors):
        return graph
    by_producer = _left_to_producers(graph, conversions, rounding)
    finished: set[Tensor] = set()
    copies: dict[tuple[Tensor, Conversion], Tensor] = {}

    def from_copy(read: Expr, conversion: Conversion, reader: Compute) -> Expr:
        source = read.tensor
        if (source, conversion) not in copies:
            whole = (
                source.body
                if isinstance(source, Compute) and source.is_encoded
                else source[positions_for(source.shape)]
            )
            value = reduce(_converted, conversion, whole)
            copies[source, conversion] = stored(source.shape, value, reader.locations[:1])
        return copies[source, conversion].element(read.indices, read.mask)

    def rule(tensor: Compute, body: Expr) -> Tensor:
        wanted = {
            read: how
            for read, how in _wanted(tensor, body, conversions, rounding).items()
            if read.tensor not in finished
        }
        body = substitute(body, {read.to(F32): from_copy(read, how, tensor).to(F32) for read, how in wanted.items()})
        if tensor not in by_producer:
            return tensor.with_body(body)
        result = stored(tensor.shape, reduce(_converted, by_producer[tensor], body), tensor.locations)
        finished.add(result)
        return inlined(tensor.shape, result[positions_for(tensor.shape)].to(tensor.dtype))

    return graph.rewrite(rule)


def _left_to_producers(graph: Graph, conversions: Policy, rounding: DType | None) -> dict[Tensor, Conversion]:
    asked: dict[Tensor, set[Conversion]] = {root: {()} for root in graph.roots}
    for reader in graph.tensors:
        if isinstance(reader, Compute):
            wanted = _wanted(reader, reader.body, conversions, rounding)
            for read in reader.reads:
                asked.setdefault(read.tensor, set()).add(wanted.get(read, ()))
    able = (x for x in asked if isinstance(x, Compute) and x.dtype is F32 and not stands_alone(x.body))
    return {tensor: how for tensor in able if len(asked[tensor]) == 1 for how in asked[tensor] if how}


def _wanted(tensor: Compute, body: Expr, conversions: Policy, rounding: DType | None) -> dict[Expr, Conversion]:
    anchor = None if tensor.is_constant else anchor_of(body)
    if anchor is None or anchor.dtype is not F32:
        return {}
    return {read: conversion for read, conversion in conversions(tensor, anchor, rounding).items() if conversion}


def _rounded(reads: Iterable[Expr], rounding: DType | None) -> dict[Expr, Conversion]:
    return {read: (rounding,) if rounding and read.dtype is F32 else () for read in reads}


def for_matrix_units(tensor: Compute, anchor: Expr, rounding: DType | None) -> dict[Expr, Conversion]:
    operands = Operands.of(find(anchor, "reduce")[0])  # In attention, the queries and keys.
    values = [without_casts(operands_of(anchor)[1])] if is_attention(anchor) else []
    return _rounded([operands.data, operands.weight, *values], rounding)


def for_vector_units(cpu: Cpu, tensor: Compute, anchor: Expr, rounding: DType | None) -> dict[Expr, Conversion]:
    product = find(anchor, "reduce")[0]
    operands = Operands.of(product)
    steps = _rounded([operands.data, operands.weight], rounding)

    def final_type(read: Expr) -> DType:
        last = (read.dtype, *steps.get(read, ()))[-1]
        return F32 if last is TF32 else last

    atoms = cpu_atoms(cpu, final_type(operands.data), final_type(operands.weight), F32)
    if operands.weight.tensor.is_encoded:  # It is decoded to f32.
        atoms = []
    if is_attention(anchor):
        values = [without_casts(operands_of(anchor)[1])]
        if any((extent_of(product) % atom.group).value == 0 for atom in atoms):
            return steps | _rounded(values, rounding)
        broadcast = [*steps, *values]
    else:
        is_native = any(operands.sums_in_groups(tensor, atom.group) for atom in atoms)
        broadcast = [operands.data] if operands.has_weights and not is_native else []
    for read in broadcast if estimate(tensor.size * extent_of(anchor)) >= SMALLEST_WIDENED else ():
        reuse = estimate(index.product(axis.extent for axis in tensor.axes if axis not in read.free))
        if final_type(read) is not F32 and reuse >= LEAST_REUSE and not lookups_in(read):
            steps[read] = (*steps.get(read, ()), F32)
    return steps
