"""The ONNX front end."""

from tilecast.frontends.onnx.importer import import_onnx

__all__ = ["import_onnx"]
