"""Building C programs for each architecture, and running them, under QEMU where need be."""

import platform
import struct
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

import tilecast
from support.paths import TESTS
from tilecast.targets.cpu import CPUS

STRICT = ["-O1", "-Wall", "-Wextra", "-Werror"]
RVV = "rv64,v=true,vext_spec=v1.0,rvv_ta_all_1s=true,rvv_ma_all_1s=true"  # Lanes that may hold anything do.
_folder = tempfile.TemporaryDirectory()


@dataclass(frozen=True)
class Machine:
    architecture: str
    emulated_cpu: str | None = None

    def build(self, program, *arguments):
        subprocess.run([f"{self.architecture}-linux-gnu-gcc", *STRICT, "-o", program, *arguments], check=True)
        return program

    def run(self, *command, **options):
        if self.emulated_cpu:
            root = "/" if self.architecture == platform.machine() else f"/usr/{self.architecture}-linux-gnu"
            command = [f"qemu-{self.architecture}", "-L", root, "-cpu", self.emulated_cpu, *command]
        return subprocess.run(list(map(str, command)), capture_output=True, check=False, **options)

    def call(self, module, inputs, result_shapes, sizes=(), threads=2):
        """Run a module as a shared library. Gives its results, or raises with its error."""
        library = Path(tempfile.mkdtemp(dir=_folder.name), "model.so")
        tilecast.save_library(module, library)
        results = [np.full(shape, 1, y.dtype.numpy) for y, shape in zip(module.outputs, result_shapes, strict=True)]
        buffers = [*map(np.asarray, inputs), *results]
        given = b"".join(struct.pack("<q", x.nbytes) + x.tobytes() for x in buffers) + np.int64(sizes).tobytes()
        done = self.run(_driver(self.architecture), library, threads, len(buffers), len(sizes), input=given)
        library.unlink()
        if done.returncode:
            raise RuntimeError(f"{done.returncode}: {done.stderr.decode()}")
        starts = np.cumsum([0, *(x.nbytes for x in buffers)])[len(inputs) :]
        return [np.ndarray(y.shape, y.dtype, done.stdout, n).copy() for y, n in zip(results, starts, strict=False)]


@cache
def _driver(architecture):
    source = TESTS / "support" / "library_driver.c"
    return Machine(architecture).build(Path(_folder.name, architecture), source, "-ldl")


HERE = Machine(platform.machine())
# The oldest CPU that QEMU has for each, so that an instruction from beyond the target is a crash.
EMULATED = {
    target: Machine(CPUS[target].architecture.name, cpu)
    for target, cpu in (
        ("x86-64-v2", "Nehalem"),
        ("aarch64", "cortex-a53"),
        ("aarch64-dotprod", "neoverse-n1"),
        ("aarch64-bf16", "max"),
        ("aarch64-i8mm", "max"),
        ("riscv64", RVV),
    )
}
