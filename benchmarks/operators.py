"""Each family of irregular operations beside ONNX Runtime, on a small and a large input: `operators.py [WORD...]`."""

import argparse
import os
from functools import partial

import numpy as np
import onnx.parser
from turns import in_turns

import tilecast
from tilecast.runtime.machine import available_cores

RNG = np.random.default_rng(0)
TYPES = {"float32": "float", "int64": "int64", "bool": "bool"}


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def boxes(count):
    corners = RNG.random((1, count, 2), np.float32) * 100
    return np.concatenate([corners, corners + 5 + RNG.random((1, count, 2), np.float32) * 20], -1)


def recurrent(op, gates, steps, batch, width):
    weights = {name: normal(1, gates * width, width) / width for name in "wr"}
    return f"y = {op}<hidden_size = {width}>(x, w, r)", {"x": normal(steps, batch, width)}, weights


LOOP = """y = Loop(n, "", x) <body = turn (int64 i, bool c, float[?, ?] v) => (bool d, float[?, ?] u) {
    d = Identity(c)  p = MatMul(v, w)  u = Tanh(p) }>"""
BRANCH = """s = ReduceSum<keepdims = 0>(x)  c = Greater(s, zero)
    y = If(c) <then_branch = t () => (float[?] a) { a = Tanh(x) }, else_branch = e () => (float[?] b) { b = Exp(x) }>"""
# Each makes the nodes, the inputs and the constants for a size, and comes with a small and a large one.
FAMILIES = {
    "top-k": (
        lambda rows, n, k: ("y, i = TopK(x, k)", {"x": normal(rows, n)}, {"k": [k]}),
        (1, 1000, 5),
        (64, 50000, 50),
    ),
    "sort": (lambda rows, n: ("y, i = TopK(x, k)", {"x": normal(rows, n)}, {"k": [n]}), (1, 300), (4, 100000)),
    "scatter": (
        lambda n: (
            'y = ScatterElements<reduction = "add">(x, i, x)',
            {"x": normal(n), "i": RNG.integers(n, size=n)},
            {},
        ),
        (500,),
        (2**21,),
    ),
    "scatter rows": (
        lambda n: (
            "y = ScatterND(x, i, u)",
            {"x": normal(n, 256), "i": RNG.permutation(n)[: n // 4, None], "u": normal(n // 4, 256)},
            {},
        ),
        (16,),
        (2**14,),
    ),
    "cumulative": (lambda rows, n: ("y = CumSum(x, a)", {"x": normal(rows, n)}, {"a": 1}), (1, 500), (512, 4096)),
    "nonzero": (lambda n: ("y = NonZero(x)", {"x": normal(n, n) > 0.5}, {}), (20,), (1500,)),
    "compress": (
        lambda n: ("y = Compress<axis = 0>(x, m)", {"x": normal(n, 16), "m": normal(n) > 0}, {}),
        (100,),
        (200000,),
    ),
    "unique": (lambda n: ("y, a, b, c = Unique(x)", {"x": RNG.integers(n // 3, size=n)}, {}), (200,), (200000,)),
    "suppression": (
        lambda classes, n: (
            "y = NonMaxSuppression(b, s, k, o, t)",
            {"b": boxes(n), "s": normal(1, classes, n)},
            {"k": [100], "o": np.float32([0.5]), "t": np.float32([1.5])},
        ),
        (1, 200),
        (80, 8400),
    ),
    "roi align": (
        lambda n, c: (
            "y = RoiAlign<output_height = 7, output_width = 7, sampling_ratio = 2>(x, b, i)",
            {"x": normal(1, c, 128, 128), "b": boxes(n)[0], "i": np.zeros(n, int)},
            {},
        ),
        (4, 16),
        (300, 256),
    ),
    "fourier": (lambda rows, n: ("y = DFT(x)", {"x": normal(rows, n, 2)}, {}), (1, 256), (256, 4096)),
    "spectrogram": (
        lambda n: ("y = STFT(x, s, w)", {"x": normal(1, n, 1)}, {"s": 160, "w": normal(400)}),
        (1600,),
        (480000,),
    ),
    "random": (lambda n: ("y = RandomNormalLike(x)", {"x": normal(n)}, {}), (500,), (2**21,)),
    "lstm": (lambda *size: recurrent("LSTM", 4, *size), (20, 1, 32), (200, 16, 512)),
    "gru": (lambda *size: recurrent("GRU", 3, *size), (20, 1, 32), (200, 1, 512)),
    "loop": (
        lambda rows, n: (LOOP, {"x": normal(rows, n), "n": np.array(100)}, {"w": normal(n, n) / n}),
        (1, 16),
        (64, 512),
    ),
    "branch": (lambda n: (BRANCH, {"x": normal(n)}, {"zero": np.float32(0)}), (100,), (2**21,)),
    "shape from data": (
        lambda n: ("r = Reshape(x, s)  y = Softmax(r)", {"x": normal(n * n), "s": np.array([-1, n])}, {}),
        (20,),
        (1024,),
    ),
    "antialiasing": (
        lambda n: (
            'y = Resize<mode = "linear", antialias = 1>(x, "", "", s)',
            {"x": normal(1, 3, n, n)},
            {"s": [1, 3, n // 3, n // 3]},
        ),
        (32,),
        (1024,),
    ),
    "grid sample": (
        lambda n: ("y = GridSample(x, g)", {"x": normal(1, 16, n, n), "g": normal(1, n, n, 2) / 2}, {}),
        (8,),
        (256,),
    ),
    "determinant": (lambda count, n: ("y = Det(x)", {"x": normal(count, n, n)}, {}), (1, 4), (1000, 16)),
}


def compare(nodes, inputs, constants, threads):
    import onnxruntime

    declared = ", ".join(f"{TYPES[x.dtype.name]}{list(x.shape) or ''} {name}" for name, x in inputs.items())
    result = "int64" if any(op in nodes for op in ("NonZero", "Unique", "NonMax")) else "float"
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 20]> main ({declared}) => ({result}[] y) {{ {nodes} }}'
    )
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    module = tilecast.compile(model, threads=threads)
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    runs = lambda given: module(*given.values()), lambda given: session.run(None, given)[0]
    ours, theirs = (run(inputs) for run in runs)
    assert ours.shape == theirs.shape and (
        "Random" in nodes or np.abs(ours - theirs).max() <= 1e-3 * np.abs(theirs).max()
    )
    return np.array(in_turns([partial(run, inputs) for run in runs], threads, 9, 0.03)) * 1e6, module


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=[""])
    words = parser.parse_args().words
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    print("| family | small (µs) | ONNX Runtime | large (µs) | ONNX Runtime |\n" + "|---" * 5 + "|")
    for name, (make, *sizes) in FAMILIES.items():
        if any(word in name for word in words):
            times = (compare(*make(*size), available_cores())[0] for size in sizes)
            print(
                f"| {name} | "
                + " | ".join(f"{time:.3g}" if time < 100 else f"{time:,.0f}" for pair in times for time in pair)
                + " |",
                flush=True,
            )


if __name__ == "__main__":
    main()
