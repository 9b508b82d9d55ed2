"""Loops and switches, as the formats with structured control flow have them."""

from collections.abc import Callable, Sequence
from typing import Any

from tilecast.ir.expr import Expr
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops.control import Body, branch, loop


def switch(chosen: Expr, cases: Sequence[tuple[int, Body]], default: Body) -> list[Tensor]:
    """`cases` are in the order of their numbers."""
    if not cases:
        return list(default())
    if len(cases) == 1:
        return branch(chosen.eq(cases[0][0]), cases[0][1], default)
    low, high = cases[: len(cases) // 2], cases[len(cases) // 2 :]  # By halves, so that they do not nest deeply.
    return branch(chosen < high[0][0], lambda: switch(chosen, low, default), lambda: switch(chosen, high, default))


def loop_over(
    initial: Sequence[Any], varying: Sequence[int], goes_on: Callable[..., Any], body: Callable[..., Sequence[Any]]
) -> list[Any]:
    """As `loop`, but only the values at the positions `varying` are carried. The others, such as weights, stay."""
    carried = [n for n in varying if isinstance(initial[n], Tensor | Expr)]  # A token or a handle holds nothing.

    def whole(values: Sequence[Any]) -> list[Any]:
        return list((dict(enumerate(initial)) | dict(zip(carried, values, strict=True))).values())

    def turn(*values: Any) -> list[Any]:
        following = body(*whole(values))
        return [following[n] for n in carried]

    return whole(loop([initial[n] for n in carried], lambda *values: goes_on(*whole(values)), turn))
