"""Giving the weights of matrix products their final form: in fewer bits, or in one layout for several functions.

Kernels read these tensors as they lie. For a CPU that is in panels, [n // PANEL, k, n % PANEL], and for a GPU in rows.
With 8 bits each row has a scale, which joins the epilogue. With 4, a word holds eight neighbours along k, and each
group of them has a scale.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilecast.ir.expr import ONE, TRUE, Expr, Size, index, is_data_dependent, reduction
from tilecast.ir.expr.patterns import NIBBLE_GROUP, NIBBLE_ZERO, NIBBLES, anchor_of, decoded, is_attention
from tilecast.ir.expr.rewrite import masked, substitute
from tilecast.ir.expr.scalar import apply, clamp, select
from tilecast.ir.graph import Compute, Graph, Storage, Tensor, positions_for, stored
from tilecast.passes.operands import Operands
from tilecast.support.dtypes import BF16, BY_NAME, F32, I8, I32, U32, DType

FEWEST_WEIGHTS = 2**10
# A group's largest weight is tried as each of these codes. Those past -8 give it up for the sake of the others.
_CODES_OF_THE_PEAK = tuple(-6.5 - n / 4 for n in range(12))
Formula = Callable[..., Expr]


def store_weights(
    graph: Graph,
    bits: int | None,
    panel: int = 1,
    matches_data: bool = False,
    is_packed_anyway: Callable[[DType, DType], bool] = lambda data, weight: False,
) -> Graph:
    """With `bits` None the type stays. `matches_data` is for matrix units, which want operands of one type."""

    def rule(tensor: Compute, body: Expr) -> Tensor:
        anchor = None if tensor.is_constant else anchor_of(body)
        if anchor is None or is_attention(anchor) or anchor.dtype is not F32:
            return tensor.with_body(body)
        operands = Operands.of(anchor)
        matrix = _Matrix.of(tensor, operands, panel)
        if matrix is None or (bits is None and is_packed_anyway(operands.data.dtype, operands.weight.dtype)):
            return tensor.with_body(body)
        in_nibbles = bits == 4 and matrix.depth.extent.value % NIBBLE_GROUP == 0
        scale: Expr | float
        if in_nibbles:
            weight, scale = matrix.in_nibbles()
        elif bits:
            weight, scale = matrix.in_bytes()
        else:
            weight, scale = matrix.unchanged()
        if weight.op != "element" or (bits and matches_data):
            operand = operands.data.dtype if matches_data else F32
            weight = decoded(weight.to(F32).to(operand), BY_NAME["i4" if in_nibbles else "i8"])
        total = reduction.bind("sum", [operands.data.to(F32) * weight.to(F32)], operands.summed)
        return tensor.with_body(substitute(body, {anchor: total * scale}))

    return graph.rewrite(rule)


def _made(shape: Sequence[Size], formula: Formula) -> Tensor:
    return stored(shape, formula(*positions_for(shape)), ())


@dataclass(frozen=True)
class _Matrix:
    """Weights as [*slices, row, depth]. Data-dependent sizes choose the slice, as of one expert among several."""

    read: Expr
    slices: Sequence[Expr]
    own: Sequence[Expr]  # The axes of the result that the rows run along.
    depth: Expr
    panel: int

    @classmethod
    def of(cls, tensor: Compute, operands: Operands, panel: int) -> "_Matrix | None":
        read = operands.weight
        axes = [tensor.axes[d] for d in tensor.layout if tensor.shape[d] is not ONE]
        own = [axis for axis in axes if axis in read.free]
        slices = sorted(read.free - {*own, *operands.summed}, key=str)
        if not operands.has_weights or len(operands.summed) != 1 or operands.sliding or read.mask is not TRUE:
            return None
        is_matrix = own == axes[len(axes) - len(own) :] and own and operands.data.free.isdisjoint(own)
        count = index.product(axis.extent for axis in (*own, *operands.summed)).value or 0
        if not is_matrix or count < FEWEST_WEIGHTS or any(i.reads_memory for i in read.args):
            return None
        if not all(
            is_data_dependent(s) and s.low >= 0 and (s.high + 1) * count <= read.tensor.size.value for s in slices
        ):
            return None
        return cls(read, slices, own, operands.summed[0], panel)

    @property
    def _rows(self) -> list[Expr]:
        return [*(ONE * int(size.high + 1) for size in self.slices), index.product(axis.extent for axis in self.own)]

    def _weight(self, row: Sequence[Expr], k: Expr) -> Expr:
        at = [*row[:-1], *index.unravel(row[-1], [axis.extent for axis in self.own]), k]
        return substitute(self.read, dict(zip([*self.slices, *self.own, self.depth], at, strict=True)))

    def _laid_out(self, length: Size, formula: Formula, position: Size) -> Expr:
        """Store `formula(row, k)` for each row and each k below `length`, and read it at `position`."""
        *slices, count = self._rows

        def element(*i: Expr) -> Expr:
            row = i[-3] * self.panel + i[-1]
            return masked(formula([*i[:-3], row], i[-2]), row < count)

        shape = [*slices, index.ceildiv(count, self.panel), length, self.panel]
        tensor = Compute(shape, element(*positions_for(shape)), (), storage=Storage.LAID_OUT)
        row = index.ravel(self.own, [axis.extent for axis in self.own])
        return tensor[[*self.slices, row // self.panel, position, row % self.panel]]

    def unchanged(self) -> tuple[Expr, float]:
        return self._laid_out(self.depth.extent, self._weight, self.depth), 1

    def in_bytes(self) -> tuple[Expr, Expr]:
        peaks = _made(
            self._rows,
            lambda *row: reduction.reduce("max", [self.depth.extent], lambda k: abs(self._weight(row, k).to(F32))),
        )
        codes = self._laid_out(
            self.depth.extent, lambda row, k: _code(self._weight(row, k), peaks[row] / 127, 127).to(I8), self.depth
        )
        return codes, self._laid_out(1, lambda row, _: peaks[row] / 127, 0)

    def in_nibbles(self) -> tuple[Expr, float]:
        groups = [*self._rows, self.depth.extent // NIBBLE_GROUP]

        def over_group(reducer: str, at: Sequence[Expr], term: Formula) -> Expr:
            return reduction.reduce(
                reducer, [NIBBLE_GROUP], lambda k: term(self._weight(at[:-1], at[-1] * NIBBLE_GROUP + k).to(F32))
            )

        def peak(*at: Expr) -> Expr:
            low, high = (over_group(reducer, at, lambda w: w) for reducer in ("min", "max"))
            return select(high > -low, high, low)

        def trial(at: Sequence[Expr], number: Expr) -> Expr:
            first, second = _CODES_OF_THE_PEAK[:2]
            return (peaks[at] / (first + number.to(F32) * (second - first))).to(BF16).to(F32)

        def loss(*at: Expr) -> Expr:
            scale = trial(at[1:], at[0])
            return over_group("sum", at[1:], lambda w: (miss := w - _code(w, scale, 7, -8) * scale) * miss)

        def best(*at: Expr) -> Expr:
            chosen = ONE * 0
            least = losses[[0, *at]]
            for n in range(1, len(_CODES_OF_THE_PEAK)):
                chosen = select(losses[[n, *at]] < least, n, chosen)
                least = apply("min", least, losses[[n, *at]])
            return trial(at, chosen).to(BF16)

        def word(row: Sequence[Expr], position: Expr) -> Expr:
            scale = scales[[*row, position * NIBBLES // NIBBLE_GROUP]].to(F32)
            codes = (
                _code(self._weight(row, position * NIBBLES + n), scale, 7, -8) + NIBBLE_ZERO for n in range(NIBBLES)
            )
            return sum((code.to(I32).to(U32) << 4 * n for n, code in enumerate(codes)), ONE.to(U32) * 0)

        peaks = _made(groups, peak)
        losses = _made([len(_CODES_OF_THE_PEAK), *groups], loss)
        scales = _made(groups, best)
        words = self._laid_out(self.depth.extent // NIBBLES, word, self.depth // NIBBLES)
        scale = self._laid_out(groups[-1], lambda row, group: scales[[*row, group]], self.depth // NIBBLE_GROUP)
        code = apply("shr", words, (self.depth % NIBBLES * 4).to(U32)) & 15
        return (code.to(I32) - NIBBLE_ZERO).to(F32) * scale.to(F32), 1


def _code(weight: Expr, scale: Expr, greatest: int, least: int | None = None) -> Expr:
    """A scale that is 0, infinite or NaN gives 0, and speaks for itself in the product."""
    ratio = apply("round", weight.to(F32) * (1 / scale))
    return select(ratio.eq(ratio), clamp(ratio, -greatest if least is None else least, greatest), 0)
