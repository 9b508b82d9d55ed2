"""The fast Fourier transform. It splits a length into a few large factors, so that each stage is a matrix product."""

import math

from tilecast.ir.expr import Expr, Size, as_index, complex_numbers, reduction
from tilecast.ir.expr.scalar import select
from tilecast.ir.graph.recording import compute
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops import formulas
from tilecast.ops.complex_formulas import conjugate
from tilecast.ops.core import cast, elementwise, normalize_axis
from tilecast.ops.views import as_complex, narrow, pad, padded_element, reshape, swap_axes
from tilecast.support.dtypes import C64, C128, F64, DType

LARGEST_RADIX = 32  # A stage takes this many complex products for each element, which registers make cheap.
LARGEST_TABLE = 512  # Past this, a prime factor makes the transform a convolution instead.


def _root(turns: Expr, length: Size, dtype: DType) -> Expr:
    """exp(-2πi turns / length). Multiples of a right angle are exact, so that what should be 0 is."""
    whole = as_index(length)

    def cosine(quarters: Expr) -> Expr:
        return select(
            ((quarters + whole) % (2 * whole)).eq(0), 0, formulas.cos(quarters.to(F64) * (math.pi / 2) / whole.to(F64))
        )

    quarters = 4 * (turns % whole)
    return complex_numbers.pair(cosine(quarters), cosine(quarters + whole)).to(dtype)


def _by_table(x: Tensor, dtype: DType) -> Tensor:
    """Along the last axis. Real and imaginary parts are rows and columns of one real matrix."""
    length = x.shape[-1]
    parts = 2 if x.dtype.is_complex else 1

    def entry(source: Expr, target: Expr) -> Expr:
        root = _root(source // parts * (target // 2), length, dtype)
        real, imaginary = complex_numbers.parts(root)
        is_real = (target % 2).eq(0)
        return select((source % parts).eq(0), select(is_real, real, imaginary), select(is_real, -imaginary, real))

    table = compute([parts * length, 2 * length], entry)
    data = compute([*x.shape[:-1], parts * length], lambda *i: _part(x[[*i[:-1], i[-1] // parts]], i[-1] % parts))
    product = compute(
        [*x.shape[:-1], 2 * length],
        lambda *i: reduction.reduce("sum", [parts * length], lambda k: data[[*i[:-1], k]] * table[k, i[-1]]),
    )
    return as_complex(reshape(product, [*x.shape, 2]))


def _part(z: Expr, which: Expr) -> Expr:
    return select(which.eq(0), *complex_numbers.parts(z))


def _radix(length: int) -> int:
    """The factor to take next: even shares of as few stages as there can be, or else the least prime."""
    stages = math.ceil(math.log(length, LARGEST_RADIX) - 1e-9)
    factors = [n for n in range(2, min(length, LARGEST_TABLE) + 1) if length % n == 0]
    fitting = [n for n in factors if n <= LARGEST_RADIX]
    return (
        min(fitting, key=lambda n: abs(math.log(n) - math.log(length) / stages)) if fitting else next(iter(factors), 0)
    )


def _forward(x: Tensor, dtype: DType) -> Tensor:
    length = x.shape[-1].value
    rows = x.shape[:-1]
    radix = length if length is None or length <= LARGEST_RADIX else _radix(length)
    if radix == length:
        return _by_table(x, dtype)
    if not radix:
        return _by_convolution(x, dtype)
    # With n = n1*rest + n2 and k = k1 + radix*k2: transform along n1, turn by n2*k1, and transform along n2.
    rest = length // radix
    first = _by_table(swap_axes(reshape(x, [*rows, radix, rest]), -1, -2), dtype)
    twiddles = compute([radix, rest], lambda k, n: _root(k * n, length, dtype))
    second = _forward(elementwise(lambda z, turn: z * turn, swap_axes(first, -1, -2), twiddles), dtype)
    return reshape(swap_axes(second, -1, -2), x.shape)


def _by_convolution(x: Tensor, dtype: DType) -> Tensor:
    """Bluestein's algorithm, from nk = (n² + k² - (k - n)²) / 2."""
    length = x.shape[-1].value
    padded = 1 << (2 * length - 2).bit_length()
    chirp = compute([length], lambda n: _root(n * n, 2 * length, dtype))
    mirrored = compute([padded], lambda n: conjugate(padded_element(chirp, [formulas.minimum(n, padded - n)])))
    spectrum = fft(elementwise(lambda z, turn: z.to(dtype) * turn, x, chirp), -1, padded)
    whole = fft(elementwise(lambda a, b: a * b, spectrum, _forward(mirrored, dtype)), -1, inverse=True)
    return elementwise(lambda z, turn: z * turn, narrow(whole, x.rank - 1, 0, length), chirp)


def _fitted(x: Tensor, axis: int, length: Size) -> Tensor:
    return pad(x, [(0, length - extent if n == axis else 0) for n, extent in enumerate(x.shape)])


def fft(x: Tensor, axis: int, length: Size | None = None, inverse: bool = False, onesided: bool = False) -> Tensor:
    """`x` is real or complex, and is cut or padded to `length`. A length that is not static takes quadratic time."""
    axis = normalize_axis(axis, x.rank)
    dtype = C128 if x.dtype.real is F64 else C64
    x = cast(x if length is None else _fitted(x, axis, length), dtype if x.dtype.is_complex else dtype.real)
    points = x.shape[axis]
    rows = swap_axes(x, axis, -1)
    result = _forward(elementwise(conjugate, rows) if inverse else rows, dtype)
    if inverse:
        result = elementwise(lambda z: complex_numbers.partwise(lambda v: v / points.to(v.dtype), conjugate(z)), result)
    return swap_axes(narrow(result, x.rank - 1, 0, points // 2 + 1) if onesided else result, axis, -1)


def inverse_real_fft(half: Tensor, axis: int, length: Size) -> Tensor:
    """The real signal whose spectrum begins with `half`."""
    axis = normalize_axis(axis, half.rank)
    half = _fitted(half, axis, as_index(length) // 2 + 1)

    def mirrored(*i: Expr) -> Expr:
        value = half[[*i[:axis], formulas.minimum(i[axis], length - i[axis]), *i[axis + 1 :]]]
        return select(2 * i[axis] > length, conjugate(value), value)

    whole = fft(compute([*half.shape[:axis], length, *half.shape[axis + 1 :]], mirrored), axis, inverse=True)
    return cast(whole, whole.dtype.real)
