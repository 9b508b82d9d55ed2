"""What a user chooses of a compilation."""

from dataclasses import dataclass

from tilecast.backends.settings import precisions
from tilecast.errors import InputError
from tilecast.support.files import PathLike
from tilecast.targets import Target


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
        if self.precision not in (None, *precisions()):
            raise InputError(f"unknown precision {self.precision!r}; the known ones are {', '.join(precisions())}")
