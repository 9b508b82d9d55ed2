"""Random numbers: who gets which, and whether they follow their distributions. SciPy gives those."""

import copy
import ctypes
import os

import numpy as np
import pytest
import torch
from scipy import stats
from support import as_module, onnx_model, randn
from torch.nn import functional

import tilecast

COUNT = 20_000
NOISE = "(float[4] x) => (float[4] y) {{ y = RandomUniformLike{}(x) }}"
X = np.zeros(4, "f")


def test_each_module_has_numbers_of_its_own(tmp_path):
    module = tilecast.compile(onnx_model(NOISE.format("")))
    module.save(tmp_path / "model.tcm")
    first = module(X)
    others = tilecast.load(tmp_path / "model.tcm"), tilecast.load(tmp_path / "model.tcm"), copy.deepcopy(module), module
    assert len({first.tobytes(), *(each(X).tobytes() for each in others)}) == 5
    module.reset_state()
    np.testing.assert_array_equal(module(X), first)


def test_a_forked_child_has_numbers_of_its_own():
    module = tilecast.compile(onnx_model(NOISE.format("")), threads=1)
    module(X)
    reading, writing = os.pipe()
    if not (child := os.fork()):
        os._exit(not os.write(writing, module(X).tobytes()))
    assert os.waitpid(child, 0)[1] == 0
    assert os.read(reading, 16) != module(X).tobytes()


def test_a_seed_gives_the_same_numbers_everywhere(tmp_path):
    model = onnx_model(NOISE.format(""))
    modules = tilecast.compile(model), tilecast.compile(model, target="gfx942", device="emulator")
    for module in modules:
        module.seed(7)
    want = copy.deepcopy(modules[0])(X)
    np.testing.assert_array_equal([module(X) for module in modules], [want, want])

    tilecast.save_library(modules[0], tmp_path / "model.so")
    library = ctypes.CDLL(tmp_path / "model.so")
    library.model_create.restype = ctypes.c_void_p
    instances = [ctypes.c_void_p(library.model_create(1)) for _ in range(3)]
    results = np.zeros((3, 4), "f")
    library.model_seed(instances[0], ctypes.c_uint64(7))
    for instance, y in zip(instances, results, strict=True):
        assert library.model_run(instance, X.ctypes, y.ctypes) == 0
        library.model_destroy(instance)
    np.testing.assert_array_equal(results[0], want)
    assert not np.array_equal(results[1], results[2])


def test_an_op_keeps_to_its_own_seed():
    first, second = (tilecast.compile(onnx_model(NOISE.format("<seed = 3.0>"))) for _ in range(2))
    second.seed(1)
    np.testing.assert_array_equal(first(X), second(X))


def test_torch_compile_follows_torchs_generator():
    torch.compiler.reset()
    noisy, other = (torch.compile(f, backend="tilecast") for f in (lambda: torch.rand(4), lambda: torch.rand(4)))
    plain = torch.compile(lambda x: functional.scaled_dot_product_attention(x, x, x), backend="tilecast")
    torch.manual_seed(5)
    first = [noisy(), other(), noisy()]
    assert len({tuple(y.tolist()) for y in first}) == 3
    torch.manual_seed(5)
    plain(randn(1, 2, 4, 8))  # It draws nothing, so it leaves the generator alone.
    assert all(map(torch.equal, [noisy(), other(), noisy()], first))


def test_the_gradient_of_dropout_has_its_mask():
    torch.compiler.reset()
    x = torch.ones(1000, requires_grad=True)
    y = torch.compile(lambda x: functional.dropout(x, 0.2), backend="tilecast")(x)
    y.sum().backward()
    assert y.unique().tolist() == [0, 1.25]
    assert torch.equal(x.grad, y.detach())


def attention_dropout(x):
    ones = (x + 1).reshape(-1, 1, 4, 1)
    return functional.scaled_dot_product_attention(ones, ones, ones, dropout_p=0.5) * 2


DRAWS = {
    "rand": (lambda x: torch.rand_like(x), stats.uniform()),
    "uniform": (lambda x: x.clone().uniform_(-2, 5), stats.uniform(-2, 7)),
    "normal in place": (lambda x: x.double().normal_(1, 3), stats.norm(1, 3)),
    "normal of tensors": (lambda x: torch.normal(x - 2, x + 0.5), stats.norm(-2, 0.5)),
    "normal of a size": (lambda x: torch.normal(4.0, 2.0, x.shape), stats.norm(4, 2)),
    "complex normal": (lambda x: torch.randn(COUNT, dtype=torch.cfloat).imag, stats.norm(0, 0.5**0.5)),
    "exponential": (lambda x: x.clone().exponential_(2.5), stats.expon(0, 0.4)),
    "cauchy": (lambda x: x.clone().cauchy_(1, 2), stats.cauchy(1, 2)),
    "log normal": (lambda x: x.clone().log_normal_(0.5, 0.25), stats.lognorm(0.25, 0, np.exp(0.5))),
    "small gamma": (lambda x: torch._standard_gamma(x + 0.3), stats.gamma(0.3)),
    "gamma": (lambda x: torch._standard_gamma(x + 4), stats.gamma(4)),
    "dirichlet": (lambda x: torch._sample_dirichlet(x[:, None] + torch.tensor([2.0, 5]))[:, 0], stats.beta(2, 5)),
    "geometric": (lambda x: x.clone().geometric_(0.3), stats.geom(0.3)),
    "bernoulli": (lambda x: torch.bernoulli(x + 0.2), stats.bernoulli(0.2)),
    "bernoulli in place": (lambda x: x.clone().bernoulli_(), stats.bernoulli(0.5)),
    "randint": (lambda x: torch.randint(-3, 9, x.shape), stats.randint(-3, 9)),
    "randint_like": (lambda x: torch.randint_like(x, 5), stats.randint(0, 5)),
    "low bits": (lambda x: torch.randint(2**62, x.shape) % 16, stats.randint(0, 16)),
    "random": (lambda x: x.to(torch.int8).random_(), stats.randint(0, 128)),
    "random below": (lambda x: x.clone().random_(6), stats.randint(0, 6)),
    "few events": (lambda x: torch.poisson(x + 3), stats.poisson(3)),
    "many events": (lambda x: torch.poisson(x + 45), stats.poisson(45)),
    "few hits": (lambda x: torch.binomial(x + 12, x + 0.8), stats.binom(12, 0.8)),
    "many hits": (lambda x: torch.binomial(x + 200, x + 0.3), stats.binom(200, 0.3)),
    "multinomial": (lambda x: torch.multinomial(x[:, None] + torch.tensor([1.0, 3, 3, 1]), 1), stats.binom(3, 0.5)),
    "replacing": (lambda x: torch.multinomial(torch.tensor([1.0, 2, 1, 0]), COUNT, True), stats.binom(2, 0.5)),
    "first of several": (
        lambda x: torch.multinomial(x[:, None] + torch.tensor([1.0, 2, 1]), 2)[:, 0],
        stats.binom(2, 0.5),
    ),
    "dropout": (lambda x: functional.dropout(x + 0.25, 0.75), stats.bernoulli(0.25)),
    "channels": (lambda x: functional.dropout1d(x[:, None].repeat(1, 2) + 0.25, 0.5).sum(1), stats.bernoulli(0.5)),
    "attention": (attention_dropout, stats.binom(4, 0.5)),
}


@pytest.mark.parametrize("name", DRAWS)
@pytest.mark.sampled
def test_a_draw_follows_its_distribution(name):
    function, law = DRAWS[name]
    module = tilecast.compile(as_module(function), (x := torch.zeros(COUNT),))
    module.seed(0)
    drawn = module(x)
    like = function(x)
    assert (drawn.dtype, drawn.shape) == (like.dtype, like.shape)
    values, counts = np.unique(drawn, return_counts=True)
    # Kolmogorov's distance, which passes 2 / sqrt(n) once in 1,500 samples.
    assert np.abs(counts.cumsum() / COUNT - law.cdf(values)).max() < 2 / COUNT**0.5


def test_permutations_are_equally_likely():
    module = tilecast.compile(as_module(lambda x: x[torch.randperm(3)]), (x := torch.arange(3),))
    module.seed(0)
    orders, counts = np.unique([module(x).tolist() for _ in range(1200)], axis=0, return_counts=True)
    assert (np.sort(orders) == [0, 1, 2]).all()
    assert len(counts) == 6 and stats.chisquare(counts).pvalue > 1e-3


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (torch.bernoulli, "between 0 and 1"),
        (lambda p: torch.multinomial(p, 1), "negative"),
        (torch.poisson, "negative"),
    ],
)
def test_impossible_parameters_are_refused(function, reason):
    with pytest.raises(tilecast.InputError, match=reason):
        tilecast.compile(as_module(function), (torch.ones(2),))(torch.tensor([0.5, -1]))
