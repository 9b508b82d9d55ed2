"""2:4 sparsity: finding it in constant weights, and compressing them.

Of each four neighbours along k, two are stored, and a nibble of metadata names their positions, the lower first.
"""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from tilecast.ir.expr import TRUE, Expr, axis, const, index, reduction
from tilecast.ir.expr.rewrite import substitute, walk
from tilecast.ir.expr.scalar import select
from tilecast.ir.graph.tensors import Tensor
from tilecast.runtime.arrays import Array
from tilecast.support.dtypes import U32
from tilecast.targets.matrix_atoms import METADATA_DEPTH, MatrixAtom
from tilecast.tiles.gpu.windows import Window

_ELEMENTS_AT_ONCE = 2**22


def _evaluated(position: Expr, axes: dict[Expr, Any]) -> Any:
    values = dict(axes)
    for node in walk(position):
        if node.op == "poly":
            values[node] = sum(reduce(operator.mul, map(values.get, m), c) for m, c in index.terms(node).items())
        elif node.op in ("floordiv", "mod"):
            values[node] = getattr(operator, node.op)(*map(values.get, node.args))
        elif node not in values:
            values[node] = node.value
    return values[position]


def is_two_of_four(read: Expr, stored: Array | None, others: Sequence[Expr], depth: Expr) -> bool:
    """Whether a load from a constant finds at most two non-zeros in every group of four along `depth`."""
    _, offset, mask = read.args
    others = [a for a in others if a in offset.free]
    is_plain = all(node.op in ("poly", "floordiv", "mod", "const", "axis") for node in walk(offset))
    if stored is None or mask is not TRUE or not is_plain or not all(a.extent.value for a in (*others, depth)):
        return False
    shape = [a.extent.value for a in others]
    length = depth.extent.value
    first = 0
    count = 1  # Dense weights give themselves away in their first row.
    total = int(np.prod(shape))
    while first < total:
        rows = np.unravel_index(np.arange(first, min(first + count, total))[:, None], shape or [1])
        places = _evaluated(offset, {**dict(zip(others, rows, strict=False)), depth: np.arange(length)[None]})
        kept = np.pad(stored[np.broadcast_to(places, (len(rows[0]), length))] != 0, ((0, 0), (0, -length % 4)))
        if np.bitwise_count(kept.view(np.uint32)).max() > 2:
            return False
        first = first + count
        count = max(_ELEMENTS_AT_ONCE // length, 1)
    return True


def stays_two_of_four(read: Expr, weights: Tensor, others: Sequence[Expr], depth: Expr) -> Expr:
    """The same test as a formula, for weights that are only known when the module is loaded."""
    axes = [a for a in others if a in read.free]

    def is_sparse(group: Expr, *at: Expr) -> Expr:
        count = const(0, U32)
        for k in (4 * group + n for n in range(4)):
            offset = substitute(read.offset, {depth: k, **dict(zip(axes, at, strict=True))})
            stored = index.unravel(offset, [weights.shape[d] for d in weights.layout])
            count += (
                weights.element([stored[weights.layout.index(d)] for d in range(weights.rank)], k < depth.extent)
                .ne(0)
                .to(U32)
            )
        return count <= 2

    return reduction.reduce(
        "min", [*(a.extent for a in axes), index.ceildiv(depth.extent, 4)], lambda *i: is_sparse(i[-1], *i[:-1])
    )


def _kept(window: Window, row: Expr, group: Expr, choices: Sequence[Any] | None = None) -> tuple[Expr, Expr]:
    """The two values of a group that are stored, or else the `choices` at their positions."""
    four = [substitute(window.element, dict(zip(window.axes, (row, 4 * group + n), strict=True))) for n in range(4)]
    is_set = [value.ne(0) for value in four]
    a, b, c, d = choices or four
    second = select(is_set[0] & is_set[1], b, select((is_set[0] | is_set[1]) & is_set[2], c, d))
    return select(is_set[0], a, select(is_set[1], b, c)), second


def compressed(window: Window) -> Window:
    row = window.axes[0]
    pair = axis("tile1", window.shape[1] // 2)
    return Window(select((pair % 2).eq(0), *_kept(window, row, pair // 2)), (row, pair), {})


def metadata(window: Window, atom: MatrixAtom) -> Window:
    """Each row has a word for each lane. It serves 16 rows of weights over `METADATA_DEPTH` columns."""
    assert atom.metadata is not None
    along_k = window.shape[1] // METADATA_DEPTH
    line = axis("tile0", window.shape[0] // 16 * along_k)
    lane = axis("tile1", 32)
    own_row, own_group = atom.metadata.of_lane(lane)
    word = const(0, U32)
    for nibble in range(atom.metadata.count):
        down, across = atom.metadata.of_element(nibble)
        row = line // along_k * 16 + own_row + down
        group = line % along_k * (METADATA_DEPTH // 4) + own_group + across
        low, high = _kept(window, row, group, [const(n, U32) for n in range(4)])
        word |= (low | high << 2) << 4 * nibble
    return Window(word, (line, lane), {})
