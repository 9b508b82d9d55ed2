"""The kinds of fault that users of compilers report. Each runs on inputs, and again on constants, which are folded."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import as_module, assert_same, check, randn

import tilecast

NAN = math.nan
INF = math.inf
ODD = torch.tensor([[1.0, NAN, -2, 0], [INF, -0.0, -INF, 3]])
WHOLE = torch.tensor([-(2**63), 2**63 - 1, -7, 7, 2**32 + 5, -1, 0])
DIVISORS = torch.tensor([[-1], [2], [-2], [2**33]])
IMAGE = randn(1, 2, 7, 6)
ROWS = randn(4, 6)


def reordered(x):
    y = x + 1
    before = y[1:] * 2
    y[:-1] += y[1:].clone()
    y.t()[0].neg_()
    return before, y


CASES = {
    "fully masked rows": (
        lambda x, keep: F.scaled_dot_product_attention(x, x, x, keep),
        randn(1, 1, 8, 4),
        torch.ones(8, 8).tril(-2).bool(),
    ),
    "NaN in extremes": (
        lambda x: (x.amax(1), x.min(0), x.maximum(x.flip(1)), x.relu(), x.clamp(-1, 1), x.sort(), F.max_pool1d(x, 2)),
        ODD,
    ),
    "negative indices": (lambda x, i: (x[i], x[:, -2], x.index_put((i,), x[:2])), ROWS, torch.tensor([-1, -4])),
    "backward slices": (lambda x: (x.flip(1)[:, 1::2], x[1:].flip(0, 1)[:, -4:-1]), ROWS),
    "argmax over a view": (
        lambda x: (x.t()[1::2].argmax(), x[:, 2:].flip(1).argmax(1), x.expand(2, 4, 6).argmin()),
        ROWS,
    ),
    "64-bit values": (
        lambda x: (x * 3 + 1, x >> 31, x.double(), x.cumsum(0), x > 2**32, torch.arange(3) * 2**40 + x[4]),
        WHOLE,
    ),
    "integer division": (lambda a, b: (a // b, a.div(b, rounding_mode="trunc"), a % b, a.fmod(b)), WHOLE[1:], DIVISORS),
    "floor division of floats": (
        lambda a, b: (a // b, a % b, a.fmod(b)),
        torch.tensor([1.0, -1, 5.5, -0.0, 1e9]),
        torch.tensor([[0.1], [-2.0], [INF]]),
    ),
    "empty dimensions": (
        lambda x: (x.sum(0), x.mT @ x, torch.cat([x, ROWS]), x.softmax(0), x.mean(0), x.sort(), x.nonzero()),
        torch.zeros(0, 6),
    ),
    "pooling that hangs over": (
        lambda x: (
            [F.avg_pool2d(x, 3, 2, 1, True, counts) for counts in (True, False)]
            + [F.max_pool2d(x, 2, 2, 1, ceil_mode=True)]
        ),
        IMAGE,
    ),
    "fractional scales": (
        lambda x: [F.interpolate(x, None, (1.7, 0.6), mode) for mode in ("nearest", "bilinear", "bicubic")],
        IMAGE,
    ),
    "antialiasing": (
        lambda x: [F.interpolate(x, (3, 11), None, mode, antialias=True) for mode in ("bilinear", "bicubic")],
        IMAGE,
    ),
    "padding before pooling": (
        lambda x: (
            F.max_pool2d(F.pad(-x.abs(), [1] * 4), 3),
            F.avg_pool2d(F.pad(x, [1] * 4, value=2), 3, 2, 1, False, False),
        ),
        IMAGE,
    ),
    "chains of casts": (
        lambda x: (
            x.half().float(),
            x.int().float(),
            x.bool().float(),
            x.int().to(torch.int8).long(),
            x.bfloat16().half(),
        ),
        ROWS * 300,
    ),
    "updates among reads": (reordered, ROWS),
    "sums in 16 bits": (lambda x: (x.sum(), x.mean(), x.cumsum(0)[-1], x @ x), torch.ones(5000).half()),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", CASES)
def test_on_inputs(name):
    check(*CASES[name])


@pytest.mark.sampled
@pytest.mark.parametrize("name", CASES)
def test_on_constants(name):
    function, *args = CASES[name]
    assert_same(tilecast.compile(as_module(lambda _: function(*args)), (ROWS,))(ROWS), function(*args))


@pytest.mark.parametrize("is_constant", [False, True])
def test_the_least_integer_by_minus_one_wraps(is_constant):
    """The processor traps here, and so does eager PyTorch."""
    a, b = WHOLE[:1], DIVISORS[0]
    function = (lambda *_: (a // b, a % b)) if is_constant else lambda x, y: (x // y, x % y)
    assert [y.item() for y in tilecast.compile(as_module(function), (a, b))(a, b)] == [-(2**63), 0]


def test_inputs_at_any_strides():
    module = tilecast.compile(as_module(lambda x: x.cumsum(0) * 2), (ROWS,))
    for x in randn(6, 4).t(), randn(8, 12)[::2, 1::2], randn(6).expand(4, 6):
        assert_same(module(x), x.cumsum(0) * 2)


@pytest.mark.parametrize("is_constant", [False, True])
def test_a_large_mean_and_a_small_spread(is_constant):
    """Beside f64, since eager PyTorch loses digits here."""
    data = (randn(2, 64) * 4).round() + 2.0**16

    def function(x):
        return F.layer_norm(x, [64]), x.var(1)

    module = tilecast.compile(as_module(lambda x: function(data if is_constant else x)), (data,))
    assert_same(module(data), tuple(y.float() for y in function(data.double())))
