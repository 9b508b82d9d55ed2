"""Models that keep state in Python, where torch.export does not see it."""

import random
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import assert_same, randn

import tilecast

pytestmark = pytest.mark.filterwarnings("ignore:The tensor attribute")


class Stateful(torch.nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step
        self.count = 0
        self.last = None
        self.recent = deque(maxlen=2)
        self.helper = SimpleNamespace(table=None)
        self.array = np.zeros(1)
        self.rng = np.random.default_rng(0)
        self.bias = torch.nn.Parameter(torch.zeros(3))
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


def delaying(self, x):
    result = x - self.count
    self.count = 0 if self.last is None else self.last
    self.last = x
    return result


def labelling(self, x):
    self.last = x if self.last is None else 0.9 * self.last + 0.1 * x
    return self.last.argmax()


def with_a_late_buffer(self, x):
    if not hasattr(self, "hidden"):
        self.register_buffer("hidden", torch.zeros(3))
    self.hidden += x
    return self.hidden * 1


def replacing_a_parameter(self, x):
    self.bias = torch.nn.Parameter(self.bias + x)
    return self.bias * 1


def centring_on_the_first_call(self, x):
    if not self.count:
        self.bias.copy_(1 - x)
        self.count = 1
    return x + self.bias


def through_a_helper(self, x):
    self.helper.table = x if self.helper.table is None else self.helper.table + x
    return self.helper.table * 1


def counting_in_numpy(self, x):
    self.array += 1
    return x * float(self.array[0])


def drawing_once(self, x):
    if self.last is None:
        self.last = torch.randn(3)
    return x + self.last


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
        (delaying, "`self.last`"),
        (labelling, "`self.last`"),
        (replacing_a_parameter, "`self.bias`"),
        (centring_on_the_first_call, "`self.count`"),
        (through_a_helper, "`self.helper`"),
        (counting_in_numpy, "`self.array`"),
        (drawing_once, "`self.last`"),
        (lambda self, x: x * self.rng.random(), "`self.rng`"),
        (seeding, "seeds torch's generator"),
        (lambda self, x: x * random.random(), "Python's generator"),
        (lambda self, x: x * np.random.rand(), "NumPy's generator"),
    ],
)
def test_state_that_the_next_call_reads_is_refused(step, cause):
    net = Stateful(step)
    torch.manual_seed(3)
    with pytest.raises(tilecast.UnsupportedError, match=cause):
        tilecast.compile(net, (torch.zeros(3),))
    assert (net.count, net.last, len(net.recent), hasattr(net, "hidden")) == (0, None, 0, False)
    assert (net.helper.table, net.array.any(), net.bias.any()) == (None, False, False)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64])
def test_state_of_integers_is_refused(dtype):
    def differencing(self, x):
        last = x if self.last is None else self.last
        self.last = x
        return x - last

    with pytest.raises(tilecast.UnsupportedError, match=r"`self\.last`"):
        tilecast.compile(Stateful(differencing), (torch.ones(3, dtype=dtype),))


def test_a_buffer_that_a_call_creates_must_be_there_first():
    net = Stateful(with_a_late_buffer)
    x = randn(3)
    with pytest.raises(tilecast.InputError, match="creates the buffer 'hidden'"):
        tilecast.compile(net, (x,))
    net(x)
    assert_same(tilecast.compile(net, (x,))(x), net(x))


def logging_beside_a_buffer(self, x):
    self.count += 1
    self.last = x * 2
    self.total += x
    return self.total * 1


def caching(self, x):
    if self.last is None:
        self.last = torch.arange(3.0)
    return x + self.last


def caching_in_a_helper(self, x):
    if self.helper.table is None:
        self.helper.table = torch.arange(3.0)
    return x + self.helper.table


def dropping_layers_only_in_training(self, x):
    return x if random.random() < 0.5 and self.training else x * 2


@pytest.mark.parametrize(
    "step", [logging_beside_a_buffer, caching, caching_in_a_helper, dropping_layers_only_in_training]
)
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
