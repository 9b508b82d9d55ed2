"""Reading a two-dimensional region in one direction and delivering it in the other."""

from collections.abc import Callable, Sequence

from tilecast.ir.expr import Expr, Size, fresh_axis, index, lane
from tilecast.ir.expr.rewrite import masked
from tilecast.ir.expr.scalar import load
from tilecast.ir.kernel import Builder, shuffle
from tilecast.ir.nest import RESULT, is_streamed
from tilecast.tiles.vectors import Step, block_length, prefetch, vector_steps

AHEAD = 64  # Elements. So many streams are more than the hardware prefetches.

Source = Callable[[Expr, Expr], Expr]  # The value at (row, column).
Sink = Callable[[Expr, Step, Expr], None]  # Takes a row, a vector's columns in it, and the vector.


def for_each_vector(code: Builder, width: int, rows: Size, columns: Size, source: Source, sink: Sink) -> None:
    """Give `sink` every vector along the columns, whichever way `source` lies in memory."""
    row, column = fresh_axis(rows), fresh_axis(columns)
    if is_streamed(source(row, column), row) and not is_streamed(source(row, column), column):
        transposing(code, width, row.extent, column.extent, source, sink)
        return
    with code.loop(rows) as row:
        for steps in vector_steps(code, columns, width, unroll=4):
            for step in steps:
                sink(row, step, masked(source(row, step.position), step.mask, lane(width)))


def transposing(code: Builder, width: int, rows: Expr, columns: Expr, source: Source, sink: Sink) -> None:
    """Go through a square on the stack, so that `source` and `sink` are each emitted once."""
    lanes = lane(width)
    dtype = source(fresh_axis(rows), fresh_axis(columns)).dtype
    ahead = fresh_axis(rows)
    square = code.allocate(width * width * dtype.bytes)
    with code.loop(index.ceildiv(columns, width)) as across, code.loop(index.ceildiv(rows, width)) as down:
        height, length = block_length(rows, down, width), block_length(columns, across, width)
        with code.loop(length) as column:
            strip = masked(source(down * width + lanes, across * width + column), lanes < height, lanes)
            code.store(square, column * width + lanes, strip)
            prefetch(code, source(down * width + AHEAD + ahead, across * width + column), ahead, 1)
        vectors = [code.let(load(square, n * width + lanes, dtype)) for n in range(width)]
        for n, vector in enumerate(_transposed(code, vectors)):
            code.store(square, n * width + lanes, vector)
        with code.loop(height) as row:
            step = Step(across * width + lanes, lanes < length)
            sink(down * width + row, step, code.let(load(square, row * width + lanes, dtype)))


def store_interleaved(code: Builder, width: int, start: Expr, vectors: Sequence[Expr], mask: Expr) -> None:
    """Store in the result each vector's first lane, then each one's second, and so on."""
    count = len(vectors)
    sources = [code.local(vector, lane(width)) for vector in vectors]
    for first in range(0, count * width, width):
        lanes, owners = zip(*(divmod(first + n, count) for n in range(width)), strict=True)
        value = shuffle(sources[0], sources[0], lanes)
        for owner, source in enumerate(sources[1:], 1):
            value = shuffle(value, source, [width + lanes[n] if owners[n] == owner else n for n in range(width)])
        code.store(RESULT, start + first + lane(width), value, shuffle(mask, mask, lanes))


def _transposed(code: Builder, vectors: list[Expr]) -> list[Expr]:
    """Interleaving the first half of the rows with the second, log2(width) times over, transposes them."""
    width = len(vectors)
    half = width // 2
    patterns = [[first + n // 2 + n % 2 * width for n in range(width)] for first in (0, half)]
    for _ in range(width.bit_length() - 1):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [code.let(shuffle(a, b, pattern)) for a, b in pairs for pattern in patterns]
    return vectors
