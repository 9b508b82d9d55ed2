"""A tuning file from an earlier release loses no entry.

`tuning_version_1.json` is never made again. The release at 6905ff0 wrote it for the cases here, with the last candidate
of each kernel that had a choice.
"""

import numpy as np
from support import onnx_model
from support.paths import TESTS

from tilecast.compiler.options import Options
from tilecast.compiler.pipeline import compiling
from tilecast.compiler.tuning import Tuning
from tilecast.kernels.tuning import tuning_key
from tilecast.passes.split_contractions import split_contractions
from tilecast.program.dispatches import Dispatcher
from tilecast.targets import find_target
from tilecast.targets.cpu import host_cpu

TARGETS = ["x86-64-v3", "znver5", "sm_80", "sm_90a", "gfx950"]


def weights(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def perceptron(rows):
    body = "p = MatMul(x, u) q = Add(p, b) h = Gelu(q) r = MatMul(h, v) s = Add(r, x) y = LayerNormalization(s, g)"
    text = f"(float[{rows}, 256] x) => (float[{rows}, 256] y) {{ {body} }}"
    return onnx_model(text, u=weights(256, 512), b=weights(512), v=weights(512, 256), g=weights(256))


def convolutions():
    body = "a = Conv<strides = [2, 2]>(x, u) b = Relu(a) c = Conv<pads = [1, 1, 1, 1]>(b, v) y = Sigmoid(c)"
    text = f"(float[1, 16, 57, 57] x) => (float[1, 64, 28, 28] y) {{ {body} }}"
    return onnx_model(text, u=weights(64, 16, 3, 3), v=weights(64, 64, 3, 3))


def attention(length):
    shape = f"float[1, 4, {length}, 64]"
    body = "t = Transpose<perm = [0, 1, 3, 2]>(k) s = MatMul(q, t) p = Softmax(s) y = MatMul(p, v)"
    return onnx_model(f"({shape} q, {shape} k, {shape} v) => ({shape} y) {{ {body} }}")


CASES = [
    (perceptron(200), None),
    (perceptron("n"), "bf16"),
    (perceptron(200), "int8"),
    (perceptron(200), "int4-weights"),
    (convolutions(), None),
    (convolutions(), "bf16"),
    (attention(300), None),
    (attention("n"), "bf16"),
]


def kernels(choose):
    for target in TARGETS:
        for model, precision in CASES:
            with compiling(model, (), Options(find_target(target), 1, precision)) as compilation:
                backend = compilation.backend
                if precision == "int4-weights":  # Version 1 split no such sum. An entry serves only what it measured.
                    backend.passes[:] = [x for x in backend.passes if getattr(x, "func", x) is not split_contractions]
                dispatcher = Dispatcher(backend, host_cpu(), choose, lambda weights: None)
                yield from (each.kernel for each in dispatcher.routine("main", *compilation.graphs.values()).dispatches)


def test_every_entry_of_version_1_finds_its_kernel_and_its_schedule(monkeypatch):
    monkeypatch.setenv("TILECAST_TUNING_FILE", str(TESTS / "tuning_version_1.json"))
    stored = Tuning.read()
    chosen = {tuning_key(kernel): vars(kernel.schedule) for kernel in kernels(stored.choose) if kernel.candidates}
    assert len(stored.schedules) > 40
    assert [key for key, fields in stored.schedules.items() if not fields.items() <= chosen.get(key, {}).items()] == []
