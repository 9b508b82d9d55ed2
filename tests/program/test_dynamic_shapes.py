"""One module for many shapes."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import as_module, assert_same, fenced, onnx_model, randn
from torch import nn
from torch.export import Dim

import tilecast

ANY = Dim.DYNAMIC


def check_shapes(function, example, dynamic, shapes, **options):
    net = as_module(function)
    dimensions = tuple(dict.fromkeys(axes, ANY) for axes in dynamic)
    dimensions = dimensions if isinstance(function, nn.Module) else (dimensions,)
    module = tilecast.compile(net, tuple(randn(*shape) for shape in example), dynamic_shapes=dimensions, **options)
    for case in shapes:
        args = [randn(*shape, seed=n) for n, shape in enumerate(case)]
        with torch.no_grad():
            assert_same(module(*map(fenced, args)), net(*args))


@pytest.mark.sampled
def test_every_dimension_of_a_matmul(target):
    sizes = [*itertools.product(range(15), [0, 1, 70], [1, 33]), (700, 1500, 100), (3, 5, 0)]
    check_shapes(torch.matmul, [(4, 5), (5, 6)], [(0, 1)] * 2, [((m, k), (k, n)) for m, k, n in sizes], target=target)


@pytest.mark.sampled
def test_batch_and_length_of_a_transformer(target):
    net = nn.TransformerEncoderLayer(32, 2, 48, batch_first=True)
    shapes = [[(b, n, 32)] for b, n in [(1, 1), (3, 37), (8, 256), (2, 5), (1, 129)]]
    check_shapes(net, [(2, 9, 32)], [(0, 1)], shapes, target=target)


def test_the_size_of_an_image():
    layers = [
        nn.Conv2d(3, 16, 3, 2, 1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(16, 16, 3, 1, 1, groups=16),
        nn.GroupNorm(4, 16),
    ]
    layers += [
        nn.Upsample(scale_factor=2),
        nn.Conv2d(16, 24, 3, 1, 1),
        nn.ConvTranspose2d(24, 8, 2, 2),
        nn.AdaptiveAvgPool2d(1),
    ]
    check_shapes(nn.Sequential(*layers), [(2, 3, 32, 32)], [(0, 2, 3)], [[(1, 3, 9, 50)], [(3, 3, 41, 23)]])


def test_shape_arithmetic():
    def function(x):
        n = x.shape[1]
        ramp = torch.arange(n) / n**0.5
        return (
            torch.cat([x, x[:, : n // 2]], 1),
            x.reshape(-1)[1:],
            x + ramp,
            F.pad(x, (0, n % 3)).softmax(1),
            x.cumsum(1),
        )

    check_shapes(function, [(3, 10)], [(0, 1)], [[(2, 7)], [(5, 100)], [(2, 5000)]])


def test_derived_dimensions_and_limits():
    n = Dim("n", min=3, max=50)
    module = tilecast.compile(
        as_module(lambda a, b: a[1::2] + b), (randn(9), randn(4)), dynamic_shapes=(({0: 2 * n + 1}, {0: n}),)
    )
    a, b = randn(21), randn(10)
    assert_same(module(a, b), a[1::2] + b)
    for a, b, message in ((20, 10, "must be float32"), (21, 9, "makes"), (103, 51, "at most 50"), (5, 2, "at least 3")):
        with pytest.raises(tilecast.InputError, match=message):
            module(randn(a), randn(b))


def test_onnx_dimensions_that_may_or_may_not_broadcast():
    module = tilecast.compile(onnx_model("(float[a, 3] x, float[?, ?] y) => (float[?, 3] z) { z = Add(x, y) }"))
    for first, second in [((4, 3), (4, 3)), ((1, 3), (5, 1)), ((6, 3), (1, 3)), ((0, 3), (1, 1))]:
        x, y = randn(*first).numpy(), randn(*second).numpy()
        np.testing.assert_array_equal(module(x, y), x + y)
    with pytest.raises(tilecast.InputError, match="Add 'z': dimensions of 4 and 5 cannot be broadcast"):
        module(randn(4, 3), randn(5, 3))


def test_onnx_reshape_is_checked_for_each_call():
    model = onnx_model("(float[n] x) => (float[?, 4] y) { y = Reshape(x, shape) }", shape=[-1, 4])
    module = tilecast.compile(model)
    np.testing.assert_array_equal(module(np.arange(12, dtype="f")), np.arange(12).reshape(3, 4))
    with pytest.raises(tilecast.InputError, match=r"Reshape 'y': shape \[10\] cannot be reshaped to \[-1, 4\]"):
        module(np.zeros(10, "f"))


def test_a_sequence_longer_than_the_table_of_positions():
    model = onnx_model(
        "(float[n] x) => (float[n] y) { length = Shape(x) part = Slice(table, zero, length) y = Add(x, part) }",
        table=np.arange(8, dtype="f"),
        zero=[0],
    )
    module = tilecast.compile(model)
    np.testing.assert_array_equal(module(np.ones(5, "f")), np.arange(5) + 1)
    with pytest.raises(tilecast.InputError, match="9 and 8"):
        module(np.ones(9, "f"))


def test_a_size_can_be_an_argument(tmp_path):
    def function(count, x):
        return x[:count].repeat(2, 1) * count, torch.arange(count)

    x = randn(9, 4)
    module = tilecast.compile(as_module(function), (3, x), dynamic_shapes=((torch.export.Dim.DYNAMIC, None),))
    module.save(tmp_path / "model.tcm")
    for count in 0, 1, 2, 9:
        assert_same(tilecast.load(tmp_path / "model.tcm")(count, x), function(count, x))
    with pytest.raises(tilecast.InputError, match="is a size, so it must be a whole number from 0 on, but is -1"):
        module(-1, x)


@pytest.mark.parametrize(("odd_one", "is_exported"), [(1, False), (5, False), (5, True)])
def test_a_branch_on_a_size_argument_is_guarded(odd_one, is_exported):
    net = as_module(lambda x, count: -x if count == odd_one else x * count)
    arguments = (randn(4), 3), None
    shapes = {"dynamic_shapes": ((None, Dim.DYNAMIC),)}
    module = (
        tilecast.compile(torch.export.export(net, *arguments, **shapes))
        if is_exported
        else tilecast.compile(net, *arguments, **shapes)
    )
    assert_same(module(randn(4), 7), 7 * randn(4))
    with pytest.raises(tilecast.InputError, match="traced the model only for"):
        module(randn(4), odd_one)


def test_a_size_can_be_the_only_argument():
    module = tilecast.compile(as_module(torch.arange), (3,), dynamic_shapes=((Dim.DYNAMIC,),))
    assert module(5).tolist() == [0, 1, 2, 3, 4]
    assert len(module(*module.example_inputs())) == 128
