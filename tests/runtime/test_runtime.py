"""Calling modules, storing them, and the cache behind compiling them."""

import collections
import os
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch
from support import as_module, assert_same, onnx_model, randn
from support.paths import TESTS
from torch import nn

import tilecast
from tilecast.codegen.llvm import workers

WEIGHTS = randn(96, 80).numpy()


def layer(weights=WEIGHTS):
    return onnx_model("(float[n, 96] x) => (float[n, 80] y) { p = MatMul(x, w) y = Softmax(p) }", w=weights)


def expected(x, weights=WEIGHTS):
    return torch.softmax(torch.from_numpy(np.array(x, "f") @ weights), -1).numpy()


def assert_right(y, x, weights=WEIGHTS):
    np.testing.assert_allclose(y, expected(x, weights), rtol=1e-3, atol=1e-6)


@pytest.fixture(scope="module")
def module():
    return tilecast.compile(layer(), threads=2)


def python(code, *args, **environment):
    return subprocess.run(
        [sys.executable, "-c", code, *args], env=os.environ | environment, capture_output=True, text=True, check=True
    ).stdout


def test_inputs_of_any_strides_and_kind(module):
    class OnlyDLPack:
        def __init__(self, array):
            self.__dlpack__ = array.__dlpack__
            self.__dlpack_device__ = array.__dlpack_device__

    big = randn(14, 192).numpy()
    x = big[::-2, ::2]
    unaligned = np.ndarray(x.shape, "f", bytearray(b"\0" + x.tobytes()), 1)
    for form in (
        x,
        np.asfortranarray(x),
        x.astype(">f4"),
        unaligned,
        np.frombuffer(x.tobytes(), "f").reshape(x.shape),
        OnlyDLPack(x.copy()),
    ):
        assert_right(module(form), x)
    assert_right(module(x=np.broadcast_to(x[0], (3, 96))), x[[0, 0, 0]])
    y = module(torch.from_numpy(big).requires_grad_()[:, 96:])
    assert isinstance(y, torch.Tensor)
    assert_right(y.numpy(), big[:, 96:])


def test_bf16_in_numpy_and_torch():
    module = tilecast.compile(as_module(lambda x: x * 2), (randn(4).bfloat16(),))
    assert module(np.ones(4, ml_dtypes.bfloat16)).tolist() == [2] * 4
    assert module(torch.ones(4, dtype=torch.bfloat16)).dtype is torch.bfloat16


def test_results_belong_to_the_caller():
    weights = randn(4)
    x = randn(4, seed=1)
    module = tilecast.compile(as_module(lambda x: (x, weights, x + weights)), (x,))
    kept = [y.clone() for y in module(x)]
    for y in module(x):
        y.zero_()
    weights.zero_()
    assert_same(list(module(x)), kept)


Pair = collections.namedtuple("Pair", ["low", "high"])


class Structured(nn.Module):
    def forward(self, batch, scale, *, shift):
        total = batch["a"] + batch["b"][0] * scale + shift
        return {"total": total, "range": [total.min(), total.max()], "nothing": None}


def test_torch_structures_survive_pt2_and_tcm(tmp_path):
    args = ({"a": randn(3), "b": [randn(3, seed=1)]}, 2)
    kwargs = {"shift": randn(3, seed=2)}
    torch.export.save(torch.export.export(Structured(), args, kwargs), tmp_path / "model.pt2")
    tilecast.compile(tmp_path / "model.pt2").save(tmp_path / "model.tcm")
    for module in (tilecast.compile(Structured(), args, kwargs), tilecast.load(tmp_path / "model.tcm")):
        assert_same(module(*args, **kwargs), Structured()(*args, **kwargs))
        assert_same(module(scale=2, batch=args[0], **kwargs), Structured()(*args, **kwargs))
        with pytest.raises(tilecast.InputError, match="'scale' was fixed to 2"):
            module(args[0], 3, **kwargs)


def test_a_named_tuple_stays_one():
    assert isinstance(tilecast.compile(as_module(lambda x: Pair(x.min(), x.max())), (randn(3),))(randn(3)), Pair)


def test_inputs_that_the_model_updates_are_updated():
    def step(cache, x):
        cache[1:3] += x
        return cache.sum()

    module = tilecast.compile(as_module(step), (torch.zeros(4), torch.ones(2)))
    cache = torch.zeros(8)
    assert [float(module(cache[::2], torch.ones(2))) for _ in range(2)] == [2, 4]
    assert cache.tolist() == [0, 0, 2, 0, 2, 0, 0, 0]


def test_calls_from_many_threads_overlap(module):
    def work(rows):
        x = randn(rows, 96).numpy()
        first = module(x)
        assert_right(first, x)
        return all(np.array_equal(module(x), first) for _ in range(100))

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(work, range(100, 700, 50)))


def test_use_after_fork(module):
    x = randn(500, 96).numpy()
    y = module(x)
    if (child := os.fork()) == 0:
        signal.alarm(60)
        os._exit(
            int(not (np.array_equal(module(x), y) and tilecast.compile(layer(WEIGHTS[:, :7]))(x).shape == (500, 7)))
        )
    assert os.waitpid(child, 0)[1] == 0


def test_workers_sleep_when_idle_and_wake_again(module):
    x = randn(500, 96).numpy()
    for _ in range(20):
        time.sleep(0.005)
        assert_right(module(x), x)


def test_a_loaded_module_needs_no_compiler(module, tmp_path):
    module.save(tmp_path / "model.tcm")
    code = """if True:
        import sys, numpy, tilecast
        y = tilecast.load(sys.argv[1], threads=2)(numpy.zeros((300, 96), "f"))
        print(y.shape, numpy.allclose(y, 1 / 80), {"llvmlite", "onnx", "torch", "tilecast.ir"} & sys.modules.keys())"""
    assert python(code, tmp_path / "model.tcm") == "(300, 80) True set()\n"


def test_importing_the_package_is_light():
    assert python("import sys, tilecast; print({'numpy', 'llvmlite'} & sys.modules.keys())") == "set()\n"


def test_a_module_for_another_cpu_is_refused_before_it_runs(tmp_path):
    tilecast.compile(layer(), target="x86-64-v4").save(tmp_path / "model.tcm")
    code = """if True:
        import sys, numpy, tilecast
        from numpy._core._multiarray_umath import __cpu_features__
        __cpu_features__["AVX512F"] = False
        try:
            tilecast.load(sys.argv[1])(numpy.zeros((1, 96), "f"))
        except tilecast.DeviceError as error:
            print(error)"""
    assert "compiled for x86-64-v4, and this CPU lacks" in python(code, tmp_path / "model.tcm")


def test_a_module_of_format_version_1_still_runs():
    """The fixture is softmax(table[ids] @ weights), with a dynamic number of ids. It must never be regenerated."""
    module = tilecast.load(TESTS / "version_1.tcm")
    table = np.arange(40, dtype="f").reshape(5, 8) / 40
    ids = np.arange(3000) % 5
    np.testing.assert_allclose(module(ids), expected(table[ids], table.T), rtol=1e-5)
    with pytest.raises(tilecast.InputError, match="index 5 is out of range"):
        module(ids + 1)


def test_a_module_of_format_version_3_still_runs():
    """`add` sums its vector into the state; `main` doubles that until it passes 100. Never regenerate the fixture."""
    module = tilecast.load(TESTS / "version_3.tcm")
    np.testing.assert_array_equal(module.function("add")(np.float32([0, 1, 2])), [1, 2, 3])
    doubled, large = module(np.float32(100))
    np.testing.assert_array_equal(doubled, [32, 64, 96])
    np.testing.assert_array_equal(large, [64, 96])


def test_a_module_of_format_version_4_still_runs():
    """It adds 1 to x, and gives x.as_strided((2,), (3,), 1) and four random numbers. Never regenerate the fixture."""
    path = TESTS / "version_4.tcm"
    module = tilecast.load(path)
    x = np.arange(6, dtype="f").reshape(2, 3)
    module.seed(1)
    picked, noise = module(x)
    assert (picked.tolist(), x.sum()) == ([2, 5], 21)
    np.testing.assert_array_equal(noise, np.float32([0.890259147, 0.894684672, 0.585725904, 0.711268067]))
    assert not np.array_equal(tilecast.load(path)(x)[1], noise)
    with pytest.raises(tilecast.InputError, match="depends on the storage of input 'x'"):
        module(np.zeros((3, 2), "f").T)


def test_any_damage_to_a_module_is_noticed(module, tmp_path):
    path = tmp_path / "model.tcm"
    rng = random.Random(0)
    module.save(path)
    whole = path.read_bytes()
    for position in [*range(64), *(rng.randrange(len(whole)) for _ in range(100))]:
        flipped = whole[:position] + bytes([whole[position] ^ 1 << rng.randrange(8)]) + whole[position + 1 :]
        for damaged in (flipped, whole[:position]):
            path.write_bytes(damaged)
            with pytest.raises(tilecast.TilecastError, match=r"model\.tcm"):
                tilecast.load(path)


def test_saving_over_a_loaded_module_harms_neither(module, tmp_path):
    path = tmp_path / "model.tcm"
    x = randn(3, 96).numpy()
    module.save(path)
    loaded = tilecast.load(path)
    tilecast.compile(layer(-WEIGHTS)).save(path)
    assert_right(loaded(x), x)
    assert_right(tilecast.load(path)(x), x, -WEIGHTS)
    with pytest.raises(tilecast.InputError, match="cannot write"):
        loaded.save(tmp_path / "absent" / "model.tcm")
    assert list(tmp_path.iterdir()) == [path]


def test_the_cache_saves_compiling_but_never_holds_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("TILECAST_CACHE_DIR", str(tmp_path))
    x = randn(3, 96).numpy()
    tilecast.compile(layer())
    with monkeypatch.context() as patch:
        patch.delattr(workers, "translate")
        assert_right(tilecast.compile(layer(-WEIGHTS))(x), x, -WEIGHTS)
    for entry in (tmp_path / "objects").iterdir():
        entry.write_bytes(entry.read_bytes()[:-40] + bytes(40))
    assert_right(tilecast.compile(layer())(x), x)


def test_a_cache_that_cannot_be_written_is_no_obstacle(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TILECAST_CACHE_DIR", str(tmp_path / "file"))
    assert_right(tilecast.compile(layer())(np.ones((2, 96), "f")), np.ones((2, 96)))


def test_llvm_failing_is_an_error_and_not_the_end():
    with pytest.raises(tilecast.InternalError, match="LLVM ended"):
        workers.translate("this is not LLVM").result()
    assert all(workers.translate("").result().startswith(b"\x7fELF") for _ in range(4))
