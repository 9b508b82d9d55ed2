"""Tensors that share memory: aliases, tied buffers, storage offsets and overlapping arguments, beside eager PyTorch."""

import copy

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import as_module, assert_same, randn
from torch import nn
from torch.export import Dim
from torch.nn import functional

import tilecast

EMULATOR = {"target": "sm_80", "device": "emulator"}
ALIASES = {
    "dropout": lambda y: functional.dropout(y, 0.3, training=False),
    "dropout of nothing": lambda y: functional.dropout(y, 0.0),
    "dropout of channels": lambda y: functional.dropout1d(y, 0.3, training=False),
    "alpha dropout": lambda y: functional.alpha_dropout(y, 0.3),
    "einsum": lambda y: torch.einsum("ii->i", y),
    "unsafe_chunk": lambda y: y.unsafe_chunk(2)[0],
    "type_as": lambda y: y.type_as(y),
    "conj_physical": torch.conj_physical,
    "atleast_3d": torch.atleast_3d,
    "broadcast_tensors": lambda y: torch.broadcast_tensors(y, y[0])[0],
    "sum_to_size": lambda y: y.sum_to_size(3, 3),
    "as_strided": lambda y: y.as_strided((2,), (4,), 1),
    "several views": lambda y: y.T.flatten(0, 0).float()[1],
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", ALIASES)
def test_writes_pass_through_an_alias_both_ways(name):
    def function(x):
        y = x + 1
        alias = ALIASES[name](y)
        alias.mul_(2)
        y[1] -= 7
        return y, alias * 1

    x = randn(3, 3)
    assert_same(tilecast.compile(as_module(function), (x,))(x), function(x))


STRIDED = {
    "of a slice": lambda x: x[1:, 1:].as_strided((2, 2), (5, 1)),
    "beyond a slice": lambda x: x[0].as_strided((3, 2), (4, 1), 1),
    "of a transposed result": lambda x: (x.T * 2).as_strided((6,), (1,), 2),
    "of a copy": lambda x: x.T.reshape(-1)[1:].as_strided((4,), (2,)),
    "scatter": lambda x: torch.as_strided_scatter(x[1:], x[0, :2], (2,), (5,)),
    "diagonal": lambda x: torch.diagonal_scatter(x, x[0, :2], -1),
    "other diagonal": lambda x: torch.diagonal_scatter(x[None], x[:1, :2], 2, -2, 2),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", STRIDED)
def test_ops_that_address_memory(name, tmp_path):
    net = as_module(lambda x: STRIDED[name](x) * 1)
    x = randn(3, 4)
    torch.export.save(torch.export.export(net, (x,)), tmp_path / "model.pt2")
    for module in tilecast.compile(net, (x,)), tilecast.compile(tmp_path / "model.pt2"):
        assert_same(module(x), net(x))


def test_windows_by_strides_over_a_dynamic_length():
    net = as_module(lambda x: x[1:].as_strided((x.shape[0] - 3, 3), (1, 1)).sum(1))
    module = tilecast.compile(net, (randn(9),), dynamic_shapes=(({0: Dim.AUTO},),))
    x = randn(40)[5:]
    assert_same(module(x), net(x))


@pytest.mark.parametrize("options", [{}, EMULATOR], ids=["cpu", "gpu"])
def test_an_addressed_input_must_lie_as_its_example_did(options, tmp_path):
    net = as_module(lambda x: x.as_strided((3,), (2,), 1) * 1)
    tilecast.compile(net, (randn(2, 4),), **options).save(tmp_path / "model.tcm")
    module = tilecast.load(tmp_path / "model.tcm", device=options.get("device"))
    with pytest.raises(tilecast.InputError, match="must begin at offset 0, but it begins at 4"):
        module(randn(3, 4)[1:])
    with pytest.raises(tilecast.InputError, match=r"axes in the order \[0, 1\]"):
        module(randn(4, 2).T)


def test_a_write_through_a_reshape_depends_on_strides_and_sizes():
    def function(x):
        y = x * 2
        y.reshape(-1).add_(1)
        y.T.flatten().add_(10)
        return y

    module = tilecast.compile(as_module(function), (randn(3, 4),), dynamic_shapes=(({0: Dim.AUTO},),))
    assert_same(module(randn(5, 4)), function(randn(5, 4)))
    for x in randn(4, 5).T, randn(1, 4):
        with pytest.raises(tilecast.InputError, match=r"must be dense|sizes above 1"):
            module(x)


def test_a_write_through_a_reshape_of_a_product_takes_any_strides():
    def function(x):
        y = x @ x
        y.reshape(-1).add_(1)
        return y

    assert_same(tilecast.compile(as_module(function), (randn(3, 3),))(randn(3, 3).T), function(randn(3, 3).T))


def test_a_write_through_dropout_under_torch_compile():
    def function(x):
        y = x + 1
        functional.dropout(y, 0.3, training=False).mul_(2)
        return y

    assert_same(torch.compile(function, backend="tilecast")(randn(3)), function(randn(3)))


def test_the_layout_of_an_input_reaches_what_is_made_from_it():
    module = tilecast.compile(as_module(lambda x: (x * 2).as_strided((3,), (2,)) * 1), (randn(2, 4),))
    with pytest.raises(tilecast.InputError, match="must be dense"):
        module(randn(4, 2).T)


class Tied(nn.Module):
    def __init__(self, view, writes_view):
        super().__init__()
        self.register_buffer("whole", torch.arange(12.0).reshape(3, 4))
        self.register_buffer("part", view(self.whole))
        self.writes_view = writes_view

    def forward(self, x):
        before = self.part.sum()
        (self.part if self.writes_view else self.whole).mul_(x)
        return before, self.part * 1, self.whole * 1


@pytest.mark.sampled
@pytest.mark.parametrize("writes_view", [False, True])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T, lambda x: x[1:, ::2]], ids=["same", "transpose", "slice"])
def test_tied_buffers_change_together(view, writes_view):
    net = Tied(view, writes_view)
    x = torch.tensor(2.0)
    module = tilecast.compile(net, (x,))
    for _ in range(2):
        assert_same(module(x), net(x))


class Sum(nn.Module):
    def __init__(self, first):
        super().__init__()
        self.register_buffer("total", torch.full((2,), first))

    def forward(self, x):
        return self.total.add_(x) * 1


def test_functions_share_a_buffer_by_its_memory_and_not_its_name():
    one = Sum(0.0)
    other = Sum(100.0)
    reader = nn.Module()
    x = torch.ones(2)
    reader.inner = one
    reader.forward = lambda x: reader.inner.total * x
    nets = {"one": one, "other": other, "read": reader}
    module = tilecast.compile({name: torch.export.export(net, (x,)) for name, net in nets.items()})
    assert [module.function(name)(x)[0] for name in ("one", "other", "one", "read")] == [1, 101, 2, 2]


def test_an_assignment_to_data_is_refused():
    class Average(Sum):
        def forward(self, x):
            self.total.data = self.total + x
            return self.total * 1

    with pytest.raises(tilecast.UnsupportedError, match=r"assigns to a tensor's `\.data`"):
        tilecast.compile(Average(0.0), (torch.ones(2),))


def test_buffers_that_overlap_without_a_base_are_refused():
    net = Tied(lambda x: x[1:], True)
    net.whole = net.whole[:2]
    with pytest.raises(tilecast.UnsupportedError, match="'whole' and 'part' share"):
        tilecast.compile(net, (torch.tensor(2.0),))


def test_lazy_conjugates_and_negations_are_weights_of_their_own():
    net = nn.Module()
    z = torch.complex(randn(3), randn(3, seed=1))
    for name, x in {"z": z, "conjugate": z.conj(), "part": z.imag, "negated": z.conj().imag}.items():
        net.register_buffer(name, x)
    net.forward = lambda x: [x * each for each in (net.z, net.conjugate, net.part, net.negated)]
    assert_same(tilecast.compile(net, (randn(3),))(randn(3)), net(randn(3)))


def update(a, b):
    a.add_(1)
    return b * 2


@pytest.mark.parametrize("options", [{}, EMULATOR], ids=["cpu", "gpu"])
def test_an_update_reaches_the_callers_tensor(options):
    module = tilecast.compile(as_module(update), (randn(4), randn(4)), **options)
    z = torch.complex(randn(4), randn(4, seed=1))
    twin = copy.deepcopy(z)
    version = z._version
    assert_same(module(z.conj().imag, z.real), update(twin.conj().imag, twin.real))  # Interleaved, but apart.
    assert torch.equal(z, twin)
    assert z._version > version


@pytest.mark.parametrize("kind", [torch.as_tensor, np.asarray])
def test_an_update_of_shared_memory_is_refused_before_it_happens(kind):
    module = tilecast.compile(as_module(update), (randn(4), randn(4)))
    x = torch.zeros(6)
    for a, b, reason in (
        (x[:4], x[:4], "shares memory with input 'args_1'"),
        (x[2:], x[:4], "shares memory with input 'args_1'"),
        (x[:1].expand(4), randn(4), "its elements share"),
    ):
        with pytest.raises(tilecast.InputError, match=reason):
            module(kind(a), kind(b))
    assert not x.any()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_narrow_floats_come_through_dlpack(dtype):
    example = torch.ones(3, dtype=getattr(torch, dtype.dtype.name))
    result = tilecast.compile(as_module(torch.neg), (example,))(jnp.array([1.5, -2, 256], dtype))
    assert (result.dtype, result.tolist()) == (dtype, [-1.5, 2, -256])
