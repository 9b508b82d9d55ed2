"""Time the published files beside ONNX Runtime, each at its two sizes: `published_files.py [WORD...]`.

Both run through `InferenceSession.run`, and the files keep their dynamic shapes.
"""

import argparse
import os
import sys
from functools import partial
from pathlib import Path

import numpy as np
from turns import figure, in_turns, summary

import tilecast.onnxruntime

sys.path.append(str(Path(__file__).parents[1] / "conformance"))
from published import FILES


def session(engine, path, threads):
    options = engine.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    return engine.InferenceSession(path, options)


def check(file, ours, theirs):
    """Roughly. `make test-published` has the bounds."""
    slack = 0.2 if file.has_quantised_activations else 1e-2
    assert np.linalg.norm(ours - theirs) <= slack * np.linalg.norm(theirs), file.name


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--threads", type=int, default=1)
    given = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    print("| File | First size (ms) | ORT | Lead | Second size | ORT | Lead |\n|---" + "|---:" * 6 + "|")
    leads = []
    for file in FILES:
        if not any(word in file.name for word in given.words):
            continue
        sessions = [session(engine, file.path(), given.threads) for engine in (tilecast.onnxruntime, onnxruntime)]
        cells = [file.name]
        for make in file.feeds:
            feed = make()
            check(file, *(each.run(None, feed)[0] for each in sessions))
            ours, theirs = in_turns([partial(each.run, None, feed) for each in sessions], given.threads)
            leads.append(theirs / ours)
            cells += [figure(ours * 1e3), figure(theirs * 1e3), f"{leads[-1]:.2f}x"]
        print(f"| {' | '.join(cells)} |", flush=True)
    print(f"\n{summary(leads, 1)}")


if __name__ == "__main__":
    main()
