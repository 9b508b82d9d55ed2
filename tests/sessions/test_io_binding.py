"""`OrtValue` and `IOBinding`, beside ONNX Runtime on the CPU, and with an emulated GPU as the provider."""

import numpy as np
import onnxruntime
import pytest
import torch
from support import onnx_model, randn

import tilecast.onnxruntime as ours
from tilecast.errors import DeviceError
from tilecast.runtime import gpu
from tilecast.runtime.gpu.emulated import EmulatedDevice

X = randn(4, 4).numpy()
PRODUCTS = onnx_model(
    "(float[n, n] x) => (float[n, n] y, float[n, n] z, int64[2, ?] at) {"
    "y = MatMul(x, x)\nz = Transpose(x)\npositive = Relu(x)\nat = NonZero(positive) }"
).SerializeToString()
CACHE = onnx_model(
    """(float[1, 2, n, 8] past, float[1, 2, 1, 8] new, int64[1] at) => (float[1, 2, n, 8] present, float[1, 2, 1, 8] y)
    <int64[1] axes = {2}> { present = TensorScatter(past, new, at)\ny = ReduceSum(present, axes) }""",
    opset=24,
).SerializeToString()


@pytest.fixture(params=["cpu", "sm_90a", "gfx950"])
def machine(request, monkeypatch):
    """The provider, and its type of device."""
    if request.param == "cpu":
        return "CPUExecutionProvider", "cpu"
    device = EmulatedDevice(request.param)
    driver = "cuda" if request.param.startswith("sm") else "hip"

    def real_device(*wanted):
        if wanted != (driver, 0):
            raise DeviceError("there is no such GPU")
        return device

    monkeypatch.setattr(gpu, "_real_device", real_device)
    assert ours.get_device() == "GPU"
    return {"cuda": "CUDAExecutionProvider", "hip": "ROCMExecutionProvider"}[driver], "cuda"


def test_values_as_in_onnx_runtime():
    def program(ort):
        array = X.copy()
        value = ort.OrtValue.ortvalue_from_numpy(array)
        value.update_inplace(2 * X)
        empty = ort.OrtValue.ortvalue_from_shape_and_type([2, 3], 16)
        (y,) = ort.InferenceSession(PRODUCTS).run_with_ort_values(["z"], {"x": value})
        facts = [(v.shape(), v.data_type(), v.element_type(), v.tensor_size_in_bytes()) for v in (value, empty, y)]
        shared = value.data_ptr() == array.ctypes.data == torch.from_dlpack(value).data_ptr()
        return facts, shared, array.tolist(), y.numpy().tolist(), y.device_name(), y.is_tensor(), y.has_value()

    assert program(ours) == program(onnxruntime)


@pytest.mark.parametrize("ort", [ours, onnxruntime])
def test_memory_by_its_address(ort):
    session = ort.InferenceSession(PRODUCTS)
    x = torch.from_numpy(X.copy())
    y = torch.zeros(4, 4)
    binding = session.io_binding()
    binding.bind_output("z")
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.data_ptr())
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.data_ptr())
    for _ in range(2):
        x += 1
        session.run_with_iobinding(binding)
        torch.testing.assert_close(y, x @ x)
        np.testing.assert_array_equal(binding.copy_outputs_to_cpu()[0], x.T)
        assert binding.get_outputs()[1].data_ptr() == y.data_ptr()
    binding.bind_output("y", "cpu", 0, np.float32, [2, 8], y.data_ptr())
    with pytest.raises(RuntimeError, match="Error in execution"):
        session.run_with_iobinding(binding)
    binding.clear_binding_outputs()
    with pytest.raises(RuntimeError, match="Error in execution"):
        session.run_with_iobinding(binding)


def test_results_stay_on_the_device_and_may_replace_their_input(machine):
    provider, kind = machine
    session = ours.InferenceSession(PRODUCTS, providers=[provider])
    assert session.get_providers()[0] == provider
    value = ours.OrtValue.ortvalue_from_numpy(X.copy(), kind)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", value)
    binding.bind_ortvalue_output("y", value)
    binding.bind_output("z", kind)
    binding.bind_output("at", kind)
    for x in X, X @ X:
        session.run_with_iobinding(binding)
        y, z, at = binding.get_outputs()
        assert y is value
        assert z.device_name() == at.device_name() == kind
        np.testing.assert_allclose(y.numpy(), x @ x, rtol=1e-4, atol=1e-4)
        np.testing.assert_allclose(z.numpy(), x.T, rtol=1e-4, atol=1e-4)
        np.testing.assert_array_equal(at.numpy(), np.nonzero(x > 0))
    np.testing.assert_array_equal(session.run(["z"], {"x": value})[0], value.numpy().T)


def test_grouped_query_attention_shares_its_buffers(machine):
    provider, kind = machine
    model = onnx_model(
        """(float[b, s, 32] q, float[b, s, 16] k, float[b, 2, p, d] keys, float[b, 2, p, d] values, int32[b] last,
            int64[b, t] mask) => (float[b, s, 32] y, float[b, 2, ?, d] new_keys, float[b, 2, ?, d] new_values) {
            length = Shape <start = 1> (mask)
            total = Cast <to = 6> (length)
            v = Neg(k)
            y, new_keys, new_values = com.microsoft.GroupQueryAttention <num_heads = 4, kv_num_heads = 2>
                (q, k, v, keys, values, last, total)
        }"""
    )
    model.opset_import.add(domain="com.microsoft", version=1)

    def decode(ort, provider, kind):
        session = ort.InferenceSession(model.SerializeToString(), providers=[provider])
        binding = session.io_binding()
        binding.bind_output("y")
        for name in "keys", "values":
            cache = ort.OrtValue.ortvalue_from_numpy(np.zeros((1, 2, 9, 8), np.float32), kind)
            binding.bind_ortvalue_input(name, cache)
            binding.bind_ortvalue_output(f"new_{name}", cache)
        for count, total in (3, 3), (1, 4), (1, 5):
            feed = {name: randn(1, count, width, seed=total).numpy() for name, width in (("q", 32), ("k", 16))}
            for name, array in (feed | {"last": np.int32([total - 1]), "mask": np.ones((1, total), int)}).items():
                binding.bind_cpu_input(name, array)
            binding.bind_output("y")
            session.run_with_iobinding(binding)
        return session, binding.copy_outputs_to_cpu()

    session, results = decode(ours, provider, kind)
    assert sorted(session._variants.usual.archive.manifest.in_place) == [(2, 1), (3, 2)]
    for pair in zip(results, decode(onnxruntime, "CPUExecutionProvider", "cpu")[1], strict=True):
        np.testing.assert_allclose(*pair, atol=1e-5)


def test_a_bound_cache_is_updated_where_it_lies(machine):
    provider, kind = machine
    session = ours.InferenceSession(CACHE, providers=[provider])
    assert session._variants.usual.archive.manifest.in_place == [(0, 0)]
    expected = randn(1, 2, 5, 8).numpy()
    cache = ours.OrtValue.ortvalue_from_numpy(expected.copy(), kind)
    binding = session.io_binding()
    binding.bind_ortvalue_input("past", cache)
    binding.bind_ortvalue_output("present", cache)
    binding.bind_output("y")
    for position in 0, 3:
        feed = {"new": randn(1, 2, 1, 8, seed=position).numpy(), "at": np.array([position])}
        apart = session.run(None, feed | {"past": expected})
        expected[:, :, position] = feed["new"][:, :, 0]
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        session.run_with_iobinding(binding)
        for present, y in apart, binding.copy_outputs_to_cpu():
            np.testing.assert_array_equal(present, expected)
            np.testing.assert_allclose(y, expected.sum(2, keepdims=True), atol=1e-5)
