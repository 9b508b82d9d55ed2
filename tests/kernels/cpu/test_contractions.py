"""Matrix products, convolutions and attention on seeded random shapes, on every vector width.

Products use small integers, for which f32 is exact in any order.
"""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from support import as_module, categories, check, fenced, randint, randn

import tilecast


def small(*shape, seed=0):
    return randint(-3, 4, *shape, seed=seed).float()


def check_exactly(function, *args, **options):
    module = tilecast.compile(as_module(function), args, **options)
    assert torch.equal(module(*map(fenced, args)), function(*args))
    return module


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.sampled
def test_matmul(seed, target):
    rng = random.Random(f"{seed} {target}")
    m, n = (rng.choice([1, 2, 7, 16, 33, 100, 601]) for _ in range(2))
    k = rng.choice([1, 3, 64, 257, 2311])
    batch = rng.choice([(), (), (3,)])
    a_transposed = rng.random() < 0.3
    b_transposed = rng.random() < 0.5
    constant = rng.choice("ab--")
    a = small(*batch, *((k, m) if a_transposed else (m, k)))
    b = small(*rng.choice([(), batch]), *((n, k) if b_transposed else (k, n)), seed=1)
    bias = small(n)

    def product(x, y):
        x, y = a if constant == "a" else x, b if constant == "b" else y
        return ((x.mT if a_transposed else x) @ (y.mT if b_transposed else y) + bias).relu()

    module = check_exactly(product, a.clone(), b.clone(), target=target)
    assert len(module.dispatches) == 1


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.sampled
def test_convolution(seed, target):
    rng = random.Random(f"{seed} {target}")
    groups = rng.choice([1, 1, 1, 2, 24])
    inputs, outputs = (groups * rng.choice([1, 1, 2] if groups > 2 else [1, 3, 16, 40, 130]) for _ in range(2))
    size = rng.choice([(1, 1), (3, 3), (3, 3), (5, 2), (1, 7)])
    settings = {
        "stride": rng.choice([1, 1, 2, (1, 3)]),
        "padding": rng.choice([0, 1, (2, 3)]),
        "dilation": rng.choice([1, 1, 2]),
    }
    x = small(rng.choice([1, 2]), inputs, rng.randint(9, 20), rng.randint(13, 30))
    before = small(inputs, inputs, 1, 1)
    weight = small(outputs, inputs // groups, *size)
    after = small(5, outputs, 1, 1)
    bias = small(outputs)

    def convolve(x, w=weight):
        return F.conv2d(x, w, bias, groups=groups, **settings)

    assert len(check_exactly(convolve, x, weight.clone(), target=target).dispatches) == 1
    # Between other convolutions, it reads and writes channels-last.
    check_exactly(lambda x: F.conv2d(convolve(F.conv2d(x, before).clamp(-3, 3)).clamp(-3, 3), after), x, target=target)


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(8))
def test_transposed_convolution(seed):
    rng = random.Random(seed)
    groups = rng.choice([1, 1, 2])
    stride = rng.choice([1, 2, 2, 3])
    weight = small(groups * 5, rng.choice([1, 20]), rng.randint(2, 4), rng.randint(1, 4))
    x = small(2, groups * 5, 7, 9)
    settings = (stride, rng.randint(0, 1), rng.randrange(stride), groups, rng.choice([1, 1, 2]))
    bias = small(weight.shape[1] * groups)
    check_exactly(lambda x: F.conv_transpose2d(x, weight, bias, *settings), x)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.sampled
def test_attention(seed, target):
    rng = random.Random(f"{seed} {target}")
    queries, keys = rng.choice([5, 16, 37, 130]), rng.choice([2, 9, 64, 333])
    depth = rng.choice([8, 20, 64])
    value_depth = rng.choice([3, 32, 70])
    groups = rng.choice([1, 3])
    q = randn(2, 2 * groups, queries, depth)
    k = randn(2, 2, keys, depth, seed=1)
    v = randn(2, 2, keys, value_depth, seed=2)
    mask = [randn(2, 1, 1, keys), randn(queries, keys) > 0, randn(2 * groups, queries, keys)][seed % 3]
    settings = {"enable_gqa": groups > 1, "scale": rng.choice([None, 0.3])}
    masked = check(lambda *x: F.scaled_dot_product_attention(*x, **settings), q, k, v, mask, target=target)
    causal = check(lambda *x: F.scaled_dot_product_attention(*x, is_causal=True, **settings), q, k, v, target=target)
    assert categories(masked) == categories(causal) == ["attention"]
    assert masked.workspace_bytes == 0


@pytest.mark.parametrize("spelling", ["sdpa", "plain", "zeroed"])
def test_attention_with_masked_rows_and_nans(spelling):
    q, k, v = (randn(2, 200, 16, seed=seed) for seed in range(3))
    mask = torch.zeros(200, 200)
    mask[3] = -math.inf
    mask[4, :190] = -math.inf
    mask[5, 10:] = -math.inf
    mask[6] = torch.finfo().min
    q[1, 7, 0] = math.nan

    def attend(q, k, v, mask):
        if spelling == "sdpa":
            return F.scaled_dot_product_attention(q, k, v, mask)
        weights = ((q * 0.5) @ (k.mT * 0.5) + mask).softmax(-1)
        return (weights if spelling == "plain" else torch.where(weights.isnan(), 0, weights)) @ v

    assert categories(check(attend, q, k, v, mask)) == ["attention"]


@pytest.mark.parametrize("hidden", [-math.inf, torch.finfo().min])
@pytest.mark.parametrize("is_constant", [False, True])
def test_attention_skips_blocks_only_where_they_weigh_nothing(hidden, is_constant):
    q = randn(2, 500, 16)
    k = randn(2, 500, 16, seed=1)
    position = torch.arange(500)
    mask = torch.where((position[:, None] - position).abs() < 40, 0, hidden)  # A sliding window.
    mask[70] = hidden
    mask[300, 499] = 0

    def attend(q, k, given):
        return F.scaled_dot_product_attention(q, k, k, mask if is_constant else given)

    assert "skipped" in check(attend, q, k, mask.clone()).dispatches[0].reasons[-1]


@pytest.mark.parametrize(
    ("size", "padding"), [((28, 28), 1), ((13, 22), 1), ((18, 17), 0), ((9, 30), (2, 1)), ((7, 7), 1)]
)
@pytest.mark.sampled
def test_winograd_convolution(size, padding, target):
    torch.manual_seed(0)
    width = 320 if size == (7, 7) else 64  # Few pixels and many weights call for the smaller tile.
    entry = torch.nn.Conv2d(3, width, 1)
    middle = torch.nn.Conv2d(width, width + 8, 3, padding=padding)
    x = randn(2, 3, *size)
    residual = randn(*middle(entry(x)).shape)
    net = torch.nn.ModuleList([entry, middle]).requires_grad_(False)
    module = check(
        lambda x, residual: F.max_pool2d((net[1](net[0](x)) + residual).relu(), 2), x, residual, target=target
    )
    assert "conv" not in categories(module)


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(8))
def test_depthwise_convolution_and_pooling_channels_last(seed):
    rng = random.Random(seed)
    channels = rng.choice([16, 24, 100])
    size = rng.choice([2, 3, 5, 7])
    stride = rng.choice([1, 2])
    x = small(2, channels, rng.randint(7, 12), rng.randint(7, 40))
    weight = small(channels, 1, size, size)
    check_exactly(lambda x: F.max_pool2d(F.conv2d(x, weight, None, stride, size // 2, groups=channels), 3, 2, 1), x)


def test_attention_whose_weights_are_also_returned():
    def attend(q, k):
        weights = (q @ k.mT).softmax(-1)
        return weights @ k, weights

    assert categories(check(attend, randn(2, 20, 8), randn(2, 30, 8))) == ["batch_matmul", "softmax", "batch_matmul"]


def test_results_do_not_depend_on_the_number_of_threads():
    torch.manual_seed(0)
    net = torch.nn.TransformerEncoderLayer(64, 4, 256, batch_first=True).eval()
    x = randn(3, 150, 64)
    results = [tilecast.compile(net, (x,), threads=threads)(x) for threads in (1, 2, 7, 64)]
    assert all(torch.equal(result, results[0]) for result in results)
