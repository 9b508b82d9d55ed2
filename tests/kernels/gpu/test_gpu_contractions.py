"""Matrix products and convolutions on GPUs."""

import random

import pytest
import torch
from support import as_module, categories, randn, relative_error
from support.gpu import (
    BF16,
    F16,
    FORMS,
    assembly,
    assert_exact,
    assert_fits_the_chip,
    check_on,
    check_product,
    check_variants,
    exact_product,
    linear,
    one_of_each,
    small_integers,
)
from torch import nn

import tilecast


def random_extents(seed):
    rng = random.Random(seed)
    return [rng.choice([rng.randrange(2, 150), 2 * rng.randrange(1, 90), 8 * rng.randrange(1, 30)]) for _ in range(3)]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.sampled
def test_products_of_random_shapes_are_exact(form, gpu):
    for dtype in (BF16, F16):
        check_product(form, *random_extents(f"{form} {dtype} {gpu}"), dtype, **gpu)
    check_product(form, 72, 136, 200, BF16, **gpu)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("dma", [True, False])
@pytest.mark.sampled
def test_products_are_exact_with_and_without_dma(form, dtype, dma):
    even = [2 * extent for extent in random_extents(f"{form} {dtype}")]
    for extents in (even, (40, 50, 1), (1, 50, 70)):
        module = check_product(form, *extents, dtype, target="gfx950", device="emulator", dma=dma)
        assert (" lds" in assembly(module)) == (dma and form != "TN" and extents is even)


@pytest.mark.parametrize("form", ["NN", "NT"])
@pytest.mark.sampled
def test_batch_32_of_96_cubed(form, gpu):
    check_product(form, 96, 96, 96, BF16, batch=(32,), **gpu)


@pytest.mark.parametrize("dtype", [BF16, torch.float32, torch.float64, torch.int32], ids=str)
@pytest.mark.sampled
def test_every_chip_multiplies(dtype, every_gpu):
    check_product("NN", 40, 72, 88, dtype, **every_gpu)


@pytest.mark.sampled
def test_large_tiles_and_clusters(gpu):
    def pick(kernel):
        large = (s for s in kernel.feasible_schedules() if s.tile_m * s.tile_n >= 128 * 128)
        return one_of_each(large, "cluster_m", "cluster_n", "addend_stages", "resident")[::2] + kernel.candidates[5:6]

    a = small_integers(328, 264)
    b = small_integers(264, 136, seed=1)
    c = small_integers(328, 136)
    expected = (exact_product(a, b) + c).relu()
    check_variants(gpu, lambda a, b, c: (a @ b + c).relu(), (a, b, c), pick, expected)


def test_blocks_take_many_jobs_in_turn(nvidia):
    layer = linear(72, 64)
    x = small_integers(4000, 72)
    check_variants(nvidia, layer, (x,), lambda kernel: kernel.candidates[:2], exact_product(x, layer.weight.T))


@pytest.mark.sampled
@pytest.mark.parametrize(("tokens", "outputs"), [(1, 100), (3, 320), (20, 77)])
def test_few_tokens(tokens, outputs, gpu):
    layer = linear(264, outputs)
    x = small_integers(tokens, 264)
    assert_exact(check_on(gpu, layer, x)(x), exact_product(x, layer.weight.T))


@pytest.mark.sampled
def test_a_long_sum_is_split_and_its_parts_are_added_by_the_norm(gpu):
    net = nn.Sequential(nn.Linear(4096, 64), nn.LayerNorm(64)).to(BF16)
    assert categories(check_on(gpu, net, randn(40, 4096, dtype=BF16))) == ["batch_matmul", "norm"]


class Projections(nn.ModuleList):
    def forward(self, x):
        return torch.stack([layer(x) for layer in self]).softmax(-1)


def test_sibling_products_are_one_dispatch(gpu):
    module = check_on(gpu, Projections(nn.Linear(48, 40) for _ in range(3)), randn(50, 48))
    assert categories(module).count("matmul") == 1


CONVOLUTIONS = {
    "stem": (lambda: nn.Conv2d(3, 32, 7, 2, 3), (2, 3, 30, 30)),
    "3x3 twice": (
        lambda: nn.Sequential(nn.Conv2d(8, 64, 3, 1, 1), nn.ReLU(), nn.Conv2d(64, 40, 3, 2, 1)),
        (2, 8, 13, 11),
    ),
    "patches": (lambda: nn.Conv2d(3, 48, 16, 16), (1, 3, 64, 48)),
    "grouped and dilated": (lambda: nn.Conv2d(16, 32, 3, padding=2, dilation=2, groups=2), (1, 16, 12, 12)),
    "depthwise": (lambda: nn.Conv2d(32, 32, 5, padding=2, groups=32), (2, 32, 14, 14)),
    "transposed": (lambda: nn.ConvTranspose1d(24, 16, 4, 2, 1), (2, 24, 33)),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.sampled
def test_convolution(name, gpu):
    make, shape = CONVOLUTIONS[name]
    torch.manual_seed(0)
    check_on(gpu, make().to(BF16), randn(*shape, dtype=BF16))


@pytest.mark.sampled
def test_dynamic_shapes(gpu):
    m, k, n = (torch.export.Dim(name, min=0) for name in "mkn")
    examples = small_integers(5, 16), small_integers(16, 24)
    for sizes in ({0: m}, {1: 8 * n}), ({0: m, 1: k}, {0: k, 1: n}):
        module = tilecast.compile(as_module(FORMS["NN"]), examples, dynamic_shapes=(sizes,), **gpu)
        assert_fits_the_chip(module)
        for rows, depth, columns in ((1, 1, 8), (150, 77, 136), (0, 3, 8), (9, 0, 16)):
            depth = depth if len(sizes[0]) == 2 else 16
            a, b = small_integers(rows, depth), small_integers(depth, columns, seed=1)
            assert_exact(module(a, b), exact_product(a, b))


@pytest.mark.parametrize(
    ("precision", "least", "most"),
    [(None, 0, 1e-6), ("tf32", 1e-5, 5e-4), ("f16", 1e-5, 5e-4), ("bf16", 5e-4, 5e-3), ("int8", 2e-3, 2e-2)],
)
@pytest.mark.sampled
def test_f32_stays_f32_unless_a_precision_is_asked_for(precision, least, most, gpu):
    layer = nn.Linear(192, 96)
    x = randn(80, 192)
    module = tilecast.compile(layer, (x,), precision=precision, **gpu)
    with torch.no_grad():
        assert least <= relative_error(module(x), layer.double()(x.double())) < most
    assert_fits_the_chip(module)
    if gpu["target"] in ("sm_80", "sm_90a"):
        assert ("mma" in assembly(module)) == (precision is not None)


@pytest.mark.sampled
def test_8_bit_products_on_every_chip(every_gpu):
    layer = nn.Linear(192, 96)
    x = randn(40, 192)
    module = tilecast.compile(layer, (x,), precision="int8", **every_gpu)
    assert any("i8xi8" in dispatch.name for dispatch in module.dispatches)
    with torch.no_grad():
        assert relative_error(module(x), layer(x)) < 2e-2


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("chip", "instructions"),
    [
        ("sm_80", ["mma.sync", "ldmatrix", "cp.async.cg"]),
        ("sm_90a", ["wgmma.mma_async", "cp.async.bulk.tensor", "multicast", "setmaxnreg", "stmatrix"]),
        ("gfx90a", ["v_mfma_f32_16x16x16bf16_1k"]),
        ("gfx950", ["v_mfma_f32_16x16x32_bf16", "offen lds", "ds_read_b64_tr_b16"]),
        ("gfx1201", ["v_wmma_f32_16x16x16_bf16"]),
    ],
)
def test_a_large_product_uses_the_best_instructions(chip, instructions):
    x = torch.empty(4096, 4096, dtype=BF16)
    module = tilecast.compile(as_module(FORMS["NN"]), (x, x.clone()), target=chip)
    assert [name for name in instructions if name not in assembly(module)] == []
    assert_fits_the_chip(module)


@pytest.mark.parametrize(
    ("target", "form", "m", "n", "k"),
    [
        ("sm_120a", "NT", 1030, 1100, 136),
        ("sm_120a", "TN", 200, 136, 520),
        ("sm_120a", "NN", 20, 400, 24),
        ("sm_100a", "TT", 136, 300, 200),
    ],
)
@pytest.mark.sampled
def test_chips_without_wgmma_copy_by_tma_too(target, form, m, n, k):
    text = assembly(check_product(form, m, n, k, BF16, target=target, device="emulator"))
    assert "cp.async.bulk.tensor" in text
    assert "mma.sync" in text


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.sampled
def test_every_shape_of_tile_comes_by_tma_on_sm_120a(is_sparse):
    def pick(kernel):
        return one_of_each([s for s in kernel.feasible_schedules() if s.producers], "waves", "resident")

    layer = linear(192, 130, is_sparse=is_sparse)
    x = small_integers(150, 192)
    check_variants({"target": "sm_120a", "device": "emulator"}, layer, [x], pick, exact_product(x, layer.weight.T))
