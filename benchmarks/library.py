"""A model called from C, beside the same module called from Python: `library.py [MODEL]`. Prints a Markdown table.

Each has a process of its own. They take turns in short rounds, and a time is the median over all rounds.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from models import MODELS
from run import EXPORTS_FOLDER, HERE, SETTLE_SECONDS, print_table

import tilecast

# Each answers a line with the seconds of so many calls.
IN_C = """
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include "model.h"

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

int main(void) {
    void *x = malloc(INPUT_BYTES), *y = malloc(RESULT_BYTES);
    model_t *model = model_create(THREADS);
    if (!fread(x, INPUT_BYTES, 1, fopen("input", "rb"))) return 1;
    for (int calls; scanf("%d", &calls) == 1; puts(""), fflush(stdout))
        while (calls--) {
            double start = now();
            if (model_run(model, x, y)) return 1;
            printf("%.9f ", now() - start);
        }
    return !fwrite(y, RESULT_BYTES, 1, fopen("result", "wb"));
}
"""
IN_PYTHON = """
import sys, timeit, numpy, tilecast
module, x = tilecast.load("model.tcm", threads=int(sys.argv[1])), numpy.load("input.npy")
for calls in sys.stdin:
    print(*timeit.repeat(lambda: module(x), number=1, repeat=int(calls)), flush=True)
"""


def measure(module, x, folder, options):
    y = module(x)
    commands = {"Python": [sys.executable, "-c", IN_PYTHON, str(options.threads)]}
    module.save(folder / "model.tcm")
    np.save(folder / "input.npy", x)
    x.tofile(folder / "input")
    (folder / "main.c").write_text(IN_C)
    macros = [f"-DINPUT_BYTES={x.nbytes}", f"-DRESULT_BYTES={y.nbytes}", f"-DTHREADS={options.threads}"]
    for suffix in ("so", "o"):
        tilecast.save_library(module, folder / f"model.{suffix}")
        subprocess.run(["cc", "-O2", *macros, "main.c", f"./model.{suffix}", "-o", suffix], cwd=folder, check=True)
        commands[f"C, model.{suffix}"] = [folder / suffix]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": folder}
    processes = {name: subprocess.Popen(command, **pipes) for name, command in commands.items()}
    times = {name: [] for name in processes}
    for _ in range(options.rounds):
        for name, process in processes.items():
            time.sleep(SETTLE_SECONDS)
            print(options.calls, file=process.stdin, flush=True)
            times[name] += map(float, process.stdout.readline().split())
    for name, process in processes.items():
        process.communicate()
        assert name == "Python" or (folder / "result").read_bytes() == y.tobytes()
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="minilm", choices=MODELS)
    for name, default in (("--threads", 2), ("--rounds", 15), ("--calls", 40)):
        parser.add_argument(name, type=int, default=default)
    options = parser.parse_args()
    exported = EXPORTS_FOLDER / options.model
    if not (exported / "expected.npy").exists():
        subprocess.run([sys.executable, HERE / "models.py", options.model, exported, "expected.npy"], check=True)
    module = tilecast.compile(exported / "model.onnx")
    x = np.load(exported / "input.npy")
    with tempfile.TemporaryDirectory() as folder:
        times = measure(module, x, Path(folder), options)
    rows = [[name, f"{1e3 * statistics.median(each):.2f}", f"{1e3 * min(each):.2f}"] for name, each in times.items()]
    print_table(f"{options.model} on {options.threads} threads", ["caller", "median, ms", "least, ms"], rows)


if __name__ == "__main__":
    main()
