"""A tile's view of a tensor in global memory, and what that view allows: vector accesses, and TMA."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from tilecast.ir.expr import ONE, TRUE, ZERO, Expr, Size, axis, const, index
from tilecast.ir.expr.patterns import lookups_in, without_casts
from tilecast.ir.expr.rewrite import find, masked, substitute
from tilecast.ir.expr.scalar import all_of
from tilecast.ir.kernel import lanes_for, width_of
from tilecast.support.dtypes import DType
from tilecast.tiles.gpu.shared import WIDEST_ACCESS, SharedTile

MOST_MAP_DIMENSIONS = 5
LARGEST_BOX = 256


@dataclass(frozen=True)
class Dimension:
    extent: Expr
    stride: Expr  # In elements.
    coordinate: Expr  # In terms of the window's axes.


@dataclass(frozen=True)
class TensorMap:
    """A tensor as TMA sees it. A box spans the first two dimensions; beyond the extents it holds zeros."""

    pointer: Expr
    offset: Expr
    dtype: DType
    dimensions: tuple[Dimension, ...]
    box: tuple[int, int]  # Columns, then rows.
    is_swizzled: bool


@dataclass(frozen=True)
class Window:
    value: Expr
    axes: tuple[Expr, Expr]  # Those of the tile.
    place: Mapping[Expr, Expr]  # The axes of `value`, in terms of those of the tile, the job and the step.

    @classmethod
    def onto(cls, value: Expr, *spans: tuple[Expr, Size, int]) -> "Window":
        """Each span is an axis of `value`, where the tile starts along it, and the tile's length."""
        own = [axis(f"tile{n}", length) for n, (_, _, length) in enumerate(spans)]
        place = {whole: within + start for (whole, start, _), within in zip(spans, own, strict=True)}
        return cls(value, (own[0], own[1]), place)

    @property
    def shape(self) -> tuple[int, int]:
        return self.axes[0].extent.value, self.axes[1].extent.value

    @cached_property
    def element(self) -> Expr:
        """0 beyond the tensor's edges. Each dimension is tested, so that no neighbouring row is read."""
        return masked(substitute(self.value, self.place), all_of(at < a.extent for a, at in self.place.items()))

    def at(self, bindings: Mapping[Expr, Expr], point: tuple[Expr, Expr]) -> Expr:
        return substitute(self.element, {**bindings, **dict(zip(self.axes, point, strict=True))})

    def widest_run(self, dimension: int) -> int:
        """How many elements one aligned access can take along a dimension, or 0 if they are not neighbours."""
        if without_casts(self.value).op == "decoded":  # Its words run along the sum.
            return dimension and min(WIDEST_ACCESS // self.value.dtype.bytes, self.axes[1].extent.value)
        along = self.axes[dimension]
        item = find(self.element, "load")[-1].dtype.bytes
        width = min(WIDEST_ACCESS // item, along.extent.value)
        while width > 1:
            lanes = lanes_for(width)
            vector = substitute(self.element, {along: axis("run", along.extent // width) * width + lanes})
            _, offset, mask = find(vector, "load")[-1].args
            is_aligned = index.exact_quotient(offset - lanes, const(width)) is not None
            if index.stride(offset, lanes) is ONE and not width_of(mask) and is_aligned:
                return width
            width //= 2
        return int(index.stride(find(self.element, "load")[-1].offset, along) is ONE)

    def tensor_map(self, tile: SharedTile, parts: int = 1) -> TensorMap | None:
        """Each term of the offset is a dimension. The rows of a tile may come in several `parts`."""
        if self.value.op != "load" or self.value.mask is not TRUE:
            return None
        if any(not lookup.free.isdisjoint(self.place) for lookup in lookups_in(self.value)):
            return None
        row, column = tile.oriented(self.axes)
        strides: dict[Expr, Expr] = {}
        for monomial, coefficient in index.terms(self.value.offset).items():
            moving = [atom for atom in monomial if not index.is_size(atom)]
            if len(moving) > 1:
                return None
            atom = moving[0] if moving else ONE
            fixed = index.product(factor for factor in monomial if factor is not atom)
            strides[atom] = strides.get(atom, ZERO) + coefficient * fixed
        offset = strides.pop(ONE, ZERO)
        unit = const(WIDEST_ACCESS // tile.dtype.bytes)
        dimensions = {}
        for atom, stride in strides.items():
            last = index.extreme(atom, 1)
            if (
                last is None or atom.low < 0 or stride.low < 0 or last.low >= 2**31 - LARGEST_BOX
            ):  # Coordinates are s32.
                return None
            dimensions[atom] = Dimension(last + 1, stride, substitute(atom, self.place))
        boxed = [self._boxed(dimensions, own, unit if own is row else ONE) for own in (column, row)]
        if boxed[0] is None or boxed[1] is None or boxed[0] is boxed[1] or boxed[0].stride is not ONE:
            return None
        ordered = (boxed[0], boxed[1], *(d for d in dimensions.values() if not any(d is each for each in boxed)))
        if any(index.exact_quotient(x, unit) is None for x in (offset, *(d.stride for d in ordered[1:]))):
            return None
        if len(ordered) > MOST_MAP_DIMENSIONS or tile.rows > LARGEST_BOX * parts:
            return None
        box = tile.panel, tile.rows // parts
        return TensorMap(self.value.pointer, offset, tile.dtype, ordered, box, bool(tile.swizzles))

    def _boxed(self, dimensions: Mapping[Expr, Dimension], own: Expr, unit: Expr) -> Dimension | None:
        """The one dimension that runs along an axis of the tile, and that ends where the tensor does."""
        whole = next((a for a, at in self.place.items() if own in at.free), own)
        atoms = [atom for atom, dimension in dimensions.items() if own in dimension.coordinate.free]
        if not atoms and whole.extent is ONE:
            return Dimension(ONE, unit, self.place.get(whole, own))
        if len(atoms) != 1 or index.stride(dimensions[atoms[0]].coordinate, own) is not ONE:
            return None
        return dimensions[atoms[0]] if atoms[0] is whole or whole.extent % own.extent is ZERO else None
