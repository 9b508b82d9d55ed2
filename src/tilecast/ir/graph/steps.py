"""What the host program does between dispatches: checks, branches, loops and assignments.

Tensors are pure, and are computed when a step first needs them. Steps are a flat list, in which `End` closes the
innermost `When` or `Repeat`. This doubles x until its sum reaches 100:

    Assignment  v = x
    Repeat      v
      Leave     if sum(v) >= 100, with y = v
      Assignment  v = 2 * v
    End
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

from tilecast.ir.expr import TRUE, Expr
from tilecast.ir.expr.rewrite import find

if TYPE_CHECKING:
    from tilecast.ir.graph.tensors import Tensor


@dataclass(frozen=True, eq=False)
class Step:
    """Does nothing itself, but needs its values."""

    condition: Expr = TRUE
    values: tuple[Any, ...] = ()  # Tensors and indices.
    targets: tuple[Any, ...] = ()  # Variables and data-dependent sizes.

    @property
    def operands(self) -> tuple[Tensor, ...]:
        parts = (self.condition, *self.values)
        read = ([each.tensor for each in find(part, "element")] if isinstance(part, Expr) else [part] for part in parts)
        return tuple(dict.fromkeys(tensor for tensors in read for tensor in tensors))

    def map(self, change: Callable[[Any], Any]) -> Self:
        return replace(self, condition=change(self.condition), values=tuple(map(change, self.values)))


@dataclass(frozen=True, eq=False)
class Requirement(Step):
    """A condition on sizes or on data that every call must meet. `message` has a {} for each of `values`."""

    message: str = ""


class Assignment(Step):
    """All targets take their values at once."""


class Leave(Assignment):
    """If the condition holds, assign, and leave the loop."""


class When(Step):
    """Its values are the tensors from outside that the branch reads. Naming them here keeps them outside."""


class Repeat(Step):
    """Its values are as those of `When`, and its targets are the variables that it carries."""


class End(Step):
    pass


@dataclass(frozen=True, eq=False)
class Collective(Step):
    """One tensor goes to the other processes, and the target comes back. See `runtime.collectives`."""

    description: dict[str, Any] = field(default_factory=dict)
