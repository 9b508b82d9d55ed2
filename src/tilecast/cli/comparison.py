"""`tilecast run --compare`: judging each checkpoint, and naming the first that departs."""

import numpy as np

from tilecast.cli.reports import print_table, printable, show_sources
from tilecast.cli.values import difference
from tilecast.errors import InputError, UnsupportedError
from tilecast.tools.compare import Checkpoint, Comparison

NARROW_TOLERANCE = 5e-2  # With --precision, which the source's framework knows nothing of.
_LARGEST_ORDINARY = 1e30  # Beyond it are the numbers that stand for infinity in masks.


def _scale(checkpoint: Checkpoint) -> float:
    """The root mean square. A sum's error follows its terms, so an element near zero may err as much as the rest."""
    magnitudes = np.abs(checkpoint.expected.astype(np.complex128 if checkpoint.expected.dtype.kind == "c" else float))
    ordinary = magnitudes[magnitudes < _LARGEST_ORDINARY]
    return float(np.sqrt(np.mean(np.square(ordinary)))) if ordinary.any() else 1.0


def _error(checkpoint: Checkpoint) -> str:
    if checkpoint.actual.shape != checkpoint.expected.shape:
        return "-"
    actual, expected = (x.astype(np.complex128) for x in (checkpoint.actual, checkpoint.expected))
    with np.errstate(all="ignore"):
        errors = np.abs(actual - expected) / (_scale(checkpoint) + np.abs(expected))
    is_same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    return f"{np.where(is_same, 0, errors).max(initial=0):.1e}"


def _name(checkpoint: Checkpoint) -> str:
    return checkpoint.dispatch.name if checkpoint.dispatch else "a branch or loop"


def judge(comparison: Comparison, tolerance: float | None) -> None:
    """Print every checkpoint's error, and refuse if an output departs."""

    def departure(checkpoint: Checkpoint) -> str | None:
        return difference(checkpoint.actual, checkpoint.expected, tolerance, _scale(checkpoint))

    inner, outputs = (
        [(each, departure(each)) for each in part] for part in (comparison.checkpoints, comparison.outputs)
    )
    rows = [(_name(each), _error(each), "departs" if how else "ok", each.value) for each, how in inner]
    rows += [("output", _error(each), "departs" if how else "ok", each.value) for each, how in outputs]
    print_table(["dispatch", "error", "verdict", "value"], rows, ["error"])
    failures = [f"output '{each.value}' departs from {comparison.framework}: {how}" for each, how in outputs if how]
    findings = next((_findings(each, how) for each, how in inner if how), [])
    if failures:
        raise InputError("\n".join([*failures, *(findings or ["no dispatch that could be compared departs"])]))
    if not outputs:
        raise UnsupportedError("--compare checks only outputs that are numeric tensors, and the model has none")
    verdict = f"all outputs match {comparison.framework}"
    if comparison.skipped:
        verdict = f"the numeric outputs match {comparison.framework}; not compared: {', '.join(comparison.skipped)}"
    print(*map(printable, [verdict, *findings]), sep="\n")


def _findings(checkpoint: Checkpoint, how: str) -> list[str]:
    origin = f" ({show_sources(checkpoint.dispatch.sources)})" if checkpoint.dispatch else ""
    lines = [f"the first to depart is {_name(checkpoint)}{origin}", f"  value '{checkpoint.value}': {how}"]
    if checkpoint.unchecked:
        lines.append("  the cause may also be in these, whose results are no values of the source:")
    return lines + [f"    {each.name} ({show_sources(each.sources)})" for each in checkpoint.unchecked]
