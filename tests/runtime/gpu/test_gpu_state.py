"""The state of a GPU's module, under refused calls and racing threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import assert_same, randn

import tilecast
from tilecast.runtime.gpu import module as gpu_module

TABLE = randn(8, 4)


class Stateful(torch.nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step
        self.register_buffer("rows", randn(8, 4, seed=1))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))

    def forward(self, indices):
        return self.step(self, indices)


def counted(net, indices):
    net.count += 1
    return net.rows.index_add_(0, indices + net.count, TABLE[:2]).sum()


STEPS = {
    "rows": lambda net, i: net.rows.index_add_(0, i, TABLE[:2]).sum(),
    "elements": lambda net, i: net.rows.scatter_(0, i[:, None], 5.0).sum(),
    "two scatters": lambda net, i: net.rows.index_fill_(0, i % 2, 1).index_copy_(0, i, TABLE[:2]).sum(),
    "a lookup into good rows": lambda net, i: net.rows.index_copy_(0, i % 8, TABLE[i]).sum(),
    "a map": lambda net, i: net.rows.add_(TABLE[i].sum(0)).sum(),
    "a product": lambda net, i: net.rows.copy_(net.rows @ TABLE[i.repeat(2)]).sum(),
    "a scatter and then a map": lambda net, i: net.rows.index_add_(0, i, TABLE[:2]).mul_(2).sum(),
    "a counter that the indices depend on": counted,
    "a scatter that a later index depends on": lambda net, i: TABLE[net.rows.index_add_(0, i, TABLE[:2]).argmax(0)],
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", STEPS)
def test_a_refused_call_leaves_the_state_as_it_was(name, two_gpus):
    net = Stateful(STEPS[name])
    good = torch.tensor([2, 5])
    module = tilecast.compile(net, (good,), **two_gpus)
    net = Stateful(STEPS[name])
    for _ in range(2):
        with pytest.raises(tilecast.InputError, match="out of range"):
            module(torch.tensor([3, 99]))
        assert_same(module(good), net(good))
        assert_same(torch.as_tensor(module.state()["rows"]), net.rows)


def test_a_guarded_scatter_stays_in_place():
    module = tilecast.compile(Stateful(STEPS["rows"]), (torch.tensor([2, 5]),), target="sm_80")
    (scatter,) = (dispatch for dispatch in module.dispatches if "_scatter_" in dispatch.name)
    assert "contiguous runs" in scatter.reasons[0]
    assert "in place" in scatter.reasons[-1]


def test_threads_that_make_the_first_calls_share_one_state(monkeypatch):
    module = tilecast.compile(Stateful(counted), (torch.tensor([0, 1]),), target="sm_80", device="emulator")
    all_are_opening = threading.Barrier(4, timeout=60)
    open_device = gpu_module.open_device

    def open_together(*arguments):
        all_are_opening.wait()
        return open_device(*arguments)

    monkeypatch.setattr(gpu_module, "open_device", open_together)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(module, [torch.tensor([0, 1])] * 4))
    assert module.state()["count"] == 4
