"""Maps, reductions, scans, gathers and scatters on GPUs."""

import math

import pytest
import torch
from support import as_module, randint, randn
from support.gpu import BF16, F16, assembly, assert_exact, check_on
from torch.nn import functional

import tilecast

INDICES = randint(0, 20, 9)
CASES = {
    "broadcast": (lambda a, b: a * b + 1, randn(37, 40), randn(40)),
    "transposition": (lambda a: a.permute(0, 2, 1) * 2, randn(3, 37, 44, dtype=F16)),
    "concatenation and padding": (lambda a: functional.pad(torch.cat([a, -a[:, :5]], 1), (1, 2)), randn(6, 16)),
    "short and long softmax": (lambda a, b: (a.softmax(-1), b.softmax(-1)), randn(50, 7), randn(3, 20001)),
    "layer norm": (lambda a: functional.layer_norm(a, (768,)), randn(9, 768, dtype=BF16)),
    "norm over channels": (lambda a: functional.normalize(a, dim=1), randn(2, 300, 5, 4)),
    "sums each way": (lambda a: (a.sum(0), a.sum(1), a.sum()), randn(1700, 40, dtype=torch.float64)),
    "pooling": (lambda a: functional.max_pool2d(a, 3, 2, 1), randn(2, 8, 11, 11)),
    "positions of extremes": (lambda a: (a.argmax(1), a.amin(0), (a > 0).any(1)), randint(-9, 9, 30, 200)),
    "scans": (lambda a: (a.cumsum(1), a.cumsum(0)), randint(-9, 9, 5, 300)),
    "gather": (lambda a, i: a[i].exp(), randn(20, 32), INDICES),
    "scatter of rows": (lambda a, i, u: a.index_add(0, i, u), randn(20, 300), INDICES, randn(9, 300)),
    "scatter of elements": (lambda a, i, u: a.scatter_add(1, i[None], u), randn(1, 20), INDICES, randn(1, 9)),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled
def test_dispatch(name, gpu):
    check_on(gpu, *CASES[name])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, F16, BF16], ids=str)
@pytest.mark.sampled
def test_float_arithmetic(dtype, gpu):
    def arithmetic(x, y):
        return torch.stack([x.tanh(), x.erf(), x.sin(), x.exp(), y.log(), x / y, y.sqrt(), x.round(), x.maximum(y)])

    x, y = randn(8, 8, dtype=dtype), randn(8, 8, seed=1, dtype=dtype)
    x[0, :3] = torch.tensor([math.nan, math.inf, -math.inf])
    check_on(gpu, arithmetic, x, y)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32, torch.int64], ids=str)
@pytest.mark.sampled
def test_integer_arithmetic(dtype, gpu):
    def arithmetic(x, y):
        return torch.stack([x // y, x % y, x * y, x.abs(), x.minimum(y), x ^ y]), x.float() / 2

    check_on(gpu, arithmetic, randint(-100, 100, 9, 8, dtype=dtype), randint(1, 9, 9, 8, dtype=dtype))


@pytest.mark.parametrize(
    "gate", [functional.gelu, lambda x: functional.gelu(x, approximate="tanh"), functional.silu, torch.sigmoid]
)
def test_quick_gates_are_within_one_rounding_for_every_f16(gate, nvidia):
    x = torch.arange(-(2**15), 2**15).short().view(F16)
    x = x[x.isfinite()]
    actual = tilecast.compile(as_module(gate), (x,), **nvidia)(x)
    exact = gate(x.double())
    torch.testing.assert_close(actual.double(), exact, rtol=2**-10, atol=2**-17)


def test_an_index_out_of_range_is_refused_and_the_module_stays_usable(gpu):
    table = randn(20, 8)
    module = tilecast.compile(as_module(lambda a, i: a[i]), (table, INDICES), **gpu)
    for _ in range(2):
        with pytest.raises(tilecast.InputError, match="index 4294967297 is out of range for a dimension of 20"):
            module(table, INDICES.index_fill(0, torch.tensor(4), 2**32 + 1))
        assert_exact(module(table, INDICES), table[INDICES])


def test_indices_are_32_bits_wide_unless_a_tensor_is_too_large():
    def code(length):
        return assembly(tilecast.compile(as_module(torch.neg), (torch.empty(length, device="meta"),), target="sm_80"))

    assert "mul.wide.s32" in code(2**20) or "mul.wide.u32" in code(2**20)
    assert "setp.gt.u64" in code(2**33 + 4) or "setp.gt.s64" in code(2**33 + 4)


def test_dynamic_sizes_past_the_limit_of_32_bits_are_refused():
    sizes = (({0: torch.export.Dim("n")},),)
    module = tilecast.compile(
        as_module(lambda x: x[:, None] + x), (randn(5),), dynamic_shapes=sizes, target="sm_80", device="emulator"
    )
    with pytest.raises(tilecast.InputError, match=r"a tensor may have \d+ elements, but one has 2\d{9}"):
        module(randn(50_000))
