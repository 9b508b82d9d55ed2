"""The node tests that the onnx package generates, through `tilecast.onnx_backend`: `onnx_nodes.py [WORD...]`.

Words choose the cases whose names contain them. It fails if any does worse than `outcomes` records.
"""

import argparse
import re
import warnings
from functools import cache

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner
from tally import Ledger, Outcome, add_common_options, failure, tally

import tilecast
from tilecast import onnx_backend

RANDOM = ("Bernoulli", "Random")
KNOWN_DIFFERENCES = {
    r"(logsoftmax_small_log_probability|sce_small_loss)_.*_expanded(_ver18)?": (
        "its graph takes the logarithm of a sum that rounds to 1, but it expects the exact value"
    ),
    r"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "it counts what hangs over the padding's end, which ONNX Runtime and PyTorch do not"
    ),
    r"attention_4d_causal_fp16(_expanded)?": "it expects each step's rounding to f16, where attention stays in f32",
    r"training_dropout(_default)?(_mask)?": "it expects the random numbers of NumPy's generator",
    r"dft_inverse(_opset19)?": "it expects its reference's rounding error of 2e-7 where the exact value is 0",
}


def is_comparable(model: onnx.ModelProto) -> bool:
    """Whether it is deterministic, and for inference."""
    nodes = model.graph.node
    return not any(node.domain == "ai.onnx.preview.training" or node.op_type.startswith(RANDOM) for node in nodes)


@cache
def cases() -> dict:
    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in load_model_tests(kind="node") if is_comparable(case.model)}


def as_array(value):
    """Or a list of them, or None."""
    if value is None or isinstance(value, list):
        return value and list(map(as_array, value))
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def largest_error(expected: list, results: list, is_random: bool) -> float:
    """Dropout keeps other elements than the reference does, so only those that both keep count."""
    errors = []
    for want, got in zip(expected, results, strict=True):
        counts = (want != 0) & (got != 0) if is_random else np.full(want.shape, True)
        errors.append(np.abs(got.astype(float) - want.astype(float))[counts].max(initial=0))
    return float(np.max(np.nan_to_num(errors, nan=np.inf, posinf=np.inf)))


def outcome(name: str) -> Outcome:
    case = cases()[name]
    excuses = [reason for pattern, reason in KNOWN_DIFFERENCES.items() if re.fullmatch(f"test_{pattern}", name)]
    errors = []
    try:
        prepared = onnx_backend.prepare(case.model, threads=1)
        for inputs, outputs in case.data_sets:
            expected = list(map(as_array, outputs))
            results = prepared.run(list(map(as_array, inputs)))
            try:
                Runner.assert_similar_outputs(expected, results, case.rtol, case.atol)
            except AssertionError:
                if not excuses or [(y.dtype, y.shape) for y in results] != [(y.dtype, y.shape) for y in expected]:
                    raise
                errors.append(largest_error(expected, results, "dropout" in name))
    except tilecast.UnsupportedError as error:
        return Outcome("refused", str(error).splitlines()[:2][-1].strip())
    except Exception as error:
        return failure(error)
    return Outcome("different", excuses[0], max(errors)) if errors else Outcome("passed")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_common_options(parser)
    options = parser.parse_args()
    names = [name for name in cases() if any(word in name for word in options.words)]
    return Ledger("onnx_nodes").settle(tally(outcome, names, "cases"), options.record)


if __name__ == "__main__":
    raise SystemExit(main())
