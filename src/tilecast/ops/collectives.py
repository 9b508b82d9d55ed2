"""Operations across processes. `groups` lists the ranks that work together."""

from collections.abc import Sequence

from tilecast.errors import UnsupportedError
from tilecast.ir.expr import TRUE, Size, as_index
from tilecast.ir.graph.recording import current_recording, require
from tilecast.ir.graph.steps import Collective
from tilecast.ir.graph.tensors import Tensor, Variable
from tilecast.ops.core import normalize_axis
from tilecast.ops.views import flatten, move_axis, replaced, reshape

Groups = Sequence[Sequence[int]]


def _exchanged(kind: str, x: Tensor, shape: Sequence[Size], groups: Groups, reducer: str = "sum") -> Tensor:
    if x.dtype.is_complex or x.dtype.is_coded or any(list(ranks) != sorted(ranks) for ranks in groups):
        raise UnsupportedError("a collective needs real numbers of 8 bits or more, and its ranks in ascending order")
    result = Variable(shape, x.dtype)
    description = {"kind": kind, "dtype": x.dtype.name, "groups": [list(ranks) for ranks in groups], "reducer": reducer}
    current_recording().steps.append(Collective(TRUE, (x,), (result,), description))
    return result


def _shares(x: Tensor, axis: int, count: int) -> Tensor:
    """Equal parts of an axis, along a new first one."""
    axis = normalize_axis(axis, x.rank)
    require((x.shape[axis] % count).eq(0), "a dimension of {} cannot be shared among {} ranks", x.shape[axis], count)
    return move_axis(reshape(x, replaced(x.shape, axis, as_index(count), x.shape[axis] // count)), axis, 0)


def _joined(shares: Tensor, axis: int) -> Tensor:
    axis = normalize_axis(axis, shares.rank - 1)
    return flatten(move_axis(shares, 0, axis), axis, axis + 1)


def all_reduce(x: Tensor, reducer: str, groups: Groups) -> Tensor:
    return _exchanged("all_reduce", x, x.shape, groups, reducer)


def all_gather(x: Tensor, axis: int, groups: Groups) -> Tensor:
    return _joined(_exchanged("all_gather", x, [len(groups[0]), *x.shape], groups), axis)


def reduce_scatter(x: Tensor, reducer: str, axis: int, groups: Groups) -> Tensor:
    shares = _shares(x, axis, len(groups[0]))
    return _exchanged("reduce_scatter", shares, shares.shape[1:], groups, reducer)


def all_to_all(x: Tensor, split_axis: int, join_axis: int, groups: Groups) -> Tensor:
    shares = _shares(x, split_axis, len(groups[0]))
    return _joined(_exchanged("all_to_all", shares, shares.shape, groups), join_axis)
