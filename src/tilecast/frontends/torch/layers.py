"""ATen's neural-network layers. Converters are called as described in `operators`."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch.fx import Node

from tilecast import ops
from tilecast.errors import UnsupportedError
from tilecast.frontends.program import Converters
from tilecast.frontends.torch.draws import dropped
from tilecast.frontends.torch.nodes import example_of
from tilecast.frontends.torch.operators import promoted, result_type
from tilecast.frontends.torch.strided import hints
from tilecast.ir.expr import Size
from tilecast.ir.graph.recording import compute, require
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops import formulas as f
from tilecast.ops import matrices
from tilecast.ops.views import replaced

Ints = Sequence[int]


def _last(x: Tensor, shape: Sequence[Size]) -> range:
    return range(x.rank - len(shape), x.rank)


CONVERTERS = Converters(
    linear=lambda x, weight, bias=None: ops.matmul(x, ops.swap_axes(weight, 0, -1), bias),
    einsum=lambda equation, operands, path=None: ops.einsum(equation, operands),
    layer_norm=lambda x, shape, w=None, b=None, eps=1e-5, cudnn=True: ops.layer_norm(x, _last(x, shape), w, b, eps),
    native_layer_norm=lambda x, shape, w, b, eps: (
        ops.layer_norm(x, _last(x, shape), w, b, eps),
        *ops.moments(x, _last(x, shape), eps),
    ),
    rms_norm=lambda x, shape, w=None, eps=None: ops.rms_norm(
        x, _last(x, shape), w, float(np.finfo(x.dtype.widened.numpy).eps) if eps is None else eps
    ),
    group_norm=lambda x, groups, w=None, b=None, eps=1e-5, cudnn=True: ops.group_norm(x, groups, w, b, eps),
    native_group_norm=lambda x, w, b, n, c, area, groups, eps: [
        ops.group_norm(x, groups, w, b, eps),
        *(ops.squeeze(each, 2) for each in ops.moments(ops.reshape(x, [n, groups, c // groups * area]), [2], eps)),
    ],
    _native_batch_norm_legit_no_training=lambda x, w, b, mean, var, momentum, eps: [
        ops.batch_norm(x, mean, var, w, b, eps)
    ],
    linalg_det=matrices.determinant,
    linalg_householder_product=matrices.householder_product,
    prelu=lambda x, slope: ops.elementwise(
        f.leaky_relu, x, ops.per_channel(slope, x) if x.rank > 1 and slope.rank else ops.reshape(slope, [])
    ),
)


@CONVERTERS.of("matmul", "mm", "bmm", "mv", "dot")
def _matmul(a: Tensor, b: Tensor) -> Tensor:
    return ops.matmul(a, b)


@CONVERTERS.of("addmm", "baddbmm", "addmv")
def _add_product(addend: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    return ops.matmul(a, b, addend, alpha, beta)


@CONVERTERS.of("softmax", "_softmax")
def _softmax(x: Tensor, dim: int, *_: Any, node: Node) -> Tensor:
    return ops.softmax(ops.cast(x, result_type(node)), dim)


@CONVERTERS.of("_safe_softmax")
def _safe_softmax(x: Tensor, dim: int, *_: Any, node: Node) -> Tensor:
    return ops.softmax(ops.cast(x, result_type(node)), dim, zero_if_masked=True)


@CONVERTERS.of("log_softmax", "_log_softmax")
def _log_softmax(x: Tensor, dim: int, *_: Any, node: Node) -> Tensor:
    return ops.log_softmax(ops.cast(x, result_type(node)), dim)


def _require_inference(training: bool) -> None:
    if training:
        raise UnsupportedError("the model is in training mode; call .eval() before compiling it")


@CONVERTERS.of("_native_batch_norm_legit_functional")
def _training_batch_norm(*_: Any) -> None:
    _require_inference(True)


@CONVERTERS.of("batch_norm")
def _batch_norm(
    x: Tensor,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    training: bool,
    momentum: float,
    eps: float,
    cudnn: bool,
) -> Tensor:
    _require_inference(training and mean is not None)
    if mean is None:
        others = [0, *range(2, x.rank)]
        mean = ops.mean(x, others)
        variance = ops.variance(x, others)
    return ops.batch_norm(x, mean, variance, weight, bias, eps)


@CONVERTERS.of("_native_batch_norm_legit")
def _batch_norm_without_statistics(x: Tensor, weight: Any, bias: Any, *settings: Any) -> list[Tensor]:
    *statistics, training, momentum, eps = settings
    mean, variance = statistics or (None, None)
    return [_batch_norm(x, weight, bias, mean, variance, training, momentum, eps, False)]


@CONVERTERS.of("instance_norm")
def _instance_norm(
    x: Tensor,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    own_moments: bool,
    momentum: float,
    eps: float,
    cudnn: bool,
) -> Tensor:
    _require_inference(own_moments and mean is not None)
    if own_moments:
        return ops.group_norm(x, x.shape[1], weight, bias, eps)
    return ops.batch_norm(x, mean, variance, weight, bias, eps)


@CONVERTERS.of("scaled_dot_product_attention")
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Tensor:
    def drop(weights: Tensor) -> Tensor:
        return dropped(weights, dropout, weights.shape)[0]

    return ops.attention(query, key, value, mask, is_causal, scale, enable_gqa, drop if dropout else None)


@CONVERTERS.of("_scaled_dot_product_flash_attention", "_scaled_dot_product_flash_attention_for_cpu")
def _flash_attention(
    query: Tensor, key: Tensor, value: Tensor, *settings: Any, attn_mask: Tensor | None = None, scale: Any = None
) -> list[Tensor]:
    dropout, is_causal, *_ = *settings, 0, False
    result = _attention(query, key, value, attn_mask, dropout, bool(is_causal), scale, enable_gqa=True)
    sums = ops.log_sum_exp(ops.attention_scores(query, key, attn_mask, bool(is_causal), scale, grouped=True), [-1])
    return [result, ops.elementwise(lambda x: f.select(x.eq(-math.inf), 0, x), sums)]  # As torch has it, with no keys.


@CONVERTERS.of("_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention")
def _biased_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, keeps_sums: bool, *settings: Any, scale: Any = None
) -> list[Tensor]:
    return _flash_attention(query, key, value, *settings, attn_mask=bias, scale=scale)[:1]  # Its sums are padded.


def _each(values: Any, count: int) -> list[Any]:
    """One setting for each spatial dimension."""
    listed = list(values) if isinstance(values, Sequence) else [values]
    return listed * count if len(listed) == 1 else listed


def _windows(
    sizes: Sequence[Size], stride: Any, padding: Any, dilation: Any, ceil_mode: bool = False
) -> list[ops.Window]:
    settings = (_each(values, len(sizes)) for values in (stride, dilation, 0 if isinstance(padding, str) else padding))
    windows = [ops.Window(size, s, d, p, p, ceil_mode) for size, s, d, p in zip(sizes, *settings, strict=True)]
    return [replace(w, before=(w.span - 1) // 2, after=w.span // 2) for w in windows] if padding == "same" else windows


def _batched(operation: Callable[[Tensor], Tensor], x: Tensor, spatial: int) -> Tensor:
    """Apply an operation on batches to a tensor that may lack the batch dimension."""
    return operation(x) if x.rank == spatial + 2 else ops.squeeze(operation(ops.unsqueeze(x, 0)), 0)


@CONVERTERS.of("conv1d", "conv2d", "conv3d")
def _conv(
    x: Tensor, weight: Tensor, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Tensor:
    windows = _windows(weight.shape[2:], stride, padding, dilation)
    return _batched(lambda batch: ops.convolution(batch, weight, bias, windows, groups), x, len(windows))


@CONVERTERS.of("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def _conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    extra: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Tensor:
    windows = _windows(weight.shape[2:], stride, padding, dilation)
    windows = [replace(w, after=w.after - more) for w, more in zip(windows, _each(extra, len(windows)), strict=True)]
    return _batched(lambda batch: ops.transposed_convolution(batch, weight, bias, windows, groups), x, len(windows))


@CONVERTERS.of("convolution")
def _convolution(
    x: Tensor,
    w: Tensor,
    b: Any,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    extra: Ints,
    groups: int,
) -> Any:
    if transposed:
        return _conv_transpose(x, w, b, stride, padding, extra, groups, dilation)
    return _conv(x, w, b, stride, padding, dilation, groups)


def _max_pool(
    pooling: Callable[..., Tensor],
    spatial: int,
    x: Tensor,
    size: Ints,
    stride: Ints = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Tensor:
    windows = _windows(_each(size, spatial), stride or size, padding, dilation, ceil_mode)
    return _batched(lambda batch: pooling(batch, windows), x, spatial)


def _max_pool_with_indices(*arguments: Any) -> list[Tensor]:
    return [_max_pool(pooling, *arguments) for pooling in (ops.max_pool, ops.max_pool_positions)]


def _average_pool(
    spatial: int,
    x: Tensor,
    size: Ints,
    stride: Ints = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> Tensor:
    windows = _windows(_each(size, spatial), stride or size, padding, 1, ceil_mode)
    return _batched(lambda batch: ops.average_pool(batch, windows, count_padding, divisor), x, spatial)


for _count in (1, 2, 3):
    CONVERTERS[f"max_pool{_count}d"] = functools.partial(_max_pool, ops.max_pool, _count)
    CONVERTERS[f"max_pool{_count}d_with_indices"] = functools.partial(_max_pool_with_indices, _count)
    CONVERTERS[f"avg_pool{_count}d"] = functools.partial(_average_pool, _count)
    CONVERTERS[f"adaptive_avg_pool{_count}d"] = CONVERTERS[f"_adaptive_avg_pool{_count}d"] = ops.adaptive_average_pool


@CONVERTERS.of("cross")
def _cross(a: Tensor, b: Tensor, dim: int | None = None, *, node: Node) -> Tensor:
    """Without `dim` it takes the first axis of 3, which a dynamic size may change."""
    axis = hints(example_of(node.args[0]).shape).index(3) if dim is None else dim % a.rank
    for extent in a.shape[:axis] if dim is None else ():
        require(extent.ne(3), "it was traced along a later axis of 3; name one with `dim`")

    def rolled(x: Tensor, steps: int) -> Tensor:
        return compute(x.shape, lambda *i: x[replaced(i, axis, (i[axis] + steps) % 3)])

    return promoted(lambda p, q, r, s: p * q - r * s, node, rolled(a, 1), rolled(b, 2), rolled(a, 2), rolled(b, 1))
