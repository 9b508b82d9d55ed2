"""StableHLO's products, convolutions, norms, transforms and linear algebra. See `node` for converters."""

import operator
import re
from collections.abc import Sequence
from typing import Any

from tilecast import ops
from tilecast.frontends.mlir.hlo import spread
from tilecast.frontends.mlir.node import Node
from tilecast.frontends.mlir.values import conformed
from tilecast.frontends.program import Converters
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops import matrices
from tilecast.support.dtypes import F32, DType

_OWN = Converters()


def _operand(x: Tensor, result: DType) -> Tensor:
    """Narrow floats stay as they are, since products are summed in f32 anyway."""
    working = F32 if result.kind == "coded float" else result.widened
    return x if x.dtype.widened is working else ops.cast(x, working)


def _product(
    node: Node, a: Tensor, b: Tensor, batches: Sequence[Sequence[int]], sums: Sequence[Sequence[int]]
) -> Tensor:
    labels: list[list[Any]] = [[(side, axis) for axis in range(x.rank)] for side, x in enumerate((a, b))]
    shape = list(b.shape)
    for left, right in zip([*batches[0], *sums[0]], [*batches[1], *sums[1]], strict=True):
        labels[1][right] = labels[0][left]
        shape[right] = a.shape[left]
    shared = [labels[0][axis] for axis in batches[0]]
    own = [label for label in (*labels[0], *labels[1]) if (label in labels[0]) != (label in labels[1])]
    return ops.cast(
        ops.contract([_operand(x, node.dtype) for x in (a, conformed(b, shape))], labels, shared + own), node.dtype
    )


@_OWN.of("dot_general")
def _dot_general(node: Node, a: Tensor, b: Tensor) -> Tensor:
    if "dot_dimension_numbers" not in node.operation.attributes:
        return _product(node, a, b, node.get("batching_dims", default=[[], []]), node.get("contracting_dims"))
    fields = node.fields("dot_dimension_numbers")
    return _product(
        node,
        a,
        b,
        *(
            [fields.get(f"{side}_{kind}_dimensions", []) for side in ("lhs", "rhs")]
            for kind in ("batching", "contracting")
        ),
    )


_OWN["dot"] = lambda node, a, b: _product(node, a, b, [[], []], [[a.rank - 1], [0]])
_OWN["einsum"] = lambda node, *operands: ops.einsum(node.raw("einsum_config", "config"), operands)


def _layouts(node: Node) -> list[list[int]]:
    """For the input, the kernel and the result, the axes that put it in the order of `ops.convolution`."""
    body = node.raw("dimension_numbers", "dim_numbers").body
    if body.startswith("raw"):
        fields = node.fields("dimension_numbers")
        roles = {
            "input": ("batch", "feature"),
            "kernel": ("output_feature", "input_feature"),
            "output": ("batch", "feature"),
        }
        return [
            [
                *(fields.get(f"{x}_{role}_dimension", [0])[0] for role in roles[x]),
                *fields.get(f"{x}_spatial_dimensions", []),
            ]
            for x in roles
        ]
    spelled = [re.findall(r"\w+", each) for each in re.findall(r"\[(.*?)\]", body, re.DOTALL)]
    return [
        [labels.index(x) for x in (*roles, *map(str, range(len(labels) - 2)))]
        for labels, roles in zip(spelled, ("bf", "oi", "bf"), strict=True)
    ]


@_OWN.of("convolution", "dynamic_conv")
def _convolution(node: Node, x: Tensor, kernel: Tensor, padding: Tensor | None = None) -> Tensor:
    node.operation.attributes |= node.raw("window", default={})
    data_axes, kernel_axes, result_axes = _layouts(node)
    count = x.rank - 2
    x, kernel = (_operand(ops.transpose(*pair), node.dtype) for pair in ((x, data_axes), (kernel, kernel_axes)))
    if x.dtype is not node.dtype:
        x = ops.cast(x, x.dtype.widened)
    names = ("window_strides", "stride"), ("lhs_dilation", "lhs_dilate"), ("rhs_dilation", "rhs_dilate")
    strides, gaps, dilations = (node.ints(*pair, default=[]) or [1] * count for pair in names)
    pads = (
        ops.sizes_in(padding, "the padding") if padding else node.ints("padding", "pad", default=[]) or [0] * 2 * count
    )
    groups, batch_groups = (node.number(f"{kind}_group_count", default=1) for kind in ("feature", "batch"))
    is_transposed = max(gaps, default=1) > 1 and max(strides) == groups == batch_groups == 1
    for axis, is_reversed in enumerate(node.ints("window_reversal", "reverse", default=[]) or [0] * count, 2):
        kernel = ops.slice_axis(kernel, axis, None, None, -1) if is_reversed != is_transposed else kernel
    if batch_groups > 1:  # Each group of the batch becomes a group of channels.
        x = ops.flatten(
            ops.move_axis(ops.reshape(x, [batch_groups, x.shape[0] // batch_groups, *x.shape[1:]]), 0, 1), 1, 2
        )
    settings = list(zip(kernel.shape[2:], strides, gaps, dilations, pads[::2], pads[1::2], strict=True))
    if is_transposed:
        windows = [ops.Window(n, gap, d, (n - 1) * d - low, (n - 1) * d - high) for n, _, gap, d, low, high in settings]
        y = ops.transposed_convolution(x, ops.swap_axes(kernel, 0, 1), None, windows)
    else:
        x = spread(x, ops.as_value(0, x.dtype), [0] * x.rank, [0] * x.rank, [0, 0, *(gap - 1 for gap in gaps)])
        y = ops.convolution(
            x,
            kernel,
            None,
            [ops.Window(n, s, d, low, high) for n, s, _, d, low, high in settings],
            groups * batch_groups,
        )
    return ops.cast(ops.transpose(y, [result_axes.index(axis) for axis in range(y.rank)]), node.dtype)


def _channels_second(node: Node, x: Tensor) -> Tensor:
    """A batch of one in front of the features, which come next. It is undone by `_restored`."""
    return ops.unsqueeze(ops.move_axis(x, node.number("feature_index"), 0), 0)


def _restored(node: Node, y: Tensor) -> Tensor:
    return ops.move_axis(ops.squeeze(y, 0), 0, node.number("feature_index"))


@_OWN.of("batch_norm_inference")
def _batch_norm(node: Node, x: Tensor, scale: Tensor, offset: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    return _restored(
        node, ops.batch_norm(_channels_second(node, x), mean, variance, scale, offset, node.number("epsilon"))
    )


@_OWN.of("batch_norm_training")
def _batch_norm_training(node: Node, x: Tensor, scale: Tensor, offset: Tensor) -> list[Tensor]:
    others = [axis for axis in range(x.rank) if axis != node.number("feature_index")]
    moments = [ops.mean(x, others), ops.variance(x, others)]
    return [_batch_norm(node, x, scale, offset, *moments), *moments]


@_OWN.of("batch_norm_grad")
def _batch_norm_gradient(
    node: Node, x: Tensor, scale: Tensor, mean: Tensor, variance: Tensor, gradient: Tensor
) -> list[Tensor]:
    x, gradient, others = _channels_second(node, x), _channels_second(node, gradient), [0, *range(2, x.rank + 1)]
    normal = ops.batch_norm(x, mean, variance, None, None, node.number("epsilon"))
    along = ops.elementwise(operator.mul, gradient, normal)
    means = (ops.mean(each, others, keepdims=True) for each in (gradient, along))
    rest = ops.elementwise(lambda g, n, g_mean, n_mean: g - g_mean - n * n_mean, gradient, normal, *means)
    result = ops.batch_norm(rest, ops.full(mean.shape, 0, mean.dtype), variance, scale, None, node.number("epsilon"))
    return [_restored(node, result), ops.reduce("sum", along, others), ops.reduce("sum", gradient, others)]


@_OWN.of("fft")
def _fft(node: Node, x: Tensor) -> Tensor:
    kind = node.word("fft_type", "type")
    lengths = node.ints("fft_length", "length")
    x = ops.fft(x, -1, onesided=True) if kind == "RFFT" else x
    for axis in range(-len(lengths), -1 if "R" in kind else 0):
        x = ops.fft(x, axis, inverse=kind[0] == "I")
    return ops.inverse_real_fft(x, -1, lengths[-1]) if kind == "IRFFT" else x


@_OWN.of("cholesky")
def _cholesky(node: Node, x: Tensor) -> Tensor:
    return matrices.cholesky(x) if node.has("lower") else matrices.adjoint(matrices.cholesky(matrices.adjoint(x)))


@_OWN.of("triangular_solve")
def _triangular_solve(node: Node, a: Tensor, b: Tensor) -> Tensor:
    how = node.word("transpose_a")
    is_lower = node.has("lower")
    if how != "NO_TRANSPOSE":
        a = matrices.adjoint(a) if how == "ADJOINT" else ops.swap_axes(a, -1, -2)
        is_lower = not is_lower
    if node.has("left_side"):
        return matrices.solve_triangular(a, b, is_lower, node.has("unit_diagonal"))
    turned = matrices.solve_triangular(
        ops.swap_axes(a, -1, -2), ops.swap_axes(b, -1, -2), not is_lower, node.has("unit_diagonal")
    )
    return ops.swap_axes(turned, -1, -2)


_OWN["ProductOfElementaryHouseholderReflectors"] = lambda node, x, scales: matrices.householder_product(x, scales)
CONVERTERS = Converters({f"stablehlo.{name}": converter for name, converter in _OWN.items()})
