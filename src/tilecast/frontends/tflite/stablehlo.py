"""The operations of StableHLO that the converters from JAX and PyTorch leave in a TFLite file."""

from tilecast.frontends.program import Converters

CONVERTERS = Converters()
