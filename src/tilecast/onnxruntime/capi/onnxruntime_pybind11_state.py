"""The exceptions and the classes, under the name of ONNX Runtime's native module."""

from tilecast.onnxruntime.binding import IOBinding
from tilecast.onnxruntime.errors import *  # noqa: F403
from tilecast.onnxruntime.options import ExecutionMode, GraphOptimizationLevel, RunOptions, SessionOptions
from tilecast.onnxruntime.providers import get_available_providers, get_device
from tilecast.onnxruntime.session import InferenceSession, NodeArg
from tilecast.onnxruntime.values import OrtValue
