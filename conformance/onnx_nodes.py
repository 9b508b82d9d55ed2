"""The node tests that the onnx package generates, through `tilecast.onnx_backend`: `onnx_nodes.py [WORD...]`.

Words choose the cases whose names contain them. It fails if any case is neither passed nor refused.
"""

import argparse
import multiprocessing
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import cache

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import tilecast
from tilecast import onnx_backend

NOT_PLAIN = ("Bernoulli", "ImageDecoder", "Optional", "Random", "Sequence")


def is_plain(model: onnx.ModelProto) -> bool:
    """Whether it is a deterministic function of numeric tensors, in the standard's main domain."""
    values = [*model.graph.input, *model.graph.output]
    return all(value.type.tensor_type.elem_type not in (0, onnx.TensorProto.STRING) for value in values) and not any(
        node.domain.startswith(("ai.onnx.ml", "ai.onnx.preview.training")) or node.op_type.startswith(NOT_PLAIN)
        for node in model.graph.node
    )


@cache
def cases() -> dict:
    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in load_model_tests(kind="node") if is_plain(case.model)}


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def outcome(name: str) -> tuple[str, str]:
    case = cases()[name]
    try:
        prepared = onnx_backend.prepare(case.model, threads=1)
        for inputs, outputs in case.data_sets:
            results = prepared.run(list(map(as_array, inputs)))
            Runner.assert_similar_outputs(list(map(as_array, outputs)), results, case.rtol, case.atol)
    except tilecast.UnsupportedError as error:
        return "refused", str(error).splitlines()[:2][-1].strip()
    except Exception as error:
        return "FAILED", " ".join(f"{type(error).__name__}: {error}".split())[:300]
    return "passed", ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=[""])
    words = parser.parse_args().words
    names, counts = [name for name in cases() if any(word in name for word in words)], Counter()
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
        for name, (verdict, reason) in zip(names, pool.map(outcome, names, chunksize=8), strict=True):
            counts[verdict] += 1
            if reason:
                print(f"{verdict} {name}: {reason}", flush=True)
    print(f"of {len(names)} cases: " + ", ".join(f"{count} {verdict}" for verdict, count in counts.items()))
    return counts["FAILED"] > 0


if __name__ == "__main__":
    raise SystemExit(main())
