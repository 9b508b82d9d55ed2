"""Weights in blocks of few bits: right, and no larger in a module than in their file."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from support import categories
from support.contrib import Weight, assert_close, check_node, codes, integers, node_model, normal, plain_session, weight

import tilecast

N = 96


def scales_of(*shape, dtype=np.float32):
    return Weight((normal(*shape) / 20).astype(dtype))


def product(rows, depth=128, block=32, bits=4, zeros=None, groups=None, bias=False, dtype=np.float32):
    blocks = -(-depth // block)
    origins = {
        None: None,
        "packed": Weight(codes(N, -(-blocks * bits // 8))),
        "float": Weight((normal(N, blocks) + 2 ** (bits - 1)).astype(dtype)),
    }
    orders = {
        None: None,
        "permuted": Weight(np.random.default_rng(0).permutation(np.arange(depth, dtype=np.int32) // block)),
        "uneven": Weight(integers(0, blocks, depth)),
    }
    return [
        normal(*rows, depth, dtype=dtype),
        Weight(codes(N, blocks, block * bits // 8)),
        scales_of(N, blocks, dtype=dtype),
        origins[zeros],
        orders[groups],
        weight(N, dtype=dtype) if bias else None,
    ]


def check_product(settings, rows=((1, 1), (2, 3), (1, 70)), **how):
    calls = [product(each, **settings) for each in rows]
    sizes = {"K": settings.get("depth", 128), "N": N, "block_size": settings.get("block", 32)}
    module = check_node("MatMulNBits", calls, bits=settings.get("bits", 4), **sizes, **how)
    return module, sum(x.array.nbytes for x in calls[0] if isinstance(x, Weight))


@pytest.mark.sampled
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"zeros": "packed", "bias": True},
        {"zeros": "packed", "depth": 320, "block": 64},
        {"zeros": "float", "block": 16},
        {"depth": 200, "zeros": "packed"},
        {"depth": 77, "block": 16},
        {"bits": 2},
        {"bits": 2, "zeros": "packed", "depth": 640, "block": 128},
        {"bits": 8},
        {"bits": 8, "zeros": "packed", "block": 128},
        {"dtype": np.float16, "zeros": "packed", "bias": True},
        {"dtype": np.float16, "bits": 8},
        {"groups": "permuted"},
    ],
    ids=str,
)
def test_products_keep_their_size(settings):
    module, stored = check_product(settings)
    assert module.weight_bytes <= 1.1 * stored
    assert categories(module).count("matmul") == 1


@pytest.mark.slow
@pytest.mark.parametrize("groups", ["permuted", "uneven"])
def test_groups_with_zero_points(groups):
    """With groups, ONNX Runtime overlooks stored zero points."""

    def oracle(a, b, scales, zeros, groups, _):
        weights, origins = (np.stack([x & 15, x >> 4], -1).reshape(N, -1).astype(np.float32) for x in (b, zeros))
        return [a @ ((weights - origins[:, groups]) * scales[:, groups]).T]

    check_product({"groups": groups, "zeros": "packed"}, oracle=oracle)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_tied_embedding_is_stored_once(dtype):
    call = product([3], zeros="packed", depth=256, dtype=dtype)
    model = node_model("MatMulNBits", [[integers(0, N, 3, dtype=np.int64), *call[1:]]], K=256, N=N, block_size=32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.int64([N, -1]), "shape"))
    lookup = onnx.helper.make_node("GatherBlockQuantized", ["table", "x0", "x2", "x3"], ["rows"], block_size=32)
    lookup.domain = "com.microsoft"
    model.graph.node[0].input[0] = "rows"
    model.graph.node.insert(0, lookup)
    model.graph.node.insert(0, onnx.helper.make_node("Reshape", ["x1", "shape"], ["table"]))
    module = tilecast.compile(model)
    ids = np.int64([5, 95, 0])
    assert_close(module(ids), plain_session(model).run(None, {"x0": ids})[0])
    assert module.weight_bytes == sum(x.array.nbytes for x in call if isinstance(x, Weight))


@pytest.mark.slow
def test_a_lower_accuracy_level_is_only_allowed():
    """ONNX Runtime rounds the data to 8 bits."""
    check_product({}, accuracy_level=4, tolerance=2e-2)


def test_a_projection_that_is_left_out():
    call = [normal(3, 64), Weight(codes(0, 2, 16)), scales_of(0, 2), None, None, weight(N)]
    check_node("MatMulNBits", [call], K=64, N=N, block_size=32)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"zeros": "packed"}, {"dtype": np.float16}], ids=str)
def test_products_on_a_gpu(two_gpus, settings):
    module, stored = check_product(settings, [(1, 1), (1, 5)], options=two_gpus)
    assert module.weight_bytes <= 1.1 * stored
    assert categories(module) == ["matmul"]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "depth"), [(0, 128), (1, 128), (1, 51)])
def test_bitsandbytes(kind, depth):
    stored = [Weight(codes(N * depth // 2)), scales_of(-(-N * depth // 64))]
    calls = [[normal(rows, depth), *stored] for rows in (1, 20)]
    module = check_node("MatMulBnb4", calls, K=depth, N=N, block_size=64, quant_type=kind)
    if depth % 64 == 0:
        assert module.weight_bytes <= sum(x.array.nbytes for x in stored)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("dtype", "bits", "has_zeros", "axes"),
    [
        (np.uint8, 4, False, (0, 1)),
        (np.uint8, 4, True, (0, 1)),
        (np.uint8, 2, True, (0, 1)),
        (np.uint8, 8, False, (0, -1)),
        (ml_dtypes.int4, 4, True, (0, 1)),
        (ml_dtypes.uint4, 4, False, (1, 0)),
        (ml_dtypes.int4, 4, False, (0, 0)),
        (ml_dtypes.float8_e4m3fn, 8, False, (0, 1)),
    ],
    ids=str,
)
def test_lookups_keep_their_size(dtype, bits, has_zeros, axes):
    def stored(rows, length, seed):
        if dtype is np.uint8:
            return Weight(codes(rows, -(-length * bits // 8), seed=seed))
        return Weight(integers(0 if dtype is ml_dtypes.uint4 else -8, 8, rows, length, seed=seed).astype(dtype))

    blocks = (64, 3) if axes[1] else (2, 96)
    table, scales, zeros = stored(64, 96, 0), scales_of(*blocks), stored(*blocks, 1) if has_zeros else None
    calls = [[table, integers(-110, 110, *shape, dtype=np.int64), scales, zeros] for shape in ((1, 1), (3, 20))]
    module = check_node(
        "GatherBlockQuantized", calls, bits=bits, block_size=32, gather_axis=axes[0], quantize_axis=axes[1]
    )
    assert module.weight_bytes <= 64 * 96 * bits / 8 + scales.array.nbytes + 256 * has_zeros
