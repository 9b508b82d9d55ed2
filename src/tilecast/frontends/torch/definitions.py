"""Fused ops that torch has no definition of, or none as accurate as its kernel, in terms of those that it has."""

import math
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decompositions
from torch.nn import functional

_KEY_PADDING = 1  # A type of mask, of shape [batch, keys].


def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    needs_weights: bool = True,
    averages_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor]:
    query, key, value = (
        functional.linear(*operands).unflatten(-1, (heads, -1)).transpose(1, 2)
        for operands in zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True)
    )
    scores = query @ key.mT / math.sqrt(width // heads)
    if mask is not None:
        scores = scores.masked_fill((mask[:, None, None] if mask_type == _KEY_PADDING else mask).bool(), -math.inf)
    weights = scores.softmax(-1)
    result = functional.linear((weights @ value).transpose(1, 2).flatten(2), out_weight, out_bias)
    return result, (weights.mean(1) if averages_weights else weights) if needs_weights else result.new_empty(0)


def _encoder_layer(x: Tensor, width: int, heads: int, *arguments: Any) -> Tensor:
    projections = arguments[:4]
    uses_gelu, norms_first, epsilon = arguments[4:7]
    first_norm, second_norm, widening, narrowing = (arguments[n : n + 2] for n in range(7, 15, 2))
    mask, mask_type, *_ = *arguments[15:], None, None

    def attend(y: Tensor) -> Tensor:
        return _multi_head_attention(y, y, y, width, heads, *projections, mask, False, False, mask_type)[0]  # type: ignore[call-arg]

    def feed_forward(y: Tensor) -> Tensor:
        hidden = functional.linear(y, *widening)
        return functional.linear(functional.gelu(hidden) if uses_gelu else hidden.relu(), *narrowing)

    for block, (weight, bias) in (attend, first_norm), (feed_forward, second_norm):
        if norms_first:
            x = x + block(functional.layer_norm(x, [width], weight, bias, epsilon))
        else:
            x = functional.layer_norm(x + block(x), [width], weight, bias, epsilon)
    return x


def _likelihood_loss(x: Tensor, target: Tensor, weight: Tensor | None, *options: int) -> tuple[Tensor, Tensor]:
    """Torch's definition rounds each weighted term to 16 bits, which a sum that cancels cannot bear."""
    wide = torch.promote_types(x.dtype, torch.float32)
    weight = None if weight is None else weight.to(wide)
    loss, total_weight = decompositions.nll_loss2d_forward(x.to(wide), target, weight, *options)
    return loss.to(x.dtype), total_weight.to(x.dtype)


DEFINITIONS = {
    torch.ops.aten.nll_loss_forward.default: _likelihood_loss,
    torch.ops.aten.nll_loss2d_forward.default: _likelihood_loss,
    torch.ops.aten._native_multi_head_attention.default: _multi_head_attention,
    torch.ops.aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}
