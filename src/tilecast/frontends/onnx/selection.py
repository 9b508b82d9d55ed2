"""ONNX's operations that choose by data, and those of detection. Converters are called as described in `operators`."""

from tilecast import ops
from tilecast.frontends.onnx.operators import known, one_of, single
from tilecast.frontends.program import Converters
from tilecast.ir.expr import ZERO, Expr, as_index, const
from tilecast.ir.expr.scalar import clamp
from tilecast.ir.graph.recording import compute, require
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops import formulas as f
from tilecast.support.dtypes import I64

CONVERTERS = Converters(
    NonZero=lambda x: ops.swap_axes(ops.nonzero(x), 0, 1),
    Unique=lambda x, axis=None, sorted=1: ops.unique(x, axis, "sorted" if sorted else "first"),
)


@CONVERTERS.of("Compress")
def _compress(x: Tensor, mask: Tensor, axis: int | None = None) -> Tensor:
    """As in ONNX Runtime, flags past the end of the axis are ignored."""
    rows = ops.flatten(x) if axis is None else x
    along = ops.normalize_axis(axis or 0, rows.rank)
    return ops.take(rows, ops.true_positions(ops.slice_axis(mask, 0, 0, rows.shape[along])), along)


@CONVERTERS.of("NonMaxSuppression")
def _suppress(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    overlap: Tensor | None = None,
    threshold: Tensor | None = None,
    center_point_box: int = 0,
) -> Tensor:
    ops.require_rank(boxes, 3, "the boxes")
    ops.require_rank(scores, 3, "the scores")
    batch, classes, count = scores.shape
    matches = boxes.shape[0].eq(batch) & boxes.shape[1].eq(count) & boxes.shape[2].eq(4)
    require(
        matches,
        "boxes of shape [{}, {}, {}] do not go with scores for {} images of {} boxes",
        *boxes.shape,
        batch,
        count,
    )
    limit = ops.read_size(clamp(as_index(next(iter(known(most, "the greatest count")), 0)), 0, count))

    def corner(image: Expr, box: Expr, side: Expr) -> Expr:
        a, b = boxes[image, box, side % 2], boxes[image, box, side % 2 + 2]
        ends = (a - b / 2, a + b / 2) if center_point_box else (f.minimum(a, b), f.maximum(a, b))
        return f.select(side < 2, *ends)

    corners = compute(boxes.shape, corner)

    def add_class(step: Expr, used: Expr, found: Tensor) -> list[Expr | Tensor]:
        image = ops.read_size(step // classes)
        kind = ops.read_size(step % classes)
        own = ops.pick(ops.pick(scores, 0, image), 0, kind)
        is_candidate = ops.elementwise(lambda score: score > single(threshold) if threshold else score.eq(score), own)
        most_overlap = single(overlap) if overlap else const(0, boxes.dtype)
        chosen = ops.suppress_non_maxima(ops.pick(corners, 0, image), own, is_candidate, limit, most_overlap)
        places = ops.elementwise(lambda box: box + (step * count).to(I64), chosen)
        return [step + 1, used + chosen.shape[0], ops.overwrite(found, places, [used])]

    room = ops.full([batch * classes * limit], 0, I64)
    _, used, found = ops.loop([ZERO, ZERO, room], lambda step, *_: step < batch * classes, add_class)
    return ops.coordinates(ops.narrow(found, 0, 0, used), scores.shape)


@CONVERTERS.of("RoiAlign")
def _roi_align(
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1,
    *,
    opset: int,
) -> Tensor:
    is_aligned = opset >= 16 and coordinate_transformation_mode == "half_pixel"
    takes_max = one_of(mode, ("avg", "max"), "mode") == "max"
    return ops.roi_align(
        x, boxes, images, (output_height, output_width), spatial_scale, sampling_ratio, is_aligned, takes_max
    )
