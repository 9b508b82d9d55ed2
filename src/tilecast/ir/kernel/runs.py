"""Finding the few runs of memory in which a vector's elements lie, if they are strided, reversed or repeated."""

from collections import defaultdict
from dataclasses import dataclass

from tilecast.ir.expr import Expr, const, index, lane_of
from tilecast.ir.expr.rewrite import substitute
from tilecast.ir.kernel import lane_stride

FEWEST_WORTH_A_GATHER = 5  # Runs. For wide vectors it takes one for every other lane.


@dataclass(frozen=True)
class Run:
    """At most a vector's worth of neighbouring elements. Lanes take its first and its last, or else some beyond."""

    start: Expr
    length: int
    places: dict[int, int]  # By lane, which element that takes.


@index.remembered
def runs_of(offset: Expr) -> list[Run] | None:
    """None where there are too many, or where it takes data to tell."""
    if (lanes := lane_of(offset)) is None:
        return None
    width = lanes.extent.value
    varying = {m: c for m, c in index.terms(offset).items() if any(lanes in atom.free for atom in m)}
    moving = index.from_terms(varying)
    if moving.reads_memory or any(v.op == "variable" and v.args for v in moving.free):
        return None
    most = max(width // 2, FEWEST_WORTH_A_GATHER - 1)
    step = lane_stride(moving)
    if step is not None and abs(step) >= width > most:
        return None
    groups: dict[Expr, dict[int, int]] = defaultdict(dict)  # Lanes whose distances are constants.
    for n in range(width):
        position = substitute(moving, {lanes: n}) if step is None else const(step * n)
        distance = index.terms(position).get((), 0)
        groups[position - distance][n] = distance
        if len(groups) > most:
            return None
    runs = [run for base, distances in groups.items() for run in _covering(offset - moving + base, distances, width)]
    return runs if len(runs) <= most else None


def _covering(base: Expr, distances: dict[int, int], width: int) -> list[Run]:
    """No run leaves the stretch from the least distance to the greatest, which is all in bounds."""
    least = min(distances.values())
    length = min(max(distances.values()) - least + 1, width)
    runs = []
    while distances:
        first = min(min(distances.values()), max(max(distances.values()) - length + 1, least))
        runs.append(Run(base + first, length, {n: d - first for n, d in distances.items() if d < first + length}))
        distances = {n: d for n, d in distances.items() if n not in runs[-1].places}
    return runs
