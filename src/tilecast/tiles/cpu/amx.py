"""Products in AMX's tiles, which are loaded from memory and stored to it whole.

Of the eight, four hold sums and two hold each operand. All have the full shape, so one configuration serves a kernel.
"""

from collections.abc import Callable

from tilecast.ir.expr import FALSE, ONE, TRUE, ZERO, Expr, Size, as_index, const, fresh_axis, lane
from tilecast.ir.expr.scalar import advance, select
from tilecast.ir.kernel import ZEROS, Builder, effects
from tilecast.ir.nest import stride_of
from tilecast.support.dtypes import U32
from tilecast.targets.atoms import TILE_ROWS, Atom
from tilecast.tiles.cpu.scratch import Matrix
from tilecast.tiles.cpu.transpose import Source

SIDE = 2 * TILE_ROWS  # Of the square of sums that is in tiles at a time.


def _place(matrix: Matrix, row: Size, column: Size) -> tuple[Expr, Size]:
    """A tile's address, and its stride in bytes."""
    return matrix.starting_at(row, column).pointer, matrix.stride * matrix.dtype.bytes


def row_stride(read: Expr, row: Expr, word: Expr) -> Expr | None:
    """None unless a tile could be loaded from where this reads."""
    is_plain = read.op == "load" and read.mask is TRUE and stride_of(read, word) is ONE
    return stride_of(read, row) if is_plain else None


def in_rows(code: Builder, source: Source, rows: Expr, words: Expr, height: int, spare: Matrix) -> Matrix:
    """A left operand where it lies, if it has all `height` rows there, or else copied to `spare`.

    What `spare` holds below the last row goes only into sums that nothing reads.
    """
    row, word = fresh_axis(rows), fresh_axis(words)
    read = source(row, word)
    stride = row_stride(read, row, word)
    is_in_place = FALSE if stride is None else rows.eq(height)
    with code.when(~is_in_place):
        spare.fill(code, TILE_ROWS, rows, words, source)
    if stride is None:
        return spare
    first = advance(read.pointer, source(ZERO, ZERO).offset, U32)
    pointer = code.let(select(is_in_place, first, spare.pointer))
    return Matrix(pointer, code.let(select(is_in_place, stride, as_index(spare.stride))))


def multiply(
    code: Builder,
    atom: Atom,
    operands: tuple[Matrix, Matrix],
    sums: Matrix,
    shape: tuple[int, int, Expr],
    adds: Expr = FALSE,
    at_each_step: Callable[[Expr], None] = lambda step: None,
) -> None:
    """Store a product in `sums`, or if it `adds`, add it to them. Its `shape` is rows, columns and words of the sum."""
    left, right = operands
    height, columns, words = shape
    rows = range(0, height, TILE_ROWS)
    halves = range(0, SIDE, TILE_ROWS)
    steps = words // TILE_ROWS
    with code.loop(columns // SIDE) as square:
        own = sums.starting_at(0, square * SIDE)
        earlier = Matrix(code.let(select(adds, own.pointer, ZEROS)), select(adds, as_index(own.stride), 0))
        totals = {(m, n): code.local(const(0, U32), lane(effects.TILE_WORDS)) for m in rows for n in halves}
        for corner, total in totals.items() if adds is not FALSE else ():
            code.update([total], effects.LoadTile(*_place(earlier, *corner)))
        with code.loop(steps) as step:
            k = step * TILE_ROWS
            at_each_step(square * steps + step)
            rights = {n: code.emit(effects.LoadTile(*_place(right, k, square * SIDE + n))) for n in halves}
            for m in rows:
                tile = code.emit(effects.LoadTile(*_place(left, m, k)))
                for n in halves:
                    code.update([totals[m, n]], effects.MultiplyTiles(atom, totals[m, n], tile, rights[n]))
        for corner, total in totals.items():
            code.emit(effects.StoreTile(*_place(own, *corner), total))
