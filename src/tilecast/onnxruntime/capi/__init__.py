"""Where ONNX Runtime keeps its native classes. Packages import the exceptions from here."""

from tilecast.onnxruntime.capi import onnxruntime_pybind11_state

_pybind_state = onnxruntime_pybind11_state
onnxruntime_inference_collection = onnxruntime_pybind11_state
