"""An ONNX model's values as others compute them, for `tilecast run --compare`."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import numpy as np
import onnx

from tilecast.errors import UnsupportedError
from tilecast.frontends.files import ModelFiles
from tilecast.frontends.onnx.importer import in_dependency_order
from tilecast.frontends.onnx.tensors import TensorReader
from tilecast.runtime.arrays import Array


def evaluate(path: Path, inputs: Mapping[str, Array], names: Sequence[str]) -> tuple[str, dict[str, Array]]:
    """Says who computed them: ONNX Runtime if it is installed and can, or else onnx's reference, which is slow."""
    model = onnx.load_model_from_string(path.read_bytes())
    names = list(dict.fromkeys(names))
    declared = {value.name for value in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in declared)
    with suppress(Exception):  # Its exceptions have no base of their own.
        return "ONNX Runtime", dict(zip(names, _in_onnx_runtime(model, path, inputs, names), strict=True))
    try:
        return "onnx's reference", dict(zip(names, _in_reference(model, path, inputs, names), strict=True))
    except Exception as error:
        raise UnsupportedError(f"neither ONNX Runtime nor onnx's reference could run {path}: {error}") from None


def _in_onnx_runtime(model: onnx.ModelProto, path: Path, inputs: Mapping[str, Array], names: list[str]) -> list[Array]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    runtime = import_module("onnxruntime")
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(path.absolute().parent)
    )
    session = runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=0)
    return list(session.run(names, dict(inputs)))


def _in_reference(model: onnx.ModelProto, path: Path, inputs: Mapping[str, Array], names: list[str]) -> list[Array]:
    reader = TensorReader(path, ModelFiles())
    graph = model.graph
    weights = {tensor.name: reader.read(tensor) for tensor in graph.initializer}
    ordered = onnx.GraphProto(node=in_dependency_order(graph.node), input=graph.input, output=graph.output)
    graph.CopyFrom(ordered)
    with np.errstate(all="ignore"):
        results = import_module("onnx.reference").ReferenceEvaluator(model).run(names, {**weights, **inputs})
    return list(map(np.asarray, results))
