"""What a back end is told of a compilation, apart from the chip."""

from dataclasses import dataclass

from tilecast.support.dtypes import BF16, F16, TF32, DType

_ROUNDINGS = {"bf16": BF16, "f16": F16, "tf32": TF32}
_WEIGHT_BITS = {"int8-weights": 8, "int4-weights": 4}
PRECISIONS = (*_ROUNDINGS, "int8", *_WEIGHT_BITS)


@dataclass(frozen=True)
class Settings:
    precision: str | None = None
    dma: bool = True
    functions: int = 1

    @property
    def rounding(self) -> DType | None:
        """The float type that the operands of contractions are rounded to."""
        return _ROUNDINGS.get(self.precision or "")

    @property
    def weight_bits(self) -> int | None:
        return _WEIGHT_BITS.get(self.precision or "")

    @property
    def lays_out_weights(self) -> bool:
        """Whether weights get one form for all kernels, because they are narrow or several functions share them."""
        return self.weight_bits is not None or self.functions > 1
