"""Products of 8-bit integers: quantising on request, and summing quantised operands as integers.

With data (a - za)·sa and weights (w - zw)·sw, where no zero or scale changes along the sum of K terms:

    Σ (a - za)(w - zw)  =  Σ a·w  -  za·Σ w  -  zw·(Σ a - K·za)

The first sum runs on the integer dot-product instruction. Σ w is a constant, zw is nearly always 0, and the
rest joins the epilogue.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilecast import ops
from tilecast.ir.expr import ONE, TRUE, Expr, const, reduction
from tilecast.ir.expr.patterns import axes_in, is_contraction, without_casts
from tilecast.ir.expr.rewrite import substitute, transform
from tilecast.ir.expr.scalar import all_of, clamp, conjuncts, select
from tilecast.ir.graph import Graph
from tilecast.ir.graph.recording import attributed_to, compute
from tilecast.ir.graph.tensors import Compute, Constant, Tensor, inlined, positions_for
from tilecast.passes.operands import Operands, from_padded_copy
from tilecast.passes.rotation import rotated
from tilecast.support.dtypes import F32, I8, I16, I32, U8, DType

LONGEST_SUM = 2**15  # Longer ones could overflow an i32.
_GROUP = 4
SAMPLES = 4096
MOST_LARGE_PAIRS = 0.005


def _weighted_contraction(tensor: Compute, body: Expr) -> Operands | None:
    operands = Operands.of(body) if is_contraction(body) else None
    if operands is None or not operands.has_weights or not operands.sums_in_groups(tensor, _GROUP):
        return None
    return operands if reduction.extent_of(body).high <= LONGEST_SUM else None


def quantize_products(graph: Graph, rotates: bool = False) -> Graph:
    """Round weights to 8 bits with a scale for each channel, and data with one for each row or image."""

    def rounded(read: Expr, operands: Operands, zero: Tensor) -> Expr:
        source = ops.cast(read.tensor, F32)
        peak = ops.reduce("max", ops.elementwise(abs, source), operands.summed_dimensions(read), keepdims=True)
        scale = ops.elementwise(lambda top: select(top.eq(0), 1, top / 127), peak)
        return ops.dequantize(ops.quantize(source, scale, zero), scale, zero).element(read.indices, read.mask)

    def rule(tensor: Compute, body: Expr) -> Tensor:
        operands = _weighted_contraction(tensor, body)
        if operands is None or body.dtype is not F32 or _Quantized.of(operands.weight, operands.summed):
            return tensor.with_body(body)
        operands = rotated(tensor, operands) if rotates else operands
        with attributed_to(tensor.locations):
            data, weight = (
                rounded(read, operands, ops.full([], zero, dtype))
                for read, zero, dtype in ((operands.data, 128, U8), (operands.weight, 0, I8))
            )
        return tensor.with_body(reduction.bind("sum", [data * weight], operands.summed))

    return graph.rewrite(rule)


@dataclass(frozen=True)
class _Quantized:
    """A read that gives (integers - zero) * scale."""

    integers: Expr
    zero: Expr
    scale: Expr | None

    @classmethod
    def of(cls, read: Expr, summed: tuple[Expr, ...]) -> "_Quantized | None":
        if not isinstance(read.tensor, Compute) or read.tensor.reductions:
            return None
        whole = read.tensor.at(read.indices)
        value = whole
        scale = None
        if value.op == "mul" and value.dtype is F32:
            value, scale = value.args
        value = without_casts(value)
        integers, zero = value.args if value.op == "sub" and value.dtype is I32 else (value, const(0, I32))
        integers = without_casts(integers)
        parts = [zero] if scale is None else [zero, scale]
        if integers.op != "element" or integers.dtype not in (I8, U8) or integers.mask is not TRUE:
            return None
        formula = integers.to(I32) - zero
        is_exact = whole is (formula.to(read.dtype) if scale is None else formula.to(F32) * scale)
        if not is_exact or not all(part.free.isdisjoint(summed) for part in parts):
            return None
        if read.mask is TRUE:
            return cls(integers, zero, scale)
        # A whole sum may lie in the padding, where it has no scale or zero point of its own.
        tests = [test for test in conjuncts(read.mask) if test.free.isdisjoint(summed)]
        return cls(integers, _within(zero, tests), None if scale is None else _within(scale, tests))

    def stored_as(self, dtype: DType) -> "_Quantized":
        """The same numbers in the other signedness, if need be: integers and zero both move by 128."""
        source = self.integers.tensor
        if dtype is I16:  # It has room to take off a zero that is the same everywhere, so no sum need make up for that.
            zero = const(0, I32) if axes_in(self.zero) else self.zero
            wide = compute(source.shape, lambda *i: (source[i].to(I32) - zero).to(I16))
            return _Quantized(
                wide[self.integers.indices], self.zero if axes_in(self.zero) else const(0, I32), self.scale
            )
        if dtype is self.integers.dtype:
            shift = 0
        elif dtype is U8:
            shift = 128
        else:
            shift = -128
        moved = compute(source.shape, lambda *i: (source[i].to(I32) + shift).to(dtype)) if shift else source
        return _Quantized(moved[self.integers.indices], self.zero + shift, self.scale)


def _within(formula: Expr, tests: Sequence[Expr]) -> Expr:
    def kept_inside(node: Expr) -> Expr:
        if node.op != "element" or not axes_in(node):
            return node
        indices = [clamp(i, 0, extent - 1) for i, extent in zip(node.indices, node.tensor.shape, strict=True)]
        return node.tensor.element(indices, node.mask & all_of(x for x in tests if axes_in(x) <= axes_in(node)))

    return transform(formula, kept_inside)


def is_dequantized(read: Expr) -> bool:
    return _Quantized.of(read, ()) is not None


def use_integer_products(graph: Graph, data_type: DType, may_widen: bool = False) -> Graph:
    """`data_type` is the integer type that the chip multiplies with signed weights.

    With `may_widen`, that is slow for weights of which many pairs exceed 8 bits, and i16 then takes its place.
    """

    def rule(tensor: Compute, body: Expr) -> Tensor:
        operands = _weighted_contraction(tensor, body)
        with attributed_to(tensor.locations):
            integer = None if operands is None else _in_integers(tensor, operands, data_type, may_widen)
        return tensor.with_body(body if integer is None else integer)

    return graph.rewrite(rule) if _has_bytes(graph) else graph


def use_float_products(graph: Graph) -> Graph:
    """For chips with no instruction for bytes, where i32 products take three times as long as f32 ones.

    Such a sum is exact up to 2^24. So it serves wherever the result is only converted to f32 anyway.
    """

    def is_only_converted(tensor: Compute) -> bool:
        users = [user for user in graph.users[tensor] if isinstance(user, Compute)]
        converted = all(user.body is user.reads[0].to(F32) for user in users)
        return converted and tensor not in graph.roots

    def in_floats(read: Expr) -> Expr:
        source = read.tensor
        assert isinstance(source, Compute)
        return compute(source.shape, lambda *i: source.at(i).to(F32)).element(read.indices, read.mask)

    def rule(tensor: Compute, body: Expr) -> Tensor:
        if body.dtype is not I32 or not is_contraction(body) or reduction.extent_of(body).high > LONGEST_SUM:
            return tensor.with_body(body)
        operands = Operands.of(body)
        are_bytes = all(read.dtype is I32 and is_dequantized(read) for read in (operands.data, operands.weight))
        if not are_bytes or not is_only_converted(tensor):
            return tensor.with_body(body)
        with attributed_to(tensor.locations):
            product = in_floats(operands.data) * in_floats(operands.weight)
        sums = Compute(tensor.shape, reduction.bind("sum", [product], operands.summed), tensor.locations)
        return inlined(tensor.shape, sums[positions_for(tensor.shape)].to(I32))

    return graph.rewrite(rule) if _has_bytes(graph) else graph


def _has_bytes(graph: Graph) -> bool:
    return any(tensor.dtype in (I8, U8) for tensor in graph.tensors)


def _has_many_large_pairs(codes: Tensor) -> bool:
    """As with a scale for each channel, which `quantize_products` gives. Any two are as good a sample as neighbours."""
    if not isinstance(codes, Constant) or codes.names:
        return True
    pairs = codes.sample(SAMPLES).astype(int).reshape(2, -1) - (128 if codes.dtype is U8 else 0)
    return bool((abs(pairs.sum(0)) > 128).mean() > MOST_LARGE_PAIRS)


def _in_integers(tensor: Compute, operands: Operands, data_type: DType, may_widen: bool) -> Expr | None:
    data, weight = (_Quantized.of(read, operands.summed) for read in (operands.data, operands.weight))
    if data is None or weight is None or operands.weight.mask is not TRUE:
        return None
    if may_widen and _has_many_large_pairs(weight.integers.tensor):
        data_type = I16
    data, weight = data.stored_as(data_type), weight.stored_as(I8)
    a: Expr | None = data.integers.tensor.element(data.integers.indices, operands.data.mask)
    if a is not None and operands.data.mask is not TRUE and data.zero.value != 0:  # Padding stands for a real 0.
        a = None if axes_in(data.zero) else from_padded_copy(a, data.zero, tensor.locations)
    if a is None:
        return None

    def total(term: Expr) -> Expr:
        shape = [axis.extent if axis in term.free else ONE for axis in tensor.axes]
        sums = reduction.reduce(
            "sum",
            [k.extent for k in operands.summed],
            lambda *k: substitute(term, dict(zip(operands.summed, k, strict=True))),
        )
        return Compute(shape, sums, tensor.locations)[positions_for(tensor.shape)]

    a = a.to(I32)
    w = weight.integers.to(I32)
    result = total(a * w)
    if data.zero.value != 0:
        result -= data.zero * total(w)
    if weight.zero.value != 0:
        result -= weight.zero * (total(a) - data.zero * reduction.extent_of(tensor.body).to(I32))
    scales = [scale for scale in (data.scale, weight.scale) if scale is not None]
    return result.to(tensor.dtype) * math.prod(scales) if scales else result.to(tensor.dtype)
