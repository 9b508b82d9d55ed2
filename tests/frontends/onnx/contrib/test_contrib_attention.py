"""Attention, MultiHeadAttention, QAttention and the rotary embeddings, against ONNX Runtime."""

import numpy as np
import pytest
from support import categories
from support.contrib import Weight, check_node, codes, integers, node_model, normal, plain_session, weight

SIZES = [(2, 5, 3), (3, 37, 20), (1, 1, 6)]  # The batch, the new tokens and the earlier ones.
HEADS = 2
DEPTH = 16
WIDTH = HEADS * DEPTH


def mask_of(form, batch, length, total):
    """Some rows and queries see no key at all."""
    ends = integers(0, total + 1, batch)
    return {
        None: None,
        "ends": ends,
        "ends and starts": np.concatenate([ends, integers(0, 3, batch)]),
        "keys": integers(0, 2, batch, total),
        "pairs": integers(0, 2, batch, length, total),
    }[form]


# A score beside -10,000 keeps only three decimals.
def tolerance_for(mask):
    return 2e-3 if mask else None


def attention_call(batch, length, earlier, mask=None, past=False, bias=False, dtype=np.float32):
    total = length + earlier * past
    return [
        normal(batch, length, 24, dtype=dtype),
        weight(24, 3 * WIDTH, dtype=dtype),
        weight(3 * WIDTH, dtype=dtype),
        mask_of(mask, batch, length, total),
        normal(2, batch, HEADS, earlier, DEPTH, dtype=dtype) if past else None,
        normal(1, HEADS, length, total, dtype=dtype) if bias else None,
    ]


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("inputs", "attributes"),
    [
        ({}, {}),
        ({"mask": "ends"}, {"scale": 0.4}),
        ({"mask": "ends and starts"}, {"mask_filter_value": -3.0}),
        ({"mask": "keys", "past": True}, {"unidirectional": 1}),
        ({"mask": "keys", "bias": True}, {"unidirectional": 1, "mask_filter_value": -2.0}),
        ({"mask": "pairs", "bias": True}, {}),
        ({"past": True}, {}),
        ({}, {"unidirectional": 1}),
        ({}, {"qkv_hidden_sizes": [40, 40, 16]}),
    ],
    ids=str,
)
def test_attention(inputs, attributes):
    calls = [attention_call(*sizes, **inputs) for sizes in SIZES]
    outputs = "y,present" if inputs.get("past") else "y"
    tolerance = tolerance_for(inputs.get("mask"))
    module = check_node("Attention", calls, outputs, tolerance=tolerance, num_heads=HEADS, **attributes)
    assert categories(module).count("attention") == 1


@pytest.mark.slow
def test_attention_with_a_shared_buffer():
    def oracle(x, weights, bias, mask, buffer, attention_bias, earlier):
        call = [x, Weight(weights), Weight(bias), None, buffer[:, :, :, : earlier[0]].copy()]
        model = node_model("Attention", [call], "y,present", num_heads=HEADS, unidirectional=1)
        y, present = plain_session(model).run(None, {"x0": x, "x4": call[4]})
        return y, np.concatenate([present, buffer[:, :, :, present.shape[3] :]], 3)

    calls = [[*attention_call(b, n, 64, past=True), np.int32([earlier])] for b, n, earlier in SIZES]
    check_node("Attention", calls, "y,present", oracle, num_heads=HEADS, unidirectional=1, past_present_share_buffer=1)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "columns", "past"), [(np.uint8, (), False), (np.int8, (3 * WIDTH,), True)], ids=str)
def test_quantised_attention(dtype, columns, past):
    def call(batch, length, earlier):
        return [
            codes(batch, length, 24),
            Weight(integers(0, 64, 24, 3 * WIDTH, dtype=dtype)),  # Without VNNI, ONNX Runtime saturates larger ones.
            weight(3 * WIDTH),
            np.array(0.01, np.float32),
            Weight(np.asarray(0.01 + abs(normal(*columns)) / 100)),
            np.full(batch, length, np.int32),
            np.array(120, np.uint8),
            Weight(integers(28, 36, *columns, dtype=dtype)),
            normal(2, batch, HEADS, earlier, DEPTH) if past else None,
        ]

    outputs = "y,present" if past else "y"
    module = check_node("QAttention", [call(*s) for s in SIZES], outputs, num_heads=HEADS, unidirectional=int(past))
    assert categories(module).count("attention") == 1


def multi_head_call(batch, length, earlier, mask=None, past=False, bias=False, keys="own", projected=False):
    count = length if keys == "own" else length + 4
    total = count + earlier * past
    shape = (batch, HEADS, count, DEPTH) if keys == "cached" else (batch, count, WIDTH)
    return [
        normal(batch, length, WIDTH),
        normal(*shape, seed=1),
        normal(*shape, seed=2),
        weight(3 * WIDTH) if projected else None,
        mask_of(mask, batch, length, total),
        normal(batch, 1, length, total) if bias else None,
        *(normal(batch, HEADS, earlier, DEPTH, seed=seed) if past else None for seed in (3, 4)),
    ]


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("inputs", "attributes"),
    [
        ({"projected": True}, {}),
        ({"keys": "other", "mask": "ends"}, {"scale": 0.1}),
        ({"keys": "other"}, {"unidirectional": 1}),
        ({"keys": "cached", "projected": True}, {}),
        ({"keys": "cached", "mask": "keys"}, {"mask_filter_value": -1.0}),
        ({"past": True, "projected": True}, {"unidirectional": 1}),
        ({"past": True, "mask": "keys", "bias": True}, {"unidirectional": 1}),
        ({"mask": "pairs", "bias": True}, {}),
    ],
    ids=str,
)
def test_multi_head_attention(inputs, attributes):
    calls = [multi_head_call(*sizes, **inputs) for sizes in SIZES]
    outputs = "y,keys,values" if inputs.get("past") else "y"
    tolerance = tolerance_for(inputs.get("mask"))
    module = check_node("MultiHeadAttention", calls, outputs, tolerance=tolerance, num_heads=HEADS, **attributes)
    assert categories(module).count("attention") == 1


@pytest.mark.slow
@pytest.mark.parametrize("inputs", [{"projected": True}, {"bias": True, "past": True}, {"keys": "cached"}], ids=str)
def test_multi_head_attention_shows_its_scores(inputs):
    outputs = "y,,,scores" if "keys" in inputs else "y,keys,values,scores"
    check_node("MultiHeadAttention", [multi_head_call(*s, **inputs) for s in SIZES], outputs, num_heads=HEADS)


@pytest.mark.slow
@pytest.mark.parametrize("parts", [2, 3])
def test_packed_inputs(parts):
    def oracle(*inputs):
        packed = [inputs[-1][:, :, :, n].reshape(*inputs[0].shape[:2], WIDTH) for n in range(parts)]
        call = [*inputs[:-1], *packed]
        session = plain_session(node_model("MultiHeadAttention", [call], num_heads=HEADS))
        return session.run(None, {f"x{n}": x for n, x in enumerate(call)})

    calls = [[normal(b, n, WIDTH), normal(b, n, HEADS, parts, DEPTH)][parts - 2 :] for b, n, _ in SIZES]
    check_node("MultiHeadAttention", calls, oracle=oracle, num_heads=HEADS)


@pytest.mark.slow
def test_beams_share_a_buffer():
    def call(earlier):
        inputs = multi_head_call(6, 1, 12, past=True)
        return [*inputs, np.int32([earlier]), integers(0, 3, 2, 3, 12)]

    def oracle(query, key, value, _, mask, bias, keys, values, earlier, beams):
        rows = (beams + np.array([0, 3])[:, None, None]).reshape(6, 1, 12, 1)
        pasts = [np.take_along_axis(x, rows, 0)[:, :, : earlier[0]].copy() for x in (keys, values)]
        call = [query, key, value, None, None, None, *pasts]
        session = plain_session(node_model("MultiHeadAttention", [call], "y,keys,values", num_heads=HEADS))
        y, *presents = session.run(None, {f"x{n}": x for n, x in enumerate(call) if x is not None})
        buffers = [keys.copy(), values.copy()]
        for buffer, present in zip(buffers, presents, strict=True):
            buffer[:, :, earlier[0]] = present[:, :, -1]
        return y, *buffers

    check_node("MultiHeadAttention", [call(4), call(11)], "y,keys,values", oracle, num_heads=HEADS, unidirectional=1)


@pytest.mark.slow
@pytest.mark.parametrize("op", ["Attention", "MultiHeadAttention"])
def test_attention_is_one_dispatch_on_a_gpu(two_gpus, op):
    make = attention_call if op == "Attention" else multi_head_call
    calls = [make(1, length, 0, mask="keys") for length in (5, 9)]
    module = check_node(op, calls, tolerance=2e-3, options=two_gpus, num_heads=HEADS, unidirectional=1)
    assert categories(module).count("attention") == 1


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("rank", "pairs", "is_offset", "dtype", "attributes"),
    [
        (3, 8, False, np.float32, {}),
        (3, 8, True, np.float32, {"interleaved": 1, "scale": 2.0}),
        (4, 8, False, np.float16, {"interleaved": 1}),
        (4, 8, True, np.float32, {}),
        (3, 3, False, np.float32, {"rotary_embedding_dim": 6, "num_heads": HEADS}),
        (4, 3, False, np.float32, {"rotary_embedding_dim": 6, "num_heads": HEADS, "interleaved": 1}),
    ],
    ids=str,
)
def test_rotary_embedding(rank, pairs, is_offset, dtype, attributes):
    def call(batch, length, earlier):
        x = normal(*((batch, length, WIDTH) if rank == 3 else (batch, HEADS, length, DEPTH)), dtype=dtype)
        positions = np.int64([earlier]) if is_offset else integers(0, 64, batch, length, dtype=np.int64)
        return [x, positions, *(weight(64, pairs, seed=seed, dtype=dtype) for seed in range(2))]

    check_node("RotaryEmbedding", [call(*sizes) for sizes in SIZES], **attributes)


@pytest.mark.slow
@pytest.mark.parametrize(
    "attributes",
    [{"mrope_section": [2, 3, 3], "scale": 0.5}, {"mrope_section": [4, 2, 2], "mrope_layout": 1, "interleaved": 1}],
    ids=str,
)
def test_multimodal_rotary_embedding(attributes):
    tables = [weight(64, 8, seed=seed) for seed in range(2)]
    calls = [[normal(b, n, WIDTH), integers(0, 64, 3, b, n, dtype=np.int64), *tables] for b, n, _ in SIZES]
    check_node("MRotaryEmbedding", calls, num_heads=HEADS, **attributes)
