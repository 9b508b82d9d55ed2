"""Seeing any contraction as a batch of matrix products. A convolution becomes an implicit GEMM this way.

The result's axes fold into `batch`, `m` and `n`. The summed axes fold into `taps` and `depth`: `depth` is the
run along which the left operand is best read, and `taps` is everything else, such as a convolution's window.
"""

from dataclasses import dataclass, replace

from tilecast.ir.expr import ONE, Expr, axis, index, variable
from tilecast.ir.expr.patterns import Roles, anchor_of, factors, without_casts
from tilecast.ir.expr.reduction import axes_of
from tilecast.ir.expr.rewrite import estimate, find, substitute
from tilecast.ir.nest import LoopNest, extents, flattened, merge_axes, stride_of, typical_stride


@dataclass(frozen=True)
class Contraction:
    batch: Expr
    m: Expr
    n: Expr
    taps: Expr
    depth: Expr
    left: Expr
    right: Expr  # It has n, along which the result is stored.
    total: Expr  # Stands for the sum in `epilogue`.
    epilogue: Expr
    offset: Expr

    @classmethod
    def of(cls, nest: LoopNest) -> "Contraction | None":
        """None if there is too little reuse for register tiles to pay."""
        anchor = anchor_of(nest.value)
        pair = None if anchor is None else factors(anchor)
        if anchor is None or pair is None:
            return None
        left, right = pair
        roles = Roles.of(nest.axes, left, right)
        if not roles.right or (roles.left and nest.axes.index(roles.left[-1]) > nest.axes.index(roles.right[-1])):
            left, right = right, left
            roles = Roles.of(nest.axes, left, right)
        is_constant = [find(without_casts(side), "load")[-1].pointer in nest.constants for side in (left, right)]
        if not roles.right or not (roles.left or is_constant[1]):
            return None

        # Constants are packed in whatever order suits the other operand.
        summed, bindings = _summed_axes(axes_of(anchor), right if is_constant[0] else left)
        groups = {"batch": roles.batch, "m": roles.left, "n": roles.right, "taps": summed[:-1], "depth": summed[-1:]}
        folded = {name: axis(name, index.product(extents(group))) for name, group in groups.items()}
        renamed = {old: new for name, group in groups.items() for old, new in flattened(group, folded[name]).items()}
        total = variable("total", anchor.dtype)
        left, right = (substitute(substitute(side, bindings), renamed) for side in (left, right))
        epilogue = substitute(nest.value, renamed | {anchor: total})
        offset = substitute(nest.offset, renamed)
        return cls(**folded, left=left, right=right, total=total, epilogue=epilogue, offset=offset)

    def swapped(self) -> "Contraction":
        return replace(self, m=self.n, n=self.m, left=self.right, right=self.left)

    def with_one_sum(self) -> "Contraction":
        """With the taps folded into the depth."""
        depth = axis("depth", self.taps.extent * self.depth.extent)
        left, right = (substitute(side, flattened([self.taps, self.depth], depth)) for side in (self.left, self.right))
        return replace(self, taps=axis("taps", 1), depth=depth, left=left, right=right)


def _summed_axes(axes: tuple[Expr, ...], operand: Expr) -> tuple[list[Expr], dict[Expr, Expr]]:
    """Axes to sum over, with the best run last, and what the original `axes` are in terms of them."""
    read = without_casts(operand)
    ordered = sorted(axes, key=lambda a: -typical_stride(read, a))
    merged, _ = merge_axes(ordered, read)
    bindings = flattened(ordered, index.ravel(merged, extents(merged)))
    read = substitute(read, bindings)

    def merit(run: Expr) -> tuple[bool, bool, int]:
        length = estimate(run.extent)
        return run not in read.mask.free, stride_of(read, run) is ONE and length >= 16, length

    best = max(reversed(merged), key=merit)
    return [*(a for a in merged if a is not best), best], bindings
