"""ROCm's own HIP library, over `mock_hsa.c` in place of the layer below it. The emulator runs the queue.

HIP reads the code objects, checks the launches and lays out their arguments. `make test-slow` installs it. Run as a
script, this file is the process that loads it.
"""

import ctypes
import os
import re
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.hip import run_on_copies
from support.paths import TESTS

import tilecast
from tilecast import emulator
from tilecast.runtime.gpu import hip, open_device
from tilecast.runtime.gpu.program import kernel_codes
from tilecast.runtime.machine import bytes_at

pytestmark = pytest.mark.slow

CHIPS = ["gfx90a", "gfx942", "gfx1100", "gfx1201"]  # This release of HIP knows no gfx950.
PACKET = struct.Struct("<4x3H2x3I2I2Q")
ON_DISPATCH = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p)


class Card:
    """Takes the packets of HIP's queue. Its memory is the host's."""

    def __init__(self, runs_kernels):
        self.codes = {}
        self.memory = {}
        self.launches = []
        self._runs_kernels = runs_kernels
        self._hook = ON_DISPATCH(self._dispatch)
        ctypes.c_void_p.in_dll(ctypes.CDLL(None), "on_dispatch").value = ctypes.cast(self._hook, ctypes.c_void_p).value
        own = hip.HipDevice._own

        def noting_memory(device, release, name, *args):
            owned = own(device, release, name, *args)
            if name.endswith("Malloc"):
                self.memory[owned.handle] = bytes_at(owned.handle, args[0]), owned
            return owned

        hip.HipDevice._own = noting_memory

    def load(self, path):
        module = tilecast.load(path)
        self.codes |= {f"{code.name}.kd": code for code in kernel_codes(module._archive)}
        return module

    def _dispatch(self, name, packet):
        threads, _, _, all_threads, _, _, _, shared_bytes, _, arguments = PACKET.unpack(bytes_at(packet, PACKET.size))
        code = self.codes[name.decode()]
        kernel = emulator.read_kernel(code.assembly.decode(), code.name)
        words = bytes_at(arguments, kernel.facts["kernarg_size"]).view(np.int64).tolist()
        self.launches.append((all_threads // threads, words[-1]))
        assert (threads, shared_bytes) == (code.threads, kernel.shared_bytes)
        if self._runs_kernels:
            memory = {address: array for address, (array, _) in self.memory.items()}
            run_on_copies(kernel, emulator.Grid((all_threads // threads, 1, 1), (threads, 1, 1)), words, memory)


def compute(folder):
    module = Card(runs_kernels=True).load(folder / "model.tcm")
    np.save(folder / "result.npy", module(np.load(folder / "ids.npy")))
    print(open_device("hip", None).units, "units")
    with pytest.raises(tilecast.InputError, match="index 99 is out of range"):
        module(np.array([99]))


def launch(folder):
    card = Card(runs_kernels=False)
    module = card.load(folder / "model.tcm")
    module(*(np.zeros(x.shape, x.dtype.numpy) for x in module.inputs))
    print(card.launches)


@pytest.fixture(scope="module")
def under_hip(tmp_path_factory):
    rocm = Path(os.environ.get("TILECAST_TEST_ROCM", TESTS.parent / "build/rocm")).resolve()
    folder = tmp_path_factory.mktemp("hsa")
    mock = folder / "libhsa-runtime64.so.1"
    source = (TESTS / "support/mock_hsa.c").read_text()
    imports = subprocess.run(["nm", "-Du", rocm / "lib/libamdhip64.so"], capture_output=True, text=True, check=True)
    idle = [name for name in re.findall(r"hsa_\w+", imports.stdout) if f" {name}(" not in source]
    (folder / "idle.c").write_text("".join(f"long {name}() {{ return 0; }}\n" for name in idle))
    (folder / "versions").write_text("ROCR_1 { global: hsa_*; on_dispatch; local: *; };")
    options = ["-shared", "-fPIC", f"-I{rocm}/include", f"-Wl,--version-script=versions,-soname,{mock.name}"]
    subprocess.run(["cc", *options, TESTS / "support/mock_hsa.c", "idle.c", "-o", mock], cwd=folder, check=True)

    def run(chip, action, argument):
        settings = {"ROCM_PATH": str(rocm), "LD_PRELOAD": f"{rocm}/lib/libstdc++.so.6 {mock}", "MOCK_CHIP": chip}
        settings["GPU_FORCE_BLIT_COPY_SIZE"] = "0"  # Or HIP makes small copies with kernels of its own.
        command = [sys.executable, __file__, action.__name__, argument]
        done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=300)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.strip()

    return run


@pytest.mark.parametrize("is_old", [False, True], ids=["new", "stored without symbol tables"])
@pytest.mark.parametrize("chip", CHIPS)
def test_a_module_loads_and_computes(chip, is_old, under_hip, tmp_path, monkeypatch):
    from test_gpu_modules import TABLE, WEIGHTS, lookup_and_multiply

    if is_old:
        monkeypatch.setenv("TILECAST_CACHE_DIR", str(tmp_path))  # The other case has cached the same model.
        monkeypatch.setattr("tilecast.codegen.link.code_object.with_symbol_table", lambda code_object: code_object)
    module = tilecast.compile(lookup_and_multiply(), target=chip)
    ids = np.arange(70) % 7
    assert all((b".symtab" in code.binary) != is_old for code in kernel_codes(module._archive))
    module.save(tmp_path / "model.tcm")
    np.save(tmp_path / "ids.npy", ids)
    assert under_hip(chip, compute, tmp_path) == "96 units"
    assert (np.load(tmp_path / "result.npy") == TABLE[ids] @ WEIGHTS).all()


def test_a_dispatch_of_more_than_2_to_the_32_threads_is_split(under_hip, tmp_path):
    import torch
    from support import as_module

    # Each of the 2^27 results takes a wave, and no page of them is touched but by the copy back.
    distances = as_module(lambda a, b: (a[:, None] ^ b).amax(-1))
    a, b = torch.empty(2**14, 65, dtype=torch.int8), torch.empty(2**13, 65, dtype=torch.int8)
    tilecast.compile(distances, (a, b), target="gfx942").save(tmp_path / "model.tcm")
    most = 2**25 - 1
    assert under_hip("gfx942", launch, tmp_path) == str([(most, 0), (most, most), (2, 2 * most)])


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
