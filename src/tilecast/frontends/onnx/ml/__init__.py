"""Classical models, in the domain `ai.onnx.ml`."""

from tilecast.frontends.program import Converter

CONVERTERS: dict[str, Converter] = {}
