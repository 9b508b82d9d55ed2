"""Time TFLite files beside LiteRT with XNNPACK, on one thread. By default they are the published ones.

The two take turns, and each figure is the least CPU time of all turns. A call includes passing inputs and results.
"""

import argparse
import sys
import time
import timeit
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from run import print_table

import tilecast

sys.path.append(str(Path(__file__).parents[1] / "conformance"))
from published_tflite import WHEELS, path_of


def row(path, turns):
    interpreter = Interpreter(str(path), num_threads=1)
    try:
        interpreter.allocate_tensors()
    except RuntimeError:  # It lacks a custom operator.
        return None
    inputs = interpreter.get_input_details()
    outputs = [each["index"] for each in interpreter.get_output_details()]
    feeds = [np.random.default_rng(0).uniform(0, 2, each["shape"]).astype(each["dtype"]) for each in inputs]
    module = tilecast.compile(path, threads=1)

    def in_litert():
        for each, x in zip(inputs, feeds, strict=True):
            interpreter.set_tensor(each["index"], x)
        interpreter.invoke()
        return list(map(interpreter.get_tensor, outputs))

    ways = [lambda: module(*feeds), in_litert]
    timers = [timeit.Timer(way, timer=time.thread_time) for way in ways]
    ours, theirs = np.min([[min(timer.repeat(3, 1)) for timer in timers] for _ in range(turns)], 0)
    return [path.stem, f"{ours * 1e3:.3g}", f"{theirs * 1e3:.3g}", f"{theirs / ours:.2f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--turns", type=int, default=20)
    given = parser.parse_args()
    rows = [row(path, given.turns) for path in given.files or map(path_of, WHEELS)]
    print_table("Milliseconds for a call.", ["file", "tilecast", "LiteRT", "ratio"], filter(None, rows))


if __name__ == "__main__":
    main()
