"""Giving weights their final form, where no kernel may pack a copy of its own.

That is so when they are encoded, when data chooses among them, and when several functions share them. Each field
becomes panels, [row // panel, position along the sum, row % panel]; a GPU's panels are single rows. Codes of under
8 bits share words along the sum. A scale that holds for a whole row joins the epilogue.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilecast.encodings import Encoding, encoded
from tilecast.encodings.affine import Affine
from tilecast.encodings.words import from_word, per_word, word_of
from tilecast.ir.expr import Expr, fresh_axis, index, reduction
from tilecast.ir.expr.patterns import anchor_of, decoded, is_attention, lookups_in, stored_type
from tilecast.ir.expr.rewrite import find, masked, substitute
from tilecast.ir.expr.scalar import select
from tilecast.ir.graph import Graph
from tilecast.ir.graph.tensors import Compute, Storage, Tensor, inlined, positions_for, stored_formula
from tilecast.passes.operands import Operands
from tilecast.passes.weight_matrix import WeightMatrix
from tilecast.support.dtypes import F32, DType

# A field that several rows share may be repeated for each, if it then takes at most this many bits for each weight.
MOST_REPEATED_BITS = 0.25

# For an encoded weight that a product has laid out: its axes, and its formula in the fields as they lie now.
_Decoders = dict[Tensor, tuple[Sequence[Expr], Expr]]


@dataclass(frozen=True)
class WeightPolicy:
    encoding: Encoding | None  # What `precision` asks for.
    is_shared: bool
    panel: int = 1
    matches_data: bool = False  # For matrix units, which want operands of one type.
    # From the types of data and weights: whether kernels are so much faster with a copy of their own.
    is_packed_anyway: Callable[[DType, DType], bool] = lambda data, weight: False


def lay_out_weights(graph: Graph, policy: WeightPolicy) -> Graph:
    decoders: _Decoders = {}

    def with_products(tensor: Compute, body: Expr) -> Tensor:
        is_special = any(read.tensor.is_encoded or lookups_in(read) for read in tensor.reads)
        if tensor.is_constant or not (is_special or policy.encoding or policy.is_shared):
            return tensor.with_body(body)
        anchor = anchor_of(body)
        if anchor is not None and not is_attention(anchor) and anchor.dtype is F32:
            body = substitute(body, {anchor: _product(tensor, anchor, policy, decoders)})
        return tensor.with_body(body)

    def with_lookups(tensor: Compute, body: Expr) -> Tensor:
        tables = () if tensor.is_constant else filter(_is_lookup, find(body, "element"))
        return tensor.with_body(substitute(body, {read: _looked_up(read, decoders) for read in tables}))

    graph = graph.rewrite(with_products)
    return graph.rewrite(with_lookups) if any(tensor.is_encoded for tensor in graph.tensors) else graph


def _is_lookup(read: Expr) -> bool:
    return read.tensor.is_encoded and bool(lookups_in(read))


def _product(tensor: Compute, anchor: Expr, policy: WeightPolicy, decoders: _Decoders) -> Expr:
    operands = Operands.of(anchor)
    matrix = WeightMatrix.of(tensor, operands)
    weight = None if matrix is None else _final_weight(matrix, operands, policy)
    if matrix is None or weight is None:
        return anchor
    panels = _Panels(matrix, policy.panel)
    scale = None
    if weight.op == "decoded":
        code = stored_type(weight)
        if not policy.matches_data:
            weight = _unrounded(weight, tensor)
        affine = Affine.of(weight, matrix.depth)
        if affine.minimum is None and affine.scale.value != 1:
            scale = panels.stored(affine.scale, matrix.depth.extent.value)
        weight = panels.with_fields_stored(weight.args[0] if scale is None else affine.unscaled).to(F32)
        if policy.encoding is None and sorted(matrix.read.indices, key=str) == sorted(matrix.axes, key=str):
            decoders[matrix.read.tensor] = matrix.read.indices, weight if scale is None else weight * scale
        # Only weights that are rounded anyway may take a narrower type than the model gives them.
        is_rounded = policy.encoding is not None and operands.data.dtype.is_float
        if policy.matches_data:
            weight = decoded(weight.to(operands.data.dtype if is_rounded else operands.weight.dtype), code)
        elif weight.op != "cast" or weight.args[0].op != "element":
            weight = decoded(weight, code)
    else:
        weight = panels.stored(weight, 1)
    total = reduction.bind("sum", [operands.data.to(F32) * matrix.placed(weight).to(F32)], operands.summed)
    return total if scale is None else total * matrix.placed(scale)


def _unrounded(weight: Expr, product: Compute) -> Expr:
    """If the sum is rounded to 16 bits anyway, the weights need not be. Kernels can then scale whole groups of them."""
    (formula,) = weight.args
    is_rounded = formula.op == "cast" and formula.args[0].dtype is F32
    if is_rounded and any(x.dtype is weight.dtype and find(x, "reduce") for x in find(product.body, "cast")):
        return decoded(formula.args[0], stored_type(weight))
    return weight


def _final_weight(matrix: WeightMatrix, operands: Operands, policy: WeightPolicy) -> Expr | None:
    """A read or a formula, in the matrix's axes. None leaves it to the kernel."""
    weight = _inlined(matrix.read) if matrix.read.tensor.is_encoded else matrix.read
    if policy.encoding and matrix.is_plain and policy.encoding.code.width < stored_type(weight).width:
        whole = substitute(_inlined(matrix.read), dict(zip(matrix.axes, positions_for(matrix.shape), strict=True)))
        return _inlined(encoded(inlined(matrix.shape, whole), policy.encoding)[matrix.axes])
    if weight.op == "decoded" or lookups_in(operands.weight):
        return weight
    is_shared = policy.is_shared and not policy.is_packed_anyway(operands.data.dtype, weight.dtype)
    return weight if is_shared and matrix.is_plain else None


def _inlined(read: Expr) -> Expr:
    """The formula behind a read, where that spares the compiler a copy of the weights."""
    source = read.tensor if read.op == "element" else None
    return source.at(read.indices, read.mask) if isinstance(source, Compute) and not source.reductions else read


def _looked_up(read: Expr, decoders: _Decoders) -> Expr:
    """An element of an encoded table. Its fields keep their order, unless a product shares them, as a tied one does."""
    if read.tensor in decoders:
        axes, formula = decoders[read.tensor]
        formula = substitute(formula, dict(zip(axes, read.indices, strict=True))).to(read.dtype)
    else:
        (formula,) = _inlined(read.tensor[read.indices]).args
        for field in find(read.tensor.body, "element") if isinstance(read.tensor, Compute) else ():
            if per_word(field.dtype) > 1 and field.indices:
                formula = _with_rows_in_words(formula, field.tensor)
    return select(read.mask, masked(formula, read.mask), 0)


def _with_rows_in_words(formula: Expr, field: Tensor) -> Expr:
    *rows, length = field.shape
    count = per_word(field.dtype)

    def word(*i: Expr) -> Expr:
        return word_of(field.dtype, lambda n: field.element([*i[:-1], i[-1] * count + n], i[-1] * count + n < length))

    words = stored_formula([*rows, index.ceildiv(length, count)], word)
    for read in find(formula, "element"):
        if read.tensor is field:
            *row, position = read.indices
            formula = substitute(formula, from_word(read, words[[*row, position // count]], position))
    return formula


@dataclass(frozen=True)
class _Panels:
    matrix: WeightMatrix
    panel: int

    def with_fields_stored(self, formula: Expr) -> Expr:
        depth = self.matrix.depth
        changes: dict[Expr, Expr] = {}
        for read in find(formula, "element"):
            block = _block_of(read, depth)
            count = per_word(read.dtype)
            if not self._is_worth_storing(read, block):
                continue
            if count > 1 and index.ceildiv(depth.extent, block).value > 4:  # Fewer take no more as bytes.
                changes |= from_word(read, self.stored(self._word(read, block), block * count), depth // block)
            else:
                changes[read] = self.stored(read, block)
        return substitute(formula, changes)

    def _is_worth_storing(self, field: Expr, block: int) -> bool:
        if self.matrix.row not in field.free or lookups_in(field):
            return False
        count = index.product(self.matrix.shape[:-1]) * index.ceildiv(self.matrix.depth.extent, block)
        return bool(count.value <= field.tensor.size.value or field.dtype.width / block <= MOST_REPEATED_BITS)

    def _word(self, field: Expr, block: int) -> Expr:
        """The word that begins at a position along the sum."""
        depth = self.matrix.depth
        span = block * per_word(field.dtype)
        first = depth // span * span

        def value(n: int) -> Expr:
            k = first + n * block
            return masked(_inlined(substitute(field, {depth: k})), k < depth.extent)

        return word_of(field.dtype, value)

    def stored(self, value: Expr, block: int) -> Expr:
        """Store a value that is the same for each `block` along the sum, and read it."""
        *slices, row, depth = self.matrix.axes
        shape = [*self.matrix.shape[:-2], index.ceildiv(row.extent, self.panel), index.ceildiv(depth.extent, block)]
        *at, panel, position, column = positions_for([*shape, self.panel])
        own: Sequence[Expr] = [*at, panel * self.panel + column, position * block]
        body = substitute(_inlined(value), dict(zip(self.matrix.axes, own, strict=True)))
        tensor = Compute([*shape, self.panel], masked(body, own[-2] < row.extent), (), storage=Storage.LAID_OUT)
        return tensor[[*slices, row // self.panel, depth // block, row % self.panel]]


def _block_of(field: Expr, depth: Expr) -> int:
    """How many neighbours along the sum read the same element."""
    if depth not in field.free:
        return int(depth.extent.value)
    for block in sorted({node.args[1].value for node in find(field, "floordiv")}, reverse=True):
        within = fresh_axis(block)
        if (
            within
            not in substitute(field, {depth: fresh_axis(index.ceildiv(depth.extent, block)) * block + within}).free
        ):
            return int(block)
    return 1
