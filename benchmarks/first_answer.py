"""Seconds to a process's first answer, for packages that call onnxruntime: `first_answer.py [NAME...]`.

The first run on Tilecast has an empty cache. The others are the best of several, by turns.
"""

import os
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "conformance"))

from applications import APPLICATIONS, answer_of

ROUNDS = 5


def main() -> None:
    print("| Package | ONNX Runtime | Tilecast, warm | Tilecast, first |\n|---|---|---|---|")
    for name in sys.argv[1:] or APPLICATIONS:
        with tempfile.TemporaryDirectory() as cache:
            os.environ["TILECAST_CACHE_DIR"] = cache
            first = answer_of(name, "tilecast")[1]
            rounds = [[answer_of(name, engine)[1] for engine in ("onnxruntime", "tilecast")] for _ in range(ROUNDS)]
        theirs, ours = map(min, zip(*rounds, strict=True))
        print(f"| {name} | {theirs:.2f} | {ours:.2f} | {first:.1f} |", flush=True)


if __name__ == "__main__":
    main()
