"""Finding a kernel's schedule among stored ones; see `compiler.tuning`.

A schedule is used only if it is among those that the kernel finds feasible, so no entry can make a kernel wrong.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import xxhash

from tilecast.ir.expr import Expr, axis, size
from tilecast.ir.expr.rewrite import transform
from tilecast.ir.expr.scalar import apply, multiply_add
from tilecast.kernels.base import Kernel


def tuning_key(kernel: Kernel) -> str:
    """Version 1 digests the printed nest, so `test_stored_tuning` also holds the printer to its spelling."""
    axes = tuple(map(_in_version_1, kernel.nest.axes))
    nest = replace(kernel.nest, axes=axes, value=transform(kernel.tuned_value, _in_version_1))
    return xxhash.xxh3_128_hexdigest(f"{kernel.target.name} {nest}".encode())


def _in_version_1(node: Expr) -> Expr:
    """A key says what is computed, so stored entries outlive a better way to compute it."""
    match node.op:
        case "normal_cdf":
            return multiply_add(apply("erf", node.args[0] * math.sqrt(0.5)), 0.5, 0.5)
        case "size" if twin := re.fullmatch(r"(.*)#\d+", node.attr[0]):  # ONNX's dimensions of one name may differ.
            return size(twin[1], *node.attr[1:3])
        case "axis":
            return axis(node.attr, transform(node.extent, _in_version_1))
    return node


def choose_among(schedules: Mapping[str, Any], kernel: Kernel) -> Any:
    stored = schedules.get(tuning_key(kernel)) if schedules else None
    if not isinstance(stored, dict):
        return kernel.candidates[0]
    # An entry from before a field was added takes the first schedule that agrees in the others.
    fitting = (schedule for schedule in kernel.feasible_schedules() if stored.items() <= vars(schedule).items())
    return next(fitting, kernel.candidates[0])
