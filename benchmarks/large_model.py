"""How the time and the memory of `tilecast compile` grow with a model: python benchmarks/large_model.py [GIB ...]

Each model is a chain of 2048 x 2048 layers in an ONNX file with external data, compiled with an empty cache. The
results are checked, since offsets pass 2^32 here.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

import tilecast

WIDTH = 2048


def write_model(folder: Path, layers: int, x: np.ndarray) -> np.ndarray:
    """Returns its result for `x`. Each layer permutes in a way of its own, so the result is exact."""
    nodes = " ".join(f"p{n} = MatMul(x{n}, w{n}) x{n + 1} = Relu(p{n})" for n in range(layers))
    signature = f"(float[1, {WIDTH}] x0) => (float[1, {WIDTH}] x{layers})"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> main {signature} {{ {nodes} }}')
    with (folder / "weights").open("wb") as file:
        for n in range(layers):
            tensor = model.graph.initializer.add(name=f"w{n}", data_type=onnx.TensorProto.FLOAT, dims=[WIDTH, WIDTH])
            tensor.data_location = onnx.TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value="weights")
            tensor.external_data.add(key="offset", value=str(file.tell()))
            weights = np.eye(WIDTH, dtype=np.float32)[np.random.default_rng(n).permutation(WIDTH)]
            weights.tofile(file)
            x = x @ weights
    onnx.save(model, folder / "model.onnx")
    return x


def measure(gib: float) -> tuple[float, float, float]:
    """Seconds, those of the CPU, and the most GiB resident, which counts the mapped source."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        x = np.arange(WIDTH, dtype=np.float32)[None]
        expected = write_model(folder, round(gib * 2**30 / (4 * WIDTH**2)), x)
        start = time.perf_counter()
        environment = os.environ | {"TILECAST_CACHE_DIR": str(folder / "cache")}
        process = subprocess.Popen(
            [sys.executable, "-m", "tilecast", "compile", folder / "model.onnx"], env=environment
        )
        usage = os.wait4(process.pid, 0)[2]
        seconds = time.perf_counter() - start
        np.testing.assert_array_equal(tilecast.load(folder / "model.tcm")(x), expected)
    return seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**20


if __name__ == "__main__":
    for size in map(float, sys.argv[1:] or ["0.45", "1.5", "4.5"]):
        print("{} GiB of weights: {:.1f} s, {:.1f} CPU s, {:.2f} GiB resident".format(size, *measure(size)), flush=True)
