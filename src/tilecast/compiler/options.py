"""What a user chooses of a compilation."""

from dataclasses import dataclass, field

from tilecast.frontends.edits import Edits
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
    edits: Edits = field(default_factory=Edits)
