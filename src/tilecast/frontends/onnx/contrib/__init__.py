"""ONNX Runtime's own operations, in the domain `com.microsoft`."""

from tilecast.frontends.program import Converter

CONVERTERS: dict[str, Converter] = {}
