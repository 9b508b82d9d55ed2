"""ONNX Runtime's own operations, in the domain `com.microsoft`. See `schema` for how their converters are written."""

from tilecast.frontends.onnx.contrib import (
    attention,
    experts,
    fused,
    grouped_query,
    integers,
    low_bits,
    norms,
    refused,
    rotary,
    stateful,
    tensors,
)
from tilecast.frontends.onnx.contrib.schema import checked
from tilecast.frontends.program import Converter

_PARTS = (attention, experts, fused, grouped_query, integers, low_bits, norms, rotary, stateful, tensors)

CONVERTERS: dict[str, Converter] = {
    **{name: checked(converter) for part in _PARTS for name, converter in part.CONVERTERS.items()},
    **refused.CONVERTERS,
}
