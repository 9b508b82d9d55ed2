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
    sequences,
    shapes,
    signals,
)
from tilecast.frontends.program import Converter

ML = "ai.onnx.ml"
_STANDARD = (control, layers, operators, quantized, recurrent, resizing, selection, sequences, shapes, signals)

DOMAINS: dict[str, Mapping[str, Converter]] = {
    "": {name: converter for part in _STANDARD for name, converter in part.CONVERTERS.items()},
    ML: ml.CONVERTERS,
    "com.microsoft": contrib.CONVERTERS,
}
