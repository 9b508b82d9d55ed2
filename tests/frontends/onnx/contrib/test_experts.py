"""MoE and QMoE, against ONNX Runtime where it has a kernel."""

import numpy as np
import pytest
from support import categories
from support.contrib import Weight, check_node, codes, normal

EXPERTS = 6
WIDTH = 64
INNER = 96
TOKENS = [(1, 1), (2, 3), (1, 30), (3, 250)]
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "activation_alpha": 1.7, "activation_beta": 1.0}


def small(*shape, seed=0, dtype=np.float32):
    return Weight((normal(*shape, seed=seed) / 8).astype(dtype))


def routed(batch, length, dtype=np.float32):
    """One expert is crowded, and one is never chosen."""
    logits = normal(batch * length, EXPERTS) + np.float32([0, 2, 0, -30, 0, 0])
    return [normal(batch, length, WIDTH, dtype=dtype), logits.astype(dtype)]


def floats(parts=1, has_bias=True, dtype=np.float32):
    shapes = [(parts * INNER, WIDTH), (parts * INNER,), (WIDTH, INNER), (WIDTH,)]
    return [small(EXPERTS, *shape, dtype=dtype) if has_bias or len(shape) == 2 else None for shape in shapes]


@pytest.mark.slow
@pytest.mark.parametrize(
    "attributes",
    [
        {"k": 1},
        {"k": 2, "activation_type": "gelu", "normalize_routing_weights": 1},
        {"k": 3, "activation_type": "silu"},
        {"k": 2, "swiglu_limit": 1.0, **SWIGLU},
    ],
    ids=str,
)
def test_experts_in_floats(attributes):
    weights = floats(1 + ("swiglu_fusion" in attributes), attributes["k"] < 3)
    module = check_node("MoE", [routed(*tokens) + weights for tokens in TOKENS], **attributes)
    assert module.weight_bytes == sum(x.array.nbytes for x in weights if x)


@pytest.mark.slow
@pytest.mark.parametrize("is_fused", [False, True])
def test_gates_in_halves_or_from_a_third_projection(is_fused):
    def oracle(x, logits, first, _, second, __, third=None):
        gate, up = np.split(first, 2, 1) if is_fused else (first, third)
        gates, ups = (np.einsum("bth,eih->btei", x, w) for w in (gate, up))
        results = np.einsum("btei,ehi->bteh", gates / (1 + np.exp(-gates)) * ups, second)
        shares = np.exp(logits) * (logits >= np.sort(logits)[:, -2:-1])
        return [np.einsum("bteh,bte->bth", results, (shares / shares.sum(1, keepdims=True)).reshape(*x.shape[:2], -1))]

    weights = floats(2, False) if is_fused else [*floats(1, False), small(EXPERTS, INNER, WIDTH, seed=1)]
    attributes = {"activation_type": "swiglu", "swiglu_fusion": 2} if is_fused else {"activation_type": "silu"}
    calls = [routed(*tokens) + weights for tokens in TOKENS[:3]]
    check_node("MoE", calls, oracle=oracle, k=2, normalize_routing_weights=1, **attributes)


def quantized(bits=4, block=None, has_zeros=False, dtype=np.float32):
    weights = []
    zeros = []
    for rows, depth in (2 * INNER, WIDTH), (WIDTH, INNER):
        shape = (EXPERTS, rows, depth // block) if block else (EXPERTS, rows)
        scales = Weight((abs(normal(*shape)) / 2 ** (bits + 1)).astype(dtype))
        weights += [Weight(codes(EXPERTS, rows, depth * bits // 8)), scales, small(EXPERTS, rows, dtype=dtype)]
        zeros.append(Weight(codes(*shape[:-1], -(-shape[-1] * bits // 8))) if has_zeros else None)
    return [*weights, None, None, None, *zeros, None]


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"has_zeros": True},
        {"block": 32},
        {"block": 16, "has_zeros": True},
        {"bits": 8},
        {"bits": 2, "block": 32},
        {"block": 32, "dtype": np.float16},
    ],
    ids=str,
)
def test_quantised_experts_keep_their_size(settings):
    weights = quantized(**settings)
    calls = [routed(*tokens, settings.get("dtype", np.float32)) + weights for tokens in TOKENS]
    attributes = {"expert_weight_bits": settings.get("bits", 4), "block_size": settings.get("block")}
    module = check_node("QMoE", calls, k=2, **attributes, **SWIGLU)
    assert module.weight_bytes <= 1.1 * sum(x.array.nbytes for x in weights if x)
    assert sum("matmul" in category for category in categories(module)) == 2


def test_experts_in_few_bits_at_two_sizes():
    check_node("QMoE", [routed(1, length) + quantized(block=32) for length in (1, 30)], k=2, block_size=32, **SWIGLU)


@pytest.mark.slow
@pytest.mark.parametrize("normalizes", [0, 1])
def test_shares_that_the_router_gives(normalizes):
    calls = [[*routed(*tokens), *quantized(), abs(normal(tokens[0] * tokens[1], EXPERTS))] for tokens in TOKENS[:2]]
    check_node("QMoE", calls, k=2, normalize_routing_weights=normalizes, **SWIGLU)


@pytest.mark.slow
def test_quantised_experts_on_a_gpu(two_gpus):
    weights = quantized(block=32)
    calls = [routed(1, length) + weights for length in (1, 13)]
    module = check_node("QMoE", calls, options=two_gpus, k=2, block_size=32, **SWIGLU)
    assert module.weight_bytes <= 1.1 * sum(x.array.nbytes for x in weights if x)
