"""Two-dimensional arrays in a thread's own memory."""

from dataclasses import dataclass, replace

from tilecast.ir.expr import TRUE, Expr, Size
from tilecast.ir.expr.scalar import advance, load
from tilecast.ir.kernel import Builder
from tilecast.support.dtypes import U32, DType
from tilecast.tiles.cpu.transpose import Source, for_each_vector


@dataclass(frozen=True)
class Matrix:
    pointer: Expr
    stride: Size
    dtype: DType = U32

    def get(self, row: Size, column: Size, mask: Expr = TRUE) -> Expr:
        return load(self.pointer, row * self.stride + column, self.dtype, mask)

    def put(self, code: Builder, row: Size, column: Size, value: Expr) -> None:
        code.store(self.pointer, row * self.stride + column, value)

    def starting_at(self, row: Size, column: Size) -> "Matrix":
        return replace(self, pointer=advance(self.pointer, row * self.stride + column, self.dtype))

    def fill(self, code: Builder, width: int, rows: Size, columns: Size, source: Source) -> None:
        """It stores whole vectors, for which the rows must have room."""
        for_each_vector(code, width, rows, columns, source, lambda row, step, v: self.put(code, row, step.position, v))
