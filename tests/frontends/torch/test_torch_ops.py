"""PyTorch's operations against eager PyTorch, on odd shapes."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import check, randint, randn
from torch import nn

X = randn(3, 5, 19)
Y = randn(3, 5, 19, seed=1)
ROW = randn(19)
IMAGE = randn(2, 6, 11, 13)
SIGNAL = randn(2, 6, 21)
WHOLE = randint(-9, 10, 3, 5, 19)
NAN = X.masked_fill(X > 1.5, math.nan)


def assigning(x):
    y = x.clone()
    y[:, 1:4:2] = 7.0
    y[1] += x[0]
    y[..., -1].mul_(2)
    return y


def through_alias(x):
    y = x + 1
    view = y.transpose(0, 1)
    y.relu_()
    return view * 2


def without_grad(x):
    with torch.no_grad():
        y = x.cos()
    return y + x


def with_statistics(norm):
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.5, 2)
    return norm


torch.manual_seed(0)
CASES = {
    "arithmetic": (
        lambda a, b: (a + b, a - 2 * b, a / b, 3 - a, torch.add(a, b, alpha=2), -a.abs(), a**2, a**-1),
        X,
        Y,
    ),
    "broadcasting": (lambda a, b, c: a * b + c, X, ROW, randn(3, 1, 1)),
    "rounding": (lambda a: (a.floor(), a.ceil(), a.round(), a.trunc(), a.sign(), a // 0.3), X * 3),
    "activations": (lambda a: (F.gelu(a), F.gelu(a, approximate="tanh"), F.silu(a), F.mish(a), F.elu(a, 0.5)), X * 3),
    "piecewise": (
        lambda a: (F.relu6(a), F.hardswish(a), F.hardsigmoid(a), F.leaky_relu(a, 0.2), F.hardtanh(a)),
        NAN * 4,
    ),
    "decomposed": (
        lambda a: (F.softplus(a), F.logsigmoid(a), F.glu(a[..., 1:]), F.selu(a), torch.lerp(a, a * a, 0.3)),
        X,
    ),
    "clamps": (lambda a, b: (a.clamp(-1, 1), a.clamp(min=b), a.clamp_max(0.5), a.relu(), torch.max(a, b)), NAN, Y),
    "comparisons": (lambda a, b: (a < b, a >= 0.5, a != a, b == 2, (a > 0) & (b < 0), ~(a > b), a.isnan()), NAN, WHOLE),
    "promotion": (
        lambda a, b: (a + b, b / 2, b * 0.5, b.int() + b, (b > 0) + 1, b.double() * a, b.to(torch.uint8)),
        X,
        WHOLE,
    ),
    "integers": (
        lambda b: (b // 4, b % 4, b * b * b, b**2, b & 6, b ^ 3, b.abs(), b.sum(1), b.max(), b.float().long()),
        WHOLE,
    ),
    "large integers": (lambda b: (b * 2**40 + 1, (b * 2**40) // 7, b * 2**40 > 2**41), WHOLE),
    "selection": (
        lambda a, b: (torch.where(a > 0, a, b), a.masked_fill(b > 0, -math.inf), torch.where(a > b, 1, 2)),
        X,
        Y,
    ),
    "factories": (
        lambda a: (a + torch.arange(19), torch.ones_like(a), a.new_zeros(2, 3), torch.arange(1, 2, 0.25), torch.eye(3)),
        X,
    ),
    "views": (
        lambda a: (a.permute(2, 0, 1), a.reshape(19, 15).t(), a.flatten(1)[:, 3::7], a[None, :, -1], a.mT.reshape(-1)),
        X,
    ),
    "slices": (
        lambda a: (a[1:], a[:, -3:-1], a[..., 100:], a[..., ::2] + 1, a.flip(0, 2), a.roll(2, 2), a.narrow(1, 1, 2)),
        X,
    ),
    "splits": (lambda a: (*a.split(7, 2), *a.chunk(2, 1), *a.unbind(0), *a.split([1, 4], 1)), X),
    "joins": (
        lambda a, b: (torch.cat([a, b, a[:, :1]], 1), torch.stack([a, b], -1), torch.cat([a, b], -1).relu()),
        X,
        Y,
    ),
    "repeats": (lambda a: (a.repeat(2, 1, 2), a[:, :1].expand(-1, 4, -1), a.repeat_interleave(2, 1), a.tile(2)), X),
    "triangles": (lambda a: (a.tril(), a.triu(2), a.tril(-1), a.diagonal(2, 1, 2), a.unfold(2, 4, 3)), X),
    "padding": (
        lambda a: [F.pad(a, (2, 3, 1, 0), mode) for mode in ("constant", "reflect", "replicate", "circular")],
        IMAGE,
    ),
    "cropping": (lambda a: F.pad(a, (-2, 3, 1, -4), value=1.5), IMAGE),
    "assignment": (assigning, X),
    "update seen through a view": (through_alias, X),
    "no_grad": (without_grad, X),
    "gathers": (
        lambda a, i: (a[:, i], a[i % 3], a.gather(1, i.abs()[None]), a.index_select(2, i[0].abs())),
        X,
        randint(-4, 5, 2, 7),
    ),
    "advanced indexing": (lambda a, i, j: (a[i, :, j], a[:, i, j], a[i, j]), X, randint(-3, 3, 4, 1), randint(0, 5, 2)),
    "scatters": (
        lambda a, i: (a.scatter(2, i, 1.5), a.scatter_add(2, i, a * 2), a.mT.scatter_add(1, i[:, :4, :4], a)),
        X,
        randint(0, 19, 3, 5, 9),
    ),
    "indexed updates": (
        lambda a, i: (a.index_put([i], a[0]), a.index_put([i], a[:1], True), a.index_put([a > 0], a[0, 0, 0])),
        randn(7, 50, 111),
        randint(-7, 7, 5),
    ),
    "embedding": (nn.Embedding(50, 21), randint(0, 50, 3, 7)),
    "embedding by int32": (nn.Embedding(50, 64), randint(0, 50, 9, dtype=torch.int32)),
    "sums": (lambda a: (a.sum(), a.sum(0), a.sum((0, 2), keepdim=True), a.mean(-1), a.mean((1, 2)), a.prod(1)), X),
    "extremes": (
        lambda a: (a.amax(1), a.amin((0, 2)), a.max(), *a.max(2), *a.min(0, True), a.argmax(), a.mT.argmin(1)),
        NAN,
    ),
    "truth": (lambda a: ((a > 1).any(2), (a > -2).all(), (a > 0).sum(1)), X),
    "spread": (
        lambda a: (
            a.var(),
            a.var(1, correction=0),
            a.std(2),
            *torch.var_mean(a, 1),
            a.norm(dim=1),
            a.logsumexp(2),
            F.normalize(a, dim=1),
        ),
        X,
    ),
    "long sums": (lambda a: (a.sum(), a.amax(), a.view(-1, 3).mean(0), a / a.sum()), randn(300_003).abs()),
    "scans": (lambda a, b: (a.cumsum(0), a.cumsum(2) + 1, a.cumprod(1), (b > 0).cumsum(-1), b.diff(dim=1)), X, WHOLE),
    "softmax": (lambda a: (a.softmax(-1), a.softmax(1), a.log_softmax(0), (a * 1e4).softmax(2)), X),
    "softmax of masked rows": (lambda a: a.masked_fill(a[..., :1] > 0, -math.inf).softmax(-1), X),
    "layer norm": (nn.Sequential(nn.LayerNorm(19), nn.LayerNorm([5, 19], bias=False)), X),
    "rms norm": (nn.RMSNorm(19), X),
    "group norm": (nn.Sequential(nn.GroupNorm(3, 6), nn.InstanceNorm2d(6, affine=True), nn.PReLU(6)), IMAGE),
    "batch norm": (with_statistics(nn.BatchNorm2d(6)), IMAGE),
    "products": (lambda a, b, v: (a @ b.mT, a @ v, v @ b.mT, v @ v, a[0] @ b.mT, torch.outer(v, v)), X, Y, ROW),
    "scaled products": (lambda a, b: torch.baddbmm(a[..., :5], a, b.mT, beta=0.5, alpha=2), X, Y),
    "integer product": (lambda b: b @ b.mT, WHOLE),
    "einsum": (
        lambda a, b: (
            torch.einsum("bij,bkj->ik", a, b),
            torch.einsum("...j,...j", a, b),
            torch.einsum("bij,bkj,bkl->bil", a, b, a),
        ),
        X,
        Y,
    ),
    "max pool": (
        lambda a: (F.max_pool2d(a, 3, 2, 1), F.max_pool2d(a, 2, ceil_mode=True), F.max_pool2d(a[0], 2, 1, dilation=3)),
        IMAGE - 3,
    ),
    "average pool": (
        lambda a: [F.avg_pool2d(a, 3, 2, 1, ceil, pad) for ceil in (False, True) for pad in (False, True)],
        randn(2, 6, 10, 13),
    ),
    "adaptive pool": (lambda a: [F.adaptive_avg_pool2d(a, size) for size in (1, (4, 5), (11, 1), (13, 20))], IMAGE),
    "pools in one dimension": (
        lambda a: (F.max_pool1d(a, 3), F.avg_pool1d(a, 4, 2), F.adaptive_avg_pool1d(a, 7)),
        SIGNAL,
    ),
    "nearest": (
        lambda a: [F.interpolate(a, scale_factor=s) for s in (2, 3, 1.7, 0.5)] + [F.interpolate(a, (7, 30))],
        IMAGE,
    ),
    "bilinear": (lambda a: [F.interpolate(a, (17, 9), mode="bilinear", align_corners=c) for c in (False, True)], IMAGE),
    "bicubic": (lambda a: F.interpolate(a, scale_factor=1.5, mode="bicubic"), IMAGE),
    "pixel shuffle": (lambda a: F.pixel_shuffle(a[:, :4], 2), IMAGE),
    "same padding": (nn.Conv2d(6, 4, (2, 4), padding="same", dilation=(3, 1)), IMAGE),
    "reflected padding": (
        nn.Sequential(nn.Conv1d(6, 20, 3, padding=2, padding_mode="reflect"), nn.Conv1d(20, 3, 2)),
        SIGNAL,
    ),
    "conv3d": (nn.Conv3d(2, 5, 3, 2, 1), randn(1, 2, 5, 6, 7)),
    "unbatched conv": (nn.Conv2d(6, 3, 3), IMAGE[0]),
    "multi-head attention": (nn.TransformerEncoderLayer(32, 4, 48, batch_first=True), randn(2, 9, 32)),
    "indexed scalars": (
        lambda a, i: (a.gather(0, i), a.index_select(0, i[None]), a.scatter_add(0, i, a)),
        randn(),
        randint(0, 1),
    ),
    "padding that cuts or is empty": (
        lambda a: (F.pad(a, (-13, 5, 2, -1), "replicate"), F.pad(a[:0], (1, 2, 0, 0), "reflect")),
        IMAGE,
    ),
    "integer pooling": (lambda b: F.avg_pool2d(b, 2), WHOLE),
    "sums of broadcasts": (lambda a: (a[:, :1].expand(3, 40, 19).sum(1), a[..., :1].expand(3, 5, 70).softmax(2)), X),
    "a row divided by its own dot product": (lambda a, v: a / (a * v).sum(-1, keepdim=True), X.abs(), ROW.abs()),
    "scalars": (lambda a: (a + 1, a.sum(), a.softmax(0), a.view(1, 1) * a, a.argmax()), randn()),
    "empty": (
        lambda a, b: (a + 1, a.sum(1), a @ b, a.mT @ a, torch.cat([a, a]), a.softmax(0), a.mean(1)),
        randn(4, 0),
        randn(0, 5),
    ),
    "outputs that repeat or pass through": (lambda a: (a, a.exp(), a.exp(), a.view(-1)), X),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", CASES)
def test_op(name):
    check(*CASES[name])


@pytest.mark.parametrize(
    "name", ["views", "joins", "gathers", "extremes", "scans", "softmax", "products", "max pool", "promotion"]
)
@pytest.mark.sampled
def test_op_on_each_vector_width(name, target):
    check(*CASES[name], target=target)


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_float_types(dtype):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(6, 16, 3, padding=1), nn.SiLU(), nn.AvgPool2d(2), nn.Linear(6, 40), nn.LayerNorm(40))
    check(net.to(dtype), IMAGE.to(dtype))
    check(lambda q, k: F.scaled_dot_product_attention(q, k, k), X.to(dtype), Y.to(dtype))


def test_half_precision_sums_accumulate_in_f32():
    ones = torch.ones(2, 5000, dtype=torch.float16)
    check(lambda a: (a.sum(1), a @ a.T), ones)


def test_a_norm_keeps_its_digits_when_the_mean_is_large():
    x = randn(4, 300) + 1e4
    norm = nn.LayerNorm(300)
    module = check(norm, x, tolerance=2e-3)
    assert (module(x) - norm.double()(x.double())).abs().max() < 2e-3


@pytest.mark.sampled
@pytest.mark.parametrize("include_self", [False, True])
@pytest.mark.parametrize("how", ["sum", "prod", "mean", "amax", "amin"])
def test_scatter_reduce(how, include_self):
    for x in X, WHOLE:
        check(lambda x, ids: x.scatter_reduce(1, ids, x + 1, how, include_self=include_self), x, randint(0, 4, 3, 4, 7))


@pytest.mark.sampled
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_grid_sample(mode, padding):
    check(
        lambda x, grid: [F.grid_sample(x, grid, mode, padding, a) for a in (False, True)], IMAGE, randn(2, 5, 9, 2) * 2
    )


def test_positions_of_pooled_maxima():
    ties = IMAGE.round().masked_fill(IMAGE > 1.5, math.nan).masked_fill(IMAGE < 0, -math.inf)
    check(lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True), ties)


def test_strided_views_masked_scatters_and_distances():
    check(lambda x, y: ((-x).as_strided((4, 3), (7, 2), 5), x.masked_scatter(x > 0, y), torch.cdist(x, y, 1)), X, Y)


def test_a_range_of_integers_converts_its_bounds_first():
    check(lambda x: x.sum() + torch.arange(0, 3.5, dtype=torch.int64), WHOLE[0, 0, :3])
    check(lambda x: x + torch.arange(-0.9, 4.1, 2.0, dtype=torch.int16), WHOLE[0, 0, :3])


def test_log_probabilities_below_the_rounding_of_1_are_kept():
    result = check(lambda x: x.log_softmax(0), x := torch.tensor([0.0, -20.0, -30.0]))(x)
    assert result[0].item() == pytest.approx(-math.exp(-20) - math.exp(-30), rel=1e-5, abs=0)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_interpolation_by_scales_that_barely_change_a_size(mode):
    flags = [(a, b) for a in (False, True) for b in (False, True)]
    scales = (1.7, 0.9), (1.09, 0.5), (0.15, 1.04), (1.09, 1.04), (2.05, 0.8)
    check(
        lambda x: [F.interpolate(x, None, s, mode, aligns, antialias=aa) for aligns, aa in flags for s in scales],
        randn(1, 2, 10, 20),
    )


def test_factorisations_of_empty_matrices():
    check(torch.linalg.householder_product, randn(3, 2), randn(0))
    check(torch.linalg.det, randn(2, 0, 0))


@pytest.mark.sampled
@pytest.mark.parametrize(
    "shape", [(1, 2, 8), (1, 2, 8, 4), (1, 4, 9, 70), (1, 3, 9, 70), (1, 1, 64, 64), (1, 1, 64, 65), (1, 4, 4, 8, 9)]
)
@pytest.mark.parametrize("is_channels_last", [False, True])
def test_resizing_by_a_scale_that_keeps_or_doubles_a_length(shape, is_channels_last):
    def resized(x):
        x = x.movedim(1, -1).contiguous().movedim(-1, 1) if is_channels_last else x
        results = [F.interpolate(x, scale_factor=scale) for scale in (1.01, 1.1, 2.1, 2.2)]
        if x.ndim == 4:
            results.append(F.interpolate((x.abs() * 50).byte(), scale_factor=1.012, mode="bicubic"))
        return results

    check(resized, randn(*shape))
