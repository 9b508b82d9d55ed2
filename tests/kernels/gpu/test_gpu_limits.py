"""What a GPU's launches, transfers and shared memory can hold."""

import pytest
import torch
from support import as_module, randint, randn
from support.gpu import BF16, assembly, check_on, small_integers
from torch.nn import functional

import tilecast
from tilecast.runtime.gpu.program import kernel_codes

ROWS = torch.export.Dim("rows")


def compiled(function, *shapes, dtype=torch.int8, **options):
    examples = tuple(torch.empty(shape, dtype=dtype, device="meta") for shape in shapes)
    return tilecast.compile(as_module(function), examples, **options)


def launches(module):
    return module._archive.manifest.gpu.launches


@pytest.mark.parametrize("chip", ["sm_80", "gfx942"])
def test_dispatches_of_every_kind_can_be_split_into_launches(chip, monkeypatch, tmp_path):
    monkeypatch.setenv("TILECAST_CACHE_DIR", str(tmp_path))
    for user in ("kernels.gpu.base", "runtime.gpu.program"):
        monkeypatch.setattr(f"tilecast.{user}.most_blocks", lambda driver, threads: 2)

    def model(x, q, indices):
        attended = functional.scaled_dot_product_attention(q, q, q)
        return x.softmax(-1), x.cumsum(1), x.index_add(0, indices, x[:3]), q[0] @ q[0].flip(0).mT, attended

    arguments = randn(21, 70), small_integers(1, 5, 16, 32), randint(0, 21, 3)
    module = check_on({"target": chip, "device": "emulator"}, model, *arguments)
    split = {d.name for d, x in zip(module.dispatches, launches(module), strict=True) if x.takes_first_block}
    assert all(any(kind in name for name in split) for kind in ("softmax", "scan", "scatter", "matmul", "attention"))


@pytest.mark.parametrize(("chip", "most"), [("gfx942", 2**32 - 128), ("sm_80", 128 * (2**31 - 1))])
def test_only_a_dispatch_that_may_be_too_large_pays_for_it(chip, most):
    """An odd length gets a thread for each element."""
    for length, is_split in (most - 1, False), (most + 1, True):
        (launch,) = launches(compiled(torch.neg, (length,), target=chip))
        assert launch.takes_first_block == is_split


def test_dynamic_rows_may_take_more_threads_than_amd_can_launch():
    for chip, is_split in ("gfx942", True), ("sm_80", False):
        module = compiled(lambda x: x.amax(1), (9, 33), dynamic_shapes=(({0: ROWS},),), target=chip)
        assert launches(module)[0].takes_first_block == is_split


def test_dma_is_not_used_beyond_its_32_bit_offsets():
    def product(rows):
        return compiled(lambda a, b: a @ b.T, (rows, 4096), (256, 4096), dtype=BF16, target="gfx950")

    assert " lds" in assembly(product(2**19 - 2**13))
    assert " lds" not in assembly(product(2**19))


def test_a_kernel_with_more_shared_memory_than_the_card_has_is_refused():
    from tilecast.runtime.gpu.cuda import CudaDevice

    card = CudaDevice.__new__(CudaDevice)
    card.chip = "sm_86"
    card._shared_bytes = 99 * 1024
    module = compiled(lambda a, b: a @ b.T, (512, 4096), (4096, 4096), dtype=BF16, target="sm_80")
    assert card.can_run(module.target)
    with pytest.raises(tilecast.DeviceError, match="bytes of shared memory, but this sm_86 has 101376; compile"):
        card.load(kernel_codes(module._archive)[0])
