"""Time single operations of seeded random shapes beside ONNX Runtime and OpenVINO, and plot the ratios."""

import argparse
import os
import random
import statistics
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from engines import run_onnxruntime, run_openvino
from turns import in_turns, log_uniform

import tilecast

# Each kind gives a description, the input's shape, the nodes from x to y, and the constants or their shapes.


def gemm(rng):
    m = log_uniform(rng, 1, 2048)
    n, k = (log_uniform(rng, 32, 4096, rng.choice([1, 16, 64])) for _ in range(2))
    return f"{m}x{n}x{k}", (m, k), "p = MatMul(x, w) y = Add(p, b)", {"w": (k, n), "b": (n,)}


def convolution(rng):
    side = log_uniform(rng, 7, 112)
    size = rng.choice([1, 3, 3, 5])
    stride = rng.choice([1, 1, 2])
    inputs, outputs = (log_uniform(rng, 16, min(512, 8192 // side), 8) for _ in range(2))
    groups = inputs if size > 1 and rng.random() < 0.3 else 1
    outputs = inputs if groups > 1 else outputs
    conv = f"Conv<strides = {[stride] * 2}, pads = {[size // 2] * 4}, group = {groups}>"
    weights = {"w": (outputs, inputs // groups, size, size), "b": (outputs,)}
    name = f"{inputs}>{outputs} {side}x{side} k{size} s{stride} g{groups}"
    return name, (1, inputs, side, side), f"c = {conv}(x, w, b) y = Relu(c)", weights


def attention(rng):
    heads = log_uniform(rng, 1, 32)
    length = log_uniform(rng, 8, 1024)
    depth = rng.choice([32, 64, 80, 128])
    nodes = """q, k, v = Split<axis = 0, num_outputs = 3>(x) t = Transpose<perm = [0, 1, 3, 2]>(k)
        d = MatMul(q, t) s = Mul(d, scale) p = Softmax(s) y = MatMul(p, v)"""
    return f"{heads}x{length}x{depth}", (3, heads, length, depth), nodes, {"scale": np.float32(depth**-0.5)}


def reduction(rng):
    rows, columns = log_uniform(rng, 2, 4096), log_uniform(rng, 8, 4096)
    op = rng.choice(["ReduceSum", "ReduceMax", "Softmax", "LayerNormalization"])
    axis = rng.randrange(2)
    nodes = {"Softmax": f"y = Softmax<axis = {axis}>(x)", "LayerNormalization": "y = LayerNormalization(x, w)"}
    constants = {"w": (columns,)} if op == "LayerNormalization" else {} if op in nodes else {"axes": np.array([axis])}
    return f"{op} {rows}x{columns} axis {axis}", (rows, columns), nodes.get(op, f"y = {op}(x, axes)"), constants


KINDS = {kind.__name__: kind for kind in (gemm, convolution, attention, reduction)}


def write_model(path, shape, nodes, constants, numbers):
    signature = f"(float{list(shape)} x) => (float[{', '.join('?' * len(shape))}] y)"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> main {signature} {{ {nodes} }}')
    for name, value in constants.items():
        array = numbers.standard_normal(value, np.float32) if isinstance(value, tuple) else np.asarray(value)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.save(model, path)


def compare(kind, seed, threads):
    name, shape, nodes, constants = KINDS[kind](random.Random(f"{kind} {seed}"))
    numbers = np.random.default_rng(seed)
    x = numbers.standard_normal(shape, np.float32)
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder, "model.onnx"), shape, nodes, constants, numbers)
        runs = [tilecast.compile(Path(folder, "model.onnx"), threads=threads)]
        runs += [engine(Path(folder), threads)[0] for engine in (run_onnxruntime, run_openvino)]
    expected = runs[1](x)
    assert np.abs(runs[0](x) - expected).max() <= 1e-4 * np.abs(expected).max(), name
    ours, *rivals = np.array(in_turns([partial(run, x) for run in runs], threads)) * 1e6
    ratio = min(rivals) / ours
    print(f"{kind:12} {seed:3} {name:40} {ours:9.1f} {rivals[0]:9.1f} {rivals[1]:9.1f} {ratio:6.2f}x", flush=True)
    return ratio


def plot(ratios, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(7, 3), layout="constrained")
    for row, values in enumerate(ratios.values()):
        axes.scatter(values, row + np.linspace(-0.25, 0.25, len(values)), s=12)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="the faster rival's time / Tilecast's time")
    axes.set_xticks(ticks := [0.5, 0.8, 1, 1.5, 2, 3, 5], [f"{tick}x" for tick in ticks])
    axes.set_yticks(range(len(ratios)), list(ratios))
    axes.minorticks_off()
    axes.invert_yaxis()
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", default=list(KINDS), choices=KINDS)
    parser.add_argument("--seeds", nargs=2, type=int, default=[0, 50], metavar=("FIRST", "END"), help="for each kind")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    print(f"{'microseconds':57} {'tilecast':>9} {'ORT':>9} {'OpenVINO':>9}")
    threads = len(os.sched_getaffinity(0))
    ratios = {kind: [compare(kind, seed, threads) for seed in range(*options.seeds)] for kind in options.kinds}
    for kind, values in ratios.items():
        print(f"{kind}: least {min(values):.2f}x, geometric mean {statistics.geometric_mean(values):.2f}x")
    if options.plot:
        plot(ratios, options.plot)


if __name__ == "__main__":
    main()
