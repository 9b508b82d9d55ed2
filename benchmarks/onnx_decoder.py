"""A decoder from onnxruntime-genai's builder, beside ONNX Runtime: prompts, and steps over a cache that grows."""

import argparse
import os
import time

import numpy as np

import tilecast

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

CALLS = [(1, 16), (1, 500), (1, 2000), (8, 200), (128, 0), (512, 0)]  # New tokens, and earlier ones.


def inputs_for(session, new, earlier, depth):
    random = np.random.default_rng(0)
    given = {
        "input_ids": random.integers(0, 1000, (1, new)),
        "attention_mask": np.ones((1, earlier + new), np.int64),
    }
    for x in session.get_inputs():
        if x.name.startswith("past"):
            given[x.name] = random.standard_normal((1, x.shape[1], earlier, depth), np.float32)
    return given


def seconds(function, *arguments, **named):
    start = time.perf_counter()
    function(*arguments, **named)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the model.onnx that the builder wrote with -p int4 -e cpu")
    parser.add_argument("--head-size", type=int, default=64)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=10)
    arguments = parser.parse_args()
    module = tilecast.compile(arguments.model, threads=arguments.threads)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = arguments.threads
    session = onnxruntime.InferenceSession(arguments.model, options)
    print("| New tokens | Earlier tokens | Tilecast, ms | ONNX Runtime, ms | Speed-up |\n|---|---|---|---|---|")
    for new, earlier in CALLS:
        given = inputs_for(session, new, earlier, arguments.head_size)
        rounds = [(seconds(module, **given), seconds(session.run, None, given)) for _ in range(arguments.rounds)]
        ours, theirs = np.min(rounds, 0) * 1e3
        print(f"| {new} | {earlier} | {ours:.1f} | {theirs:.1f} | {theirs / ours:.2f} |")


if __name__ == "__main__":
    main()
