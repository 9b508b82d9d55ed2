"""IREE's self-checking end-to-end tests: `iree_e2e.py IREE_CHECKOUT [WORD...] [--target CHIP]`.

Words choose the files whose paths contain them. It fails if any does worse than `outcomes` records.
"""

import argparse
import re
from functools import partial
from pathlib import Path

from tally import Ledger, Outcome, add_common_options, tally

import tilecast
from tilecast.cli.checking import run_checks

FOLDERS = ("stablehlo_ops", "tosa_ops", "linalg", "tensor_ops", "linalg_ext_ops", "regression", "stablehlo_models")
_OWN_GENERATOR = "it expects the numbers of IREE's generator, which the specification leaves to the implementation"
KNOWN_DIFFERENCES = {
    "stablehlo_ops/rng_normal.mlir": _OWN_GENERATOR,
    "stablehlo_ops/rng_uniform.mlir": _OWN_GENERATOR,
    "linalg/large_linalg_matmul.mlir": "it expects 20.28, from rounding each step to f16, where the exact sum is 20.48",
    "linalg_ext_ops/attention.mlir": "its soft cap expects scores scaled by log2(e), as IREE's are inside",
    "linalg_ext_ops/topk_v2.mlir": "it expects equal values in the order that IREE's unstable sort leaves them in",
    "regression/associative_reordering.mlir": "it expects the rounding errors of summing from left to right",
}


def outcome(root: Path, target: str | None, name: str) -> Outcome:
    """A check stops at its first wrong element, so that one gives the size of a difference."""
    try:
        run_checks(root / name, target, target and "emulator", 1)
    except tilecast.UnsupportedError as error:
        return Outcome("refused", str(error).splitlines()[0])
    except tilecast.TilecastError as error:
        mismatch = re.search(r"is (\S+), but (\S+) was expected", str(error))
        if name not in KNOWN_DIFFERENCES or mismatch is None:
            return Outcome("FAILED", str(error).splitlines()[0].replace(str(root), ""))
        reason = KNOWN_DIFFERENCES[name]
        size = 0 if reason is _OWN_GENERATOR else abs(float(mismatch[1]) - float(mismatch[2]))
        return Outcome("different", reason, size)
    return Outcome("passed")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    add_common_options(parser)
    parser.add_argument("--target", help="a GPU, whose code then runs in the emulator")
    options = parser.parse_args()
    root = options.checkout / "tests" / "e2e"
    files = [
        path for folder in FOLDERS for path in sorted((root / folder).rglob("*.mlir")) if "check." in path.read_text()
    ]
    names = [str(path.relative_to(root)) for path in files if any(word in str(path) for word in options.words)]
    if not names:
        parser.error(f"{root} has no such files")
    found = tally(partial(outcome, root, options.target), names, "files")
    return Ledger("iree_e2e").settle(found, options.record)


if __name__ == "__main__":
    raise SystemExit(main())
