"""`torch.compile(backend="tilecast")`, beside eager PyTorch."""

import copy
import subprocess
import sys

import pytest
import torch
from support import assert_same, randint, randn
from torch import nn
from torch.nn import functional

import tilecast
from tilecast import torch_backend


@pytest.fixture(autouse=True)
def modules(monkeypatch):
    """Those that the back end has compiled."""
    made = []

    def compile(*args, **options):
        made.append(tilecast.compile(*args, **options))
        return made[-1]

    torch.manual_seed(0)
    torch.compiler.reset()
    monkeypatch.setattr(torch_backend, "compile", compile)
    return made


def compiled(function, dynamic=None, **options):
    return torch.compile(function, backend=torch_backend.backend, dynamic=dynamic, options=options)


def encoder():
    return nn.TransformerEncoderLayer(32, 4, 48, 0.0, "gelu", batch_first=True).eval()


def convolutions():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(2), nn.GroupNorm(2, 8), nn.Flatten()
    return nn.Sequential(*layers).eval()


def test_the_name_is_found_without_an_import():
    code = "import torch; print(torch.compile(lambda x: x * 2 + 1, backend='tilecast')(torch.ones(2)).tolist())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[3.0, 3.0]\n"


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize(("make", "shape"), [(encoder, (2, 9, 32)), (convolutions, (2, 3, 12, 10))])
@pytest.mark.sampled
def test_models(make, shape, mode, modules):
    net = make()
    x = randn(*shape)
    with mode():
        assert_same(compiled(net)(x), net(x))
    assert len(modules) == 1


@torch.no_grad()
def test_one_module_serves_all_shapes_and_keeps_attention_whole(modules):
    net = encoder()
    fast = compiled(net, dynamic=True)
    for shape in (3, 9), (2, 17), (5, 2):
        assert_same(fast(randn(*shape, 32)), net(randn(*shape, 32)))
    (module,) = modules
    assert any("_attention_" in dispatch.name for dispatch in module.dispatches)


@torch.no_grad()
@pytest.mark.parametrize("masks", [(), ("attn_mask",), ("key_padding_mask",), ("attn_mask", "key_padding_mask")])
@pytest.mark.sampled
def test_the_fused_layers_of_torch_nn(masks):
    x = randn(2, 5, 32)
    attention = nn.MultiheadAttention(32, 4, batch_first=True).eval()
    layer = nn.TransformerEncoderLayer(32, 4, 48, batch_first=True, norm_first=True).eval()
    given = {"attn_mask": torch.ones(5, 5).triu(1) > 0, "key_padding_mask": torch.arange(5) > torch.tensor([[2], [4]])}
    given = {name: mask if name in masks else None for name, mask in given.items()}
    assert_same(compiled(attention)(x, x, x, **given), attention(x, x, x, **given))
    assert_same(compiled(layer)(x, *given.values()), layer(x, *given.values()))


def test_numbers_may_change_between_calls(modules):
    def function(x, count, scale):
        return x * count + torch.arange(abs(count) + 1).sum() * scale, x.shape[0] + count

    fast = compiled(function)
    for count in 2, 3, 4, 5, 6:
        assert_same(fast(randn(3), count, 0.5), function(randn(3), count, 0.5))
    assert len(modules) == 2
    for count, scale in (-3, 0.5), (-4, 0.5), (0, 1.5), (7, 2.5), (7, 3.5):
        assert_same(fast(randn(3), count, scale), function(randn(3), count, scale))


CHANGES = {
    "in place": lambda net: net.weight.mul_(2),
    "replaced": lambda net: setattr(net, "weight", nn.Parameter(net.weight + 1)),
    "new data": lambda net: setattr(net.weight, "data", net.weight - 1),
    "loaded": lambda net: net.load_state_dict(nn.Linear(8, 5).state_dict()),
}


@pytest.mark.sampled
@torch.no_grad()
@pytest.mark.parametrize(
    ("change", "freeze"),
    [pytest.param(each, freeze, id=f"{name}-{freeze}") for name, each in CHANGES.items() for freeze in (False, True)]
    + [pytest.param(lambda net: net.weight.data.add_(1), False, id="through data")],
)
def test_changed_parameters_are_noticed(change, freeze, modules):
    net = nn.Linear(8, 5)
    x = randn(3, 8)
    fast = compiled(net, freeze=freeze)
    for _ in range(3):
        assert_same(fast(x), net(x))
        change(net)
    assert [module.weight_bytes > 0 for module in modules] == [True, False][not freeze :]


@torch.no_grad()
def test_inputs_and_buffers_are_updated():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x):
            x[1].mul_(2)
            self.total += x.sum(0)
            return self.total * 2

    net = Counter()
    x = randn(3, 4)
    y = randn(3, 4)
    twin = copy.deepcopy(net)
    fast = compiled(twin)
    for _ in range(3):
        assert_same((fast(x), x, twin.total), (net(y), y, net.total))


@pytest.mark.parametrize("dynamic", [False, True])
def test_results_have_the_strides_and_share_the_memory_that_they_do_in_eager_mode(dynamic):
    def function(x):
        y = x.permute(2, 0, 1) + 1
        return x[1:, 2], y, y[1].T, *y.split(2)

    x = randn(3, 5, 4)
    results = compiled(function, dynamic)(x)
    expected = function(x)
    assert [y.stride() for y in results] == [y.stride() for y in expected]
    x.add_(1), results[1].mul_(2), expected[1].mul_(2)
    assert_same(results, expected)


def test_branches_on_data_split_the_graph(modules):
    def function(x):
        y = x.exp()
        return y * torch.tensor([1.0, 2.0]) if y.sum() > 4 else y - torch.ones(2)

    fast = compiled(function)
    for x in torch.zeros(2), torch.ones(2):
        assert_same(fast(x), function(x))
    assert len(modules) == 3


def test_gradients():
    net = nn.Sequential(nn.Embedding(11, 32), encoder())
    tokens = randint(0, 11, 2, 7)
    labels = randint(0, 32, 14)

    def loss():
        return functional.cross_entropy(net(tokens).flatten(0, 1), labels)

    gradients = [torch.autograd.grad(each(), list(net.parameters())) for each in (compiled(loss), loss)]
    assert_same(*gradients)


def test_a_gradient_that_is_not_implemented_is_refused():
    y = compiled(nn.Conv2d(2, 2, 3))(randn(1, 2, 5, 5))
    with pytest.raises(Exception, match=r"convolution_backward.*not implemented"):
        y.sum().backward()


def test_an_unknown_option_is_refused():
    with pytest.raises(Exception, match="unknown option 'freze'"):
        compiled(torch.exp, freze=True)(randn(2))


@torch.no_grad()
def test_options_reach_the_compiler(modules):
    net = nn.Linear(8, 5)
    x = randn(3, 8)
    assert_same(compiled(net, target="gfx950", device="emulator")(x), net(x))
    assert modules[0].target == "gfx950"


@pytest.mark.gpu
@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("make", "shape"), [(encoder, (2, 9, 32)), (convolutions, (2, 3, 12, 10))])
def test_tensors_on_a_gpu_choose_it(make, shape, dtype, cuda, modules):
    net = make().to(dtype)
    x = randn(*shape, dtype=dtype)
    expected = net(x).cuda()
    assert_same(compiled(net.cuda())(x.cuda()), expected)
    assert modules[0].device == "cuda:0"


@pytest.mark.parametrize("averages", [False, True], ids=["fused step", "average after a step"])
def test_freezing_ends_with_an_optimisers_step(averages):
    net = nn.Linear(4, 3)
    x = randn(2, 4)
    trained = copy.deepcopy(net) if averages else net
    frozen = torch.compile(net, backend="tilecast", options={"freeze": True})
    with torch.no_grad():
        frozen(x)
    trained(x).sum().backward()
    torch.optim.SGD(trained.parameters(), lr=1, fused=True).step()
    net.weight.data.lerp_(trained.weight.data, 0.5)
    with torch.no_grad():
        assert_same(frozen(x), net(x))


def test_freezing_follows_running_statistics():
    net = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).eval()
    x = randn(5, 2)
    frozen = torch.compile(net, backend="tilecast", options={"freeze": True})
    with torch.no_grad():
        frozen(x)
        net.train()(5 * x + 3)
        assert_same(frozen.eval()(x), net(x))


def test_numbers_of_any_size_vary_without_recompiling(modules):
    function = torch.compile(lambda x, a, b, c: x * (a - b + c % 7), backend="tilecast", dynamic=True)
    for n in range(3):
        assert function(torch.ones(1), 10**18 + 3 * n, 10**18 + n, 7 * 10**15 + 1) == 2 * n + 1
    assert len(modules) == 1
