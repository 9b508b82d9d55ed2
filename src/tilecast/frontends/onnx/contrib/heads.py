"""What all kinds of attention share. Queries, keys, values and scores are [batch, head, token, :]."""

import operator
from collections.abc import Callable

from tilecast import ops
from tilecast.frontends.onnx.contrib.schema import part_of, shaped
from tilecast.ir.expr import Expr, size
from tilecast.ir.graph.recording import compute, current_recording, require
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops import formulas as f
from tilecast.ops.linalg import share_heads

_FIRST_SIZE_OF_A_CACHE = size("#cache")


def split_heads(x: Tensor, count: int) -> Tensor:
    batch, length, width = shaped(x, "each of the queries, keys and values", None, None, None).shape
    depth = part_of(width, count, "heads")
    return compute([batch, count, length, depth], lambda row, head, token, d: x[row, token, head * depth + d])


def merged(x: Tensor) -> Tensor:
    """With the heads side by side: [batch, token, width]."""
    return ops.flatten(ops.swap_axes(x, 1, 2), 2)


def scores_of(query: Tensor, key: Tensor, scale: float) -> Tensor:
    """A scale of 0 stands for the usual one."""
    return ops.attention_scores(query, key, scale=scale or None, grouped=True)


def with_bias(scores: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return scores
    bias = shaped(bias, "the attention bias", None, None, *scores.shape[2:])
    return ops.elementwise(operator.add, scores, ops.cast(ops.broadcast_to(bias, scores.shape), scores.dtype))


def hidden_unless(is_seen: Callable[[Expr, Expr, Expr], Expr], scores: Tensor, fill: float) -> Tensor:
    """`is_seen` takes a row of the batch, a query and a key."""
    return compute(scores.shape, lambda *i: f.select(is_seen(i[0], i[2], i[3]), scores[i], fill))


def averaged(weights: Tensor, value: Tensor) -> Tensor:
    return ops.matmul(weights, share_heads(value, weights.shape[1]))


def compare_with_other_layers(cache: Tensor) -> None:
    """Requires nothing. But dimensions of one name become one size once they are compared, and layers share kernels."""
    for extent in cache.shape:
        if extent.op == "size":
            first = current_recording().known.setdefault(_FIRST_SIZE_OF_A_CACHE, extent)
            require(extent.eq(first) | (extent < first) | (extent > first), "sizes are ordered")


def written(cache: Tensor, rows: Tensor, start_of: Callable[[Expr], Expr]) -> Tensor:
    """A cache with new tokens, from a position of its own for each row of the batch. One scatter can work in place."""
    room = cache.shape[2] - rows.shape[2]
    require(room >= 0, "{} tokens do not fit a cache of {}", rows.shape[2], cache.shape[2])
    return ops.scatter(cache, (rows.shape, lambda i: [i[0], i[1], f.clamp(start_of(i[0]), 0, room) + i[2], i[3]]), rows)
