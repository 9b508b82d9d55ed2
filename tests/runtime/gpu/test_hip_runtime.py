"""The HIP runtime, against a stand-in for ROCm's library that hands launches to the emulator."""

import ctypes
import gc
import os
import subprocess
import sys
from collections import Counter
from ctypes import c_float, c_int, c_int64, c_void_p
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import as_module, randn
from support.gpu import assert_exact, exact_product, kernels, linear, small_integers
from support.hip import run_on_copies
from support.paths import TESTS

import tilecast
from tilecast import emulator
from tilecast.runtime import gpu
from tilecast.runtime.elf import Elf
from tilecast.runtime.gpu import hip
from tilecast.runtime.gpu.module import _as_kernels_read_it
from tilecast.runtime.gpu.symbol_table import with_symbol_table
from tilecast.runtime.machine import bytes_at
from tilecast.targets import find_target

HOOK = ctypes.CFUNCTYPE(c_int, ctypes.c_char_p, ctypes.POINTER(c_int64))
NO_DEVICE = 100
OUT_OF_MEMORY = 2
LAUNCH_FAILURE = 719


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """Each function passes its name and its arguments to a hook. Without one, there is no device."""
    path = tmp_path_factory.mktemp("rocm") / "lib" / "libamdhip64.so"
    names = [f"a{n}" for n in range(11)]
    parameters = ", ".join(f"long {name}" for name in names)
    arguments = f"(long[]){{{', '.join(names)}}}"
    lines = ["int (*hook)(const char *, long *);", 'const char *hipGetErrorName(int status) { return "hipError"; }']
    for name in hip._SIGNATURES:
        lines.append(f'int {name}({parameters}) {{ return hook ? hook("{name}", {arguments}) : {NO_DEVICE}; }}')
    path.parent.mkdir()
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", path], input="\n".join(lines), text=True, check=True
    )
    return ctypes.CDLL(str(path))


class StandIn:
    """Its device memory is the host's, which the emulator sees a copy of during a launch."""

    def __init__(self):
        self.memory = {}
        self.codes = []
        self.functions = [None]
        self.failures = {}
        self.calls = Counter()
        self.streams = set()
        self.chip = b"gfx950:sramecc+:xnack-\0"

    def __call__(self, name, arguments):
        self.calls[name := name.decode()] += 1
        if name not in self.failures and hasattr(self, name):
            getattr(self, name)(*arguments[:11])
        return self.failures.get(name, 0)

    def hipGetDeviceCount(self, count, *_):
        c_int.from_address(count).value = 1

    def hipDeviceGetAttribute(self, value, *_):
        c_int.from_address(value).value = 256

    def hipGetDeviceProperties(self, record, *_):
        ctypes.memmove(record + 1160, self.chip, len(self.chip))

    def hipEventElapsedTime(self, milliseconds, *_):
        c_float.from_address(milliseconds).value = 2

    def hipMalloc(self, result, size, *_):
        c_void_p.from_address(result).value = self.adopt(np.zeros(size, np.uint8))

    def hipFree(self, address, *_):
        del self.memory[address]

    hipHostMalloc = hipMalloc
    hipHostFree = hipFree

    def adopt(self, array):
        self.memory[array.ctypes.data] = array
        return array.ctypes.data

    def hipMemcpyWithStream(self, destination, source, size, *_):
        ctypes.memmove(destination, source, size)

    def hipModuleLoadData(self, result, image, *_):
        matches = (n for n, code in enumerate(self.codes) if ctypes.string_at(image, 4096) == code.binary[:4096])
        c_void_p.from_address(result).value = next(matches) + 1

    def hipModuleGetFunction(self, result, module, name, *_):
        self.functions.append(
            emulator.read_kernel(self.codes[module - 1].assembly.decode(), ctypes.string_at(name).decode())
        )
        c_void_p.from_address(result).value = len(self.functions) - 1

    def hipModuleLaunchKernel(self, function, *arguments):
        kernel = self.functions[function]
        geometry = tuple(x % 2**32 for x in arguments[:6])
        places = bytes_at(arguments[8], kernel.facts["kernarg_size"]).view(np.int64).tolist()
        words = [c_int64.from_address(place).value for place in places]
        run_on_copies(kernel, emulator.Grid(geometry[:3], geometry[3:]), words, self.memory)
        self.streams.add(arguments[7])


@pytest.fixture
def rocm(library):
    stand_in = StandIn()
    slot = c_void_p.in_dll(library, "hook")
    hook = HOOK(stand_in)
    slot.value = ctypes.cast(hook, c_void_p).value
    yield stand_in
    gc.collect()
    slot.value = None
    gpu._real_device.cache_clear()


def on_hip(rocm, function, *args, **options):
    module = tilecast.compile(as_module(function), args, **{"target": "hip"} | options)
    rocm.codes += kernels(module)
    return module


def test_a_model_runs_and_uploads_its_weights_once(rocm):
    layer = linear(64, 40)
    x = small_integers(9, 64)
    module = on_hip(rocm, layer, x)
    assert (module.target, module.device) == ("gfx950", "hip:0")
    for _ in range(3):
        assert_exact(module(x), exact_product(x, layer.weight.T))
    assert (rocm.calls["hipModuleLoadData"], rocm.calls["hipMemcpyWithStream"]) == (1, 2 + 3 * 2)
    assert module.profile([x], runs=1).spans[0].seconds == pytest.approx(2e-3)
    del module
    gc.collect()
    assert (rocm.memory, rocm.calls["hipModuleUnload"]) == ({}, 1)


@pytest.fixture
def adopted(rocm, monkeypatch):
    """Makes a tensor pass for one of torch's on the device."""

    class OnDevice(torch.Tensor):
        is_cuda = True
        device = torch.device("cuda:0")

        def new_empty(self, *args, **options):
            return adopted(torch.empty(*args, **options))

    def adopted(tensor):
        rocm.adopt(tensor.view(-1).view(torch.uint8).numpy())
        return tensor.as_subclass(OnDevice)

    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: SimpleNamespace(cuda_stream=77))
    return adopted


def test_tensors_on_the_device_pass_without_a_copy_on_the_callers_stream(rocm, adopted):
    module = on_hip(rocm, torch.neg, randn(50))
    x = randn(50)
    result = module(adopted(x))
    assert result.is_cuda
    assert result.as_subclass(torch.Tensor).tolist() == (-x).tolist()
    assert (rocm.calls["hipMemcpyWithStream"], rocm.streams) == (2, {77})  # The two are of constants.


def test_a_call_returns_only_when_the_hosts_inputs_have_been_read(rocm, adopted):
    module = on_hip(rocm, torch.add, randn(8), randn(8, seed=1))
    x = adopted(randn(8))
    module(x, x)
    waits = rocm.calls["hipStreamSynchronize"]
    module(x, x)
    assert rocm.calls["hipStreamSynchronize"] == waits
    module(x, randn(8))
    assert rocm.calls["hipStreamSynchronize"] == waits + 1


def test_a_lazy_conjugate_on_the_device_is_resolved():
    read = _as_kernels_read_it(torch.full((4,), 1 + 2j).conj())
    assert torch.view_as_real(read).tolist() == [[1, -2]] * 4


@pytest.mark.sampled
@pytest.mark.parametrize(("chip", "units"), [("gfx90a", 256), ("gfx1100", 512), ("gfx1201", 512)])
def test_hip_counts_the_units_of_rdna_in_pairs(chip, units, rocm):
    rocm.chip = chip.encode() + b"\0"
    assert find_target("hip").units == units


def test_stored_code_gets_the_symbol_table_that_it_lacks():
    for code in kernels(tilecast.load(TESTS / "version_2_gfx950.tcm")):
        before, after = Elf(code.binary), Elf(with_symbol_table(code.binary))
        table = after.sections[after.names.index(".symtab")]
        assert after.names == [*before.names, ".symtab", ".strtab"]
        assert after.bodies[-2:] == [before.bodies[before.names.index(name)] for name in (".dynsym", ".dynstr")]
        assert after.names[table.link] == ".strtab"


def test_the_verdict_on_indices_comes_back(rocm):
    table = randn(5, 4)
    indices = torch.tensor([1, 4])
    module = on_hip(rocm, lambda a, i: a[i], table, indices)
    assert_exact(module(table, indices), table[indices])
    with pytest.raises(tilecast.InputError, match="index 5 is out of range"):
        module(table, indices + 1)


@pytest.mark.sampled
@pytest.mark.parametrize(
    "name",
    [
        "hipInit",
        "hipSetDevice",
        "hipMalloc",
        "hipMemcpyWithStream",
        "hipModuleLoadData",
        "hipModuleGetFunction",
        "hipModuleLaunchKernel",
        "hipStreamSynchronize",
    ],
)
def test_every_status_is_checked(name, rocm):
    module = on_hip(rocm, torch.neg, randn(4), target="gfx950")
    rocm.failures[name] = {"hipInit": NO_DEVICE, "hipMalloc": OUT_OF_MEMORY}.get(name, LAUNCH_FAILURE)
    cause = {"hipInit": "there is no AMD GPU", "hipMalloc": "out of memory"}.get(name, "the GPU failed")
    with pytest.raises(tilecast.DeviceError, match=f"{cause}: {name} gave hipError"):
        module(randn(4))
    rocm.failures.clear()
    assert module(torch.ones(4)).tolist() == [-1] * 4


def test_another_chip_or_a_missing_device_is_refused(rocm):
    with pytest.raises(tilecast.DeviceError, match="compiled for gfx942, but this GPU is a gfx950"):
        on_hip(rocm, torch.neg, randn(4), target="gfx942")(randn(4))
    with pytest.raises(tilecast.DeviceError, match="no device hip:3; this machine has 1"):
        on_hip(rocm, torch.neg, randn(4), device="hip:3")


@pytest.mark.parametrize(("chip", "message"), [("gfx950", "there is no AMD GPU"), ("sm_120a", "NVIDIA|but this GPU")])
def test_without_a_gpu_a_module_is_saved_and_only_running_it_fails(chip, message, tmp_path):
    tilecast.compile(torch.nn.ReLU(), (randn(2),), target=chip).save(tmp_path / "relu.tcm")
    command = [sys.executable, "-m", "tilecast", "run", tmp_path / "relu.tcm", "--input", "2xf32=-1,3"]
    environment = os.environ | {"HIP_VISIBLE_DEVICES": "-1", "CUDA_VISIBLE_DEVICES": "-1"}
    refused = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert refused.returncode == 1
    assert any(part in refused.stderr for part in message.split("|"))
    assert "Traceback" not in refused.stderr
    emulated = subprocess.run([*command, "--device", "emulator"], capture_output=True, text=True, check=True)
    assert "0,3" in emulated.stdout.replace(" ", ",").replace(".0", "")
