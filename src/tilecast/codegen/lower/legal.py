"""What a printer can spell, beyond the plain arithmetic, loops and branches that all of them can."""

from collections.abc import Collection
from dataclasses import dataclass

from tilecast.ir.kernel.effects import Effect
from tilecast.support.dtypes import DType


@dataclass(frozen=True)
class Legal:
    effects: tuple[type[Effect], ...]
    conversions: Collection[tuple[DType, DType]]  # Those between f32 and the 16-bit floats that are instructions.
    has_masked_vectors: bool = False  # Whether each lane of an access may have its own address and its own mask.
    has_cheap_branches: bool = False  # Whether an expression may skip what its lanes rarely need.
    has_exp2: bool = False
