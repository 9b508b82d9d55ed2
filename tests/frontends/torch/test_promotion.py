"""Types follow the source: promotion, rounding, saturation and autocast, beside eager PyTorch."""

import operator
from functools import partial

import numpy as np
import pytest
import torch
from support import as_module, assert_same, check, randint, randn
from torch import nn
from torch.nn import functional

import tilecast


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_numbers_and_tensors_of_rank_0_beside_narrow_floats(dtype):
    def function(x, large, tiny, near_one):
        pairs = [(operator.mul, tiny), (operator.truediv, large), (torch.floor_divide, large), (torch.fmod, near_one)]
        pairs += [(operator.mul, 1e-9), (operator.truediv, 7e4), (operator.mod, 1.0004), (operator.sub, 1.0004)]
        return [op(x, y) for op, y in pairs]

    inputs = torch.tensor([35_000, 1.001, -900] * 20).to(dtype), *map(torch.tensor, (7e4, 1e-9, 1.0004))
    for got, want in zip(tilecast.compile(as_module(function), inputs)(*inputs), function(*inputs), strict=True):
        torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_an_in_place_op_works_in_the_wider_type():
    def function(small, large, half):
        return (small + 0).floor_divide_(large), (small + 0).logical_and_(large), (half * 1).add_(large.float() * 200)

    check(function, torch.tensor([100, 2], dtype=torch.int8), torch.tensor([258, 400]), torch.tensor([1, -6e4]).half())


@pytest.mark.parametrize(
    "op", [torch.floor_divide, torch.fmod, torch.remainder, partial(torch.div, rounding_mode="trunc")]
)
@pytest.mark.parametrize("options", [{}, {"target": "gfx942", "device": "emulator"}], ids=["cpu", "gpu"])
def test_dividing_integers_by_zero_is_refused(op, options):
    module = check(op, torch.tensor([7, -7]), torch.tensor([2, 3]), **options)
    with pytest.raises(tilecast.InputError, match="divided by zero"):
        module(torch.tensor([7, -7]), torch.tensor([2, 0]))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.sampled
def test_images_of_bytes_round_and_saturate(mode, antialias):
    def resized(x):
        return [functional.interpolate(x, size, mode=mode, antialias=antialias) for size in ((23, 30), (5, 7))]

    x = randint(0, 2, 1, 3, 9, 11, dtype=torch.uint8) * 255
    check(resized, x)
    check(resized, randint(0, 256, 2, 3, 70, 41, dtype=torch.uint8))


def test_limits_beyond_an_integer_type_limit_nothing():
    check(functional.hardtanh, torch.tensor([0, 1, 200], dtype=torch.uint8))


def test_a_weighted_loss_rounds_only_its_sum():
    x = torch.tensor([[100.5, 0], [0, -101]]).bfloat16()
    weight = torch.tensor([1.3, 1.29]).bfloat16()
    inputs = x, torch.tensor([0, 1]), weight
    module = tilecast.compile(as_module(partial(functional.nll_loss, reduction="sum")), inputs)
    assert module(*inputs) == -(x.diagonal().double() @ weight.double()).bfloat16()


def test_complex_powers_of_zero():
    zeros = torch.zeros(4, dtype=torch.cfloat)
    exponents = torch.tensor([0, 2 + 1j, -1, 1j])
    powers = tilecast.compile(as_module(torch.pow), (zeros, exponents))(zeros, exponents)
    assert (powers[:2].tolist(), powers[2:].isfinite().any()) == ([1, 0], False)


def test_reductions_of_complex_numbers():
    def function(z):
        return (
            z.norm(),
            *(torch.linalg.vector_norm(z, order, 1) for order in (0, 1, torch.inf)),
            z.var(0),
            z.std(),
            z.mean().imag,
        )

    check(function, torch.complex(randn(4, 5), randn(4, 5, seed=1)))


class Mixed(nn.Module):
    def __init__(self, has_regions):
        super().__init__()
        self.layer = nn.Linear(8, 8)
        self.has_regions = has_regions

    def body(self, x):
        y = self.layer(x)
        with torch.autocast("cpu", enabled=False):
            exact = x @ x.T
        y[:, 0] += 1
        products = torch.einsum("ik,jk->ij", x, y), torch.tensordot(x, x, ([1], [1]))
        return exact, *products, functional.pad(y, (1, 1), "reflect"), torch.cat([x, y]), y.softmax(1)

    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16, enabled=self.has_regions or torch.is_autocast_enabled("cpu")):
            return self.body(x)


def test_autocast_within_the_model_and_around_it():
    x = randn(4, 8)
    results = check(Mixed(True), x, tolerance=2e-2)(x)
    assert_same(results[0], x @ x.T)
    with torch.autocast("cpu", torch.bfloat16):
        check(Mixed(False), x, tolerance=2e-2)
        program = torch.export.export(plain := as_module(lambda x: (x @ x.T).nan_to_num()), (x,))
        want = plain(x)
    assert_same(tilecast.compile(program)(x), want)


def test_a_norm_keeps_its_wide_weights_without_autocast():
    weight = torch.full((64,), 1 + 2.0**-9)
    module = tilecast.compile(
        as_module(lambda x: functional.layer_norm(x, [64], weight * 3)), (x := randn(4, 64).bfloat16(),)
    )
    assert (module(x) != functional.layer_norm(x, [64], weight * 3)).float().mean() < 0.02


def test_dividing_complex_numbers_by_zero():
    check(lambda z: torch.view_as_real(z / (z * 0)), torch.tensor([1 - 2j, 0, 3j]))


@pytest.mark.parametrize("dtype", [torch.int16, torch.float32])
def test_evenly_spaced_numbers_convert_their_ends_first(dtype):
    def function(x):
        lines = [torch.linspace(4.3, -3, count, dtype=dtype) for count in (0, 1, 2, 50)]
        return x * 1, *lines, torch.linspace(x, 9, 7, dtype=dtype), torch.logspace(0.5, 4.2, 6, base=3, dtype=dtype)

    check(function, torch.tensor(2.6))


def test_fake_quantisation():
    def function(x, scales, zero_points):
        return (
            torch.fake_quantize_per_tensor_affine(x, 0.1, 2, -8, 7),
            torch.fake_quantize_per_tensor_affine(x, scales[0], zero_points[0], 0, 15),
            torch.fake_quantize_per_channel_affine(x, scales, zero_points, 0, 0, 255),
        )

    check(function, randn(3, 40), torch.tensor([0.25, 0.01, 2]), torch.tensor([3, 128, 0], dtype=torch.int32))


@pytest.mark.parametrize("length", [0, 1, 7, 300])
def test_searching_sorted_rows(length):
    def function(rows, values):
        return torch.searchsorted(rows, values, right=True), torch.bucketize(values / 2, rows[0], out_int32=True)

    check(function, randint(-9, 9, 3, length).sort().values, randint(-11, 11, 3, 20))


def test_remainders_of_huge_quotients_are_exact():
    a = torch.tensor([1e300, -1.7e308, 3.0, -0.0, 1e308], dtype=torch.float64)
    b = torch.tensor([1e-20, 3e-310, 7e-200, 2, 1e308 / 3], dtype=torch.float64)
    got = tilecast.compile(as_module(torch.fmod), (a, b))(a, b)
    want = np.fmod(a.numpy(), b.numpy())
    assert got.numpy().tobytes() == want.tobytes()
