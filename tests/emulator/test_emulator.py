"""The emulator computes code that we did not write, and it catches planted faults."""

import copy
import re
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch
from amd_code import IreeKernel, emulate, product_mlir
from support import randn, relative_error
from support.gpu import assert_exact, exact_product, small_integers, variants

import tilecast
from tilecast.runtime.module import open_module


@pytest.mark.parametrize(
    ("form", "batch", "m", "n", "k"),
    [("NT", 1, 128, 256, 192), ("NN", 32, 96, 96, 96), ("NN", 1, 100, 70, 250), ("TN", 2, 64, 64, 64)],
)
@pytest.mark.sampled
def test_products_compiled_by_iree(form, batch, m, n, k):
    kernel = IreeKernel.compile(product_mlir(form, batch, m, n, k))
    generator = np.random.default_rng(0)
    a, b = generator.integers(-3, 4, (batch, m, k)), generator.integers(-3, 4, (batch, k, n))
    stored = [
        (x.mT if letter == "T" else x).astype(ml_dtypes.bfloat16, "C") for x, letter in zip((a, b), form, strict=True)
    ]
    result = np.empty((batch, m, n), np.float32)
    emulate(kernel.assembly, kernel.blocks, stored, result)
    assert (result == a @ b).all()


def test_a_block_of_irees_pipelined_product_with_dma():
    kernel = IreeKernel.compile(product_mlir("NN", 1, 2048, 2048, 1280))
    generator = np.random.default_rng(0)
    assert "offen lds" in kernel.assembly
    a, b = (generator.integers(-3, 4, shape).astype(np.float32) for shape in ((2048, 1280), (1280, 2048)))
    result = np.empty((2048, 2048), np.float32)
    emulate(kernel.assembly, 1, [x.astype(ml_dtypes.bfloat16) for x in (a, b)], result)
    assert (result[:128, :128] == a[:128] @ b[:, :128]).all()


@pytest.mark.parametrize("length", [40, 4096])
def test_a_softmax_compiled_by_iree(length):
    kind = f"tensor<8x{length}xf32>"
    kernel = IreeKernel.compile(f"""func.func @main(%x: {kind}) -> {kind} {{
      %empty = tensor.empty() : {kind}
      %y = linalg.softmax dimension(1) ins(%x : {kind}) outs(%empty : {kind}) -> {kind}
      return %y : {kind}
    }}""")
    x = randn(8, length)
    result = np.empty((8, length), np.float32)
    emulate(kernel.assembly, kernel.blocks, [x.numpy()], result)
    assert relative_error(result, x.softmax(1)) < 1e-6


def test_attention_compiled_by_iree():
    kind = "tensor<2x128x64xf16>"
    maps = ", ".join(f"affine_map<(b, m, n, d, k) -> ({x})>" for x in ("b, m, d", "b, k, d", "b, k, n", "", "b, m, n"))
    kernel = IreeKernel.compile(f"""func.func @main(%q: {kind}, %k: {kind}, %v: {kind}) -> {kind} {{
      %scale = arith.constant 0.125 : f16
      %empty = tensor.empty() : {kind}
      %y = iree_linalg_ext.attention <{{indexing_maps = [{maps}]}}>
          ins(%q, %k, %v, %scale : {kind}, {kind}, {kind}, f16) outs(%empty : {kind}) {{
        ^bb0(%score: f32):
          iree_linalg_ext.yield %score : f32
      }} -> {kind}
      return %y : {kind}
    }}""")
    operands = [randn(2, 128, 64, seed=n).half() for n in range(3)]
    result = np.empty((2, 128, 64), np.float16)
    emulate(kernel.assembly, kernel.blocks, [x.numpy() for x in operands], result)
    assert (
        relative_error(result, torch.nn.functional.scaled_dot_product_attention(*(x.double() for x in operands))) < 2e-3
    )


def tampered(module, pattern, replacement):
    """The module with its one kernel's assembly changed."""
    archive = module._archive
    (kernel,) = archive.manifest.gpu.kernels
    text, count = re.subn(pattern, replacement, archive.kernels[slice(*kernel.assembly)].tobytes().decode())
    assert count
    code = np.frombuffer(text.encode(), np.uint8)
    manifest = copy.deepcopy(archive.manifest)
    manifest.gpu.kernels[0].assembly = 0, len(code)
    return open_module(replace(archive, manifest=manifest, kernels=code), None, "emulator")


def one_too_loose(wait):
    return f"{wait[1]}{int(wait[2]) + 1}"


FAULTS = [
    ("gfx950", r"vmcnt\(\d+\)", "vmcnt(63)", "a wait is missing: it reads what a transfer has yet to bring"),
    ("gfx950", r"(vmcnt\()([1-9]\d?)", one_too_loose, "a wait is missing"),
    ("gfx950", r"s_barrier", "s_nop 0", "a wait is missing|a barrier is missing"),
    ("gfx942", r"s_barrier", "s_nop 0", "a barrier is missing: it reads what another wave wrote"),
    ("gfx942", r"lgkmcnt\(\d+\)", "lgkmcnt(15)", "a wait is missing: it reads a register"),
    (
        "gfx1100",
        r"(global_store\w+ .*?)( offset:\d+)?\n",
        r"\1 offset:4000\n",
        "global memory is accessed out of bounds",
    ),
    (
        "gfx950",
        r"group_segment_fixed_size \d+",
        "group_segment_fixed_size 4096",
        "shared memory is accessed out of bounds",
    ),
    ("gfx950", r"v_mfma_f32", "v_mfma_f31", "the opcode, or a modifier of it, is unknown"),
    ("sm_80", r"(cp.async.wait_group )(\d)", one_too_loose, "a wait is missing"),
    ("sm_80", r"bar.sync\s+0;", "", "a barrier is missing"),
    ("sm_80", r"ldmatrix", "ldmatrices", "the opcode is unknown"),
    (
        "sm_90a",
        r"wait\d+: mbarrier.try_wait.*?bra \w+;",
        "",
        "a wait is missing|a barrier is missing|more threads arrive",
    ),
    ("sm_90a", r"wait_group.sync.aligned 0", "wait_group.sync.aligned 1", "a matrix instruction has yet to write"),
    (
        "sm_90a",
        r"wait_group.sync.aligned 1",
        "wait_group.sync.aligned 2",
        "overwrites what another wave reads|has yet to bring",
    ),
    ("sm_90a", r"mbarrier.arrive.shared::cta.*?;", "", "a deadlock"),
    ("sm_90a", r"bar.sync %r\d+, 128;", "", "a barrier is missing"),
]


@pytest.mark.parametrize(("chip", "pattern", "replacement", "message"), FAULTS)
@pytest.mark.sampled
def test_a_planted_fault_is_caught_and_located(chip, pattern, replacement, message):
    def pick(kernel):
        return [next(s for s in kernel.feasible_schedules() if s.tile_m == s.tile_n == 64 and s.waves == 4)]

    a, b = small_integers(64, 960), small_integers(64, 960, seed=1)
    (module,) = variants(lambda a, b: a @ b.T, (a, b), pick, chip, "emulator")
    assert_exact(module(a, b), exact_product(a, b.T))
    with pytest.raises(tilecast.DeviceError, match=message) as caught:
        tampered(module, pattern, replacement)(a, b)
    assert re.match(r"main_dispatch_0_matmul\w+: at `.+` in block \d+, wave \d+, lane \d+: ", str(caught.value))


def test_memory_starts_poisoned():
    module = tilecast.compile(torch.nn.ReLU(), (randn(64),), target="sm_80", device="emulator")
    assert tampered(module, r"st\.global.*;", "")(randn(64).numpy()).view(np.uint32).tolist() == [2**32 - 1] * 64
