"""Tilecast's gfx950 code beside IREE's, by what can be counted without a GPU. These are stand-ins for speed."""

import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tilecast import emulator
from tilecast.emulator.memory import GlobalMemory
from tilecast.runtime.gpu.program import ZEROS_BYTES, kernel_codes

KINDS = {
    "MFMA": r"v_mfma",
    "DMA": r"buffer_load.* lds$",
    "LDS": r"ds_",
    "memory": r"(buffer|global|scratch)_",
    "VALU": r"v_",
}
KINDS |= {"barrier": r"s_barrier", "scalar": r"s_"}


@dataclass(frozen=True)
class Loop:
    text: str
    counts: Counter

    @property
    def other_per_mfma(self) -> float:
        return self.counts.total() / self.counts["MFMA"] - 1

    @property
    def bytes_per_flop(self) -> float:
        """Loaded from global memory."""
        loaded = sum(4 * int(words or 1) for words in re.findall(r"(?:buffer|global)_load_dword(?:x(\d))?", self.text))
        return (
            64 * loaded / sum(2 * int(m) * int(n) * int(k) for m, n, k in re.findall(r"_(\d+)x(\d+)x(\d+)", self.text))
        )


def main_loop(assembly: str) -> Loop:
    """The loop with the most matrix instructions, or all of the code if there is none."""
    loops = [match[2] for match in re.finditer(r"^(\.LBB\w+):(?=(.*?s_c?branch\w* \1$))", assembly, re.S | re.M)]
    lines = re.findall(r"^\t([a-z].*?)\s*(?:;.*)?$", max(loops or [assembly], key=lambda x: x.count("v_mfma")), re.M)
    kinds = (next(kind for kind, pattern in KINDS.items() if re.match(pattern, line)) for line in lines)
    return Loop("\n".join(lines), Counter(kinds))


@dataclass(frozen=True)
class IreeKernel:
    assembly: str
    blocks: int
    seconds: float  # To compile.

    @classmethod
    def compile(cls, mlir: str, target: str = "gfx950") -> "IreeKernel":
        """The program must be one dispatch."""
        command = [Path(sys.executable).with_name("iree-compile"), "-", "--iree-hal-target-device=hip"]
        command.append(f"--iree-rocm-target={target}")
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            dump = [f"--iree-hal-dump-executable-files-to={folder}", "-o", f"{folder}/module.vmfb"]
            subprocess.run([*command, *dump], input=mlir, text=True, check=True)
            seconds = time.perf_counter() - start
            (listing,) = Path(folder).glob("*.rocmasm")
            host = subprocess.run(
                [*command, "--compile-to=hal"], input=mlir, text=True, check=True, capture_output=True
            )
            return cls(
                listing.read_text(), int(re.search(r"workgroups\(\[%c(\d+)\w*, %c1\w*, %c1", host.stdout)[1]), seconds
            )


def emulate(assembly: str, blocks: int, inputs, result: np.ndarray) -> int:
    """Run a kernel that takes its inputs' addresses and then its result's. Returns the cycles of bank conflicts."""
    memory = GlobalMemory()
    arrays = [*inputs, result]
    addresses = [memory.allocate(array.nbytes) for array in arrays]
    for address, array in zip(addresses, inputs, strict=False):
        memory.view(address, array.nbytes)[:] = array.reshape(-1).view(np.uint8)
    zeros = memory.allocate(ZEROS_BYTES)  # Our kernels read masked elements from here.
    memory.view(zeros, ZEROS_BYTES)[:] = 0
    kernel = emulator.read_kernel(assembly, re.search(r"\.amdhsa_kernel (\S+)", assembly)[1])
    threads = tuple(map(int, re.search(r"reqd_workgroup_size:" + r"\s+- (\d+)" * 3, assembly).groups()))
    cycles = emulator.run(kernel, emulator.Grid((blocks, 1, 1), threads), [*addresses, zeros], memory, True)
    result.reshape(-1).view(np.uint8)[:] = memory.view(addresses[-1], result.nbytes)
    return cycles


def product_mlir(form: str, batch: int, m: int, n: int, k: int) -> str:
    """In bf16 with an f32 result. `form` says which operands are transposed, as in NT."""
    extents = {"b": batch, "m": m, "n": n, "k": k}
    orders = [{"N": "bmk", "T": "bkm"}[form[0]], {"N": "bkn", "T": "bnk"}[form[1]], "bmn"]
    types = [
        f"tensor<{'x'.join(str(extents[d]) for d in order)}x{element}>"
        for order, element in zip(orders, ("bf16", "bf16", "f32"), strict=True)
    ]
    maps = ", ".join(f"affine_map<(b, m, n, k) -> ({', '.join(order)})>" for order in orders)
    return f"""func.func @main(%a: {types[0]}, %b: {types[1]}) -> {types[2]} {{
      %zero = arith.constant 0.0 : f32
      %empty = tensor.empty() : {types[2]}
      %sums = linalg.fill ins(%zero : f32) outs(%empty : {types[2]}) -> {types[2]}
      %result = linalg.batch_matmul indexing_maps = [{maps}]
          ins(%a, %b : {types[0]}, {types[1]}) outs(%sums : {types[2]}) -> {types[2]}
      return %result : {types[2]}
    }}"""


def main() -> None:
    import os

    import torch

    import tilecast

    class Product(torch.nn.Module):
        def forward(self, a, b):
            return (a.mT if form[0] == "T" else a) @ (b.mT if form[1] == "T" else b)

    os.environ["TILECAST_CACHE_DIR"] = tempfile.mkdtemp()
    form = "NN"
    tilecast.compile(Product(), (torch.zeros(8, 8),) * 2, target="gfx950")  # So that no row pays for the imports.
    shapes = [(form, 1, 4096, 4096, 4096) for form in ("TT", "NT", "NN", "TN")]
    print("| product | compiler | VGPRs | LDS | bytes/FLOP | conflicts | main loop | other/MFMA | compile (s) |")
    print("|---" * 9 + "|")
    for form, batch, m, n, k in [*shapes, ("NT", 1, 2048, 10240, 1280), ("NN", 32, 96, 96, 96)]:
        a = torch.zeros(batch, *(m, k)[:: 1 if form[0] == "N" else -1], dtype=torch.bfloat16)
        b = torch.zeros(batch, *(k, n)[:: 1 if form[1] == "N" else -1], dtype=torch.bfloat16)
        program = torch.export.export(Product(), (a, b))
        start = time.perf_counter()
        (code,) = kernel_codes(tilecast.compile(program, target="gfx950")._archive)
        kernels = {"Tilecast": IreeKernel(code.assembly.decode(), 1, time.perf_counter() - start)}
        for target in ("gfx950", "mi355x"):
            kernels[f"IREE, {target}"] = IreeKernel.compile(product_mlir(form, batch, m, n, k), target)
        for name, kernel in kernels.items():
            text = kernel.assembly
            loop = main_loop(kernel.assembly)
            operands = [x.view(torch.int16).numpy() for x in (a, b)]
            lost = emulate(text, 1, operands, np.empty((batch, m, n), np.float32))
            sizes = [re.search(rf"\.{key}: +(\d+)", text)[1] for key in ("vgpr_count", "group_segment_fixed_size")]
            mix = ", ".join(f"{loop.counts[kind]} {kind}" for kind in KINDS if loop.counts[kind])
            cells = [f"{form} {'x'.join(map(str, (batch, m, n, k)[batch == 1 :]))}", name, *sizes]
            cells += [
                f"{loop.bytes_per_flop:.4f}",
                str(lost),
                mix,
                f"{loop.other_per_mfma:.2f}",
                f"{kernel.seconds:.2f}",
            ]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
