"""Where a GPU's arithmetic could differ from a CPU's: the signs of zeros, subnormal numbers, and rare instructions."""

import re

import pytest
import torch
from support import as_module, randint, randn
from support.gpu import F16, assembly, assert_exact, check_on
from torch.nn import functional

import tilecast

AMD = ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"]


def emulated(function, *args, chip):
    return tilecast.compile(as_module(function), args, target=chip, device="emulator")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, F16], ids=str)
@pytest.mark.sampled
def test_zeros_keep_their_signs(dtype, every_gpu):
    def reciprocals(x, y):
        zeros = [
            0.0 - x,
            -x + 0.0,
            x * -1 + 0.0,
            (0.0 - x) * y,
            -(x - x),
            torch.where(y > 5, y, 0.0) - x,
            functional.pad(y[:, :1], (1, 0)) * 0 - x,
            torch.arange(2) * 3 - x,
            (-x).sum(1, keepdim=True).expand(-1, 2),
        ]
        return [1 / zero for zero in zeros]

    x = torch.tensor([[0.0, 0.0], [0.0, -0.0], [-0.0, -0.0]], dtype=dtype)
    check_on(every_gpu, reciprocals, x, torch.ones_like(x))


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16], ids=str)
@pytest.mark.parametrize("chip", AMD)
def test_dot_products_of_short_integers(chip, dtype):
    def dots(a, b):
        return (a.int() * b.int()).sum(-1, dtype=torch.int32)

    operands = (randint(-(2**15), 2**15, 64, 4, seed=seed, dtype=dtype) for seed in range(2))
    module = check_on({"target": chip, "device": "emulator"}, dots, *operands)
    assert "v_dot" in assembly(module) or dtype is torch.int16


@pytest.mark.parametrize(("chip", "product"), [("gfx90a", 0), ("gfx942", 0.5)])
def test_the_matrix_instructions_of_gfx90a_flush_subnormal_numbers(chip, product):
    a, b = torch.full((32, 32), 2.0**-16, dtype=F16), torch.full((32, 32), 1024.0, dtype=F16)
    assert_exact(emulated(torch.matmul, a, b, chip=chip)(a, b), torch.full_like(a, product))


@pytest.mark.parametrize("has_bias", [False, True])
def test_attention_on_gfx90a_keeps_its_small_weights(has_bias):
    """One key takes nearly all the weight. Each of the others has e^-10, which is subnormal in f16."""

    def attention(q, k, v, bias):
        return functional.scaled_dot_product_attention(q, k, v, bias if has_bias else None, scale=1)

    q = torch.ones(1, 1, 16, 16, dtype=F16)
    k = torch.zeros(1, 1, 256, 16, dtype=F16)
    v = torch.full_like(k, 100)
    bias = torch.zeros(16, 256, dtype=F16)
    k[..., 0, 0] = 10
    v[..., 0, :] = 0
    module = check_on({"target": "gfx90a", "device": "emulator"}, attention, q, k, v, bias)
    assert "v_mfma" in assembly(module)


@pytest.mark.sampled
@pytest.mark.parametrize(("dtype", "size"), [(F16, 1e4), (torch.bfloat16, 1e5), (torch.bfloat16, 1e12)], ids=str)
@pytest.mark.parametrize("chip", ["sm_90a", "gfx90a"])
def test_attention_with_huge_scores_picks_the_largest(chip, dtype, size):
    q, k, v = (randn(1, 1, 70, 32, seed=seed, dtype=dtype) for seed in range(3))
    check_on({"target": chip, "device": "emulator"}, functional.scaled_dot_product_attention, q * size, k * size, v)


@pytest.mark.parametrize(
    ("opcode", "chip", "dtype", "function"),
    [
        ("v_ashr_pk_i8_i32", "gfx950", torch.int32, lambda x, y: (x >> 7).clamp(-128, 127).to(torch.int8)),
        ("s_absdiff_i32", "gfx942", torch.int32, lambda x, y: (x - y).abs()),
        ("s_cvt_hi_f32_f16", "gfx1201", F16, lambda x, y: x.float() * y),
    ],
)
def test_a_tensor_of_two_elements_draws_rare_instructions(opcode, chip, dtype, function):
    x, y = torch.tensor([[-30000, 900], [7, 40000]], dtype=dtype)
    assert opcode in assembly(check_on({"target": chip, "device": "emulator"}, function, x.clone(), y.clone()))


def test_a_masked_read_of_one_element_picks_between_two_parameters():
    def repeated_sums(x):
        return (x.view(1, -1) @ x).view(1, 1).tile(2, 3).flatten().cumsum(0)

    module = check_on({"target": "sm_90a", "device": "emulator"}, repeated_sums, randn(17))
    assert re.search(r"ld\.param\S*\s+%\w+, \[%", assembly(module))
