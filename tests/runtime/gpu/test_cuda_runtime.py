"""Running on a real NVIDIA GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import as_module, randn
from support.gpu import assert_exact, exact_product, linear, small_integers

import tilecast

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cuda")]


@pytest.fixture
def product():
    layer = linear(64, 72)
    module = tilecast.compile(
        layer, (small_integers(9, 64),), dynamic_shapes=[{0: torch.export.Dim("rows")}], target="cuda"
    )
    return module, lambda x: exact_product(x, layer.weight.T.to(x.device))


def test_tensors_stay_on_the_device_and_results_belong_to_the_caller(product):
    module, expected = product
    inputs = [small_integers(rows, 64, seed=seed).cuda() for seed in range(4) for rows in (5, 300)]
    for x, y in [(x, module(x)) for x in inputs]:
        assert_exact(y, expected(x))


def test_any_strides_and_offsets(product):
    module, expected = product
    whole = small_integers(64 * 70 + 1).cuda()
    for x in (whole[1:].view(70, 64), whole[:-1].view(64, 70).T, whole[:64].expand(3, 64), whole[:0].view(0, 64)):
        assert_exact(module(x), expected(x))


def test_calls_are_in_order_with_the_callers_stream(product):
    module, expected = product
    x = small_integers(40, 64).cuda()
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for factor in (1, 2, -1):
            late = torch.zeros_like(x)
            torch.cuda._sleep(10**7)
            late += factor * x
            assert_exact(module(late), expected(factor * x))


def test_threads_on_streams_of_their_own(product):
    module, expected = product

    def work(seed):
        with torch.cuda.stream(torch.cuda.Stream()):
            for turn in range(20):
                x = small_integers(100, 64, seed=seed + turn).cuda()
                assert_exact(module(x), expected(x))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_a_call_can_be_part_of_the_callers_graph(product):
    module, expected = product
    x = small_integers(40, 64).cuda()
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        module(x)
    with torch.cuda.graph(graph, stream=stream):
        y = module(x)
    x.neg_()
    graph.replay()
    assert_exact(y, expected(x))


def test_inputs_are_updated_in_place():
    module = tilecast.compile(as_module(lambda x: x.mul_(2).sum()), (randn(50),), target="cuda")
    x = randn(50).cuda()
    module(x)
    assert_exact(x.cpu(), 2 * randn(50))


def test_running_out_of_memory_is_an_error_and_the_device_stays_usable():
    def steps(x):
        squares = (x[:, None] + x).double().expand(64, -1, -1) * torch.arange(64)[:, None, None]
        return squares.cumsum(1).sum()

    huge = tilecast.compile(as_module(steps), (randn(30_000),), target="cuda")
    with pytest.raises(tilecast.DeviceError, match="out of memory"):
        huge(randn(30_000))
    assert tilecast.compile(as_module(torch.neg), (randn(4),), target="cuda")(torch.ones(4)).tolist() == [-1] * 4


def test_tensors_of_more_than_2_to_the_31_elements():
    x = torch.empty(2**31 + 2**20, dtype=torch.int8, device="meta")
    module = tilecast.compile(as_module(torch.neg), (x,), target="cuda")
    x = torch.ones_like(x, device="cuda")
    x[-3] = 7
    assert module(x)[-4:].tolist() == [-1, -7, -1, -1]


def test_a_device_that_is_not_there_or_not_the_right_chip():
    for options, message in (
        ({"target": "sm_80", "device": "cuda:99"}, "no device cuda:99"),
        ({"target": "gfx950"}, "no AMD GPU"),
    ):
        with pytest.raises(tilecast.DeviceError, match=message):
            tilecast.compile(as_module(torch.neg), (randn(4),), **options)(randn(4))


def test_profile(product):
    module, _ = product
    (span,) = module.profile([small_integers(500, 64)], runs=3).spans
    assert span.seconds > 0
    assert span.flops == 2 * 500 * 64 * 72
