"""Branches, loops, sizes from data, state and several functions, beside eager PyTorch and ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
import torch
from support import as_module, assert_same, categories, check, onnx_model, randint, randn
from torch.export import Dim

import tilecast

RNG = np.random.default_rng(0)
WEIGHTS = randn(24, 24) / 5


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def check_onnx(text, *calls, options=None, **weights):
    model = onnx_model(text, **weights)
    module = tilecast.compile(model, **options or {})
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for call in calls:
        inputs = list(map(np.asarray, call))
        expected = session.run(None, {spec.name: x for spec, x in zip(module.inputs, inputs, strict=True)})
        assert_same(list(map(torch.from_numpy, module.run(inputs))), list(map(torch.from_numpy, expected)))
    return module


GROWING_LOOP = """(float[n] x, int64 most, float limit) => (float[?] grown, float[?] sums) {
    go = Constant<value = bool {1}>()
    grown, sums = Loop(most, go, x) <body = turn (int64 i, bool c, float[?] v) => (bool more, float[?] w, float s) {
        s = ReduceSum<keepdims = 0>(v)
        more = Less(s, limit)
        odd = Mod(i, two)  is_odd = Cast<to = 9>(odd)
        w = If(is_odd) <then_branch = t () => (float[?] a) { a = Concat<axis = 0>(v, x) },
                        else_branch = e () => (float[?] b) { b = Sqrt(v) }>
    }>
}"""


def test_a_loop_whose_shapes_change():
    calls = ((abs(normal(n)), most, np.float32(limit)) for n, most, limit in [(3, 2**62, 600), (70, 5, 1e9), (1, 0, 1)])
    check_onnx(GROWING_LOOP, *calls, two=2)


def test_a_loop_whose_shapes_change_on_a_gpu(two_gpus):
    check_onnx(
        GROWING_LOOP,
        (abs(normal(3)), 4, np.float32(1e9)),
        (abs(normal(50)), 9, np.float32(60)),
        options=two_gpus,
        two=2,
    )


@pytest.mark.sampled
@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_a_recurrent_layer_of_any_length(op, gates):
    layer = f'y, h = {op}<hidden_size = 5, direction = "bidirectional">(x, w, r)'
    text = f"(float[t, b, 3] x) => (float[t, 2, b, 5] y, float[2, b, 5] h) {{ {layer} }}"
    weights = {"w": normal(2, 5 * gates, 3) / 3, "r": normal(2, 5 * gates, 5) / 5}
    check_onnx(text, [normal(1, 1, 3)], [normal(1500, 2, 3)], **weights)


SHAPED_BY_VALUES = """(float[4, 6] x, int64[2] shape, int64[1] start, int64[1] step) => (float[?, ?] y, int64[?] r) {
    a = Reshape(x, shape)  b = Slice(a, start, end, axis, step)  y = Softmax(b)
    first = Squeeze(start)  stride = Squeeze(step)  r = Range(first, ten, stride)
}"""
SHAPE_CONSTANTS = {"end": [2**63 - 1], "axis": [1], "ten": 10}


def test_shapes_from_the_values_of_inputs(tmp_path):
    calls = [(normal(4, 6), *values) for values in [([2, -1], [1], [2]), ([0, 6], [-2], [1]), ([24, 1], [50], [3])]]
    check_onnx(SHAPED_BY_VALUES, *calls, **SHAPE_CONSTANTS).save(tmp_path / "model.tcm")
    module = tilecast.load(tmp_path / "model.tcm")
    assert module(*map(np.asarray, calls[0]))[0].shape == (2, 6)
    with pytest.raises(tilecast.InputError, match=r"Reshape 'a': shape \[4, 6\] cannot be reshaped to \[5, 5\]"):
        module(*map(np.asarray, (normal(4, 6), [5, 5], [0], [1])))


@pytest.mark.parametrize("shape", [[2**40, 2**40], [2**32, 2**32], [2**62, 4], [2**25, 2**21]])
def test_a_size_from_data_that_no_memory_holds(shape):
    module = tilecast.compile(onnx_model("(int64[2] shape) => (float[?, ?] y) { y = ConstantOfShape(shape) }"))
    with pytest.raises(tilecast.DeviceError, match="out of memory"):
        module(np.array(shape))
    assert module(np.array([2, 0])).shape == (2, 0)


def test_a_branch_that_does_not_fit_is_a_fault_only_if_taken():
    branches = "then_branch = t () => (float[2] a) { a = Add(x, w) }, else_branch = e () => (float[2] b) { b = Neg(x) }"
    module = tilecast.compile(
        onnx_model(f"(bool c, float[2] x) => (float[2] y) {{ y = If(c) <{branches}> }}", w=normal(3))
    )
    assert module(np.array(False), np.ones(2, "f")).tolist() == [-1, -1]
    with pytest.raises(tilecast.InputError, match="Add 'a': dimensions of 2 and 3"):
        module(np.array(True), np.ones(2, "f"))


def test_suppression_of_many_boxes():
    text = """(float[2, n, 4] boxes, float[2, 3, n] scores) => (int64[?, 3] y) {
        y = NonMaxSuppression(boxes, scores, most, overlap, least)
    }"""
    calls = [(normal(2, n, 4), normal(2, 3, n)) for n in (1, 500)]
    check_onnx(text, *calls, most=[40], overlap=np.float32([0.3]), least=np.float32([0.1]))


def branching(x):
    return torch.cond(x.sum() > 0, lambda v: (v @ WEIGHTS).relu(), lambda v: v.cos() + x, (x,))


def looping(x):
    def turn(n, a, b):
        return n + 1, b.clone(), branching(a).tanh()

    return torch.while_loop(lambda n, a, b: (n < 5) & (a.abs().max() > 0.1), turn, (torch.tensor(0), x, -x))


def choosing(x):
    mask = x > 0.5
    y = x.clone()
    y[mask] = x[mask].flip(0)
    return x.nonzero(), x[mask[:, 0]] @ WEIGHTS, y, x.masked_select(mask).sum(), *torch.where(mask)


def counting(x):
    ids = (x.abs() * 3).long().flatten()
    distinct = (*ids.unique(return_inverse=True, return_counts=True), *ids.unique_consecutive(return_counts=True))
    return *distinct, x.repeat_interleave(ids[: x.shape[1]], 1), x.new_ones(ids.max().item()), x.histc(5, -1, 2)


@pytest.mark.parametrize("function", [branching, looping, choosing, counting])
@pytest.mark.sampled
def test_pytorch(function):
    module = tilecast.compile(as_module(function), (randn(3, 24),), dynamic_shapes=(({0: Dim.DYNAMIC},),))
    for x in randn(1, 24), -randn(1, 24), randn(40, 24).relu(), torch.zeros(2, 24):
        with torch.compiler.set_stance("force_eager"):
            assert_same(module(x), function(x))


@pytest.mark.parametrize("function", [looping, choosing])
@pytest.mark.sampled
def test_pytorch_on_a_gpu(function, two_gpus):
    check(function, randn(3, 24), **two_gpus)


def test_complex_numbers_and_transforms():
    def function(x, z):
        spectrum = torch.stft(x, 50, 16, window=torch.hann_window(50), return_complex=True)
        return (
            torch.view_as_real(spectrum),
            torch.fft.irfft2(z.conj() * z.exp(), norm="ortho"),
            (z @ z.mT).abs(),
            z.angle(),
        )

    check(function, randn(2, 300), torch.complex(randn(3, 6, 5), randn(3, 6, 5, seed=1)))


def test_experts_share_one_packed_kernel():
    weights = randn(4, 32, 48)
    function = lambda x, ends: torch.cat([x[a:b] @ w for a, b, w in zip([0, *ends], ends, weights, strict=False)])  # noqa: E731
    x = randn(9, 32).bfloat16()
    ends = torch.tensor([2, 2, 7, 9], dtype=torch.int32)
    weights = weights.bfloat16()
    module = tilecast.compile(as_module(lambda x, ends: torch._grouped_mm(x, weights, ends)), (x, ends))
    assert_same(module(x, ends), function(x, ends.tolist()))
    (product,) = (d for d in module.dispatches if "matmul" in d.name)
    assert any("packed at compile time" in reason for reason in product.reasons)


def test_random_numbers_are_new_at_each_call():
    module = tilecast.compile(as_module(lambda x: (torch.rand_like(x), torch.randn_like(x))), (torch.zeros(10**5),))
    u, n = module(torch.zeros(10**5))
    again, _ = module(torch.zeros(10**5))
    assert u.min() >= 0 and u.max() < 1
    moments = [u.mean(), u.var() * 12, n.mean(), n.var(), (n**4).mean(), torch.corrcoef(torch.stack([u, again]))[0, 1]]
    np.testing.assert_allclose(moments, [0.5, 1, 0, 1, 3, 0], rtol=0.03, atol=0.02)
    module.reset_state()
    assert torch.equal(module(torch.zeros(10**5))[0], u)


class Memory(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.project = torch.nn.Linear(24, 200)
        self.register_buffer("rows", torch.zeros(50, 200))
        self.register_buffer("calls", torch.tensor([10]))

    def forward(self, x, positions=None):
        self.calls += 1
        if positions is None:
            return self.project(x) @ self.rows.T
        self.rows.index_copy_(0, positions, self.project(x))
        return self.rows.sum(0) * self.calls


def check_state(folder, device=None, **options):
    net = Memory().eval()
    x = randn(2, 24)
    positions = torch.tensor([3, 1])
    with torch.no_grad():
        programs = {"write": torch.export.export(net, (x, positions)), "read": torch.export.export(net, (x,))}
        tilecast.compile(programs, device=device, **options).save(folder / "model.tcm")
        module = tilecast.load(folder / "model.tcm", device=device)
        for seed in range(3):
            x = randn(2, 24, seed=seed)
            positions = randint(0, 25, 2, seed=seed) + torch.tensor([0, 25])
            assert_same(module(x, positions), net(x, positions))
            assert_same(module.function("read")(x), net(x))
    assert_same(torch.from_numpy(module.state()["rows"]), net.rows)
    module.reset_state()
    assert (module.state()["calls"].tolist(), module.state()["rows"].any()) == ([10], False)
    return module


def test_functions_share_state_and_weights(tmp_path):
    module = check_state(tmp_path)
    assert list(module.functions) == ["write", "read"]
    assert module.weight_bytes < 1.5 * 24 * 200 * 4
    (update,) = (d for d, kind in zip(module.dispatches, categories(module), strict=True) if kind == "scatter")
    assert update.name.startswith("write_dispatch") and "in place" in update.reasons[-1]
    assert module.workspace_bytes < 50 * 200 * 4
    with pytest.raises(tilecast.InputError, match="no function 'main'; it has 'write', 'read'"):
        module.function("main")


def test_state_on_a_gpu(tmp_path, two_gpus):
    check_state(tmp_path, **two_gpus)


def test_an_update_in_place_waits_for_readers_of_the_old_values():
    def function(x, ids):
        old = x.exp()
        new = old.index_put((ids,), torch.zeros(1))
        newer = new.index_put((ids + 1,), new[:2] + 5)
        return newer * 2, old.sum(0), newer.index_put((ids,), torch.ones(1)).cumsum(0)

    check(function, randn(6, 4), torch.tensor([1, 3]))


def test_a_product_of_slices_that_data_chooses_is_left_alone_by_the_weights_layout():
    class Gram(torch.nn.Module):
        def forward(self, x, start):
            first = start.item()
            torch._check(first >= 0)
            torch._check(first <= x.shape[0] - 4)
            rows = x.narrow(0, first, 4)
            return rows @ rows.T

    inputs = torch.arange(90.0).reshape(9, 10) / 50, torch.tensor(3)
    dynamic = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    module = tilecast.compile(Gram(), inputs, dynamic_shapes=(dynamic, None), precision="int8-weights")
    torch.testing.assert_close(module(*inputs), Gram()(*inputs))
