"""TFLite's operators whose positions are data. Converters are called as described in `node`."""

from tilecast import ops
from tilecast.frontends.program import Converter, Converters
from tilecast.frontends.tflite.node import Node, single
from tilecast.ir.expr import Size
from tilecast.ir.expr.scalar import maximum
from tilecast.ir.graph.recording import compute
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops import positions
from tilecast.support.dtypes import BOOL, INDEX

CONVERTERS = Converters(
    GATHER_ND=lambda x, indices: ops.gather(x, positions.by_tuples(x, indices)),
    REVERSE_SEQUENCE=lambda x, lengths, seq_dim=0, batch_dim=0: positions.reversed_sequences(
        x, lengths, batch_dim, seq_dim
    ),
    WHERE=ops.nonzero,
)


@CONVERTERS.of("GATHER")
def _gather(x: Tensor, indices: Tensor, *, axis: int = 0, batch_dims: int = 0) -> Tensor:
    axis = ops.normalize_axis(axis, x.rank)
    shared = batch_dims + indices.rank if batch_dims < 0 else batch_dims
    if not shared:
        return ops.take(x, indices, axis, negative_wraps=False)
    for extents in zip(x.shape[:shared], indices.shape[:shared], strict=True):
        ops.same_extent(*extents, "the batches of the data and of the indices")
    rows = ops.reshape(indices, [*indices.shape[:shared], *[1] * (axis - shared), -1, *[1] * (x.rank - axis - 1)])
    rows = ops.broadcast_to(rows, ops.replaced(x.shape, axis, rows.shape[axis]))
    taken = ops.gather(x, ops.along_axis(x, rows, axis, negative_wraps=False))
    return ops.reshape(taken, ops.replaced(x.shape, axis, *indices.shape[shared:]))


@CONVERTERS.of("EMBEDDING_LOOKUP")
def _look_up(indices: Tensor, table: Tensor, *, node: Node) -> Tensor:
    return ops.take(node.real(1, table) if node.dtype().is_float else table, indices, 0, negative_wraps=False)


@CONVERTERS.of("SCATTER_ND")
def _scatter(indices: Tensor, updates: Tensor, shape: Tensor) -> Tensor:
    zeros = ops.full(ops.sizes_in(shape, "the shape"), 0, updates.dtype)
    return ops.scatter(zeros, positions.by_tuples(zeros, indices), updates, "max" if updates.dtype is BOOL else "sum")


@CONVERTERS.of("SPARSE_TO_DENSE")
def _sparse_to_dense(indices: Tensor, shape: Tensor, values: Tensor, default: Tensor) -> Tensor:
    filled = ops.full(ops.sizes_in(shape, "the shape"), single(default), values.dtype)
    rows = indices if indices.rank == 2 else ops.reshape(indices, [-1, 1])
    return ops.scatter(filled, positions.by_tuples(filled, rows), values)


@CONVERTERS.of("DYNAMIC_UPDATE_SLICE")
def _update_slice(x: Tensor, update: Tensor, starts: Tensor) -> Tensor:
    return ops.overwrite(x, update, [start.to(INDEX) for start in ops.elements_of(starts, "the starts")])


@CONVERTERS.of("ONE_HOT")
def _one_hot(indices: Tensor, depth: Tensor, on: Tensor, off: Tensor, *, axis: int = 0) -> Tensor:
    (classes,) = ops.sizes_in(depth, "the depth")
    return positions.one_hot(indices, classes, axis, single(on), single(off), negative_wraps=False)


@CONVERTERS.of("TOPK_V2")
def _top_k(x: Tensor, count: Tensor, *, node: Node) -> list[Tensor]:
    values, places = ops.sort(x, -1, True, *ops.sizes_in(count, "the count"))
    return [values, ops.cast(places, node.dtype(1))]


@CONVERTERS.of("UNIQUE")
def _unique(x: Tensor, *, node: Node) -> list[Tensor]:
    values, _, inverse, _ = ops.unique(x, order="first")
    return [values, ops.cast(inverse, node.dtype(1))]


def _by_segments(reducer: str, x: Tensor, segments: Tensor, count: Size, start: float) -> Tensor:
    """Rows of a negative segment go to a spare one in front, and are dropped."""
    rows = ops.elementwise(lambda segment: maximum(segment + 1, 0), segments)
    totals = ops.full([count + 1, *x.shape[segments.rank :]], start, x.dtype)
    return ops.narrow(ops.scatter(totals, ops.advanced(totals, [rows]), x, reducer), 0, 1, count)


@CONVERTERS.of("SEGMENT_SUM")
def _segment_sum(x: Tensor, segments: Tensor) -> Tensor:
    last = compute([], lambda: ops.padded_element(segments, [segments.shape[0] - 1], -1))
    return _by_segments("sum", x, segments, ops.sizes_in(last, "the last segment")[0] + 1, 0)


def _unsorted(reducer: str) -> Converter:
    def convert(x: Tensor, segments: Tensor, count: Tensor) -> Tensor:
        least, greatest = positions.finite_limits(x.dtype)
        start = {"sum": 0, "product": 1, "max": least, "min": greatest}[reducer]
        return _by_segments(reducer, x, segments, ops.sizes_in(count, "the number of segments")[0], start)

    return convert


CONVERTERS.update(
    UNSORTED_SEGMENT_SUM=_unsorted("sum"),
    UNSORTED_SEGMENT_PROD=_unsorted("product"),
    UNSORTED_SEGMENT_MAX=_unsorted("max"),
    UNSORTED_SEGMENT_MIN=_unsorted("min"),
)
