"""Long chains of views and of windows are right, and the work of compiling them grows with their length alone."""

import numpy as np
import onnxruntime
import pytest
from support import onnx_model, randn

import tilecast
from tilecast.ir.expr import index, size
from tilecast.ops import Window

HALVING = "kernel_shape = [3, 3], strides = [2, 2]"
LINKS = {
    "transposes": "s{n} = Shape({x})  a{n} = Transpose({x})  {y} = Reshape(a{n}, s{n})",
    "pads": 'a{n} = Pad<mode = "reflect">({x}, pads)  {y} = Slice(a{n}, one, last, three)',
    "tiles": "a{n} = Tile({x}, twice)  {y} = Slice(a{n}, one, end, three, two)",
    "same convolutions": f'{{y}} = Conv<{HALVING}, auto_pad = "SAME_UPPER">({{x}}, w)',
    "same pools": '{y} = MaxPool<kernel_shape = [2, 2], strides = [3, 3], auto_pad = "SAME_LOWER">({x})',
    "overhanging pools": f"{{y}} = AveragePool<{HALVING}, ceil_mode = 1, pads = [1, 1, 1, 1]>({{x}})",
}
CONSTANTS = {"zero": [0], "one": [1], "two": [2], "three": [3], "last": [-1], "end": [2**62], "twice": [1, 1, 1, 2]}


def chain(link, length, image):
    steps = " ".join(link.format(n=n, x=f"x{n}", y=f"x{n + 1}") for n in range(length))
    text = f"(float[2, 3, {image}] x0) => (float[a, b, c, d] x{length}) {{ {steps} }}"
    return onnx_model(text, w=randn(3, 3, 3, 3).numpy(), pads=[0, 0, 1, 2, 0, 0, 0, 1], **CONSTANTS)


@pytest.mark.parametrize(("name", "image"), [("transposes", "14, 11"), *((name, "h, v") for name in LINKS)])
@pytest.mark.sampled
def test_twice_the_length_takes_about_twice_the_index_arithmetic(name, image, monkeypatch):
    counts = []
    from_terms = index.from_terms

    def counting(polynomial):
        counts[-1] += 1
        return from_terms(polynomial)

    monkeypatch.setattr(index, "from_terms", counting)
    for length in (8, 16):
        counts.append(0)
        model = chain(LINKS[name], length, image)
        module = tilecast.compile(model)
    assert counts[1] < 4.5 * counts[0]
    x = randn(2, 3, 14, 11).numpy()
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x0": x})
    np.testing.assert_allclose(module(x), expected, rtol=1e-4, atol=1e-5 * abs(expected).max())


def test_more_halvings_than_an_index_has_bits():
    model = chain("{y} = Slice({x}, zero, end, three, two)", 70, "h, v")
    x = randn(2, 3, 4, 9).numpy()
    np.testing.assert_array_equal(tilecast.compile(model)(x), x[..., :1])


@pytest.mark.parametrize(("span", "stride"), [(3, 2), (1, 2), (7, 2), (5, 4)])
def test_a_same_window_leaves_a_plain_quotient(span, stride):
    extent = size("n", 1)
    count = index.ceildiv(extent, stride)
    padding = index.maximum((count - 1) * stride + span - extent, extent * 0)
    assert Window(span, stride, before=padding // 2, after=padding - padding // 2).count(extent) is count
