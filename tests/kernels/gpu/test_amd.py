"""What is particular to AMD's chips: their names, code objects, DMA and swizzles."""

import itertools
import random
import re
import shutil
import subprocess
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from amd_code import main_loop
from support import as_module, randn
from support.gpu import (
    BF16,
    FORMS,
    assembly,
    assert_exact,
    check_product,
    exact_product,
    kernels,
    one_of_each,
    small_integers,
    variants,
)

import tilecast
from tilecast.codegen.link.code_object import link_code_object
from tilecast.codegen.llvm import amdgpu, workers
from tilecast.ir.expr import axis
from tilecast.ir.expr.rewrite import substitute
from tilecast.runtime.elf import Elf
from tilecast.support import dtypes
from tilecast.targets import find_target, layouts
from tilecast.targets.gpu import GPUS
from tilecast.targets.layouts import RotateRows, XorSwizzle
from tilecast.targets.matrix_atoms import matrix_atoms
from tilecast.tiles.gpu.copies import Copy
from tilecast.tiles.gpu.shared import SharedTile, conflicts, with_derived_swizzle

CHIPS = [name for name, gpu in GPUS.items() if gpu.backend == "amd"]
GFX950 = {"target": "gfx950", "device": "emulator"}


def compiled(function, *shapes, dtype=BF16, target="gfx950", **options):
    examples = tuple(torch.empty(shape, dtype=dtype) for shape in shapes)
    return tilecast.compile(as_module(function), examples, target=target, **options)


def test_chip_names():
    assert [find_target(name).name for name in ("mi300x", "MI355X", "h100")] == ["gfx942", "gfx950", "sm_90a"]
    assert (find_target("mi300a").units, find_target("mi300x").units) == (228, 304)
    with pytest.raises(tilecast.InputError, match=r"unknown target 'gfx906'.*gfx90a, gfx942, gfx950, gfx1100.*mi355x"):
        find_target("gfx906")


@pytest.mark.sampled
@pytest.mark.parametrize("chip", CHIPS)
def test_kernels_and_only_kernels_have_the_attributes_of_kernels(chip, tmp_path):
    module = compiled(FORMS["NT"], (512, 256), (512, 256), target=chip, dump=tmp_path)
    (code,) = kernels(module)
    host = (tmp_path / "host.ll").read_text()
    text = (tmp_path / f"{code.name}.ll").read_text()
    wanted = [
        "amdgpu_kernel",
        "!reqd_work_group_size",
        f'"amdgpu-flat-work-group-size"="{code.threads},{code.threads}"',
    ]
    for attribute in (*wanted, '"uniform-work-group-size"="true"', "amdgpu-waves-per-eu"):
        assert text.count(attribute) == 1
        assert attribute not in host
    assert text.count(" inreg ") == (4 if chip in ("gfx942", "gfx950") else 0)
    assert (tmp_path / f"{code.name}.hsaco").read_bytes() == code.binary


@pytest.mark.sampled
@pytest.mark.parametrize("chip", CHIPS)
def test_code_objects_agree_with_those_of_lld(chip, tmp_path):
    (code,) = kernels(compiled(FORMS["NN"], (100, 64), (64, 72), target=chip, dump=tmp_path))
    text = (tmp_path / f"{code.name}.ll").read_text()
    relocatable = workers.translate(text, amdgpu.machine(GPUS[chip])).result()
    assert link_code_object(relocatable) == code.binary
    (tmp_path / "kernel.o").write_bytes(relocatable)
    (lld,) = Path(*find_spec("iree.compiler").submodule_search_locations).glob("*/iree-lld")
    subprocess.run([lld, "-flavor", "gnu", "-shared", "kernel.o", "-o", "lld.hsaco"], cwd=tmp_path, check=True)

    def essentials(binary):
        elf = Elf(binary)
        bodies = dict(zip(elf.names, elf.bodies, strict=True))
        symbols = {s.name: s for s in elf.symbols if s.is_global}
        entry = symbols[code.name]
        descriptor = symbols[f"{code.name}.kd"]
        assert descriptor.value + int.from_bytes(bodies[".rodata"][16:24], "little", signed=True) == entry.value
        assert entry.value % 256 == descriptor.value % 64 == 0
        kinds = {name: (symbol.info, symbol.visibility, symbol.size) for name, symbol in symbols.items()}
        return (
            binary[:24],
            binary[48:52],
            bodies[".text"],
            bodies[".note"],
            bodies[".rodata"][:16],
            bodies[".rodata"][24:],
            kinds,
        )

    assert essentials(code.binary) == essentials((tmp_path / "lld.hsaco").read_bytes())


def test_readelf_reads_a_code_object_without_a_warning(tmp_path):
    if (readelf := shutil.which("llvm-readelf") or shutil.which("readelf")) is None:
        pytest.skip("neither llvm-readelf nor readelf is installed")
    (code,) = kernels(compiled(torch.relu, (100,)))
    (tmp_path / "kernel.hsaco").write_bytes(code.binary)
    result = subprocess.run([readelf, "--all", "--wide", tmp_path / "kernel.hsaco"], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert f"{code.name}.kd" in result.stdout


def convolution(x, w):
    return torch.nn.functional.conv2d(x, w, padding=1)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("arguments", "options", "reason"),
    [
        ((FORMS["NT"], (512, 256), (512, 256)), {}, "by DMA"),
        ((FORMS["NN"], (3, 100, 70), (3, 70, 250)), {"dtype": torch.float16}, "by DMA"),
        ((FORMS["NT"], (512, 256), (512, 256)), {"dma": False}, "no DMA: it was turned off"),
        ((FORMS["NT"], (512, 256), (512, 256)), {"target": "gfx942"}, "no DMA: this chip has no"),
        ((convolution, (1, 64, 20, 20), (64, 64, 3, 3)), {}, "no DMA: this is not a plain matrix product"),
        ((FORMS["NT"], (512, 256), (512, 256)), {"dtype": torch.float32}, "no DMA: the operands are not both f16"),
        ((FORMS["TN"], (256, 512), (256, 512)), {}, "no DMA: the left operand is transposed and the right one is not"),
        ((FORMS["NT"], (512, 255), (512, 255)), {}, "no DMA: an operand's rows are not whole dwords"),
    ],
)
def test_the_choice_of_dma_is_stated_with_its_reason(arguments, options, reason):
    module = compiled(*arguments, **options)
    assert any(reason in each for each in module.dispatches[0].reasons)
    assert ("offen lds" in assembly(module)) == (reason == "by DMA")


def test_dma_is_refused_only_where_it_would_cost_occupancy():
    def pick(kernel):
        wanted = [(128, 128, 64), (128, 128, 32), (256, 256, 32)]
        schedules = {(s.tile_m, s.tile_n, s.tile_k): s for s in kernel.feasible_schedules()}
        return [schedules[tile] for tile in wanted]

    x = torch.empty(4096, 4096, dtype=BF16)
    crowded, *others = (
        module.dispatches[0].reasons for module in variants(FORMS["NT"], (x, x.clone()), pick, "gfx950")
    )
    assert any("room for one workgroup where two fit" in reason for reason in crowded)
    assert all("tiles come by DMA from global memory to LDS" in reasons for reasons in others)


def test_the_main_loop_of_a_large_product_is_mostly_matrix_instructions():
    text = assembly(compiled(FORMS["NT"], (4096, 4096), (4096, 4096)))
    loop = main_loop(text)
    assert loop.other_per_mfma <= 1.1
    assert loop.counts["DMA"] > 0
    assert {int(count) for count in re.findall(r"vmcnt\((\d+)\)", loop.text)} - {63} == {
        loop.counts["DMA"] // loop.counts["barrier"]
    }


def test_both_widths_of_transfer_are_used():
    sizes = (check_product("NT", 64, 64, k, BF16, **GFX950) for k in (128, 126))
    assert [set(re.findall(r"buffer_load_(\w+) .* lds", assembly(each))) for each in sizes] == [{"dwordx4"}, {"dword"}]


def test_ragged_edges_read_no_neighbouring_row():
    whole = small_integers(40, 128)
    b = small_integers(48, 70, seed=1)
    whole[:, 70:] = torch.nan
    module = tilecast.compile(as_module(lambda a, b: a[:, :70] @ b.T), (whole, b), **GFX950)
    assert "offen lds" in assembly(module)
    assert_exact(module(whole, b), exact_product(whole[:, :70], b.T))


def test_swizzles_give_the_known_offsets():
    assert XorSwizzle(64, 8).apply(344) == 368
    assert RotateRows(64, 4).apply(444) == 404
    offsets = np.arange(4096)
    assert (XorSwizzle(64, 8).apply(offsets) == offsets ^ (offsets >> 6 & 7) << 3).all()


@pytest.mark.parametrize("seed", range(20))
def test_a_tile_finds_the_element_of_any_offset_as_numbers_and_as_expressions(seed):
    rng = random.Random(seed)
    row = rng.choice([32, 64, 128])
    access = rng.choice([4, 8])
    choices = [XorSwizzle(row, access, rng.choice([0, 2 * row]), rng.choice([1, 2, 4])), RotateRows(row, access)]
    swizzles = tuple(rng.sample(choices, rng.choice([1, 2])))
    tile = SharedTile((rng.choice([16, 48]), rng.choice([32, 128])), dtypes.BF16, rng.random() < 0.5, swizzles)
    offsets = np.arange(tile.size)
    position = axis("position", tile.size)
    point = tile.point_at(offsets)
    assert (tile.offset(point) == offsets).all()
    for offset in rng.sample(range(tile.size), 10):
        assert [substitute(part, {position: offset}).value for part in tile.point_at(position)] == [
            x[offset] for x in point
        ]


def without_wave_base(monkeypatch):
    def source(copy, at, wave_base, own, lanes=0):
        swizzled = own
        for swizzle in reversed(copy.tile.swizzles):
            swizzled = swizzle.invert(swizzled)
        return copy.window.at(at, replace(copy.tile, swizzles=()).point_at(wave_base + swizzled))

    monkeypatch.setattr(Copy, "_source", source)


def without_remainder(monkeypatch):
    def invert(swizzle, offset):
        return swizzle.apply(offset) - offset % swizzle.access_width

    monkeypatch.setattr(layouts.XorSwizzle, "invert", invert)


@pytest.mark.parametrize("plant", [without_wave_base, without_remainder])
def test_each_error_in_the_inverse_swizzle_gives_wrong_results(plant, monkeypatch, tmp_path):
    """With 4-byte transfers, a wave's share is shorter than the swizzle's period, and a lane's than its groups."""
    check_product("NT", 96, 96, 94, BF16, batch=(32,), **GFX950)
    monkeypatch.setenv("TILECAST_CACHE_DIR", str(tmp_path))
    plant(monkeypatch)
    with pytest.raises(AssertionError, match="Mismatched elements"):
        check_product("NT", 96, 96, 94, BF16, batch=(32,), **GFX950)


def test_the_bank_model_finds_the_conflicts_of_a_fixed_swizzle():
    gpu, narrow, wide = GPUS["gfx950"], *matrix_atoms(GPUS["gfx950"], dtypes.BF16, dtypes.F32)[:2]
    fixed = SharedTile((128, 32), dtypes.BF16, swizzles=(XorSwizzle(64, 8),))
    assert conflicts(gpu, fixed, narrow.a) == 0
    assert conflicts(gpu, replace(fixed, swizzles=()), narrow.a) > 0
    assert conflicts(gpu, replace(fixed, shape=(128, 64)), wide.a) > 0


@pytest.mark.parametrize("chip", ["sm_80", "gfx942", "gfx950", "gfx1201"])
def test_derived_swizzles_leave_no_conflicts(chip):
    gpu = GPUS[chip]
    for atom, rows, depth, is_transposed in itertools.product(
        matrix_atoms(gpu, dtypes.BF16, dtypes.F32), (32, 64, 256), (32, 64, 128), (False, True)
    ):
        if is_transposed and not (gpu.has("ldmatrix") or (gpu.has("transposing_read") and atom.shape[0] == 16)):
            continue
        tile = with_derived_swizzle(gpu, SharedTile((rows, depth), dtypes.BF16, is_transposed), atom.a)
        assert conflicts(gpu, tile, atom.a) == 0, (atom, tile)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.sampled
def test_the_emitted_code_has_no_conflicts_for_any_tile(form):
    def pick(kernel):
        return one_of_each((s for s in kernel.feasible_schedules() if s.tile_m == s.tile_n), "tile_m", "tile_k")

    operands = randn(128, 128, dtype=BF16), randn(128, 128, dtype=BF16, seed=1)
    for module in variants(FORMS[form], operands, pick, **GFX950):
        assert module.profile(operands).spans[0].bank_conflicts == 0, module.dispatches[0].schedule


def test_the_32x32_instruction_is_right_and_has_no_conflicts():
    def pick(kernel):
        return [
            replace(
                kernel.candidates[0],
                instruction="mfma.32x32x16.bf16",
                tile_m=128,
                tile_n=64,
                tile_k=128,
                waves_m=2,
                waves_n=2,
                stages=3,
            )
        ]

    a, b = small_integers(130, 256), small_integers(70, 256, seed=1)
    (module,) = variants(FORMS["NT"], (a, b), pick, **GFX950)
    assert "v_mfma_f32_32x32x16_bf16" in assembly(module)
    assert_exact(module(a, b), exact_product(a, b.T))
    assert module.profile([a, b]).spans[0].bank_conflicts == 0
