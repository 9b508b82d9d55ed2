"""Torch's tensors on a real GPU: their memory, and their generator. The emulator cannot hold them."""

import pytest
import torch
from support import as_module, assert_same, randn
from torch.nn import functional

import tilecast

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cuda")]


def update(a, b):
    a.add_(1)
    return b * 2


def test_an_update_reaches_a_negated_view_and_raises_its_version():
    module = tilecast.compile(as_module(update), (randn(4), randn(4)), target="cuda")
    z = torch.complex(randn(4), randn(4, seed=1)).cuda()
    twin = z.clone()
    version = z._version
    assert_same(module(z.conj().imag, z.real), update(twin.conj().imag, twin.real))
    assert torch.equal(z, twin)
    assert z._version > version


def test_an_update_of_shared_memory_is_refused():
    module = tilecast.compile(as_module(update), (randn(4), randn(4)), target="cuda")
    x = torch.zeros(6, device="cuda")
    with pytest.raises(tilecast.InputError, match="shares memory"):
        module(x[2:], x[:4])
    assert not x.any()


def test_torch_compile_follows_the_devices_generator():
    torch.compiler.reset()
    dropped = torch.compile(lambda x: functional.dropout(x, 0.5), backend="tilecast")
    x = torch.ones(999, device="cuda")
    torch.manual_seed(2)
    first, second = dropped(x), dropped(x)
    torch.manual_seed(2)
    assert torch.equal(dropped(x), first)
    assert not torch.equal(first, second)
    assert first.unique().tolist() == [0, 2]


def test_examples_on_the_device_are_tried_at_small_sizes():
    net = as_module(lambda x: x.cumsum(0) if x.shape[0] > 1 else x * 1)
    x = randn(5, 3).cuda()
    module = tilecast.compile(net, (x,), dynamic_shapes=(({0: torch.export.Dim.AUTO},),), target="cuda")
    assert_same(module(x[:1]), x[:1])


def test_autocast_on_the_device():
    def function(x):
        with torch.autocast("cuda", torch.float16):
            y = torch.einsum("ij,kj->ik", x, x)
            return y, y.softmax(1), functional.layer_norm(y, [8])

    x = randn(8, 32).cuda()
    assert_same(tilecast.compile(as_module(function), (x,), target="cuda")(x), function(x), 4e-3)
