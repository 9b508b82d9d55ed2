"""Fused activations, products and norms. Where ONNX Runtime has no CPU kernel, torch is the oracle."""

from functools import partial

import numpy as np
import pytest
import torch
from support.contrib import Weight, check_node, integers, normal, number, weight
from torch.nn import functional

SIZES = [(2, 5), (1, 19)]


def in_torch(function):
    def oracle(*inputs):
        results = function(*(x if x is None else torch.from_numpy(x) for x in inputs))
        return [y.numpy() for y in (results if isinstance(results, tuple) else [results])]

    return oracle


def case(op, make, outputs="y", oracle=None, **attributes):
    return pytest.param(op, make, outputs, oracle and in_torch(oracle), attributes, id=f"{op} {outputs} {attributes}")


def rows(batch, length, seed=0, dtype=np.float32):
    return normal(batch, length, 24, seed=seed, dtype=dtype)


def vectors(count, dtype=np.float32):
    return [weight(24, seed=seed, dtype=dtype) for seed in range(count)]


def image(batch, length):
    return [normal(batch, 4, length, 7), weight(6, 4, 3, 3), weight(6)]


def embeddings(batch, length, segments=True, positions=False):
    return [
        integers(0, 50, batch, length),
        integers(0, 2, batch, length) if segments else None,
        weight(50, 24),
        weight(30, 24),
        weight(2, 24) if segments else None,
        *vectors(2),
        (np.arange(length) < integers(1, length, batch, 1)).astype(np.int32) if segments else None,
        integers(0, 30, 1, length) if positions else None,
    ]


def linear(queries, keys, decays, betas, batch, length):
    return [
        normal(batch, length, queries * 8),
        normal(batch, length, keys * 8, seed=1) / 4,
        normal(batch, length, 4 * 16),
        normal(batch, 4, 8, 16) if decays else None,
        -abs(normal(batch, length, decays)) if decays else None,
        abs(normal(batch, length, betas)) / 3 if betas else None,
    ]


def group_norm(x, gamma, beta):
    return functional.group_norm(x.movedim(-1, 1), 4, gamma, beta).movedim(1, -1)


def skip_group_norm(x, gamma, beta, skip, bias):
    total = x + (skip[:, None, None] if skip.ndim == 2 else skip) + bias
    return functional.silu(group_norm(total, gamma, beta)), total


def split_gelu(x, bias):
    up, gate = (x + bias).chunk(2, -1)
    return up * functional.gelu(gate)


CASES = [
    case("Gelu", lambda *s: [rows(*s)]),
    case("BiasGelu", lambda *s: [rows(*s), *vectors(1)]),
    case("FastGelu", lambda *s: [rows(*s)]),
    case("FastGelu", lambda *s: [rows(*s, dtype=np.float16), *vectors(1, np.float16)], "half"),
    case("QuickGelu", lambda *s: [rows(*s)]),
    case("QuickGelu", lambda *s: [rows(*s)], alpha=1.0),
    case("ScaledSiLU", lambda *s: [rows(*s)], alpha=0.5),
    case("ScaledSiLU", lambda *s: [rows(*s), number(3)]),
    case("BiasSplitGelu", lambda *s: [rows(*s), *vectors(1)], oracle=split_gelu),
    case("BiasAdd", lambda *s: [rows(*s), *vectors(1), rows(*s, 1)], oracle=lambda x, bias, skip: x + bias + skip),
    case(
        "SwiGLU",
        lambda *s: [rows(*s)],
        oracle=lambda x: functional.silu(x[..., :12].clamp(max=1)) * (x[..., 12:].clamp(-1, 1) + 0.5),
        limit=1.0,
        activation_beta=0.5,
    ),
    case(
        "BiasSoftmax",
        lambda b, n: [normal(b, 3, n, 8), normal(b, 1, 1, 8)],
        oracle=lambda x, bias: (x + bias).softmax(-1),
        axis=3,
        is_inner_broadcast=1,
    ),
    case(
        "BiasSoftmax",
        lambda b, n: [normal(b, 3, n, 8), normal(1, 3, n, 8)],
        oracle=lambda x, bias: (x + bias).flatten(2).softmax(-1).view(x.shape),
        axis=2,
        is_inner_broadcast=0,
    ),
    case("FusedMatMul", lambda *s: [rows(*s), rows(*s, 1)], transB=1, alpha=0.25),
    case("FusedMatMul", lambda b, n: [normal(n, b, 3, 8), normal(b, 3, n, 6)], transA=1, transBatchA=1),
    case("FusedMatMul", lambda b, n: [normal(b, 3, n, 8), normal(6, b, 3, 8)], transB=1, transBatchB=1),
    case("FusedMatMul", lambda b, n: [normal(24), rows(b, n)], transA=1, transB=1),
    case("TransposeMatMul", lambda *s: [rows(*s), rows(*s, 1)], transA=1),
    case(
        "GemmFastGelu",
        lambda *s: [rows(*s), weight(24, 24), *vectors(1)],
        oracle=lambda x, w, bias: functional.gelu(x @ w + bias, approximate="tanh"),
    ),
    *(
        case("FusedGemm", lambda b, n: [normal(n, 8), weight(24, 8), *vectors(1)], transB=1, beta=2.0, **attributes)
        for attributes in [
            {"activation": "Relu"},
            {"activation": "LeakyRelu", "activation_alpha": 0.3},
            {"activation": "Selu", "activation_alpha": 1.5, "activation_gamma": 2.0},
            {"activation": "HardSigmoid", "activation_alpha": 0.3, "activation_beta": 0.4},
            {"activation": "ParametricSoftplus", "activation_alpha": 0.3, "activation_beta": 0.4},
        ]
    ),
    case("FusedConv", image, activation="Clip", activation_params=[-0.5, 1.0], pads=[1, 0, 1, 2], strides=[2, 1]),
    case("FusedConv", image, activation="HardSigmoid", activation_params=[0.3, 0.4], auto_pad="SAME_UPPER"),
    case("FusedConv", lambda b, n: [*image(b, n), normal(b, 6, n - 2, 5)], activation="Relu"),
    case(
        "NhwcConv",
        lambda b, n: [normal(b, n, 7, 4), weight(6, 3, 2, 2), weight(6)],
        oracle=lambda x, w, b: functional.conv2d(x.movedim(3, 1), w.movedim(3, 1), b, 2, 1, groups=2).movedim(1, 3),
        group=2,
        pads=[1] * 4,
        strides=[2, 2],
    ),
    case("SkipLayerNormalization", lambda *s: [rows(*s), rows(*s, 1), *vectors(3)], "y,,,sum", epsilon=0.1),
    case("SkipLayerNormalization", lambda *s: [rows(*s), rows(*s, 1), *vectors(1)], "y,mean,inverse"),
    case("SkipLayerNormalization", lambda b, n: [rows(b, n), rows(1, n, 1), *vectors(2)], "one_batch"),
    case("SkipLayerNormalization", lambda b, n: [rows(b, n), normal(n, 24), *vectors(2)], "no_batch"),
    case("SkipSimplifiedLayerNormalization", lambda *s: [rows(*s), rows(*s, 1), *vectors(2)], "y,mean,inverse,sum"),
    case(
        "SkipSimplifiedLayerNormalization",
        lambda *s: [*(200 * rows(*s, seed, np.float16) for seed in range(2)), *vectors(1, np.float16)],
        "half,,,sum",
    ),
    case("GatedRMSNorm", lambda *s: [rows(*s), weight(8), rows(*s, 1)]),
    case("GatedRMSNorm", lambda *s: [rows(*s), weight(24), rows(*s, 1)], activation="sigmoid"),
    case("EmbedLayerNormalization", embeddings, "y,counts,sum"),
    case("EmbedLayerNormalization", lambda *s: embeddings(*s, False, True), "y,counts", epsilon=0.1),
    case("GroupNorm", lambda b, n: [normal(b, n, 3, 24), *vectors(2)], oracle=group_norm, activation=0, groups=4),
    case(
        "GroupNorm",
        lambda b, n: [normal(b, 24, n, 3), *vectors(2)],
        oracle=lambda x, gamma, beta: functional.silu(functional.group_norm(x, 3, gamma, beta, 0.1)),
        activation=1,
        groups=3,
        channels_last=0,
        epsilon=0.1,
    ),
    *(
        case("SkipGroupNorm", make, outputs, skip_group_norm, activation=1, groups=4)
        for outputs, make in {
            "y,sum": lambda b, n: [normal(b, n, 3, 24), *vectors(2), normal(b, n, 3, 24, seed=1), weight(24)],
            "by_channel,sum": lambda b, n: [normal(b, n, 3, 24), *vectors(2), normal(b, 24), weight(24)],
        }.items()
    ),
    case("GatedAdd", lambda b, n: [rows(b, n), rows(b, n, 1), normal(b, n, 1)]),
    case("CausalConvWithState", lambda b, n: [normal(b, 24, n), weight(24, 1, 4)], "y,state", dilation=2),
    case(
        "CausalConvWithState",
        lambda b, n: [rows(b, n), weight(24, 1, 7), *vectors(1), rows(b, 6)],
        "y,state",
        activation="silu",
        channels_last=1,
    ),
    case("LinearAttentionGate", lambda *s: [rows(*s), *vectors(2), rows(*s, 1)], "decay,beta"),
    *(
        case(
            "LinearAttention",
            partial(linear, *widths),
            "y,state",
            q_num_heads=widths[0],
            kv_num_heads=4,
            update_rule=rule,
        )
        for rule, widths in {
            "linear": (8, 4, 0, 0),
            "gated": (4, 4, 32, 0),
            "delta": (4, 4, 0, 1),
            "gated_delta": (2, 2, 4, 4),
        }.items()
    ),
    case("Trilu", lambda *s: [rows(*s), number(2, np.int64)], upper=0),
    case("GatherND", lambda b, n: [rows(b, n), integers(0, 1, n, 2, dtype=np.int64)]),
    case("Range", lambda b, n: [np.array(b), np.array(n)]),
    case("Pad", lambda *s: [rows(*s), Weight(np.int64([0, 1, 2, 0, 3, 1])), number([7])]),
    case("ExpandDims", lambda *s: [rows(*s), number(-2, np.int32)]),
    case("GridSample", lambda b, n: [normal(b, 3, n, 6), normal(b, 4, n, 2)], padding_mode="border"),
    case("UnfoldTensor", lambda *s: [rows(*s)], dim=1, size=3, step=2),
    case("CDist", lambda b, n: [normal(n, 9), weight(7, 9)], metric="euclidean"),
]


@pytest.mark.sampled
@pytest.mark.parametrize(("op", "make", "outputs", "oracle", "attributes"), CASES)
def test_operation(op, make, outputs, oracle, attributes):
    check_node(op, [make(*sizes) for sizes in SIZES], outputs, oracle, **attributes)
