"""Rotary position embeddings."""

from collections.abc import Sequence

from tilecast import ops
from tilecast.errors import InputError
from tilecast.frontends.onnx.contrib.heads import merged, split_heads
from tilecast.frontends.onnx.contrib.schema import Floats, Integers, refuse, shaped
from tilecast.frontends.program import Converters
from tilecast.ir.expr import Expr
from tilecast.ir.graph.recording import compute, require
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops import formulas as f
from tilecast.support.dtypes import I64

CONVERTERS = Converters()


def angles_at(positions: Tensor, cosines: Tensor, sines: Tensor) -> list[Tensor]:
    """The rows of both tables."""
    cosines = shaped(cosines, "the cosines", None, None)
    sines = shaped(sines, "the sines", *cosines.shape)
    return [ops.take(table, positions, 0, negative_wraps=False) for table in (cosines, sines)]


def rotated(x: Tensor, angles: Sequence[Tensor], is_interleaved: int) -> Tensor:
    """Turn pairs in x[batch, head, token, :] by the angles [batch, token, pair]. What lies past the pairs stays."""
    pairs = angles[0].shape[2]
    depth = x.shape[3]
    require(2 * pairs <= depth, "{} angles are too many for heads of {}", pairs, depth)
    wide = x.dtype.widened

    def element(batch: Expr, head: Expr, token: Expr, d: Expr) -> Expr:
        pair, side = (d // 2, d % 2) if is_interleaved else (d % pairs, d // pairs)
        places = (2 * pair, 2 * pair + 1) if is_interleaved else (pair, pairs + pair)
        first, second = (x[batch, head, token, place].to(wide) for place in places)
        cosine, sine = (table[batch, token, pair].to(wide) for table in angles)
        return (first * f.select(side.eq(0), cosine, sine) + second * f.select(side.eq(0), -sine, cosine)).to(x.dtype)

    turned = compute([*x.shape[:3], 2 * pairs], element)
    if turned.shape[3] is depth:
        return turned
    return shaped(ops.concatenate([turned, ops.slice_axis(x, 3, 2 * pairs, None)], 3), "the heads", *x.shape)


def _rotated_input(x: Tensor, angles: Sequence[Tensor], heads: int, is_interleaved: int) -> Tensor:
    """It is [batch, head, token, depth], or has its heads side by side."""
    if x.rank == 4:
        return rotated(x, angles, is_interleaved)
    count = heads or (x.shape[2] // (2 * angles[0].shape[2])).value
    if not count:
        raise InputError("it needs the attribute 'num_heads'")
    return merged(rotated(split_heads(x, count), angles, is_interleaved))


def _tokens_of(x: Tensor) -> tuple[Expr, Expr]:
    if x.rank != 4:
        ops.require_rank(x, 3, "the input")
    return x.shape[0], x.shape[-2]


def _first_pairs(angles: Sequence[Tensor], rotated_depth: int) -> Sequence[Tensor]:
    if not rotated_depth:
        return angles
    pairs = angles[0].shape[-1]
    require(
        (2 * pairs >= rotated_depth) & (rotated_depth > 1), f"{{}} angles cannot turn {rotated_depth} numbers", pairs
    )
    return [ops.narrow(each, each.rank - 1, 0, rotated_depth // 2) for each in angles]


def counted_from(first: Tensor, length: Expr) -> Tensor:
    """The positions [batch, token] of rows that each begin at their own."""
    return compute([first.shape[0], length], lambda batch, token: first[batch].to(I64) + token.to(I64))


@CONVERTERS.of("RotaryEmbedding")
def _rotary_embedding(
    x: Floats,
    positions: Integers,
    cosines: Floats,
    sines: Floats,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    """As in ONNX Runtime, `scale` does nothing."""
    batch, length = _tokens_of(x)
    if positions.rank < 2:
        positions = counted_from(ops.broadcast_to(ops.reshape(positions, []), [batch]), length)
    angles = angles_at(shaped(positions, "the positions", batch, length), cosines, sines)
    return _rotated_input(x, _first_pairs(angles, rotary_embedding_dim), num_heads, interleaved)


@CONVERTERS.of("MRotaryEmbedding")
def _multimodal_rotary_embedding(
    x: Floats,
    positions: Integers,
    cosines: Floats,
    sines: Floats,
    *,
    mrope_section: Sequence[int],
    interleaved: int = 0,
    is_packed_batching: int = 0,
    mrope_layout: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    """Each pair takes its angle from one of three positions: in time, in height or in width."""
    refuse(is_packed_batching=is_packed_batching)
    if len(mrope_section) != 3:
        raise InputError(f"there must be 3 sections, but there are {len(mrope_section)}")
    time, height, width = mrope_section
    positions = shaped(positions, "the positions", 3, *_tokens_of(x))

    def chosen(table: Tensor) -> Tensor:
        def element(batch: Expr, token: Expr, pair: Expr) -> Expr:
            is_height = (pair % 3).eq(1) & (pair < 3 * height) if mrope_layout else pair >= time
            is_width = (pair % 3).eq(2) & (pair < 3 * width) if mrope_layout else pair >= time + height
            by_time, by_height, by_width = (table[n, batch, token, pair] for n in range(3))
            return f.select(is_width, by_width, f.select(is_height, by_height, by_time))

        return ops.elementwise(lambda v: v * scale, compute(table.shape[1:], element))

    angles = _first_pairs(angles_at(positions, cosines, sines), rotary_embedding_dim)
    return _rotated_input(x, list(map(chosen, angles)), num_heads, interleaved)
