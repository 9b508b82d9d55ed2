"""TFLite's operators on floats and plain integers, against LiteRT. Each function puts its cases into one model."""

import itertools
import struct

import numpy as np
import pytest
import torch
from flatbuffers import flexbuffers
from support.tflite_graphs import RELU, RELU6, RELU_N1_TO_1, SAME, VALID, Graph, check, options

import tilecast

FAMILIES = []
BOTH = False, True


def family(build):
    FAMILIES.append(build)
    return build


@family
def unary(g):
    x = g.input(3, 37)
    names = "ABS CEIL COS ELU EXP FLOOR HARD_SWISH LOGISTIC NEG RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 ROUND SIGN SIN"
    for name in [*names.split(), "SQUARE", "TANH", "ZEROS_LIKE", "LOG_SOFTMAX"]:
        g.op(name, x)
    positive = g.feed(abs(g.random([3, 37])) + 0.1)
    for name in "LOG", "SQRT", "RSQRT":
        g.op(name, positive)
    g.op("POW", positive, x)
    for approximate in BOTH:
        g.op("GELU", x, options("Gelu", approximate=approximate))
    g.op("LEAKY_RELU", x, options("LeakyRelu", alpha=1.5))
    g.op("SOFTMAX", x, options("Softmax", beta=0.3))
    g.op("L2_NORMALIZATION", x, options("L2Norm"))
    g.op("BUCKETIZE", x, options("Bucketize", boundaries=[-1, 0, 0.5]), to="int32")
    g.op("FAKE_QUANT", x, options("FakeQuant", min=-1.1, max=2, num_bits=5))
    g.op("BITCAST", x, to="uint8")
    for dtype in "int32", "bool", "float16", "int64":
        g.op("CAST", x, to=dtype)


@family
def binary(g):
    for dtype in "float32", "int32":
        a = g.input(2, 1, 9, dtype=dtype)
        b = g.feed(g.random([5, 1], dtype) // 100 * 2 + 1 if dtype == "int32" else g.random([5, 1]))
        for name, fused in zip(("ADD", "SUB", "MUL", "DIV"), (RELU6, RELU_N1_TO_1, RELU, 0), strict=True):
            g.op(name, a, b, options(name.title(), fused_activation_function=fused))
        for name in "MAXIMUM", "MINIMUM", "FLOOR_DIV", "FLOOR_MOD", "SQUARED_DIFFERENCE":
            g.op(name, a, b)
        for name in "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL", "EQUAL", "NOT_EQUAL":
            g.op(name, a, b, to="bool")
        g.op("ADD_N", a, a, a)
    g.op("BITWISE_XOR", a, b)
    g.op("RIGHT_SHIFT", a, [[-1], [3], [40]])
    g.op("ATAN2", g.input(9), g.input(9))
    g.op("PRELU", g.input(1, 3, 4, 5), g.weights(1, 1, 5))
    p, q = (g.input(4, 3, dtype="bool") for _ in range(2))
    g.op("LOGICAL_NOT", g.op("LOGICAL_OR", g.op("LOGICAL_AND", p, q), g.input(3, dtype="bool")))
    g.op("SELECT", g.input(4, dtype="bool"), g.input(4, 4), g.input(4, 4), to="float32")
    g.op("SELECT_V2", g.input(4, dtype="bool"), g.input(4, 4), g.input(1, 4), to="float32")


@family
def reductions(g):
    x = g.input(3, 4, 5)
    for name, axes in zip(
        ("SUM", "MEAN", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"), ([0, -1], [1, 1], 2, [], [0]), strict=True
    ):
        for keeps in BOTH:
            g.op(name, x, axes, options("Reducer", keep_dims=keeps))
    g.op("MEAN", g.input(4, 7, dtype="int32"), [1], options("Reducer"))
    for name in "REDUCE_ANY", "REDUCE_ALL":
        g.op(name, g.input(9, 2, dtype="bool"), [1], options("Reducer"))
    g.op("ARG_MAX", x, 1, options("ArgMax", output_type=4), to="int64")
    g.op("ARG_MIN", x, [-1], options("ArgMin", output_type=2), to="int32")
    for exclusive, reverse in itertools.product(BOTH, BOTH):
        g.op("CUMSUM", x, 1, options("Cumsum", exclusive=exclusive, reverse=reverse))
    g.op("TOPK_V2", x, 2, to=["float32", "int32"])
    spectrum = g.op("RFFT2D", g.input(2, 3, 20), [4, 16], to="complex64")
    for name in "REAL", "IMAG", "COMPLEX_ABS":
        g.op(name, spectrum, to="float32")


@family
def moves(g):
    x = g.input(2, 4, 6, 8)
    g.op("RESHAPE", x, [-1, 12])
    g.op("RESHAPE", x, options("Reshape", new_shape=[8, -1]))
    g.op("TRANSPOSE", x, [2, 0, -1, 1])
    g.op("SQUEEZE", g.op("EXPAND_DIMS", g.input(1, 3), -1), options("Squeeze"))
    g.op("SQUEEZE", g.input(1, 3, 1), options("Squeeze", squeeze_dims=[-1]))
    g.op("CONCATENATION", x, g.input(2, 4, 1, 8), options("Concatenation", axis=-2))
    g.op("PACK", x, x, options("Pack", values_count=2, axis=-1))
    g.op("UNPACK", x, options("Unpack", num=2), to=["float32"] * 2)
    g.op("SPLIT", -1, x, options("Split", num_splits=2), to=["float32"] * 2)
    g.op("SPLIT_V", x, [1, -1, 2], 2, options("SplitV", num_splits=3), to=["float32"] * 3)
    g.op("SLICE", x, [0, 1, 2, 3], [1, -1, 2, -1])
    g.op("TILE", x, [1, 2, 1, 3])
    g.op("REVERSE_V2", x, [1, 2])
    g.op("PAD", x, [[0, 1], [2, 0], [0, 0], [1, 1]])
    g.op("PADV2", x, [[0, 1], [2, 0], [0, 0], [1, 1]], 2.5)
    for mode in range(2):
        g.op("MIRROR_PAD", x, [[0, 1], [3, 2], [0, 0], [1, 4]], options("MirrorPad", mode=mode))
    g.op("SPACE_TO_DEPTH", x, options("SpaceToDepth", block_size=2))
    g.op("DEPTH_TO_SPACE", x, options("DepthToSpace", block_size=2))
    g.op("SPACE_TO_BATCH_ND", x, [2, 3], [[1, 1], [0, 3]])
    g.op("BATCH_TO_SPACE_ND", g.input(12, 2, 3, 2), [2, 3], [[1, 0], [2, 1]])
    g.op("BATCH_TO_SPACE_ND", g.input(4, 3, 2), [2], [[1, 0]])
    g.op("BROADCAST_TO", g.input(3, 1), g.op("BROADCAST_ARGS", [2, 1, 4], [3, 1]), version=2)
    g.op("FILL", g.op("SHAPE", x, options("Shape", out_type=2), to="int32"), g.input(), to="float32")
    g.op("RANK", x, to="int32")
    g.op("RANGE", 7, -3, -2)
    g.op("RANGE", 0.5, 3.0, 0.75)
    g.op("MATRIX_SET_DIAG", x, g.input(2, 4, 6))
    g.op("MATRIX_DIAG", g.input(2, 3))
    g.op("DILATE", g.input(3, 4), [2, 3], 1.5)


@family
def strided_slices(g):
    x = g.input(4, 5, 6)
    for masks in [
        {},
        {"begin_mask": 5, "end_mask": 6},
        {"shrink_axis_mask": 1},
        {"shrink_axis_mask": 3, "begin_mask": 2},
        {"ellipsis_mask": 2, "new_axis_mask": 1},
        {"ellipsis_mask": 1, "new_axis_mask": 2},
        {"new_axis_mask": 2},
    ]:
        g.op("STRIDED_SLICE", x, [-2, 1, 9], [4, -1, 0], [1, 2, -2], options("StridedSlice", **masks))
    g.op("STRIDED_SLICE", x, [1, 2, 0], [2, 2, 5], [1, 1, 2], options("StridedSlice", offset=True))


@family
def positions_from_data(g):
    x = g.input(3, 4, 5)
    indices = g.feed([[2, 0], [1, 1], [0, 2]])
    for axis, batch in (0, 0), (-1, 0), (1, 1), (2, 1), (2, -1):
        g.op("GATHER", x, indices, options("Gather", axis=axis, batch_dims=batch))
    g.op("GATHER_ND", x, indices)
    g.op("EMBEDDING_LOOKUP", g.feed([2, 0, 2]), g.weights(3, 8), to="float32")
    g.op("SCATTER_ND", g.feed([[1], [3], [1]]), x, [5, 4, 5], to="float32")
    g.op("SPARSE_TO_DENSE", indices, [3, 4], g.input(3), -1.0, options("SparseToDense"), to="float32")
    g.op("DYNAMIC_UPDATE_SLICE", x, g.input(1, 2, 3), g.feed([1, 7, -1]))
    for axis in -1, 0:
        g.op("ONE_HOT", g.feed([[1, -1], [5, 3]]), 4, 2.0, -1.0, options("OneHot", axis=axis), to="float32")
    g.op("REVERSE_SEQUENCE", x, g.feed([2, 5, 0]), options("ReverseSequence", seq_dim=2))
    g.op("SEGMENT_SUM", x, g.feed([0, 0, 1]))
    for name in "SUM", "PROD", "MAX", "MIN":
        g.op(f"UNSORTED_SEGMENT_{name}", g.input(4, 2), g.feed([2, -1, 0, 2]), [4])
    g.op("WHERE", g.input(4, 5, dtype="bool"), to="int64")
    g.op("UNIQUE", g.feed([4, 1, 4, 2, 1]), options("Unique"), to=["int32", "int32"])


@family
def convolutions(g):
    x = g.input(2, 9, 8, 6)
    for padding, (stride, dilation) in itertools.product((SAME, VALID), ((2, 1), (1, 2))):
        steps = {"padding": padding, "stride_h": stride, "stride_w": 1 + padding}
        how = steps | {"dilation_h_factor": dilation, "fused_activation_function": RELU6 * padding}
        g.op("CONV_2D", x, g.weights(4, 3, 2, 6 // stride), g.weights(4), options("Conv2D", **how))
        depthwise = options("DepthwiseConv2D", depth_multiplier=stride, **how)
        g.op("DEPTHWISE_CONV_2D", x, g.weights(1, 3, 4, 6 * stride), g.weights(6 * stride), depthwise)
        for name in "AVERAGE", "MAX", "L2":
            g.op(f"{name}_POOL_2D", x, options("Pool2D", filter_height=3, filter_width=2 + dilation, **steps))
    g.op(
        "LOCAL_RESPONSE_NORMALIZATION", x, options("LocalResponseNormalization", radius=2, bias=1, alpha=0.3, beta=0.6)
    )


@family
def transposed_convolutions_and_volumes(g):
    x = g.input(1, 4, 5, 3)
    for padding, size, shape in (SAME, 3, (8, 9)), (SAME, 1, (7, 10)), (VALID, 3, (9, 12)), (VALID, 2, (8, 10)):
        how = options("TransposeConv", padding=padding, stride_h=2, stride_w=2, fused_activation_function=padding)
        g.op("TRANSPOSE_CONV", [1, *shape, 2], g.weights(2, size, size, 3), x, g.weights(2), how, to="float32")
    volume = g.input(1, 3, 4, 5, 2)
    how = options("Conv3D", padding=SAME, stride_d=1, stride_h=2, stride_w=1, dilation_w_factor=2)
    g.op("CONV_3D", volume, g.weights(2, 3, 2, 2, 4), g.weights(4), how)
    g.op("CONV_3D_TRANSPOSE", [1, 3, 8, 5, 4], g.weights(2, 3, 2, 4, 2), volume, g.weights(4), how, to="float32")


@family
def matrix_products(g):
    x = g.input(2, 3, 8)
    g.op("FULLY_CONNECTED", x, g.weights(5, 8), g.weights(5), options("FullyConnected", keep_num_dims=True))
    g.op("FULLY_CONNECTED", x, g.input(5, 12), None, options("FullyConnected", fused_activation_function=RELU))
    g.op("FULLY_CONNECTED", x, g.op("DEQUANTIZE", g.weights(5, 8, dtype="float16"), to="float32"), None)
    for left, right in itertools.product(BOTH, BOTH):
        g.op("BATCH_MATMUL", g.input(2, 1, 4, 4), g.input(3, 4, 4), options("BatchMatMul", adj_x=left, adj_y=right))


@family
def resizing(g):
    x = g.input(1, 6, 14, 3)
    modes = {}, {"align_corners": True}, {"half_pixel_centers": True}
    for size, mode in itertools.product(([12, 28], [11, 1], [4, 41]), modes):
        g.op("RESIZE_BILINEAR", x, size, options("ResizeBilinear", **mode))
        g.op("RESIZE_NEAREST_NEIGHBOR", x, size, options("ResizeNearestNeighbor", **mode))


def _boxes(g, count):
    corners = g.rng.random((count, 2), np.float32)
    return np.concatenate([corners, corners + g.rng.uniform(0.2, 0.6, (count, 2)).astype("f")], 1)


@family
def suppression(g):
    given = g.feed(_boxes(g, 30)), g.input(30), 20, 0.3, -0.5
    g.op("NON_MAX_SUPPRESSION_V4", *given, to=["int32", "int32"])
    g.op("NON_MAX_SUPPRESSION_V5", *given, 0.0, to=["int32", "float32", "int32"])


@family
def detection(g):
    settings = {"max_detections": 6, "max_classes_per_detection": 1, "num_classes": 3, "detections_per_class": 4}
    settings |= {"nms_score_threshold": 0.1, "nms_iou_threshold": 0.4}
    settings |= {"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0}
    given = g.input(1, 40, 4), g.input(1, 40, 4), _boxes(g, 40)
    for is_regular in BOTH:
        packed = bytes(flexbuffers.Dumps(settings | {"use_regular_nms": is_regular}))
        g.op("TFLite_Detection_PostProcess", *given, packed, to=["float32"] * 4)


@pytest.mark.sampled
@pytest.mark.parametrize("build", FAMILIES, ids=lambda build: build.__name__)
def test_operators(build):
    graph = Graph()
    build(graph)
    check(graph)


@pytest.mark.sampled
def test_moves_and_resizing_on_a_gpu(gpu):
    graph = Graph()
    strided_slices(graph)
    graph.op("RESIZE_BILINEAR", graph.input(1, 6, 14, 3), [9, 20], options("ResizeBilinear", half_pixel_centers=True))
    graph.op("DEPTH_TO_SPACE", graph.input(2, 4, 6, 8), options("DepthToSpace", block_size=2))
    check(graph, **gpu)


def test_the_resampler_of_mediapipe():
    g = Graph()
    g.op("Resampler", g.input(2, 5, 5, 3), g.feed(g.rng.uniform(-2, 6, (2, 4, 7, 2)).astype(np.float32)))
    image, warp = map(torch.from_numpy, g.feeds)
    expected = torch.nn.functional.grid_sample(image.movedim(-1, 1), warp / 2 - 1, align_corners=True)
    np.testing.assert_allclose(tilecast.compile(g.packed())(*g.feeds), expected.movedim(1, -1), atol=1e-5)


def test_the_operators_of_mediapipe_that_xnnpack_has():
    g = Graph()
    x = g.input(1, 6, 8, 4)
    for padding, size, shape in (1, 2, (12, 16)), (2, 3, (13, 17)):
        y = g.tensor([1, *shape, 3])
        g.op(
            "Convolution2DTransposeBias",
            x,
            g.weights(3, size, size, 4),
            g.weights(3),
            struct.pack("3i", padding, 2, 2),
            to=[y],
        )
    pool = struct.pack("10i", 1, 2, 2, 2, 2, *[0] * 5)
    peaks, places = g.op("MaxPoolingWithArgmax2D", x, pool, to=[g.tensor([1, 3, 4, 4]), g.tensor([1, 3, 4, 4])])
    g.op("MaxUnpooling2D", peaks, places, struct.pack("10i", 2, 2, 2, 2, 2, *[0] * 5), to=[g.tensor([1, 6, 8, 4])])
    check(g, ["XNNPACK"])
