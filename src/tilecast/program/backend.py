"""All that the compiler needs to know of a kind of target. The back ends themselves are in `backends`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tilecast.ir.expr import Expr
from tilecast.ir.graph import Graph
from tilecast.ir.nest import LoopNest
from tilecast.kernels.base import Kernel

if TYPE_CHECKING:
    from tilecast.program.build import Build
    from tilecast.program.dispatches import Routine
    from tilecast.program.memory import Block

Pass = Callable[[Graph], Graph]  # A function, or a `partial` of one. Dumps go by its name.
SparseCandidate = tuple[Expr, list[Expr], Expr]  # A read of a constant, its other axes, and its axis along the sum.


def _none(nest: LoopNest) -> Sequence[SparseCandidate]:
    return ()


@dataclass(frozen=True)
class Backend:
    """One is made for each compilation, so its parts already know the chip and the user's options."""

    passes: Sequence[Pass]
    # The kernel for a nest, which has no schedule yet. It gets the sparse candidate that turned out 2:4, if one did.
    match: Callable[[LoopNest, Expr | None], Kernel]
    # Prints and links one function, given the blocks of weights and of state, and what to call after each kernel.
    build: "Callable[[Routine, Block, Block, Callable[[], None]], Build]"
    sparse_candidates: Callable[[LoopNest], Sequence[SparseCandidate]] = _none
    generalises: bool = False  # Whether its launches heed a dispatch's `meanings`.
