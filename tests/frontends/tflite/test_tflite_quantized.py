"""Quantised TFLite files, against all three of LiteRT's sets of kernels."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from support.tflite_graphs import KERNELS, RELU, RELU6, SAME, VALID, Graph, check, options

import tilecast

TYPES = ["int8", "uint8", "int16"]


class Quantized(Graph):
    def __init__(self, dtype, seed=0):
        super().__init__(seed=seed)
        self.dtype = dtype

    def grid(self, scale):
        """At random, near a scale that would suit 8 bits."""
        scale *= self.rng.uniform(0.8, 1.25)
        if self.dtype == "int16":
            return scale / 256, 0
        return scale, int(self.rng.integers(-30, 30)) + (128 if self.dtype == "uint8" else 0)

    def codes(self, *shape):
        return self.input(*shape or (2, 9, 10, 8), dtype=self.dtype, grid=self.grid(0.04))

    def parameters(self, x, shape, axis=0):
        """Weights and a bias."""
        if self.dtype == "uint8":
            weights = self.weights(*shape, dtype="uint8", grid=(0.002, 120))
        else:
            weights = self.weights(*shape, dtype="int8", grid=(self.rng.uniform(0.001, 0.002, shape[axis]), 0, axis))
        scales = np.float32(weights.grid[0]) * np.float32(x.grid[0])
        return weights, self.weights(shape[axis], dtype="int64" if self.dtype == "int16" else "int32", grid=(scales, 0))


def products(g):
    x = g.codes()
    how = {"padding": SAME, "stride_h": 2, "stride_w": 1}
    plain = options("Conv2D", **how, fused_activation_function=RELU6)
    g.op("CONV_2D", x, *g.parameters(x, (16, 3, 3, 8)), plain, grid=g.grid(0.05))
    depthwise = options("DepthwiseConv2D", **how, depth_multiplier=2, dilation_w_factor=2)
    g.op("DEPTHWISE_CONV_2D", x, *g.parameters(x, (1, 3, 3, 16), 3), depthwise, grid=g.grid(0.05))
    dense = options("FullyConnected", fused_activation_function=RELU)
    g.op("FULLY_CONNECTED", x, *g.parameters(x, (24, 80)), dense, grid=g.grid(0.1))
    weights, bias = g.parameters(x, (4, 3, 3, 8))
    g.op(
        "TRANSPOSE_CONV",
        [2, 18, 10, 4],
        weights,
        x,
        bias,
        options("TransposeConv", **how),
        to=g.dtype,
        grid=g.grid(0.1),
    )
    if g.dtype != "uint8":
        g.op("BATCH_MATMUL", x, g.codes(), options("BatchMatMul", adj_y=True), grid=g.grid(0.7))


def arithmetic(g):
    x = g.codes()
    for name in "ADD", "SUB", "MUL":
        g.op(name, x, g.codes(10, 8), options(name.title(), fused_activation_function=RELU6), grid=g.grid(0.05))
    for name in "RELU", "RELU6", "QUANTIZE":
        g.op(name, x, grid=g.grid(0.04))
    g.op("LEAKY_RELU", x, options("LeakyRelu", alpha=0.2), grid=g.grid(0.04))
    g.op("DEQUANTIZE", x, to="float32")
    g.op("QUANTIZE", g.input(999), to=g.dtype, grid=g.grid(0.02))
    g.op("MEAN", x, [1, 2], options("Reducer", keep_dims=True), grid=g.grid(0.01))
    g.op("MEAN", g.codes(4, 2, 3, 64), [1, 2], options("Reducer", keep_dims=True))
    g.op("REDUCE_MAX", x, [1], options("Reducer"))
    g.op("MAXIMUM", x, g.input(8, dtype=g.dtype, grid=x.grid))
    if g.dtype == "int8":
        g.op("SQUARED_DIFFERENCE", x, g.codes(8), grid=g.grid(0.3))
    if g.dtype != "int16":
        g.op("PRELU", x, g.weights(8, dtype=g.dtype, grid=g.grid(0.004)), grid=g.grid(0.04))
        for scale in 0.005, 0.02, 0.04, 0.5:
            g.op("HARD_SWISH", g.input(999, dtype=g.dtype, grid=g.grid(scale)), grid=g.grid(scale / 2))
        g.op("ARG_MAX", x, 3, options("ArgMax", output_type=2), to="int32")


def images(g):
    x = g.codes()
    for name, padding in ("AVERAGE", SAME), ("AVERAGE", VALID), ("MAX", SAME):
        how = options("Pool2D", padding=padding, stride_h=2, stride_w=1, filter_height=3, filter_width=2)
        g.op(f"{name}_POOL_2D", x, how)
    g.op("RESIZE_BILINEAR", x, [18, 20], options("ResizeBilinear", half_pixel_centers=True))
    g.op("RESIZE_BILINEAR", x, [13, 7], options("ResizeBilinear", align_corners=True))
    g.op("RESIZE_NEAREST_NEIGHBOR", x, [13, 20], options("ResizeNearestNeighbor"))
    g.op("PAD", x, [[0, 0], [1, 2], [0, 1], [0, 0]])
    other = g.codes() if g.dtype == "uint8" else x
    g.op("CONCATENATION", x, other, options("Concatenation", axis=3))


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("build", [products, arithmetic, images])
def test_codes_are_those_of_litert(build, dtype):
    graph = Quantized(dtype)
    build(graph)
    check(graph, list(KERNELS))


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("dtype", TYPES)
def test_functions_are_rounded_from_their_real_values(dtype, seed):
    """LiteRT approximates some in fixed point."""
    g = Quantized(dtype, seed)
    x = g.codes(30, 40)
    limits = np.iinfo(dtype)
    shares = (2.0**-15, 0) if dtype == "int16" else (2.0**-8, limits.min)
    g.op("LOGISTIC", x, grid=shares)
    g.op("SOFTMAX", x, options("Softmax", beta=1.0), grid=shares)
    g.op("TANH", x, grid=(2 / (limits.max - limits.min + 1), (limits.max + limits.min + 1) // 2))
    if dtype != "int16":
        g.op("GELU", x, options("Gelu"), grid=g.grid(0.03))
    check(g, list(KERNELS), steps=3 if dtype == "int16" else 1)


def test_products_and_sums_are_xnnpacks_bit_for_bit():
    g = Quantized("int8")
    x = g.codes(1, 28, 28, 32)
    how = options("Conv2D", padding=SAME, stride_h=1, stride_w=1)
    for _ in range(2):
        y = g.op("CONV_2D", x, *g.parameters(x, (32, 3, 3, 32)), how, grid=g.grid(0.1))
        x = g.op("ADD", x, y, options("Add"), grid=g.grid(0.1))
    check(g, ["XNNPACK"])


@pytest.mark.sampled
@pytest.mark.parametrize("chip", ["znver4", "sm_80"])
def test_products_are_of_integers(chip):
    g = Quantized("int8")
    x = g.codes(1, 16, 16, 64)
    g.op("CONV_2D", x, *g.parameters(x, (64, 3, 3, 64)), options("Conv2D", stride_h=1, stride_w=1), grid=g.grid(0.1))
    (product,) = (x.name for x in tilecast.compile(g.file(), target=chip).dispatches if "_conv_" in x.name)
    assert "i8" in product
    assert "f32" not in product


@pytest.mark.sampled
def test_quantised_layers_on_a_gpu(gpu):
    graph = Quantized("int8")
    products(graph)
    check(graph, list(KERNELS), **gpu)


def nibbles(g, shape, grid=None):
    codes = g.rng.integers(-7, 8, shape).astype(np.uint8).reshape(-1, 2) & 15
    return g.tensor(shape, "int4", grid, data=(codes[:, 0] | codes[:, 1] << 4).tobytes())


def in_blocks(g, shape):
    weights = nibbles(g, shape)
    scales = g.constant(2.0 ** g.rng.integers(-6, -3, (shape[0], shape[1] // 32)).astype(np.float16))
    table = g.table.tensors[weights.index].quantization = schema.QuantizationParametersT()
    table.detailsType = schema.QuantizationDetails.BlockwiseQuantization
    table.details = schema.BlockwiseQuantizationT(scales.index, -1, 32)
    return weights


WEIGHTS = {
    "int8": (8, lambda g, shape: g.weights(*shape, dtype="int8", grid=(g.rng.uniform(0.01, 0.02, shape[0]), 0))),
    "int4": (4, lambda g, shape: nibbles(g, shape, (g.rng.uniform(0.01, 0.02, shape[0]), 0))),
    "int4 in blocks": (4.5, in_blocks),
}


@pytest.mark.sampled
@pytest.mark.parametrize("kind", WEIGHTS)
def test_weights_of_dynamic_range_keep_their_size(kind, tmp_path):
    g = Graph()
    bits, make = WEIGHTS[kind]
    how = options("FullyConnected", asymmetric_quantize_inputs=True)
    g.op("FULLY_CONNECTED", g.input(3, 1024), make(g, (1024, 1024)), g.weights(1024), how)
    check(g, ["XNNPACK"]).save(tmp_path / "model.tcm")
    assert (tmp_path / "model.tcm").stat().st_size < 1.15 * 2**20 * bits / 8


def test_convolutions_and_tables_of_dynamic_range():
    g = Graph()
    weights = g.weights(16, 3, 3, 8, dtype="int8", grid=(g.rng.uniform(0.01, 0.02, 16), 0))
    g.op("CONV_2D", g.input(2, 6, 7, 8), weights, g.weights(16), options("Conv2D", stride_h=1, stride_w=2))
    g.op("EMBEDDING_LOOKUP", g.feed([3, 0]), g.weights(5, 8, dtype="int8", grid=(0.1, 0)), to="float32")
    check(g, ["XNNPACK"])
