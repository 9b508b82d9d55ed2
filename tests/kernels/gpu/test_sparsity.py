"""2:4 weights, from finding them to running on sparse instructions."""

import random

import pytest
import torch
from support import categories, randn, relative_error
from support.gpu import (
    BF16,
    F16,
    assembly,
    assert_exact,
    assert_fits_the_chip,
    check_on,
    check_variants,
    exact_product,
    linear,
    one_of_each,
    small_integers,
)
from torch import nn

import tilecast


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.sampled
def test_sparse_products_of_random_shapes_are_exact(seed, nvidia):
    rng = random.Random(seed)
    dtype = (BF16, F16)[seed % 2]
    tokens = (1, 7, 50, 170)[seed]
    outputs = rng.randrange(2, 300)
    features = rng.randrange(32, 300) * (1 + 7 * (seed > 1))
    layer = linear(features, outputs, dtype, is_sparse=True, seed=seed)
    x = small_integers(tokens, features, dtype=dtype)
    module = tilecast.compile(layer, (x,), **nvidia)
    assert "sparse_matmul" in categories(module)
    assert "mma.sp::ordered_metadata" in assembly(module) or "mma_async.sp" in assembly(module)
    assert_exact(module(x), exact_product(x, layer.weight.T))
    assert_fits_the_chip(module)


@pytest.mark.sampled
def test_large_tiles_and_clusters(nvidia):
    def pick(kernel):
        large = (s for s in kernel.feasible_schedules() if s.tile_m * s.tile_n >= 128 * 128)
        return one_of_each(large, "cluster_m", "cluster_n", "tile_k")

    layer = linear(320, 264, is_sparse=True)
    x = small_integers(136, 320)
    check_variants(nvidia, layer, (x,), pick, exact_product(x, layer.weight.T))


def test_every_pattern_with_at_most_two_values(nvidia):
    patterns = torch.tensor([[n >> bit & 1 for bit in range(4)] for n in range(16) if n.bit_count() <= 2])
    layer = linear(4 * 22, 32)
    x = small_integers(16, 4 * 22)
    layer.weight.data = (layer.weight.abs() + 1) * patterns[
        (torch.arange(32)[:, None] + torch.arange(22)) % 11
    ].flatten(1)
    module = tilecast.compile(layer, (x,), **nvidia)
    assert categories(module) == ["sparse_matmul"]
    assert_exact(module(x), exact_product(x, layer.weight.T))


@pytest.mark.sampled
@pytest.mark.parametrize("third", [1, 1e-38, float("nan")])
def test_one_group_with_three_values_keeps_the_weights_dense(third, nvidia):
    layer = linear(256, 200, is_sparse=True)
    layer.weight.data[-1, -4:] = torch.tensor([1, 0, third, 2])
    assert categories(check_on(nvidia, layer, small_integers(16, 256))) == ["matmul"]


def test_weights_that_are_sparse_along_the_wrong_axis_stay_dense(nvidia):
    layer = linear(64, 64, is_sparse=True)
    layer.weight.data = layer.weight.T.contiguous()
    assert categories(check_on(nvidia, layer, small_integers(16, 64))) == ["matmul"]


def test_layers_that_share_a_shape_are_judged_one_by_one(nvidia):
    net = nn.Sequential(*(linear(64, 64, is_sparse=n != 1, seed=n) for n in range(3)))
    assert categories(check_on(nvidia, net, small_integers(16, 64))) == ["sparse_matmul", "matmul", "sparse_matmul"]


@pytest.mark.sampled
@pytest.mark.parametrize(("precision", "most"), [("bf16", 5e-3), ("int8", 2e-2)])
def test_pruned_f32_weights_are_sparse_in_a_narrower_precision(precision, most, nvidia):
    layer = tilecast.prune_to_2_of_4(nn.Linear(320, 96))
    x = randn(40, 320)
    module = tilecast.compile(layer, (x,), precision=precision, **nvidia)
    assert "sparse_matmul" in categories(module)
    with torch.no_grad():
        assert relative_error(module(x), layer(x)) < most
    assert_fits_the_chip(module)


def test_sparse_weights_take_nine_sixteenths_of_the_bytes():
    x = small_integers(16, 1024)
    dense, sparse = (
        tilecast.compile(linear(1024, 1024, is_sparse=each), (x,), target="sm_90a") for each in (False, True)
    )
    assert 16 * sparse.weight_bytes == 9 * dense.weight_bytes


def test_pruning_keeps_the_two_largest_of_each_four():
    net = nn.ModuleDict({"words": nn.Embedding(9, 8), "mix": nn.Linear(8, 1), "odd": nn.Linear(6, 3)})
    net.update({"kept": nn.Linear(8, 3), "head": nn.Linear(8, 9)})
    net.head.weight = net.words.weight
    net.mix.weight.data = torch.tensor([[1.0, -5, 3, 2, 0, 4, -1, -7]])
    assert tilecast.prune_to_2_of_4(net, keep_dense=lambda name: name == "kept") is net
    assert net.mix.weight.tolist() == [[0, -5, 3, 0, 0, 4, 0, -7]]
    assert all(net[name].weight.all() for name in ("words", "odd", "kept", "head"))
    with pytest.raises(tilecast.InputError, match=r"only a torch\.nn\.Module"):
        tilecast.prune_to_2_of_4("model.onnx")
