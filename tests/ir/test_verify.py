"""Planted faults in either IR get an error that names the stage."""

import pytest
import torch
from support import as_module, randn

import tilecast
from tilecast.backends import cpu as cpu_backend
from tilecast.codegen.llvm.cpu import to_llvm
from tilecast.codegen.llvm.statements import Statements
from tilecast.ir import expr
from tilecast.ir.expr import ZERO, axis, const, lane, variable
from tilecast.ir.expr.scalar import load
from tilecast.ir.kernel import Builder, Function, effects
from tilecast.support.dtypes import F32, POINTER
from tilecast.targets.cpu import OLDEST_CPU

DATA = variable("data", POINTER)


def reading_after_the_loop(code):
    with code.loop(4) as i:
        x = code.let(load(DATA, i, F32))
    code.store(DATA, 0, x)


def branching_on_lanes(code):
    with code.when(load(DATA, lane(4), F32) > 0):
        code.store(DATA, 0, const(1, F32))


@pytest.mark.parametrize(
    ("plant", "fault"),
    [
        (reading_after_the_loop, "v1 is read outside its scope"),
        (branching_on_lanes, "a branch depends on a vector"),
        (lambda code: code.assign(code.local(ZERO), const(1, F32)), "a value of type f32 stands where index must"),
        (lambda code: code.emit(effects.Barrier()), "this chip has no Barrier"),
    ],
)
def test_a_malformed_kernel_is_not_printed(plant, fault):
    plant(code := Builder())
    with pytest.raises(tilecast.InternalError, match=f"the kernel IR of planted is malformed: {fault}"):
        to_llvm([Function("planted", (DATA,), code.body)], OLDEST_CPU)


@pytest.mark.sampled
@pytest.mark.parametrize("target", ["x86-64-v2", "riscv64", "sm_90a", "gfx950"])
def test_printers_build_no_expressions(monkeypatch, tmp_path, target):
    def without_new_expressions(emit):
        def guarded(*args):
            with monkeypatch.context() as patch:
                patch.setattr(expr, "_interned", None)
                return emit(*args)

        return guarded

    def model(x, w, n):
        return (x[:, ::2] @ w).softmax(1).erf(), n // n.flip(0), x.half().sum(1)

    monkeypatch.setattr(Statements, "_block", without_new_expressions(Statements._block))
    inputs = randn(70, 128).bfloat16(), randn(64, 50).bfloat16(), torch.arange(37)
    tilecast.compile(as_module(model), inputs, target=target, dump=tmp_path)
    assert len(list(tmp_path.rglob("*.ll"))) >= 4


def test_a_pass_that_leaves_a_stray_axis_is_named(monkeypatch):
    def careless(graph):
        return graph.rewrite(lambda tensor, body: tensor.with_body(body + axis("stray", 3).to(F32)))

    monkeypatch.setattr(cpu_backend, "fuse", careless)
    with pytest.raises(tilecast.InternalError, match="after careless: the tensor from 'neg' reads stray"):
        tilecast.compile(as_module(torch.neg), (randn(4),))
