"""Weight formats.

An *encoded* weight is a constant whose formula is kept: `decoded(...)` of a few smaller tensors, its *fields*. One
holds a code for each weight, and the others hold scales or zero points. Passes see a tensor like any other.
`lay_out_weights` then puts the formula into the kernels, which ask `Affine` and `Unpacked` about it.

A model's own quantised weights bring their formula with them. The rows here are the formats that `precision` makes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from tilecast.encodings.scales import nearest_code, scale_of_least_error, scale_of_peak
from tilecast.ir.expr import Expr
from tilecast.ir.expr.patterns import decoded
from tilecast.ir.graph.tensors import Tensor, inlined, positions_for, stored_formula
from tilecast.support.dtypes import BY_NAME, F32, I8, DType


def _scaled(code: Expr, scale: Expr) -> Expr:
    return code.to(F32) * scale.to(F32)


@dataclass(frozen=True)
class Encoding:
    code: DType  # Of at most 8 bits, such as BY_NAME["ui4"]. Its width is what a weight takes.
    block: int | None  # How many neighbours along the sum share their parameters. None is all of them.
    parameters: Callable[[Tensor], Sequence[Tensor]]  # From f32 weights [..., block], each of the shape [...].
    encode: Callable[..., Expr]  # From a weight and its parameters, the f32 that is converted to the code.
    decode: Callable[..., Expr] = _scaled  # From a code and its parameters, the f32 weight. It reads no table.


# `precision` takes each name with "-weights" after it.
ENCODINGS = {
    "int8": Encoding(I8, None, partial(scale_of_peak, greatest=127), partial(nearest_code, least=-127, greatest=127)),
    "int4": Encoding(BY_NAME["i4"], 32, scale_of_least_error, partial(nearest_code, least=-8, greatest=7)),
}


def encoded(weights: Tensor, encoding: Encoding) -> Tensor:
    """Weights [..., sum] in this format. A sum that is no multiple of its block takes int8."""
    *rows, depth = weights.shape
    if encoding.block and (depth % encoding.block).value:
        encoding = ENCODINGS["int8"]
    block = encoding.block or depth
    shape = [*rows, depth // block, block]
    *row, number, within = positions_for(shape)
    parameters = encoding.parameters(inlined(shape, weights[[*row, number * block + within]].to(F32)))

    def parameters_at(*i: Expr) -> list[Expr]:
        return [parameter[[*i[:-1], i[-1] // block]] for parameter in parameters]

    def code(*i: Expr) -> Expr:
        return encoding.encode(weights[i].to(F32), *parameters_at(*i)).to(encoding.code)

    codes = stored_formula(weights.shape, code)
    return stored_formula(codes.shape, lambda *i: decoded(encoding.decode(codes[i], *parameters_at(*i)), encoding.code))
