"""Operations on 8-bit data, against ONNX Runtime."""

import numpy as np
import pytest
from support import onnx_model
from support.contrib import Weight, check_node, codes, integers, node_model, normal, number, weight

import tilecast

SIZES = [(2, 5), (1, 19)]
U8 = np.uint8
I8 = np.int8


def step(scale, zero, dtype=U8):
    return [number(scale), None if zero is None else number(zero, dtype)]


def matrix(*shape, dtype=I8, seed=0):
    """Without VNNI, ONNX Runtime saturates the products of larger weights."""
    return Weight(integers(*((-64, 64) if dtype is I8 else (0, 128)), *shape, dtype=dtype, seed=seed))


def scales(*shape):
    return Weight(np.asarray(0.002 + abs(normal(*shape)) / 500))


def zeros(*shape, dtype=I8):
    return Weight(integers(60 * (dtype is U8), 60 * (dtype is U8) + 8, *shape, dtype=dtype))


def case(op, make, outputs="y", tolerance=None, **attributes):
    return pytest.param(op, make, outputs, tolerance, attributes, id=f"{op} {outputs} {attributes}")


def pair(batch, length, dtype=U8, zero=100):
    a, b = codes(batch, length, 24, dtype=dtype), codes(length, 24, dtype=dtype)
    return [a, *step(0.0213, zero, dtype), b, *step(0.0371, zero, dtype), *step(0.0713, zero, dtype)]


def single(*shape, dtype=U8, zero=100, scale=0.0171):
    return [codes(*shape, dtype=dtype), *step(0.0213, zero, dtype), *step(scale, zero, dtype)]


def embeddings(batch, length):
    tables = [Weight(codes(*shape, seed=n)) for n, shape in enumerate([(50, 24), (30, 24), (2, 24), (24,), (24,)])]
    ids = [integers(0, count, batch, length) for count in (50, 2)]
    mask = (np.arange(length) < integers(1, length, batch, 1)).astype(np.int32)
    return [*ids, *tables, mask, *(number(0.01 * n) for n in range(1, 6)), *(number(120 + n, U8) for n in range(5))]


PRODUCTS = [
    case("DynamicQuantizeMatMul", lambda b, n: [normal(b, n, 64), matrix(64, 32), scales()]),
    case(
        "DynamicQuantizeMatMul",
        lambda b, n: [normal(b, n, 64), matrix(64, 32, dtype=U8), scales(32), zeros(32, dtype=U8), weight(32)],
        "by_column",
    ),
    case("MatMulIntegerToFloat", lambda b, n: [codes(b, n, 64, dtype=I8), matrix(64, 32), scales(), scales(32)]),
    case(
        "MatMulIntegerToFloat",
        lambda b, n: [codes(b, n, 64), matrix(64, 32), scales(32), scales(1), number(9, U8), zeros(), weight(32)],
        "swapped_scales",
    ),
    case("QGemm", lambda b, n: [codes(n, 64), *step(0.02, 100), matrix(64, 32), scales(), zeros()]),
    case(
        "QGemm",
        lambda b, n: [
            *(codes(n, 64), *step(0.02, 100), matrix(32, 64), scales(32), zeros(32)),
            *(Weight(integers(-9999, 9999, 32)), *step(0.03, 128)),
        ],
        transB=1,
        alpha=0.5,
    ),
    case(
        "QLinearConv",
        lambda b, n: [
            *(codes(b, n, 6, 8), *step(0.02, 100), matrix(16, 8, 3, 3), scales(16), Weight(np.zeros(16, I8))),
            *(*step(0.05, 128), Weight(integers(-999, 999, 16))),
        ],
        channels_last=1,
        pads=[1] * 4,
    ),
]
OTHERS = [
    case("QGemm", lambda b, n: [codes(64, n), *step(0.02, 100), matrix(64, 32), scales(), zeros()], transA=1),
    case("QuantizeLinear", lambda b, n: [normal(b, n, 4), *step(0.001, 7, np.int16)]),
    case("QuantizeLinear", lambda b, n: [normal(b, n, 4), scales(4), zeros(4)], axis=2),
    case("DequantizeLinear", lambda b, n: [integers(0, 60000, b, n, dtype=np.uint16), *step(0.1, 7, np.uint16)]),
    case("DequantizeLinear", lambda b, n: [codes(b, n, 4), scales(4)], axis=-1),
    case("MatMulIntegerToFloat", lambda b, n: [codes(b, n, 8), codes(b, 8, n), scales(), scales(), number(3, U8)]),
    case(
        "MatMulInteger16",
        lambda b, n: [integers(-999, 999, n, 8, dtype=np.int16), integers(-999, 999, 8, n, dtype=np.int16)],
    ),
    case("QLinearAdd", pair),
    case("QLinearAdd", lambda *s: pair(*s, I8, 4), "signed"),
    case("QLinearMul", pair),
    case("QLinearMul", lambda *s: pair(*s, I8, -5), "signed"),
    case("QLinearLeakyRelu", lambda *s: single(*s, 24), alpha=0.2),
    case("QLinearSigmoid", lambda *s: single(*s, 24, dtype=I8, zero=None, scale=1 / 128)),
    case("QLinearSoftmax", lambda *s: single(*s, 6, zero=0, scale=1 / 256), opset=13, axis=1),
    case("QLinearSoftmax", lambda *s: single(*s, 6, dtype=I8, zero=-128, scale=1 / 256), opset=11, axis=1),
    case("QLinearGlobalAveragePool", lambda b, n: single(b, 16, n, 3)),
    case("QLinearGlobalAveragePool", lambda b, n: single(b, n, 3, 16, dtype=I8, zero=3), channels_last=1),
    case("QLinearAveragePool", lambda b, n: single(b, 4, n, 7), kernel_shape=[3, 2], pads=[1, 0, 1, 1]),
    case(
        "QLinearAveragePool",
        lambda b, n: single(b, n, 7, 4),
        kernel_shape=[3, 3],
        strides=[2, 2],
        pads=[1] * 4,
        count_include_pad=1,
        channels_last=1,
    ),
    case("NhwcMaxPool", lambda b, n: [codes(b, n, 7, 4, dtype=I8)], kernel_shape=[3, 2], pads=[1] * 4, ceil_mode=1),
    case("QLinearWhere", lambda b, n: [normal(b, n, 1) > 0, *pair(b, n)]),
    case("QLinearConcat", lambda b, n: [*step(0.03, 90), *pair(b, n)[:3], codes(b, n, 5), *step(0.03, 90)], axis=-1),
    case("QEmbedLayerNormalization", embeddings, "y,counts"),
]


@pytest.mark.sampled
@pytest.mark.parametrize(("op", "make", "outputs", "tolerance", "attributes"), PRODUCTS + OTHERS)
def test_operation(op, make, outputs, tolerance, attributes):
    check_node(op, [make(*sizes) for sizes in SIZES], outputs, tolerance=tolerance, **attributes)


@pytest.mark.parametrize("is_exact", [False, True])
def test_sums_that_become_floats_need_no_wide_integers(is_exact):
    """Unless they are results too."""
    text = f"""(uint8[n, 2048] x) => (y{", sums" * is_exact}) {{
        sums = MatMulInteger(x, w, zero)  y = Cast<to = 1>(sums) }}"""
    w = integers(0, 128, 2048, 32, dtype=I8)
    x = codes(5, 2048) | 128
    module = tilecast.compile(onnx_model(text, w=w, zero=U8(3)), target="x86-64-v2")
    expected = (x.astype(int) - 3) @ w
    assert expected.min() > 2**24
    np.testing.assert_allclose(module.run([x])[-1], expected, rtol=0 if is_exact else 1e-6)
    assert is_exact or module.weight_bytes == w.nbytes


@pytest.mark.slow
def test_a_quantised_mean():
    def oracle(x, scale, zero, y_scale, y_zero):
        return [np.rint((x - zero.astype(float)).mean(1) * scale / y_scale + y_zero).astype(U8)]

    check_node("QLinearReduceMean", [single(*sizes, 24) for sizes in SIZES], oracle=oracle, axes=[1], keepdims=0)


def test_zeros_are_quantised_dynamically():
    call = [np.zeros((3, 64), np.float32), matrix(64, 32), scales(), None, weight(32)]
    check_node("DynamicQuantizeMatMul", [call])


def lstm(batch, length, ways=1, columns=(), is_full=False):
    optional = [weight(ways, 128), np.full(batch, length, np.int32), *(normal(ways, batch, 16, seed=n) for n in (1, 2))]
    return [
        normal(length, batch, 24),
        matrix(ways, 24, 64),
        matrix(ways, 16, 64),
        *([*optional, weight(ways, 48)] if is_full else [None] * 5),
        *[scales(ways, *columns), Weight(np.zeros((ways, *columns), I8))] * 2,
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("inputs", "attributes"),
    [
        ({}, {}),
        ({"ways": 2, "columns": [64], "is_full": True}, {"direction": "bidirectional"}),
        ({"is_full": True}, {"direction": "reverse", "clip": 0.8, "activations": ["Sigmoid", "Relu", "Tanh"]}),
    ],
    ids=str,
)
def test_lstm(inputs, attributes):
    calls = [lstm(*sizes, **inputs) for sizes in SIZES]
    check_node("DynamicQuantizeLSTM", calls, "y,hidden,memory", tolerance=1e-3, hidden_size=16, **attributes)


def attention(batch, length):
    return [codes(batch, length, 64), matrix(64, 96), weight(96), scales(), scales(), None, number(128, U8)]


@pytest.mark.slow
@pytest.mark.parametrize(("target", "instruction"), [("znver4", "vpdpbusd"), ("sm_90a", "s32."), ("gfx950", "_i8")])
@pytest.mark.parametrize(
    ("op", "make", "outputs", "tolerance", "attributes"),
    [*PRODUCTS, case("QAttention", attention, num_heads=2), case("DynamicQuantizeLSTM", lstm, hidden_size=16)],
)
def test_products_are_of_integers(op, make, outputs, tolerance, attributes, target, instruction, tmp_path):
    model = node_model(op, [make(*sizes) for sizes in SIZES], outputs, **attributes)
    tilecast.compile(model, target=target, dump=tmp_path)
    assert any(instruction in path.read_text() for path in tmp_path.rglob("*") if path.suffix in (".s", ".ptx"))
