"""A trace is the model only for the sizes that export assumed. At any others a call is right or refused."""

import threading
from collections import namedtuple

import pytest
import torch
import transformers
from support import as_module, assert_same, randint, randn
from torch import nn
from torch.export import Dim

import tilecast

ROWS = {0: Dim.AUTO}


def rows(function, *examples):
    return tilecast.compile(as_module(function), examples, dynamic_shapes=((ROWS,) * len(examples),))


def accepted(module, function, shapes):
    """The shapes that it takes. It must be right for those."""
    taken = []
    for shape in shapes:
        inputs = [randn(n, 3, seed=seed) for seed, n in enumerate(shape if isinstance(shape, tuple) else [shape])]
        try:
            assert_same(module(*inputs), function(*inputs))
            taken.append(shape)
        except tilecast.InputError:
            pass
    return taken


def compiled_from(source, net, args, kwargs, dynamic_shapes, folder):
    if source == "module":
        return tilecast.compile(net, args, kwargs, dynamic_shapes=dynamic_shapes)
    program = torch.export.export(net, args, kwargs, dynamic_shapes=dynamic_shapes, strict=source == "strict")
    if source != "file":
        return tilecast.compile(program)
    if kwargs:
        program.example_inputs = None  # A named tuple would be pickled.
    torch.export.save(program, folder / "model.pt2")
    return tilecast.compile(folder / "model.pt2")


SOURCES = pytest.mark.parametrize("source", ["module", "program", "strict", "file"])


@SOURCES
def test_a_branch_on_sizes_is_checked(source, tmp_path):
    def function(x, y):
        return x.sum(0) * (2 if x.shape[0] % 3 == 1 else 5) + y[: x.shape[0] // 2].mean(0)

    module = compiled_from(source, as_module(function), (randn(7, 3), randn(5, 3)), None, ((ROWS, ROWS),), tmp_path)
    assert accepted(module, function, [(4, 2), (10, 9), (5, 9), (13, 4), (100, 50)]) == [(4, 2), (10, 9), (100, 50)]
    with pytest.raises(tilecast.InputError, match=r"only for \(?args_0_dim0 % 3\)? == 1, but args_0_dim0 is 6"):
        module(randn(6, 3), randn(5, 3))


Pair = namedtuple("Pair", "short long")
torch.utils._pytree._register_namedtuple(Pair, serialized_type_name="test_guards.Pair")


class Nested(nn.Module):
    def forward(self, batch, pair, *, mask):
        lengths = [x.shape[0] for x in (batch["ids"][0], pair.long, mask)]
        return pair.long * (1 if lengths[0] < lengths[1] < lengths[2] else -1)


@SOURCES
def test_guards_find_inputs_within_containers(source, tmp_path):
    def arguments(a, b, c):
        return ({"ids": [randn(a)]}, Pair(randn(2), randn(b))), {"mask": randn(c)}

    args, kwargs = arguments(3, 4, 5)
    shapes = torch.export.ShapesCollection()
    for x in args[0]["ids"][0], args[1].long, kwargs["mask"]:
        shapes[x] = ROWS
    module = compiled_from(source, Nested(), args, kwargs, shapes, tmp_path)
    args, kwargs = arguments(5, 8, 9)
    assert_same(module(*args, **kwargs), args[1].long)
    for args, kwargs in arguments(9, 8, 10), arguments(5, 8, 7):
        with pytest.raises(tilecast.InputError, match="traced the model only for"):
            module(*args, **kwargs)


def by_height(x):
    y = x[::4] * 2
    return y if y.shape[0] == 1 else y + 1


SMALL = {
    "no question": (lambda x: x.softmax(0), [0, 1, 2, 3, 9]),
    "another path at 1": (lambda x: x * 2 if x.shape[0] == 1 else x + 1, [0, 2, 3, 9]),
    "another path below 2": (lambda x: x - x.mean(0) if x.shape[0] > 1 else x, [0, 2, 3, 9]),
    "an equal path at 1": (lambda x: x.cumsum(0) if x.shape[0] > 1 else x, [0, 1, 2, 3, 9]),
    "another path at 0": (lambda x: x.mean(0) if x.numel() else x.new_zeros(3), [1, 2, 3, 9]),
    "max": (lambda x: x.sum(0) / max(x.shape[0], 1), [1, 2, 3, 9]),
    "min": (lambda x: x * min(x.shape[0], 2), [0, 1, 2, 3, 9]),
    "a derived size of 1": (by_height, [0, 9]),
    "strides of a derived size": (lambda x: (x[1:] - x[:-1]).T.contiguous(), [0, 1, 2, 3, 9]),
    "the length of a slice": (lambda x: x[:2].sum(0) / len(x[:2]), [2, 3, 9]),
    "the length of a rest": (lambda x: x[2:].sum(0) + x[2:].shape[0], [2, 3, 9]),
    "arithmetic": (lambda x: x * round(x.shape[0] / 2) + x.shape[0] // -2 + x.shape[0] % -4, [0, 1, 2, 3, 9]),
    "a slice whose length is not used": (lambda x: x[-2:] * 2, [0, 1, 2, 3, 9]),
    "paths that agree near the example": (lambda x: x.relu() if x.shape[0] == 1 else x + 0, [2, 3, 9]),
    "broadcasting of a derived size": (lambda x: x.diff(dim=0) + 1, [1, 2, 3, 9]),
    "pooling after a stride": (lambda x: nn.functional.max_pool1d(x[::2].T * 2, 2, ceil_mode=True), [1, 2, 3, 9]),
    "squeeze": (lambda x: x.squeeze(0) * 2, [0, 2, 3, 9]),
    "squeeze of all axes": (lambda x: x.sum(1, keepdim=True).squeeze(), [0, 2, 3, 9]),
    "chunks": (lambda x: [part.sum(0) for part in x.chunk(2)], [2, 3, 9]),
}


@pytest.mark.sampled
@pytest.mark.parametrize("case", SMALL)
def test_sizes_below_2(case):
    function, right = SMALL[case]
    taken = accepted(rows(function, torch.ones(12, 3)), function, [0, 1, 2, 3, 9])
    assert set(taken) - {0} == set(right) - {0}


@pytest.mark.parametrize("kind", ["bert", "llama"])
@pytest.mark.sampled
def test_a_transformer_takes_a_single_token(kind):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(kind, vocab_size=50, use_cache=False, **sizes)
    net = transformers.AutoModel.from_config(config).eval()
    dynamic = {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
    examples = randint(0, 50, 2, 5), torch.ones(2, 5, dtype=torch.int64)
    module = tilecast.compile(net, examples, dynamic_shapes=(dynamic, dynamic))
    for ids in randint(0, 50, 1, 1), randint(0, 50, 3, 1), randint(0, 50, 1, 2):
        mask = torch.ones_like(ids)
        assert_same(module(ids, mask)[0], net(ids, mask)[0].detach())


@SOURCES
def test_the_length_of_a_slice_is_checked(source, tmp_path):
    def function(x):
        return x[:2].sum(0) / len(x[:2]) + x[2:].shape[0]

    module = compiled_from(source, as_module(function), (randn(7, 3),), None, ((ROWS,),), tmp_path)
    assert accepted(module, function, [0, 1, 4, 9]) == [4, 9]


def test_an_image_may_shrink_to_one_pixel():
    net = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.MaxPool2d(2), nn.Conv2d(4, 4, 3, 2, 1), nn.Flatten(2)).eval()
    net.lock = threading.Lock()
    module = tilecast.compile(net, (randn(2, 3, 32, 24),), dynamic_shapes=(dict.fromkeys([0, 2, 3], Dim.AUTO),))
    for x in randn(1, 3, 4, 4), randn(2, 3, 8, 40):
        assert_same(module(x), net(x).detach())


def test_trying_small_sizes_leaves_the_model_as_it_was():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros(()))
            self.lock = threading.Lock()

        def forward(self, x):
            self.seen += 1 if x.shape[0] > 1 else 100
            return x.add_(1) + torch.rand(())

    net = Counting()
    x = torch.zeros(4)
    generator = torch.get_rng_state()
    module = tilecast.compile(net, (x,), dynamic_shapes=(ROWS,))
    assert (net.seen, x.sum()) == (0, 0)
    assert torch.equal(torch.get_rng_state(), generator)
    with pytest.raises(tilecast.InputError, match="x_dim0 > 1"):
        module(torch.zeros(1))


@pytest.mark.parametrize("second", [lambda x: x, lambda x: x.view(4)], ids=["same", "view"])
def test_one_example_for_two_inputs(second):
    example = torch.ones(4)
    module = tilecast.compile(as_module(lambda a, b: a.mul_(3) - b), (example, second(example)))
    assert module(torch.arange(4.0), torch.ones(4)).tolist() == [-1, 2, 5, 8]


@pytest.mark.parametrize("source", ["program", "file"])
def test_inputs_that_export_has_merged_must_be_equal(source, tmp_path):
    example = randn(4)
    module = compiled_from(source, as_module(torch.add), (example, example), None, None, tmp_path)
    assert_same(module(example, example.clone()), 2 * example)
    with pytest.raises(tilecast.InputError, match="one tensor was the example for both"):
        module(example, -example)


@pytest.mark.filterwarnings("ignore:Using torch.cross")
def test_sizes_that_torch_compares_out_of_sight():
    def crossed(x):
        return torch.cross(x, x.flip(1))

    def doubled_if_alone(x):
        return x * 2 if x.is_same_size(x[:1]) else x + 0

    assert accepted(rows(crossed, randn(5, 3)), crossed, [1, 2, 3, 4]) == [1, 2, 4]
    assert accepted(rows(doubled_if_alone, randn(5, 3)), doubled_if_alone, [1, 2, 3]) == [2, 3]


def test_a_branch_that_shows_only_on_large_integers():
    module = rows(lambda x: x.clamp(max=100) if x.shape[0] == 1 else x + 0, torch.arange(5))
    with pytest.raises(tilecast.InputError, match="traced the model only for"):
        module(torch.tensor([500]))


def test_a_fixed_argument_may_be_left_out_only_at_its_default(tmp_path):
    class Scaled(nn.Module):
        def forward(self, x, shift=1, temperature=1.0):
            return (x + shift) / temperature

    x = randn(3)
    tilecast.compile(Scaled(), (x, 1), {"temperature": 2.0}).save(tmp_path / "model.tcm")
    module = tilecast.load(tmp_path / "model.tcm")
    assert_same(module(x, temperature=2.0), (x + 1) / 2)
    with pytest.raises(tilecast.InputError, match="'temperature' is missing"):
        module(x)
