"""Factorisations and solves, for batches of matrices. Each is a loop over rows or columns."""

import operator

from tilecast.errors import InputError
from tilecast.ir.expr import ZERO, Expr, reduction
from tilecast.ir.expr.scalar import clamp, select
from tilecast.ir.graph.recording import compute
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops import formulas as f
from tilecast.ops.complex_formulas import conjugate, real
from tilecast.ops.control import Body, scan
from tilecast.ops.core import broadcast_shapes, broadcast_to, cast, elementwise, full, same_extent
from tilecast.ops.indexing import overwrite
from tilecast.ops.linalg import matmul
from tilecast.ops.reductions import arg_extreme
from tilecast.ops.views import pick, swap_axes, unsqueeze
from tilecast.support.dtypes import INDEX


def _sweep(count: Expr, initial: list[Tensor], step: Body, backwards: bool = False) -> list[Tensor]:
    """An empty matrix has no column for `step` to pick, so it cannot even be traced."""
    return initial if count.value == 0 else scan(count, initial, step, backwards=backwards)


def adjoint(x: Tensor) -> Tensor:
    return elementwise(conjugate, swap_axes(x, -1, -2))


def _order(x: Tensor) -> Expr:
    if x.rank < 2:
        raise InputError("it needs a matrix")
    return same_extent(x.shape[-2], x.shape[-1], "the rows and the columns of a square matrix")


def cholesky(x: Tensor) -> Tensor:
    """The lower factor, from the lower triangle. It has NaN where the matrix is not positive definite."""
    wide = cast(x, x.dtype.widened)

    def add_column(j: Expr, lower: Tensor) -> list[Tensor]:
        def remainder(*i: Expr) -> Expr:
            return reduction.reduce("sum", [j], lambda k: lower[[*i, k]] * conjugate(lower[[*i[:-1], j, k]]))

        rest = elementwise(operator.sub, pick(wide, -1, j), compute(x.shape[:-1], remainder))
        column = compute(
            rest.shape, lambda *i: select(i[-1] < j, 0, rest[i] / f.sqrt(real(rest[[*i[:-1], j]])).to(wide.dtype))
        )
        return [overwrite(lower, unsqueeze(column, -1), [*[ZERO] * (x.rank - 1), j])]

    return cast(_sweep(_order(x), [full(x.shape, 0, wide.dtype)], add_column)[0], x.dtype)


def solve_triangular(a: Tensor, b: Tensor, is_lower: bool, has_unit_diagonal: bool = False) -> Tensor:
    """The x for which a @ x = b. Only one triangle of `a` is read."""
    order = same_extent(_order(a), b.shape[-2], "the rows of both sides")
    dtype = b.dtype
    wide = b.dtype.widened
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (broadcast_to(cast(x, wide), [*batch, order, x.shape[-1]]) for x in (a, b))

    def add_row(j: Expr, x: Tensor) -> list[Tensor]:
        first, count = (ZERO, j) if is_lower else (j + 1, f.maximum(order - j - 1, 0))
        known = compute(
            [*batch, b.shape[-1]],
            lambda *i: reduction.reduce(
                "sum", [count], lambda k: a[[*i[:-1], j, first + k]] * x[[*i[:-1], first + k, i[-1]]]
            ),
        )
        row = compute(
            known.shape,
            lambda *i: (b[[*i[:-1], j, i[-1]]] - known[i]) / (1 if has_unit_diagonal else a[[*i[:-1], j, j]]),
        )
        return [overwrite(x, unsqueeze(row, -2), [*[ZERO] * len(batch), j, ZERO])]

    return cast(_sweep(order, [full(b.shape, 0, wide)], add_row, backwards=not is_lower)[0], dtype)


def householder_product(x: Tensor, scales: Tensor) -> Tensor:
    """The first columns of the product of reflections, whose vectors lie below the diagonal of `x`."""

    def reflect(j: Expr, q: Tensor) -> list[Tensor]:
        column = pick(x, -1, j)
        v = compute([*column.shape, 1], lambda *i: select(i[-2] > j, column[i[:-1]], i[-2].eq(j).to(x.dtype)))
        scale = unsqueeze(pick(scales, -1, j), -1, -2)
        return [elementwise(lambda old, tau, a, b: old - tau * a * b, q, scale, v, matmul(adjoint(v), q))]

    identity = compute(x.shape, lambda *i: i[-1].eq(i[-2]).to(x.dtype))
    return _sweep(scales.shape[-1], [identity], reflect, backwards=True)[0]


def determinant(x: Tensor) -> Tensor:
    """By elimination, with the largest pivot of each column."""
    order = _order(x)
    wide = cast(x, x.dtype.widened)

    def eliminate(j: Expr, rows: Tensor, product: Tensor) -> list[Tensor]:
        sizes = compute(x.shape[:-1], lambda *i: select(i[-1] < j, -1, abs(rows[[*i, j]])))
        chosen = arg_extreme("max", sizes, -1)

        def at(batch: tuple[Expr, ...], row: Expr | None, column: Expr) -> Expr:
            """An element after the exchange. Row None is the pivot's."""
            best = clamp(chosen[batch].to(INDEX), 0, order - 1)
            return rows[[*batch, best if row is None else select(row.eq(best), j, row), column]]

        def reduced(*i: Expr) -> Expr:
            pivot = at(i[:-2], None, j)
            return at(i[:-2], *i[-2:]) - select(pivot.eq(0), 0, at(i[:-2], i[-2], j) / pivot) * at(i[:-2], None, i[-1])

        signed = compute(
            product.shape, lambda *i: product[i] * select(chosen[i].to(INDEX).eq(j), at(i, None, j), -at(i, None, j))
        )
        return [compute(x.shape, reduced), signed]

    return cast(_sweep(order, [wide, full(x.shape[:-2], 1, wide.dtype)], eliminate)[1], x.dtype)
