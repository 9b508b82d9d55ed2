"""Generated maths against PyTorch in f64, and narrow floats against its conversions."""

import math

import pytest
import torch
from support import as_module, randn

import tilecast

SPECIALS = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    2.0,
    -2.0,
    3.0,
    -3.0,
    1e-40,
    88.7,
    -103.0,
    3e38,
    -3e38,
    math.inf,
    -math.inf,
    math.nan,
]


def run(function, *args, **options):
    return tilecast.compile(as_module(function), args, **options)(*args)


def samples(dtype):
    magnitudes = torch.logspace(-38, 38, 4001, dtype=torch.float64)
    parts = [
        magnitudes,
        -magnitudes,
        torch.linspace(-12, 12, 20001),
        torch.linspace(-110, 110, 2001),
        torch.tensor(SPECIALS),
    ]
    return torch.cat(parts).to(dtype)


@pytest.mark.sampled
@pytest.mark.parametrize(
    "name", ["exp", "log", "tanh", "erf", "sin", "cos", "sigmoid", "log1p", "expm1", "sqrt", "rsqrt"]
)
def test_f32_functions_are_within_a_few_ulps(name, target):
    x = samples(torch.float32)
    function = getattr(torch, name)
    expected = function(x.double()).float()
    floor = 1e-15 if name in ("sin", "cos") else 1e-38 if name == "sigmoid" else 3e-45
    torch.testing.assert_close(run(function, x, target=target), expected, rtol=6 * 2**-23, atol=floor, equal_nan=True)


@pytest.mark.parametrize("name", ["exp", "log", "tanh", "erf", "sin", "cos"])
def test_f64_functions(name):
    x = samples(torch.float64)
    function = getattr(torch, name)
    floor = 1e-14 if name in ("sin", "cos") else 1e-320
    torch.testing.assert_close(run(function, x), function(x), rtol=1e-14, atol=floor, equal_nan=True)


def test_sines_keep_their_digits_beside_their_zeros(target):
    """On both sides of the largest angle that takes the shortcut, in vectors that have angles of both kinds."""
    x = (torch.arange(-12000, 12000).double() * math.pi / 2).float()
    x = x[torch.randperm(len(x), generator=torch.Generator().manual_seed(0))]
    expected = [x.double().sin().float(), x.double().cos().float()]
    torch.testing.assert_close(run(lambda x: [x.sin(), x.cos()], x, target=target), expected, rtol=4 * 2**-23, atol=0)


def test_f64_sines_of_any_magnitude():
    x = torch.logspace(0, 308.25, 5000, dtype=torch.float64) * torch.tensor([1, -1]).repeat(2500)
    expected = [torch.tensor(list(map(function, x.tolist())), dtype=x.dtype) for function in (math.sin, math.cos)]
    torch.testing.assert_close(run(lambda x: [x.sin(), x.cos()], x), expected, rtol=0, atol=1e-14)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"])
def test_inverse_and_hyperbolic_functions(name, dtype):
    x = samples(dtype)
    function = getattr(torch, name)
    limits = torch.finfo(dtype)
    expected = function(x.double()).to(dtype)
    torch.testing.assert_close(run(function, x), expected, rtol=8 * limits.eps, atol=limits.tiny, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64])
def test_shifts_by_any_count(dtype):
    a, b = torch.cartesian_prod(torch.tensor([0, 1, 77, -1, -77]), torch.arange(-2, 70)).to(dtype).T
    torch.testing.assert_close(run(lambda a, b: (a << b, a >> b), a, b), (a << b, a >> b))


@pytest.mark.parametrize(
    "function",
    [torch.atan2, torch.copysign, torch.pow, torch.maximum, torch.minimum, torch.fmod, torch.remainder, torch.div],
)
def test_binary_functions_at_special_values(function):
    a, b = torch.cartesian_prod(*[torch.tensor(SPECIALS)] * 2).T
    expected = function(a.double(), b.double()).float()
    torch.testing.assert_close(run(function, a, b), expected, rtol=2**-22, atol=3e-45, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_floats_convert_exactly(dtype, target):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    torch.testing.assert_close(
        run(lambda x: x.float(), every, target=target), every.float(), rtol=0, atol=0, equal_nan=True
    )
    ties = (every.float()[:-1] + every.float()[1:]) / 2
    x = torch.cat([every.float(), ties, samples(torch.float32), randn(5000)])
    torch.testing.assert_close(
        run(lambda x: x.to(dtype), x, target=target), x.to(dtype), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64])
def test_integer_division_never_traps(dtype):
    least = torch.iinfo(dtype).min
    a, b = torch.tensor([7, -7, 7, -7, least], dtype=dtype), torch.tensor([2, 2, -2, -2, -1], dtype=dtype)
    floor, trunc, rest, fmod = run(lambda a, b: (a // b, a.div(b, rounding_mode="trunc"), a % b, a.fmod(b)), a, b)
    assert floor.tolist() == [3, -4, -4, 3, least]
    assert trunc.tolist() == [3, -3, -3, 3, least]
    assert rest.tolist() == [1, 1, -1, -1, 0]
    assert fmod.tolist() == [1, -1, 1, -1, 0]


def test_folded_constants_equal_the_same_computation_at_run_time():
    def formula(x):
        return torch.softmax(x.sin() * x.exp(), -1).log()

    weights = randn(5, 37)
    module = tilecast.compile(as_module(lambda x: (formula(x), formula(weights))), (weights.clone(),))
    at_run_time, folded = module(weights)
    assert module.dispatches[-1].name.endswith("copy_5x37_f32")
    assert torch.equal(at_run_time, folded)


def test_whole_powers_of_whole_numbers_are_exact_in_f64():
    a, b = torch.cartesian_prod(torch.arange(-20.0, 21), torch.arange(9.0)).double().T
    assert torch.equal(run(torch.pow, a, b), (a.long() ** b.long()).double())
