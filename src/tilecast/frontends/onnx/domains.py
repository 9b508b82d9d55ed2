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
from tilecast.frontends.onnx.ml import ngrams
from tilecast.frontends.program import Converter

ML = "ai.onnx.ml"
_STANDARD = (control, layers, ngrams, operators, quantized, recurrent, resizing, selection, sequences, shapes, signals)

DOMAINS: dict[str, Mapping[str, Converter]] = {
    "": {name: converter for part in _STANDARD for name, converter in part.CONVERTERS.items()},
    ML: ml.CONVERTERS,
    "com.microsoft": contrib.CONVERTERS,
    "com.microsoft.nchwc": contrib.refused.NCHWC,
}
