"""TFLite's non-maximum suppression, alone and as SSD's last step. Converters are called as described in `node`."""

import math

from tilecast import ops
from tilecast.frontends.program import Converters
from tilecast.frontends.tflite.node import flexible, single
from tilecast.ir.expr import Expr, Size, as_index, const
from tilecast.ir.expr.scalar import bitcast
from tilecast.ir.graph.recording import compute, require
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops import formulas as f
from tilecast.support.dtypes import F32, I32, I64

CONVERTERS = Converters()


def _filled_up(x: Tensor, length: Size) -> Tensor:
    """With zeros, to `length` rows."""
    return compute([length, *x.shape[1:]], lambda *i: ops.padded_element(x, i))


@CONVERTERS.of("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def _suppress(
    boxes: Tensor, scores: Tensor, most: Tensor, overlap: Tensor, threshold: Tensor, sigma: Tensor | None = None
) -> list[Tensor]:
    if sigma is not None:
        require(single(sigma).eq(0), "soft suppression is not implemented, so sigma must be 0")
    ops.same_extent(boxes.shape[0], scores.shape[0], "the numbers of boxes and of scores")
    boxes = ops.reshape(boxes, [scores.shape[0], 4])
    (limit,) = ops.checked_shape(ops.sizes_in(most, "the greatest count"))

    def corner(box: Expr, side: Expr) -> Expr:
        ends = boxes[box, side % 2], boxes[box, side % 2 + 2]
        return f.select(side < 2, f.minimum(*ends), f.maximum(*ends))

    # An overlap that equals the threshold suppresses too.
    allowed = f.select(single(overlap) > 0, bitcast(bitcast(single(overlap), I32) - 1, F32), -1)
    is_candidate = ops.elementwise(lambda score: score > single(threshold), scores)
    chosen = ops.suppress_non_maxima(compute(boxes.shape, corner), scores, is_candidate, limit, allowed)
    their_scores = [_filled_up(ops.take(scores, chosen, 0), limit)] if sigma else []
    return [_filled_up(ops.cast(chosen, I32), limit), *their_scores, ops.full([], chosen.shape[0], I32)]


def _decoded(encodings: Tensor, anchors: Tensor, scales: list[float]) -> Tensor:
    """From a centre and a size relative to an anchor's, to the least and the greatest corner."""
    ops.same_extent(encodings.shape[0], anchors.shape[0], "the numbers of boxes and of anchors")
    require((encodings.shape[1] >= 4) & anchors.shape[1].eq(4), "a box needs four numbers")

    def corner(box: Expr, side: Expr) -> Expr:
        axis = side % 2
        shift = encodings[box, axis] / f.select(axis.eq(0), const(scales[0], F32), scales[1])
        growth = encodings[box, axis + 2] / f.select(axis.eq(0), const(scales[2], F32), scales[3])
        centre = shift * anchors[box, axis + 2] + anchors[box, axis]
        half = 0.5 * f.exp(growth) * anchors[box, axis + 2]
        return f.select(side < 2, centre - half, centre + half)

    return compute([anchors.shape[0], 4], corner)


@CONVERTERS.of("TFLite_Detection_PostProcess")
@flexible
def _detect(
    encodings: Tensor,
    predictions: Tensor,
    anchors: Tensor,
    *,
    max_detections: int,
    max_classes_per_detection: int = 1,
    detections_per_class: int = 100,
    use_regular_nms: bool = False,
    nms_score_threshold: float,
    nms_iou_threshold: float,
    num_classes: int,
    y_scale: float,
    x_scale: float,
    h_scale: float,
    w_scale: float,
) -> list[Tensor]:
    """Boxes, classes, scores and their number. The predictions may begin with the background's."""
    boxes = _decoded(ops.squeeze(encodings, 0), anchors, [y_scale, x_scale, h_scale, w_scale])
    scores = ops.reshape(ops.slice_axis(predictions, 2, -num_classes, None), [boxes.shape[0], num_classes])

    def survivors(merits: Tensor, most: int) -> Tensor:
        is_candidate = ops.elementwise(lambda merit: merit >= nms_score_threshold, merits)
        return ops.suppress_non_maxima(boxes, merits, is_candidate, most, const(nms_iou_threshold, F32))

    def of_class(kind: Expr) -> list[Tensor]:
        own = ops.pick(scores, 1, kind)
        kept = survivors(own, most)
        merits = ops.take(own, kept, 0)
        return [_filled_up(kept, most), compute([most], lambda i: ops.padded_element(merits, [i], -math.inf))]

    if use_regular_nms:
        most = min(detections_per_class, max_detections)
        places, merits = map(ops.flatten, ops.scan(num_classes, [], of_class))
        found = ops.reduce("sum", ops.elementwise(lambda merit: (merit > -math.inf).to(I64), merits))
        count = ops.read_size(f.clamp(as_index(ops.sizes_in(found, "the count")[0]), 0, max_detections))
        best, ranks = (ops.slice_axis(x, 0, 0, count) for x in ops.sort(merits, 0, True))
        chosen = ops.take(places, ranks, 0)
        classes = ops.elementwise(lambda rank: f.divide(rank, const(most, I64)), ranks)
    else:
        kept = survivors(ops.reduce("max", scores, [1]), max_detections)
        count = kept.shape[0]
        each = min(max_classes_per_detection, num_classes)
        best, classes = map(ops.flatten, ops.sort(ops.take(scores, kept, 0), 1, True, each))
        chosen = ops.flatten(ops.broadcast_to(ops.unsqueeze(kept, 1), [count, each]))
    rows = [ops.take(boxes, chosen, 0), ops.cast(classes, F32), best]
    (length,) = ops.checked_shape([max_detections * max_classes_per_detection])
    return [*(ops.unsqueeze(_filled_up(x, length), 0) for x in rows), ops.full([1], count, F32)]
