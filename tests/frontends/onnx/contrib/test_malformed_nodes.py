"""A damaged node is translated or refused by name, and is never reported as a fault of ours."""

import contextlib
import random

import numpy as np
import pytest
import test_contrib_attention as attention
import test_contrib_integers as integers
import test_contrib_layers as layers
import test_experts as experts
import test_grouped_query as grouped
import test_low_bits as low_bits
from support import SEEDS
from support.contrib import Weight, codes, node_model, normal

import tilecast
from tilecast.frontends.files import ModelFiles
from tilecast.frontends.onnx import import_onnx
from tilecast.ir.graph.verify import verify_graph

TABLES = [normal(9, 8), normal(9, 8)]
NODES = [
    *((op, make(2, 5), outputs, attributes) for (op, make, outputs, _, attributes), *_ in layers.CASES),
    *((op, make(2, 5), outputs, given) for (op, make, outputs, _, given), *_ in integers.PRODUCTS + integers.OTHERS),
    ("DynamicQuantizeLSTM", integers.lstm(2, 5, is_full=True), "y", {"hidden_size": 16}),
    ("QAttention", integers.attention(2, 5), "y", {"num_heads": 2}),
    ("Attention", attention.attention_call(2, 5, 3, "ends", True, True), "y,present", {"num_heads": 2}),
    ("Attention", attention.attention_call(2, 5, 3, "keys"), "y", {"num_heads": 2, "qkv_hidden_sizes": [32] * 3}),
    ("MultiHeadAttention", attention.multi_head_call(2, 5, 3, "pairs", True, True, "own", True), "y", {"num_heads": 2}),
    ("RotaryEmbedding", [normal(2, 5, 32), np.int64([0]), *TABLES], "y", {"num_heads": 2, "rotary_embedding_dim": 16}),
    ("MRotaryEmbedding", [normal(2, 5, 32), np.zeros((3, 2, 5), int), *TABLES], "y", {"mrope_section": [2, 3, 3]}),
    (
        "GroupQueryAttention",
        grouped.step(5, 20, [25], pairs=8, extras=["positions", "bias", "sink"]),
        "y,keys,values",
        grouped.HEADS | {"do_rotary": 1, "local_window_size": 4, "sliding_window_cache": 0},
    ),
    (
        "MatMulNBits",
        low_bits.product([3], zeros="packed", groups="permuted"),
        "y",
        {"K": 128, "N": 96, "block_size": 32, "bits": 4},
    ),
    ("MatMulBnb4", [normal(3, 64), codes(128), normal(4)], "y", {"K": 64, "N": 4, "block_size": 64, "quant_type": 1}),
    (
        "GatherBlockQuantized",
        [codes(8, 32), np.int64([1]), normal(8, 2), codes(8, 1)],
        "y",
        {"block_size": 32, "bits": 4, "gather_axis": 0, "quantize_axis": 1},
    ),
    ("MoE", experts.routed(2, 3) + experts.floats(), "y", {"k": 2}),
    ("QMoE", experts.routed(2, 3) + experts.quantized(block=32, has_zeros=True), "y", {"k": 2, **experts.SWIGLU}),
]


def damaged(inputs, attributes, chance):
    inputs = list(inputs)
    attributes = dict(attributes)
    if attributes and chance.random() < 0.3:
        attributes[chance.choice(list(attributes))] = chance.choice([None, 0, -1, 3, 0.5, "?", [1], [0, -2]])
        return inputs, attributes
    position = chance.randrange(len(inputs))
    given = inputs[position]
    x = given.array if isinstance(given, Weight) else normal(3) if given is None else given
    shapes = [(), (1,), x.shape[1:], (*x.shape, 2), (*x.shape[:-1], 7), (0, *x.shape[1:]), (*x.shape[:-1], 0)]
    choices = [np.ones(shape, x.dtype) for shape in shapes] + [x.astype(t) for t in ("f2", "f8", "i8", "u1", "?")]
    inputs[position] = chance.choice([None, *choices, *map(Weight, choices)])
    return inputs, attributes


@pytest.mark.parametrize("seed", range(SEEDS // 20))
def test_damaged_nodes(seed):
    chance = random.Random(seed)
    for op, inputs, outputs, attributes in NODES:
        inputs, attributes = damaged(inputs, attributes, chance)
        model = node_model(op, [inputs], outputs, **attributes)
        with contextlib.suppress(tilecast.InputError, tilecast.UnsupportedError):
            verify_graph(import_onnx(model, ModelFiles()).graph, op)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "message"),
    [
        ("BiasGelu", [normal(2, 4), normal(3)], {}, "axis 0 of the bias must be equal, but they are 4 and 3"),
        ("Gelu", [codes(2)], {}, "its input x must hold floats, but its type is ui8"),
        ("QuickGelu", [normal(2)], {"alpha": "one"}, "the attribute 'alpha' must be a float"),
        ("Attention", attention.attention_call(2, 5, 0), {"num_heads": 5}, "32 cannot be divided among 5 heads"),
        ("Attention", attention.attention_call(2, 5, 0), {"num_heads": 2, "do_rotary": 1}, "with do_rotary"),
        ("BeamSearch", [codes(2)], {"eos_token_id": 0}, "export the decoder alone"),
    ],
)
def test_messages_name_the_node_and_the_cause(op, inputs, attributes, message):
    with pytest.raises((tilecast.InputError, tilecast.UnsupportedError), match=rf"microsoft\.{op} .*'node'.*{message}"):
        tilecast.compile(node_model(op, [inputs], **attributes))


def test_a_layout_for_one_cpu_is_refused_with_advice():
    with pytest.raises(tilecast.UnsupportedError, match="save it at ORT_ENABLE_EXTENDED"):
        tilecast.compile(node_model("ReorderInput", [[normal(1, 8, 2, 2)]], domain="com.microsoft.nchwc"))
