"""Mixtures of experts, in floats or in few bits.

Each token's choices are sorted by expert into tiles of equal height, and a tile reads only its expert's matrices.
So a single token reads no more than it chose, and a long prompt reads each matrix a few times, with no loop or branch:

    choices   2 0 2 2 1 2      tiles of 2    [1 -] [4 -] [0 2] [3 5]      their experts   0 1 2 2
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass

from tilecast import ops
from tilecast.errors import InputError, UnsupportedError
from tilecast.frontends.onnx.contrib.fused import halves, swiglu
from tilecast.frontends.onnx.contrib.low_bits import dequantized, unpacked
from tilecast.frontends.onnx.contrib.schema import Floats, Packed, last_extent, part_of, refuse, shaped
from tilecast.frontends.onnx.operators import one_of
from tilecast.frontends.program import Converters
from tilecast.ir.expr import Expr, index
from tilecast.ir.graph.recording import compute
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops import formulas as f
from tilecast.ops.reductions import widened
from tilecast.support.dtypes import I32, INDEX

CONVERTERS = Converters()
TALLEST_TILE = 48

_ACTIVATIONS: dict[str, f.Formula] = {
    "gelu": lambda x: f.gelu(x, "tanh"),
    "identity": lambda x: x,
    "relu": f.relu,
    "relu2": lambda x: f.relu(x) * f.relu(x),
    "silu": f.silu,
}


def _rows_of(table: Tensor, choosers: Tensor) -> Tensor:
    """As `ops.take`, for indices that are known to fit."""
    end = choosers.rank
    shape = [*choosers.shape, *table.shape[1:]]
    return compute(shape, lambda *i: table[[f.clamp(choosers[i[:end]].to(INDEX), 0, table.shape[0] - 1), *i[end:]]])


@dataclass(frozen=True)
class _Tiles:
    places: Tensor  # [token, choice]: its row, counted through all tiles.
    tokens: Tensor  # [tile, row]. Spare rows take the first.
    experts: Tensor  # [tile]

    @classmethod
    def of(cls, chosen: Tensor, count: Expr) -> "_Tiles":
        choices = chosen.size
        # Half of an expert's average share, so that at most a third of the rows are spare.
        (height,) = ops.checked_shape([f.clamp(choices // (2 * count), 1, TALLEST_TILE)])
        (tiles,) = ops.checked_shape([(choices + count * (height - 1)) // height])
        flat = ops.flatten(chosen)
        hits = compute([count, choices], lambda expert, n: flat[n].to(INDEX).eq(expert).to(I32))
        ranks = ops.cumulative("sum", hits, 1)
        needed = ops.elementwise(lambda n: index.ceildiv(n.to(INDEX), height).to(I32), ops.reduce("sum", hits, [1]))
        ends = ops.cumulative("sum", needed, 0)

        def place(n: Expr) -> Expr:
            expert = f.clamp(flat[n].to(INDEX), 0, count - 1)
            return (ends[expert] - needed[expert]) * height.to(I32) + ranks[expert, n] - 1

        places = compute([choices], place)
        selection = places.shape, lambda i: [f.clamp(places[i].to(INDEX), 0, tiles * height - 1)]
        owners = compute([choices], lambda n: (n // chosen.shape[1]).to(I32))
        tokens = ops.scatter(ops.full([tiles * height], 0, I32), selection, owners)
        experts = ops.reduce("sum", compute([tiles, count], lambda tile, n: (ends[n] <= tile.to(I32)).to(I32)), [1])
        by_tile = compute([tiles, height], lambda tile, row: tokens[tile * height + row])
        return cls(compute(chosen.shape, lambda *i: places[index.ravel(i, chosen.shape)]), by_tile, experts)


@dataclass(frozen=True)
class _Projection:
    weights: Tensor  # [expert, output, input]
    bias: Tensor | None

    def __call__(self, x: Tensor, experts: Tensor, count: Expr) -> Tensor:
        weights = shaped(self.weights, "the experts' weights", count, None, x.shape[2])
        bias = shaped(self.bias, "the experts' bias", count, weights.shape[1])
        matrices = ops.swap_axes(_rows_of(weights, experts), 1, 2)
        return ops.matmul(x, matrices, bias and ops.unsqueeze(_rows_of(bias, experts), 1))


def _activation(name: str, fusion: int, alpha: float, beta: float, limit: float | None) -> Callable[..., Tensor]:
    """From the first projection's result, and the third's if there is one."""
    one_of(name, [*_ACTIVATIONS, "geglu", "swiglu"], "activation")

    def gated(gate: Expr, up: Expr) -> Expr:
        if name == "swiglu":
            return swiglu(gate, up, alpha, beta, limit)
        return _ACTIVATIONS["gelu" if name == "geglu" else name](gate) * up

    def apply(first: Tensor, third: Tensor | None) -> Tensor:
        if third is not None:
            return ops.elementwise(gated, first, shaped(third, "the third projection", *first.shape))
        if name in _ACTIVATIONS:
            return ops.elementwise(_ACTIVATIONS[name], first)
        width = part_of(first.shape[2], 2, "halves")
        pair = halves(first) if fusion == 2 else [ops.narrow(first, 2, side, width, 2) for side in range(2)]
        return ops.elementwise(gated, *pair)

    return apply


def _mixture(
    x: Tensor,
    chosen: Tensor,
    shares: Tensor,
    projections: tuple[_Projection, _Projection, _Projection | None],
    activation: Callable[..., Tensor],
) -> Tensor:
    first, second, third = projections
    count = shaped(first.weights, "the experts' weights", None, None, None).shape[0]
    tiles = _Tiles.of(chosen, count)
    rows = _rows_of(ops.reshape(x, [chosen.shape[0], x.shape[-1]]), tiles.tokens)
    hidden = activation(first(rows, tiles.experts, count), third and third(rows, tiles.experts, count))
    results = shaped(second(hidden, tiles.experts, count), "the experts' results", None, None, x.shape[-1])
    terms = _rows_of(ops.flatten(results, 0, 1), tiles.places)
    total = ops.reduce("sum", ops.elementwise(operator.mul, widened(terms), ops.unsqueeze(shares, 2)), [1])
    return ops.reshape(ops.cast(total, x.dtype), x.shape)


def _choices(x: Tensor, logits: Tensor, weights: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Each token's k greatest logits, and their experts."""
    last_extent(x, "the input")
    ops.require_rank(weights, 3, "the experts' weights")
    if k <= 0:
        raise InputError(f"{k} experts cannot be chosen")
    logits = shaped(logits, "the router's logits", index.product(x.shape[:-1]), weights.shape[0])
    return ops.sort(widened(logits), 1, descending=True, count=k)


def _shares(values: Tensor, chosen: Tensor, normalizes: int) -> Tensor:
    shares = ops.gather(values, ops.along_axis(values, chosen, 1, negative_wraps=False))
    return ops.elementwise(operator.truediv, shares, ops.reduce("sum", shares, [1], True)) if normalizes else shares


@CONVERTERS.of("MoE")
def _mixture_of_experts(
    x: Floats,
    logits: Floats,
    fc1: Floats,
    fc1_bias: Floats | None = None,
    fc2: Floats | None = None,
    fc2_bias: Floats | None = None,
    fc3: Floats | None = None,
    fc3_bias: Floats | None = None,
    *,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: str = "relu",
    k: int = 1,
    normalize_routing_weights: int = 0,
    swiglu_fusion: int = 0,
    swiglu_limit: float | None = None,
    swiglu_limit_after_activation: int = 0,
    use_sparse_mixer: int = 0,
) -> Tensor:
    refuse(swiglu_limit_after_activation=swiglu_limit_after_activation, use_sparse_mixer=use_sparse_mixer)
    if fc2 is None:
        raise InputError("its second weights are missing")
    greatest, chosen = _choices(x, logits, fc1, k)
    if normalize_routing_weights:
        shares = ops.softmax(greatest, 1)
    else:
        sums = ops.log_sum_exp(widened(logits), [1], keepdims=True)
        shares = ops.elementwise(
            lambda v, whole: f.exp(v - whole), greatest, shaped(sums, "the logits", chosen.shape[0], 1)
        )
    projections = _Projection(fc1, fc1_bias), _Projection(fc2, fc2_bias), _Projection(fc3, fc3_bias) if fc3 else None
    activation = _activation(activation_type, swiglu_fusion, activation_alpha, activation_beta, swiglu_limit)
    return _mixture(x, chosen, shares, projections, activation)


def _quantized_weights(packed: Tensor | None, scales: Tensor | None, zeros: Tensor | None, bits: int) -> Tensor:
    """Scales serve whole rows, or else blocks of them."""
    if packed is None or scales is None:
        raise InputError("weights or their scales are missing")
    codes = unpacked(shaped(packed, "the experts' weights", None, None, None), bits)
    origins = zeros and unpacked(zeros, bits, last_extent(scales, "the scales"))
    if scales.rank == 2:
        scales = ops.unsqueeze(scales, 2)
        origins = origins and ops.unsqueeze(origins, -1)
    blocks = shaped(scales, "the scales", *codes.shape[:2], None).shape[2].value
    if blocks is None:
        raise UnsupportedError("the number of blocks must be static")
    return dequantized(codes, scales, origins or 2 ** (bits - 1), part_of(codes.shape[2], blocks, "blocks"))


@CONVERTERS.of("QMoE")
def _quantized_mixture_of_experts(
    x: Floats,
    logits: Floats,
    fc1: Tensor,
    fc1_scales: Tensor | None = None,
    fc1_bias: Floats | None = None,
    fc2: Tensor | None = None,
    fc2_scales: Tensor | None = None,
    fc2_bias: Floats | None = None,
    fc3: Tensor | None = None,
    fc3_scales: Tensor | None = None,
    fc3_bias: Floats | None = None,
    fc1_zeros: Packed | None = None,
    fc2_zeros: Packed | None = None,
    fc3_zeros: Packed | None = None,
    router_weights: Floats | None = None,
    *float_scales: Tensor | None,
    accuracy_level: int = 0,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: str = "relu",
    block_size: int = 0,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    k: int = 1,
    normalize_routing_weights: int = 0,
    quant_type: str = "int",
    swiglu_fusion: int = 0,
    swiglu_limit: float | None = None,
    swiglu_limit_after_activation: int = 0,
    use_sparse_mixer: int = 0,
    weights_prepacked: int = -1,
) -> Tensor:
    """As on ONNX Runtime's CPU provider, shares that come from the logits are always normalised."""
    one_of(quant_type, ["int"], "quant_type")
    refuse(swiglu_limit_after_activation=swiglu_limit_after_activation, use_sparse_mixer=use_sparse_mixer)
    refuse(weights_prepacked=weights_prepacked > 0)

    def projection(
        packed: Tensor | None, scales: Tensor | None, bias: Tensor | None, zeros: Tensor | None, bits: int
    ) -> _Projection:
        return _Projection(
            _quantized_weights(packed, scales and ops.cast(scales, x.dtype), zeros, bits or expert_weight_bits), bias
        )

    projections = (
        projection(fc1, fc1_scales, fc1_bias, fc1_zeros, fc1_expert_weight_bits),
        projection(fc2, fc2_scales, fc2_bias, fc2_zeros, fc2_expert_weight_bits),
        projection(fc3, fc3_scales, fc3_bias, fc3_zeros, fc3_expert_weight_bits) if fc3 else None,
    )
    greatest, chosen = _choices(x, logits, fc1, k)
    if router_weights is None:
        shares = ops.softmax(greatest, 1)
    else:
        given = shaped(router_weights, "the router's weights", chosen.shape[0], fc1.shape[0])
        shares = _shares(widened(given), chosen, normalize_routing_weights)
    activation = _activation(activation_type, swiglu_fusion, activation_alpha, activation_beta, swiglu_limit)
    return _mixture(x, chosen, shares, projections, activation)
