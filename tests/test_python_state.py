"""Models that keep state in Python, where torch.export does not see it."""

import random
from collections import deque

import numpy as np
import pytest
import torch
from support import assert_same, randn

import tilecast

pytestmark = pytest.mark.filterwarnings("ignore:The tensor attribute")


class Stateful(torch.nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.count, self.last, self.recent = step, 0, None, deque(maxlen=2)
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        return self.step(self, x)


def counting(self, x):
    self.count += 1
    return x * self.count


def recurrent(self, x):
    self.last = x if self.last is None else self.last + x
    return self.last * 2


def recurrent_from_nothing(self, x):
    self.hidden = getattr(self, "hidden", 0) + x
    return self.hidden * 2


def averaging(self, x):
    self.recent.append(x)
    return sum(self.recent) / len(self.recent)


def seeding(self, x):
    torch.manual_seed(3)
    return x + torch.randn(3)


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (counting, "changes `self.count`,"),
        (recurrent, "changes `self.last`,"),
        (recurrent_from_nothing, "changes `self.hidden`,"),
        (averaging, "changes `self.recent`,"),
        (seeding, "seeds torch's generator"),
        (lambda self, x: x * random.random(), "Python's random numbers"),
        (lambda self, x: x * np.random.rand(), "NumPy's random numbers"),
    ],
)
def test_state_that_the_next_call_reads_is_refused(step, cause):
    net = Stateful(step)
    torch.manual_seed(3)
    with pytest.raises(tilecast.UnsupportedError, match=cause):
        tilecast.compile(net, (torch.zeros(3),))
    assert (net.count, net.last, len(net.recent), hasattr(net, "hidden")) == (0, None, 0, False)


def logging_beside_a_buffer(self, x):
    self.count += 1
    self.last = x * 2
    self.total += x
    return self.total * 1


def caching(self, x):
    if self.last is None:
        self.last = torch.arange(3.0)
    return x + self.last


def dropping_layers_only_in_training(self, x):
    return x if random.random() < 0.5 and self.training else x * 2


@pytest.mark.parametrize("step", [logging_beside_a_buffer, caching, dropping_layers_only_in_training])
def test_state_that_changes_no_result_is_accepted(step):
    net = Stateful(step).eval()
    module = tilecast.compile(net, (randn(3),))
    for seed in range(3):
        assert_same(module(randn(3, seed=seed)), net(randn(3, seed=seed)))


def test_a_seed_from_outside_the_model_is_left_alone():
    torch.manual_seed(5)
    state = torch.get_rng_state()
    module = tilecast.compile(Stateful(lambda self, x: x + torch.rand(3)), (torch.zeros(3),))
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch.equal(module(torch.zeros(3)), module(torch.zeros(3)))
