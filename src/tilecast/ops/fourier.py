"""The fast Fourier transform, made of short transforms along a last axis.

Those are a kernel of their own where the target has one, and else matrix products. A longer one takes two steps of
shorter ones, a length with large prime factors becomes a convolution, and a real signal one of half the length.
"""

import math
from collections.abc import Callable

from tilecast.ir.expr import FALSE, ONE, Expr, Size, as_index, complex_numbers, fresh_axis, index, reduction
from tilecast.ir.expr.reduction import DYNAMIC_PRIMES, LONGEST_FOURIER
from tilecast.ir.expr.rewrite import estimate
from tilecast.ir.expr.scalar import all_of, minimum, select
from tilecast.ir.graph.recording import compute, require
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops import formulas
from tilecast.ops.complex_formulas import conjugate
from tilecast.ops.core import cast, elementwise, has_row_kernels, named_size, normalize_axis
from tilecast.ops.views import as_complex, narrow, pad, padded_element, reshape, swap_axes
from tilecast.support.dtypes import C64, C128, F64, I64, INDEX, DType

LARGEST_RADIX = 32  # A product takes this many complex terms for each element, which registers make cheap.
LARGEST_TABLE = 512  # Past this, a prime factor makes the transform a convolution instead.
# For the kernel, whose lanes each take a row.
LARGEST_PRIME = 19
LONGEST_IN_CACHE = 2048
FEWEST_ROWS = 8
SHORTEST_SPLIT = 64

LONGEST_DYNAMIC = LONGEST_FOURIER**2 // 2
FINE_TURNS = 16


def _root(turns: Expr, length: Size, dtype: DType) -> Expr:
    """exp(-2πi turns / length), below a whole turn. Right angles are exact, so that what should be 0 is."""
    whole = as_index(length)

    def cosine(quarters: Expr) -> Expr:
        is_zero = quarters.eq(whole) | quarters.eq(3 * whole)
        return select(is_zero, 0, formulas.cos(quarters.to(F64) * (math.pi / 2) / whole.to(F64)))

    return complex_numbers.pair(cosine(4 * turns), cosine(4 * turns + whole)).to(dtype)


def _complex_type(x: Tensor) -> DType:
    return C128 if x.dtype.real is F64 else C64


def _part(z: Expr, which: Expr) -> Expr:
    return select(which.eq(0), *complex_numbers.parts(z))


def _by_table(x: Tensor) -> Tensor:
    """Real and imaginary parts are rows and columns of one real matrix."""
    length = x.shape[-1]
    parts = 2 if x.dtype.is_complex else 1

    def entry(source: Expr, target: Expr) -> Expr:
        root = _root(source // parts * (target // 2) % length, length, _complex_type(x))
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


def _short(x: Tensor, stores_transposed: bool = False) -> Tensor:
    if not has_row_kernels.get() or x.shape[-1].high < 2:
        return _by_table(x)
    length = x.shape[-1]
    roots = compute([length], lambda n: _root(n, length, _complex_type(x)))
    j = fresh_axis(length)

    def in_order[Item](items: tuple[Item, ...]) -> list[Item]:
        return [*items[:-2], items[-1], items[-2]] if stores_transposed else list(items)

    def element(part: Expr, *stored: Expr) -> Expr:
        *row, k = in_order(stored)
        values = (each for z in (roots[j], x[[*row, j]]) for each in complex_numbers.parts(z))
        return reduction.bind(reduction.FOURIER, [part.to(I64), k.to(I64), *values], [j])

    planes = compute([2, *in_order(x.shape)], element)
    return compute(x.shape, lambda *i: complex_numbers.pair(*(planes[[part, *in_order(i)]] for part in range(2))))


def _first_factor(length: int, rows: int) -> int:
    """The length of the first step: all of it if one step will do, and 0 if there is no such factor."""
    factors = [n for n in range(2, min(length, LONGEST_FOURIER) + 1) if length % n == 0]
    if has_row_kernels.get():
        if pow(math.factorial(LARGEST_PRIME), length.bit_length(), length):  # It has a larger prime factor.
            return 0
        is_whole = length <= (LONGEST_IN_CACHE if rows >= FEWEST_ROWS else SHORTEST_SPLIT)
        return length if is_whole else min(factors, key=lambda n: abs(math.log(n * n / length)))
    stages = math.ceil(math.log(length, LARGEST_RADIX) - 1e-9)  # Even shares of as few as there can be.
    fitting = [n for n in factors if n <= LARGEST_RADIX]
    least = next((n for n in factors if n <= LARGEST_TABLE), 0)
    return min(fitting, key=lambda n: abs(math.log(n) - math.log(length) / stages), default=least)


def _forward(x: Tensor, stores_transposed: bool = False) -> Tensor:
    length = x.shape[-1].value
    if length is None:
        return _of_dynamic_length(x)
    first = length if length <= LARGEST_RADIX else _first_factor(length, estimate(index.product(x.shape[:-1])))
    if first == length:
        return _short(x, stores_transposed)
    if not first:
        padded = as_index(1 << (2 * length - 2).bit_length())
        return _by_convolution(x, padded, _forward)
    return _in_two_steps(x, as_index(first), as_index(length // first))


def _in_two_steps(x: Tensor, first: Expr, rest: Expr) -> Tensor:
    """With n = n1*rest + n2 and k = k1 + first*k2: transform along n1, turn by n2*k1, and transform along n2."""
    rows = x.shape[:-1]
    dtype = _complex_type(x)
    whole = first * rest
    halfway = _short(compute([*rows, rest, first], lambda *i: x[[*i[:-2], i[-1] * rest + i[-2]]]))
    if rest.value is not None:
        twiddles = compute([rest, first], lambda n, k: _root(n * k, whole, dtype))
    else:  # Each call makes its own, and two small ones take less time.
        coarse = compute([index.ceildiv(rest, FINE_TURNS), first], lambda n, k: _root(FINE_TURNS * n * k, whole, dtype))
        fine = compute([minimum(FINE_TURNS, rest), first], lambda n, k: _root(n * k, whole, dtype))
        twiddles = compute([rest, first], lambda n, k: coarse[n // FINE_TURNS, k] * fine[n % FINE_TURNS, k])
    turned = swap_axes(elementwise(lambda z, turn: z * turn, halfway, twiddles), -1, -2)
    second = (_short if rest.value is None else _forward)(turned, stores_transposed=True)
    return compute([*rows, whole], lambda *i: second[[*i[:-1], i[-1] % first, i[-1] // first]])


def _by_convolution(x: Tensor, padded: Expr, transform: Callable[[Tensor], Tensor]) -> Tensor:
    """Bluestein's algorithm, from nk = (n² + k² - (k - n)²) / 2. `transform` takes rows of the padded length."""
    length = x.shape[-1]
    dtype = _complex_type(x)
    whole = 2 * length

    def turns(n: Expr) -> Expr:
        """Vectors cannot divide by a size, but the squares of a dynamic length are exact in f64."""
        if length.value is not None:
            return n * n % whole
        return n * n - formulas.floor((n * n).to(F64) / whole.to(F64)).to(INDEX) * whole

    chirp = compute([length], lambda n: _root(turns(n), whole, dtype))

    def from_both_ends(n: Expr) -> Expr:
        return conjugate(select(n < length, padded_element(chirp, [n]), padded_element(chirp, [padded - n])))

    mirrored = compute([padded], from_both_ends)
    turned = elementwise(lambda z, turn: z.to(dtype) * turn, x, chirp)
    spectrum = transform(_fitted(turned, x.rank - 1, padded))
    convolved = _inverse(elementwise(lambda a, b: a * b, spectrum, transform(mirrored)), transform)
    return elementwise(lambda z, turn: z * turn, narrow(convolved, x.rank - 1, 0, length), chirp)


def _of_dynamic_length(x: Tensor) -> Tensor:
    """One or two steps if the length has only small factors, and else a convolution. Other ways get no elements."""
    length = x.shape[-1]
    require(length <= LONGEST_DYNAMIC, f"a dynamic transform has at most {LONGEST_DYNAMIC} points, not {{}}", length)

    def divisor(prime: int, step: int) -> Expr:
        """The prime to the power of how often its power `step` divides the length."""
        found = ONE
        for n in range(1, int(math.log(LONGEST_DYNAMIC, prime)) // step + 1):
            found = select((length % prime ** (step * n)).eq(0), prime**n, found)
        return found

    def named(size: Expr, greatest: int = LONGEST_FOURIER) -> Expr:
        return named_size(size, 0, greatest)

    root, smooth = (index.product(divisor(prime, step) for prime in DYNAMIC_PRIMES) for step in (2, 1))
    is_direct = all_of([smooth.eq(length), length // root <= LONGEST_FOURIER])
    rows = next((extent for extent in reversed(x.shape[:-1]) if extent is not ONE), ONE)
    is_whole = is_direct & (length <= LONGEST_IN_CACHE) & (rows >= FEWEST_ROWS) & has_row_kernels.get()
    first, rest = (named(select(is_direct & ~is_whole, size, 0)) for size in (length // root, root))
    direct = _in_two_steps(narrow(x, x.rank - 1, 0, first * rest), first, rest)

    side = ONE
    for n in range(LONGEST_FOURIER.bit_length() - 1):
        side = select(2 * length > 4**n, 2 ** (n + 1), side)
    others = named(select(is_direct, 0, length), LONGEST_DYNAMIC)
    wide = named(select(is_direct, 0, side))
    high = wide
    for sixteenths in 12, 10, 8, 6, 5:
        lower = wide * sixteenths // 16
        high = select(wide * lower >= 2 * length, lower, high)
    high = named(high)
    convolved = _by_convolution(narrow(x, x.rank - 1, 0, others), wide * high, lambda y: _in_two_steps(y, wide, high))
    ways = [convolved]
    if is_whole is not FALSE:
        ways.append(_short(narrow(x, x.rank - 1, 0, named(select(is_whole, length, 0)))))

    def element(*i: Expr) -> Expr:
        value = padded_element(direct, i)
        for way in ways:
            value = select(i[-1] < way.shape[-1], padded_element(way, i), value)
        return value

    return compute(x.shape, element)


def _inverse(x: Tensor, transform: Callable[[Tensor], Tensor] = _forward) -> Tensor:
    points = x.shape[-1]
    result = transform(elementwise(conjugate, x))
    return elementwise(lambda z: complex_numbers.partwise(lambda v: v / points.to(v.dtype), conjugate(z)), result)


def _halves_well(length: Expr) -> bool:
    return length.value is not None and length.value % 2 == 0 and length.value > LARGEST_RADIX


def _half_spectrum(x: Tensor) -> Tensor:
    """Of a real signal. Its even and odd samples are transformed together, as the parts of one complex signal."""
    half = x.shape[-1] // 2
    both = _forward(as_complex(reshape(x, [*x.shape[:-1], half, 2])))
    turns = compute([half + 1], lambda k: _root(k, 2 * half, both.dtype))

    def element(*i: Expr) -> Expr:
        *row, k = i
        own, opposite = (both[[*row, select(n < half, n, 0)]] for n in (k, half - k))
        return complex_numbers.partwise(lambda v: v * 0.5, _mixed(own, conjugate(opposite), turns[k]))

    return compute([*x.shape[:-1], half + 1], element)


def _mixed(a: Expr, b: Expr, turn: Expr) -> Expr:
    """(a + b) - i·turn·(a - b)."""
    real, imaginary = complex_numbers.parts(turn * (a - b))
    return a + b + complex_numbers.pair(imaginary, -real)


def _fitted(x: Tensor, axis: int, length: Size) -> Tensor:
    return pad(x, [(0, length - extent if n == axis else 0) for n, extent in enumerate(x.shape)])


def fft(x: Tensor, axis: int, length: Size | None = None, inverse: bool = False, onesided: bool = False) -> Tensor:
    """`x` is real or complex, and is cut or padded to `length`."""
    axis = normalize_axis(axis, x.rank)
    dtype = _complex_type(x)
    x = cast(x if length is None else _fitted(x, axis, length), dtype if x.dtype.is_complex else dtype.real)
    points = x.shape[axis]
    rows = swap_axes(x, axis, -1)
    if onesided and not inverse and not x.dtype.is_complex and _halves_well(points):
        return swap_axes(_half_spectrum(rows), axis, -1)
    result = _inverse(rows) if inverse else _forward(rows, stores_transposed=axis == x.rank - 2)
    return swap_axes(narrow(result, x.rank - 1, 0, points // 2 + 1) if onesided else result, axis, -1)


def inverse_real_fft(half: Tensor, axis: int, length: Size) -> Tensor:
    """The real signal whose spectrum begins with `half`."""
    axis = normalize_axis(axis, half.rank)
    points = as_index(length)
    rows = swap_axes(cast(_fitted(half, axis, points // 2 + 1), _complex_type(half)), axis, -1)
    if _halves_well(points):
        return swap_axes(_from_half_spectrum(rows), axis, -1)

    def mirrored(*i: Expr) -> Expr:
        value = rows[[*i[:-1], minimum(i[-1], points - i[-1])]]
        return select(2 * i[-1] > points, conjugate(value), value)

    whole = _inverse(compute([*rows.shape[:-1], points], mirrored))
    return swap_axes(cast(whole, whole.dtype.real), axis, -1)


def _from_half_spectrum(x: Tensor) -> Tensor:
    """The inverse of `_half_spectrum`. The imaginary parts of the first and the last element count as 0."""
    half = x.shape[-1] - 1
    turns = compute([half], lambda k: _root(k, 2 * half, x.dtype))

    def element(*i: Expr) -> Expr:
        *row, k = i
        own, opposite = (select(k > 0, z, z.to(z.dtype.real).to(z.dtype)) for z in (x[i], x[[*row, half - k]]))
        return _mixed(conjugate(own), opposite, turns[k])

    both = _forward(compute([*x.shape[:-1], half], element))
    scale = 1 / (2 * half.value)
    return compute(
        [*x.shape[:-1], 2 * half], lambda *i: _part(conjugate(both[[*i[:-1], i[-1] // 2]]), i[-1] % 2) * scale
    )
