"""The converters of each domain of operations."""

from collections.abc import Mapping

from tilecast.frontends.onnx import (
    contrib,
    control,
    layers,
    ml,
    operators,
    quantized,
    recurrent,
    resizing,
    selection,
    shapes,
    signals,
)
from tilecast.frontends.program import Converter

_STANDARD = (control, layers, operators, quantized, recurrent, resizing, selection, shapes, signals)

DOMAINS: dict[str, Mapping[str, Converter]] = {
    "": {name: converter for part in _STANDARD for name, converter in part.CONVERTERS.items()},
    "ai.onnx.ml": ml.CONVERTERS,
    "com.microsoft": contrib.CONVERTERS,
}
