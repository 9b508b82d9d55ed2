"""All converters of ATen ops, by name. `operators` describes how they are called."""

from tilecast.frontends.torch import (
    collectives,
    control,
    creation,
    draws,
    images,
    layers,
    operators,
    quantized,
    reductions,
    signals,
    sizes,
    strided,
    views,
)

_FAMILIES = (
    collectives,
    control,
    creation,
    draws,
    images,
    layers,
    operators,
    quantized,
    reductions,
    signals,
    sizes,
    strided,
    views,
)
CONVERTERS = {name: converter for family in _FAMILIES for name, converter in family.CONVERTERS.items()}
