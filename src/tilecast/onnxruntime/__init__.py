"""ONNX Runtime's Python interface, over Tilecast. It needs no ONNX Runtime, and never hands work to it.

import tilecast.onnxruntime as ort

session = ort.InferenceSession("model.onnx")
(y,) = session.run(None, {"x": x})
"""

from typing import Any

import tilecast
from tilecast.frontends.description import Metadata as ModelMetadata
from tilecast.onnxruntime import capi
from tilecast.onnxruntime.binding import IOBinding
from tilecast.onnxruntime.installing import VERSION, install
from tilecast.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    set_seed,
)
from tilecast.onnxruntime.providers import get_all_providers, get_available_providers, get_device
from tilecast.onnxruntime.session import InferenceSession, NodeArg
from tilecast.onnxruntime.values import OrtValue

__version__ = VERSION
__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "capi",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]


def get_version_string() -> str:
    return VERSION


def get_build_info() -> str:
    return f"Tilecast {tilecast.__version__}, in place of ONNX Runtime {VERSION}"


def _nothing_to_set(*args: Any, **kwargs: Any) -> None:
    """Tilecast has no telemetry and no log, and needs no library but a GPU's driver."""


disable_telemetry_events = _nothing_to_set
enable_telemetry_events = _nothing_to_set
preload_dlls = _nothing_to_set
set_default_logger_severity = _nothing_to_set
set_default_logger_verbosity = _nothing_to_set


def __getattr__(name: str) -> Any:
    raise AttributeError(f"Tilecast stands in for onnxruntime here, and has no '{name}'")
