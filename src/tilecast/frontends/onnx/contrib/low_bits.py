"""Weights of 2, 4 or 8 bits, with a scale for each block.

Each is unpacked into a tensor of codes, and dequantised. `passes.keep_encoded` knows that form, and keeps its size.
"""

import numpy as np

from tilecast import ops
from tilecast.encodings.scales import from_codebook
from tilecast.errors import InputError, UnsupportedError
from tilecast.frontends.onnx.contrib.schema import Codes, Floats, Integers, Packed, last_extent, refuse, shaped
from tilecast.frontends.program import Converters
from tilecast.ir.expr import Expr, Size, index
from tilecast.ir.expr.scalar import in_range
from tilecast.ir.graph.recording import compute, require
from tilecast.ir.graph.tensors import Constant, Tensor, stored_formula
from tilecast.ops import formulas as f
from tilecast.support.dtypes import BY_NAME, I32, INDEX, U8

CONVERTERS = Converters()

# The values of bitsandbytes' codes: its FP4, and the NormalFloat of the QLoRA paper.
_FP4 = [sign * n / 12 for sign in (1, -1) for n in (0, 1 / 16, 8, 12, 4, 6, 2, 3)]
_NF4 = [
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
]


def unpacked(packed: Tensor, bits: int, length: Size | None = None) -> Tensor:
    """The first `length` codes in each row of bytes, from the lowest bits on."""
    if bits not in (2, 4, 8):
        raise UnsupportedError(f"codes of {bits} bits are not implemented")
    count = 8 // bits
    available = last_extent(packed, "a packed tensor") * count
    length = available if length is None else length
    require(available >= length, "a row needs {} codes, but has {}", length, available)
    if bits == 8:
        return ops.narrow(packed, packed.rank - 1, 0, length)

    def code(*i: Expr) -> Expr:
        byte = packed[[*i[:-1], i[-1] // count]].to(I32)
        return (byte >> (i[-1] % count * bits).to(I32) & (1 << bits) - 1).to(BY_NAME[f"ui{bits}"])

    return compute([*packed.shape[:-1], length], code)


def dequantized(codes: Tensor, scales: Tensor, zeros: Tensor | int, block: Size, axis: int = -1) -> Tensor:
    """Scales and zero points each serve a block along the axis."""
    axis = ops.normalize_axis(axis, codes.rank)
    blocks = ops.replaced(codes.shape, axis, index.ceildiv(codes.shape[axis], block))
    origins = ops.full(blocks, zeros, I32) if isinstance(zeros, int) else zeros
    scales = ops.broadcast_to(scales, blocks)
    origins = shaped(origins, "the zero points", *blocks)

    def spread(values: Tensor) -> Tensor:
        return compute(codes.shape, lambda *i: values[ops.replaced(i, axis, i[axis] // block)])

    return _decoded(codes, spread(scales), spread(origins))


def _decoded(codes: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    if not zeros.dtype.is_float:
        return ops.dequantize(codes, scales, zeros)
    return ops.elementwise(
        lambda code, step, zero: (code.to(step.dtype) - zero.to(step.dtype)) * step, codes, scales, zeros
    )


def _require_positive(**attributes: int) -> None:
    for name, value in attributes.items():
        if value <= 0:
            raise InputError(f"the attribute '{name}' must be positive, but it is {value}")


def _order_of_groups(groups: Tensor, block: int) -> Tensor | None:
    """An order of the sum in which each group is a block, if there is one. GPTQ's act-order permutes such blocks."""
    if not isinstance(groups, Constant) or groups.names:
        return None
    order = np.argsort(groups.array, kind="stable")
    return Constant(order) if np.array_equal(groups.array[order], np.arange(len(order)) // block) else None


@CONVERTERS.of("MatMulNBits")
def _matmul(
    a: Floats,
    b: Packed,
    scales: Floats,
    zeros: Tensor | None = None,
    groups: Integers | None = None,
    bias: Floats | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: int = 4,
    weight_prepacked: int = 0,
) -> Tensor:
    """`accuracy_level` is only the least that will do, and the data stays in its own type."""
    refuse(weight_prepacked=weight_prepacked)
    _require_positive(K=K, N=N, block_size=block_size)
    a = shaped(a, "A", *a.shape[:-1], K)
    bias = shaped(bias, "the bias", N)
    if b.size.value == 0:  # A projection that is left out.
        return ops.broadcast_to(bias or ops.full([], 0, a.dtype), [*a.shape[:-1], N])
    blocks = -(-K // block_size)
    codes = unpacked(ops.reshape(b, [N, blocks * block_size * bits // 8]), bits, K)
    scales = ops.reshape(scales, [N, blocks])
    if zeros is None:
        zeros = ops.full([N, blocks], 2 ** (bits - 1), I32)
    elif zeros.dtype is U8:
        zeros = unpacked(ops.reshape(zeros, [N, -(-blocks * bits // 8)]), bits, blocks)
    else:
        zeros = ops.cast(ops.reshape(zeros, [N, blocks]), scales.dtype)
    if groups is None:
        weights = dequantized(codes, scales, zeros, block_size)
    elif (order := _order_of_groups(shaped(groups, "g_idx", None), block_size)) and order.size.value == K:
        a = ops.take(a, order, -1)
        weights = dequantized(_stored(ops.take(codes, order, 1)), scales, zeros, block_size)
    else:
        groups = shaped(ops.slice_axis(groups, 0, 0, K), "g_idx", K)
        weights = _decoded(codes, *(ops.take(x, groups, 1, negative_wraps=False) for x in (scales, zeros)))
    return ops.matmul(a, ops.swap_axes(weights, 0, 1), bias)


def _stored(codes: Tensor) -> Tensor:
    """Not as a view, so that a weight's formula begins here."""
    return stored_formula(codes.shape, lambda *i: codes[i])


@CONVERTERS.of("MatMulBnb4")
def _bitsandbytes_matmul(
    a: Floats,
    b: Packed,
    peaks: Floats,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,
    transB: int = 1,
) -> Tensor:
    """Blocks run on from row to row, and the first code of a byte has the high bits."""
    refuse(**{"transB=0": not transB})
    _require_positive(K=K, N=N, block_size=block_size)
    if quant_type not in (0, 1):
        raise InputError(f"quant_type must be 0 for FP4 or 1 for NF4, but it is {quant_type}")
    b = ops.reshape(b, [-(-N * K // 2)])
    peaks = ops.reshape(peaks, [-(-N * K // block_size)])

    def code(n: Expr, k: Expr) -> Expr:
        place = n * K + k
        return (b[place // 2].to(I32) >> (4 - place % 2 * 4).to(I32) & 15).to(BY_NAME["ui4"])

    def weight(n: Expr, k: Expr) -> Expr:
        peak = peaks[(n * K + k) // block_size].to(a.dtype.widened)
        return (from_codebook(codes[n, k], _NF4 if quant_type else _FP4).to(peak.dtype) * peak).to(a.dtype)

    codes = compute([N, K], code)
    weights = compute([N, K], weight)
    return ops.matmul(a, ops.swap_axes(weights, 0, 1))


@CONVERTERS.of("GatherBlockQuantized")
def _gather(
    data: Codes,
    indices: Integers,
    scales: Floats,
    zeros: Codes | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """An index that is out of range gives zeros."""
    last_extent(data, "the data")
    ops.require_rank(scales, data.rank, "the scales")
    origins: Tensor | int = zeros or 0
    if data.dtype is U8:
        data = unpacked(data, bits)
        origins = 2 ** (bits - 1) if zeros is None else unpacked(zeros, bits, scales.shape[-1])
    _require_positive(block_size=block_size or 1)
    block = block_size or data.shape[ops.normalize_axis(quantize_axis, data.rank)]
    table = dequantized(data, scales, origins, block, quantize_axis)
    axis = ops.normalize_axis(gather_axis, data.rank)
    extent = table.shape[axis]
    end = axis + indices.rank

    def element(*i: Expr) -> Expr:
        given = indices[i[axis:end]].to(INDEX)
        position = f.select(given < 0, given + extent, given)
        return f.select(in_range(position, extent), table[[*i[:axis], f.clamp(position, 0, extent - 1), *i[end:]]], 0)

    return compute(ops.replaced(table.shape, axis, *indices.shape), element)
