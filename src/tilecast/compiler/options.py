"""What a user chooses of a compilation."""

from dataclasses import dataclass, replace

from tilecast.errors import InputError
from tilecast.support.dtypes import BF16, F16, TF32
from tilecast.support.files import PathLike
from tilecast.targets import Target
from tilecast.targets.cpu import Cpu

ROUNDINGS = {"bf16": BF16, "f16": F16, "tf32": TF32}
WEIGHT_BITS = {"int8-weights": 8, "int4-weights": 4}
PRECISIONS = (*ROUNDINGS, "int8", *WEIGHT_BITS)


@dataclass(frozen=True)
class Options:
    target: Target
    threads: int
    precision: str | None = None
    dump: PathLike | None = None
    device: str | None = None
    dma: bool = True
    external_parameters: bool = False
    overridden: frozenset[str] = frozenset()  # Inputs with a default that are to be ordinary inputs.

    def __post_init__(self) -> None:
        if self.precision not in (None, *PRECISIONS):
            raise InputError(f"unknown precision {self.precision!r}; the known ones are {', '.join(PRECISIONS)}")

    @property
    def chip(self) -> Target:
        """The target, with what the options allow it and forbid it."""
        if isinstance(self.target, Cpu):
            return self.target
        chosen = {"tf32": self.precision == "tf32", "dma_turned_off": not self.dma}
        return replace(self.target, features=self.target.features.union(filter(chosen.get, chosen)))
