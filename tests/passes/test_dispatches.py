"""The facts that speed depends on: what fuses, what is shared and what is folded. And the dispatches' names."""

import re

import pytest
import torch
import torch.nn.functional as F
from support import as_module, categories, check, randint, randn
from torch import nn

import tilecast

A = randn(8, 24)
B = randn(24, 40)
NAMES = {
    "elementwise_8x24_f32": (lambda a: a.exp() * a, A),
    "elementwise_8x24_f32xi1": (lambda a: a > 0, A),
    "broadcast_8x24_f32": (lambda a, b: a + b, A, randn(24)),
    "transpose_24x8_f32": (lambda a: a.T.contiguous(), A),
    "copy_16x24_f32": (lambda a, b: torch.cat([a, b]), A, A + 1),
    "reduction_8x24_f32": (lambda a: a.sum(1), A),
    "softmax_8x24_f32": (lambda a: a.softmax(1), A),
    "norm_8x24_f32": (nn.LayerNorm(24), A),
    "scan_8x24_f32": (lambda a: a.cumsum(1), A),
    "gather_5x24_i64xf32xf32": (nn.Embedding(8, 24), randint(0, 8, 5)),
    "scatter_8x24_i64xf32xf32": (lambda a, i: a.scatter(1, i, 0), A, randint(0, 24, 8, 2)),
    "matvec_8x24_f32": (torch.matmul, A, randn(24)),
    "matmul_8x40x24_f32": (lambda a, b: torch.einsum("ik,kj->ij", a, b).relu(), A, B),
    "matmul_16x40x24_bf16": (nn.Linear(24, 40).bfloat16(), randn(2, 8, 24).bfloat16()),
    "matmul_8x40x24_f16xf16xf32": (lambda a, b: (a @ b).float(), A.half(), B.half()),
    "batch_matmul_3x8x40x24_f32": (torch.bmm, randn(3, 8, 24), randn(3, 24, 40)),
    "contract_2x5x3x4_f32": (lambda a, b: torch.einsum("ikl,lkj->ij", a, b), randn(2, 3, 4), randn(4, 3, 5)),
    "conv_16x6x6x3x3x3_f32": (nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU()), randn(1, 3, 8, 8)),
    "matmul_16x64x3_f32": (nn.Conv2d(3, 16, 1), randn(1, 3, 8, 8)),
    "attention_2x8x24x8x24_f32": (lambda q: F.scaled_dot_product_attention(q, q, q), randn(2, 8, 24)),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", NAMES)
def test_one_dispatch_named_by_its_indexing(name):
    assert [dispatch.name for dispatch in check(*NAMES[name]).dispatches] == [f"main_dispatch_0_{name}"]


def test_dynamic_ranges_are_named_d():
    module = check(nn.Linear(24, 40), A, dynamic_shapes=({0: torch.export.Dim("rows")},))
    assert module.dispatches[0].name == "main_dispatch_0_matmul_Dx40x24_f32"


def encoder(layers):
    return nn.Sequential(
        *(nn.TransformerEncoderLayer(32, 4, 64, activation="gelu", batch_first=True) for _ in range(layers))
    )


def test_equal_layers_share_kernels_and_memory_but_not_names():
    few, many = (check(encoder(layers), randn(1, 20, 32)) for layers in (2, 6))
    assert categories(many) == ["matmul", "attention", "matmul", "norm", "matmul", "matmul", "norm"] * 6
    assert len({d.kernel for d in many.dispatches}) == len({d.kernel for d in few.dispatches}) == 6
    assert many.workspace_bytes == few.workspace_bytes
    assert len({str(d.sources) for d in many.dispatches}) == len(many.dispatches)
    for number, dispatch in enumerate(many.dispatches):
        assert re.fullmatch(rf"main_dispatch_{number}_\w+", dispatch.name, re.ASCII)


def test_common_subexpressions_run_once():
    assert categories(check(lambda a, b: (a @ b).sin() + (a @ b).sin(), A, B)) == ["matmul"]


def test_constants_fold_and_only_their_packed_form_is_kept():
    weights = randn(64, 24)
    module = check(lambda a: a @ (weights.softmax(0) * 2).T, A)
    assert categories(module) == ["matmul"]
    assert "packed at compile time" in module.dispatches[0].reasons[1]
    assert module.weight_bytes == weights.nbytes


def test_views_cost_nothing():
    module = check(lambda a: a.view(2, 4, 24).transpose(0, 1)[1:, :, ::2].reshape(6, 12).T.exp(), A)
    assert len(module.dispatches) == 1
    assert module.workspace_bytes == 0


def test_a_residual_block_is_its_convolutions():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.entry = nn.Conv2d(4, 32, 1)
            self.body = nn.Sequential(
                nn.Conv2d(32, 32, 3, 1, 1), nn.BatchNorm2d(32), nn.ReLU(True), nn.Conv2d(32, 32, 1)
            )

        def forward(self, x):
            x = self.entry(x)
            y = self.body(x)
            y += x
            return y.relu_()

    assert categories(check(Block(), randn(1, 4, 6, 6))) == ["matmul", "conv", "matmul"]


@pytest.mark.sampled
@pytest.mark.parametrize(("target", "register"), [("x86-64-v3", "ymm"), ("x86-64-v4", "zmm")])
@pytest.mark.parametrize(("m", "n"), [(96, 384), (88, 1936), (32, 192)])
@pytest.mark.parametrize("is_constant", [True, False])
def test_the_inner_loop_is_multiply_adds_with_no_spills(target, register, m, n, is_constant, tmp_path):
    weights = randn(64, n)
    product = as_module(lambda a, b: (a @ (weights if is_constant else b)).relu())
    module = tilecast.compile(product, (randn(m, 64), weights.clone()), target=target, dump=tmp_path)
    assembly = (tmp_path / f"{module.dispatches[0].name}.s").read_text()
    loop = max(re.split(r"^\.LBB\w+:", assembly, flags=re.MULTILINE), key=lambda block: block.count("vfmadd"))
    loop = re.split(r"\tj\w+\t", loop)[0]
    assert len(re.findall(rf"vfmadd\w+ps.*%{register}", loop)) > len(re.findall("vmov|vbroadcast", loop))
    assert "%rsp" not in loop
    assert target != "x86-64-v3" or "zmm" not in assembly


def test_dump_has_every_pass_and_dispatch_even_from_the_cache(tmp_path):
    net = encoder(2).eval()
    x = randn(1, 20, 32)
    tilecast.compile(net, (x,))
    module = tilecast.compile(as_module(net), (x,), dump=tmp_path)
    assert {"import", "simplify", "fuse", "fuse_attention"} <= {path.stem[3:] for path in tmp_path.glob("[0-9]*.ir")}
    for dispatch in module.dispatches:
        assert all(dispatch.name in (tmp_path / f"{dispatch.name}.{suffix}").read_text() for suffix in ("ll", "s"))
