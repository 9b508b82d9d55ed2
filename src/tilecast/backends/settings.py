"""What a back end is told of a compilation, apart from the chip."""

from dataclasses import dataclass

from tilecast.encodings import ENCODINGS, Encoding
from tilecast.support.dtypes import BF16, F16, TF32, DType

_ROUNDINGS = {"bf16": BF16, "f16": F16, "tf32": TF32}


def precisions() -> list[str]:
    return [*_ROUNDINGS, "int8", *(f"{name}-weights" for name in ENCODINGS)]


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
    def encoding(self) -> Encoding | None:
        name, _, kind = (self.precision or "").rpartition("-")
        return ENCODINGS[name] if kind == "weights" else None
