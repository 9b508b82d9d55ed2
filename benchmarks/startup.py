"""Time the way to a first result, and the cost of a call, beside ONNX Runtime. `run.py` must have made the exports.

Each figure is the least of three, with the libraries imported and the files in the page cache.
"""

import argparse
import os
import tempfile
import timeit
from pathlib import Path

import numpy as np
from engines import run_onnxruntime
from models import MAIN
from run import EXPORTS_FOLDER, print_table
from sweep import write_model

import tilecast

THREADS = len(os.sched_getaffinity(0))


def first_result_row(folder, scratch):
    x = np.load(folder / "input.npy")
    tilecast.compile(folder / "model.onnx").save(scratch / "model.tcm")
    ways = [
        lambda: tilecast.load(scratch / "model.tcm")(x),
        lambda: tilecast.compile(folder / "model.onnx")(x),
        lambda: run_onnxruntime(folder, THREADS)[0](x),
    ]
    return [folder.name, *(f"{min(timeit.repeat(way, number=1, repeat=3)):.2f}" for way in ways)]


def call_row(scratch):
    write_model(scratch / "model.onnx", (4,), "y = Add(x, x)", {}, None)
    x = np.ones(4, np.float32)
    runs = [tilecast.compile(scratch / "model.onnx"), run_onnxruntime(scratch, THREADS)[0]]
    return [f"{min(timeit.repeat(lambda run=run: run(x), number=100_000, repeat=3)) * 10:.1f}" for run in runs]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=EXPORTS_FOLDER)
    folder = parser.parse_args().folder
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "TILECAST_CACHE_DIR": scratch}
        rows = [first_result_row(folder / name, Path(scratch)) for name in MAIN]
        print_table("Seconds to a first result.", ["model", "load", "warm compile", "onnxruntime"], rows)
        print_table(
            "Microseconds for a call that adds four numbers.", ["tilecast", "onnxruntime"], [call_row(Path(scratch))]
        )


if __name__ == "__main__":
    main()
