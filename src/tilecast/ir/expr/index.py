"""Index arithmetic in a normal form, so that views cost nothing.

An index is a polynomial with integer coefficients over *atoms*: sizes, axes, and whatever is not a
polynomial (quotients, remainders, minima, loaded values). Division takes out what the divisor divides
and uses bounds to drop the rest; addition puts a quotient and its remainder back together. So with
j < 8, a reshape and its inverse cancel:

    (8*i + j) // 8  is  i          8*(n // 8) + n % 8  is  n

Divisors are sizes, and so positive wherever the result is used.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import reduce, wraps
from typing import Any, cast

from tilecast.ir.expr import FALSE, ONE, TRUE, ZERO, Expr, Size, as_index, const, intern
from tilecast.support.dtypes import BOOL, INDEX

Monomial = tuple[Expr, ...]
Polynomial = dict[Monomial, int]

_LARGEST_DIVISOR = 2**56  # Two divisions become one only while that is far from overflowing.


def remembered[Question: Callable[..., Any]](question: Question) -> Question:
    """Nested divisions ask the same about their operands again and again, which would take exponential time.

    The answers live in the expression that they are about, and so no longer than it.
    """

    @wraps(question)
    def ask(x: Expr, *others: Any) -> Any:
        if x.op == "const":
            return question(x, *others)
        if x.memo is None:
            x.memo = {}
        key = question, *others
        if key not in x.memo:
            x.memo[key] = question(x, *others)
        return x.memo[key]

    return cast(Question, ask)


def terms(x: Expr) -> Polynomial:
    """The coefficient of each monomial of `x`. The constant term's monomial is ()."""
    if x.terms is not None:
        return x.terms
    if x.op == "const":
        return {(): x.attr} if x.attr else {}
    return {(x,): 1}


def _sorted(atoms: Iterable[Expr]) -> Monomial:
    return tuple(sorted(atoms, key=lambda atom: atom.order))


def _precedence(monomial: Monomial) -> tuple[int, list[int]]:
    return -len(monomial), [atom.order for atom in monomial]


def _accumulate(total: Polynomial, addend: Polynomial, factor: int = 1) -> Polynomial:
    for monomial, coefficient in addend.items():
        total[monomial] = total.get(monomial, 0) + factor * coefficient
        if not total[monomial]:
            del total[monomial]
    return total


def _multiply(a: Polynomial, b: Polynomial) -> Polynomial:
    total: Polynomial = {}
    for left, factor in a.items():
        _accumulate(
            total, {_sorted(left + right) if left and right else left or right: c for right, c in b.items()}, factor
        )
    return total


def bounds(polynomial: Polynomial) -> tuple[float, float]:
    low: float = 0
    high: float = 0
    for monomial, coefficient in polynomial.items():
        least: float = coefficient
        greatest = least
        for atom in monomial:
            corners = [a and b and a * b for a in (least, greatest) for b in (atom.low, atom.high)]  # 0 * inf is 0.
            least, greatest = min(corners), max(corners)
        low, high = low + least, high + greatest
    return low, high


def from_terms(polynomial: Polynomial) -> Expr:
    polynomial = _rejoin_remainders(polynomial)
    low, high = bounds(polynomial)
    if low == high:
        return const(low)
    if len(polynomial) == 1:
        ((monomial, coefficient),) = polynomial.items()
        if coefficient == 1 and len(monomial) == 1:
            return monomial[0]
    ordered = {monomial: polynomial[monomial] for monomial in sorted(polynomial, key=_precedence)}
    factors = tuple(atom for monomial in ordered for atom in monomial)
    node = intern("poly", INDEX, factors, tuple((c, len(m)) for m, c in ordered.items()), (low, high))
    node.terms = ordered
    return node


def _rejoin_remainders(polynomial: Polynomial) -> Polynomial:
    """Apply x % d + d*(x // d) = x, and x % d + d*(x // d % e) = x % (d*e)."""
    if len(polynomial) < 2:
        return polynomial
    divisions = dict.fromkeys(atom for monomial in polynomial for atom in monomial if atom.op in ("mod", "floordiv"))
    if len(divisions) < 2:
        return polynomial
    for monomial, coefficient in polynomial.items():
        for position, remainder in enumerate(monomial):
            if remainder.op != "mod":
                continue
            x, divisor = remainder.args
            quotient = floordiv(x, divisor)
            weight = {monomial[:position] + monomial[position + 1 :]: coefficient}
            for upper in divisions:
                wraps = upper.op == "mod" and upper.args[0] is quotient
                if upper is not quotient and not wraps:
                    continue
                partner = _multiply(weight, _multiply(terms(divisor), terms(upper)))
                if all(polynomial.get(m) == c for m, c in partner.items()):
                    whole = mod(x, mul(divisor, upper.args[1])) if wraps else x
                    rest = {m: c for m, c in polynomial.items() if m not in partner and m != monomial}
                    return _rejoin_remainders(_accumulate(rest, _multiply(weight, terms(whole))))
    return polynomial


def add(a: Expr, b: Expr) -> Expr:
    if a is ZERO or b is ZERO:
        return a if b is ZERO else b
    return from_terms(_accumulate(dict(terms(a)), terms(b)))


def sub(a: Expr, b: Expr) -> Expr:
    if a.op == b.op == "const":
        return const(a.attr - b.attr)
    return a if b is ZERO else from_terms(_accumulate(dict(terms(a)), terms(b), -1))


def mul(a: Expr, b: Expr) -> Expr:
    if a.op == b.op == "const":
        return const(a.attr * b.attr)
    if a is ONE or b is ONE:
        return a if b is ONE else b
    return from_terms(_multiply(terms(a), terms(b)))


def with_factors(poly: Expr, factors: Sequence[Expr]) -> Expr:
    """The polynomial `poly` with its args replaced."""
    total: Polynomial = {}
    position = 0
    for coefficient, degree in poly.attr:
        term: Polynomial = {(): coefficient}
        for factor in factors[position : position + degree]:
            term = _multiply(term, terms(factor))
        _accumulate(total, term)
        position += degree
    return from_terms(total)


def _long_division(x: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    """Some q and r with x = divisor*q + r, where q takes every term that it can."""
    leading, factor = next(iter(terms(divisor).items()))
    quotient: Polynomial = {}
    rest = dict(terms(x))
    for monomial in terms(x):
        coefficient = rest.get(monomial, 0)
        others = list(monomial)
        for atom in leading:
            if atom in others:
                others.remove(atom)
        divides = len(others) + len(leading) == len(monomial) and (coefficient % factor == 0 or not monomial)
        if divides and coefficient // factor:
            step = {tuple(others): coefficient // factor}
            _accumulate(quotient, step)
            _accumulate(rest, _multiply(step, terms(divisor)), -1)
    return from_terms(quotient), from_terms(rest)


def _common_factor(x: Expr, divisor: Expr) -> tuple[Expr, Expr, Expr] | None:
    """Some g dividing `divisor`, with y and s such that x = g*y + s and 0 <= s < g."""
    whole = math.gcd(*terms(divisor).values())
    for factor in sorted({math.gcd(whole, c) for c in terms(x).values()} - {1}, reverse=True):
        high, low = _long_division(x, const(factor))
        if low.low >= 0 and low.high < factor:
            return const(factor), high, low
    return None


def exact_quotient(x: Expr, divisor: Expr) -> Expr | None:
    """x / divisor, if that is known to leave no remainder."""
    if divisor is ZERO:
        return None
    quotient, rest = _long_division(x, divisor)
    return quotient if rest is ZERO else None


@remembered
def floordiv(x: Expr, divisor: Expr) -> Expr:
    if divisor.high <= 1:
        return x
    quotient, rest = _long_division(x, divisor)
    if rest is ZERO or within(rest, divisor):
        return quotient
    if rest.value == -1:
        return sub(quotient, ONE)
    if rest.op == "floordiv" and max(rest.args[1].low, 1) * max(divisor.low, 1) <= _LARGEST_DIVISOR:
        return add(quotient, floordiv(rest.args[0], mul(rest.args[1], divisor)))
    if rest.op == "mod" and (period := exact_quotient(rest.args[1], divisor)) is not None:
        return add(quotient, mod(floordiv(rest.args[0], divisor), period))
    if (common := _common_factor(rest, divisor)) is not None:
        return add(quotient, floordiv(common[1], floordiv(divisor, common[0])))
    ends = [(end, by) for end in (rest.low, rest.high) for by in (max(divisor.low, 1), divisor.high)]
    corners = [end if math.isinf(end) else -(end < 0) if math.isinf(by) else end // by for end, by in ends]
    low, high = min(corners), max(corners)
    return add(quotient, const(low) if low == high else intern("floordiv", INDEX, (rest, divisor), None, (low, high)))


@remembered
def mod(x: Expr, divisor: Expr) -> Expr:
    if divisor.high <= 1:
        return ZERO
    _, rest = _long_division(x, divisor)
    if rest is ZERO or within(rest, divisor):
        return rest
    if rest.op == "mod" and exact_quotient(rest.args[1], divisor) is not None:
        return mod(rest.args[0], divisor)
    if (common := _common_factor(rest, divisor)) is not None:
        factor, high, low = common
        return add(mul(factor, mod(high, floordiv(divisor, factor))), low)
    return intern("mod", INDEX, (rest, divisor), None, (0, divisor.high - 1))


def ceildiv(x: Size, divisor: Size) -> Expr:
    return (as_index(x) + divisor - 1) // divisor


def minimum(a: Expr, b: Expr) -> Expr:
    if a.high <= b.low or is_nonnegative(sub(b, a)):
        return a
    if is_nonnegative(sub(a, b)):
        return b
    return intern("min", INDEX, _sorted((a, b)), None, (min(a.low, b.low), min(a.high, b.high)))


def maximum(a: Expr, b: Expr) -> Expr:
    if a.low >= b.high or is_nonnegative(sub(a, b)):
        return a
    if is_nonnegative(sub(b, a)):
        return b
    return intern("max", INDEX, _sorted((a, b)), None, (max(a.low, b.low), max(a.high, b.high)))


def xor(a: Expr, b: Expr) -> Expr:
    """Of indices that are not negative."""
    if a.op == b.op == "const":
        return const(a.attr ^ b.attr)
    if a is ZERO or b is ZERO:
        return a if b is ZERO else b
    return intern("xor", INDEX, _sorted((a, b)), None, (0, 2 ** int(max(a.high, b.high)).bit_length() - 1))


def less(a: Expr, b: Expr) -> Expr:
    if a.high < b.low or a.low >= b.high:
        return TRUE if a.high < b.low else FALSE
    difference = sub(a, b)
    if is_nonnegative(difference):
        return FALSE
    if is_nonnegative(sub(const(-1), difference)):
        return TRUE
    # 16*v + lane < 32 holds for all lanes or none: dividing through leaves v < 2.
    step = math.gcd(*(c for m, c in terms(difference).items() if m and m[0].op != "lane"))
    if step > 1 and (common := _common_factor(difference, const(step))) is not None:
        difference = common[1]
    return intern("lt", BOOL, (difference, ZERO))


def equal(a: Expr, b: Expr) -> Expr:
    difference = sub(a, b)
    if difference is ZERO:
        return TRUE
    if difference.low > 0 or difference.high < 0:
        return FALSE
    if next(iter(terms(difference).values())) < 0:
        difference = sub(b, a)
    return intern("eq", BOOL, (difference, ZERO))


def within(x: Expr, extent: Expr) -> bool:
    """Whether 0 <= x < extent is certain."""
    if x.low < 0 and not is_nonnegative(x):
        return False
    return x.high < extent.low or is_nonnegative(sub(sub(extent, x), ONE))


@remembered
def is_nonnegative(x: Expr) -> bool:
    """Whether x >= 0 is certain, whatever the dynamic sizes are."""
    if x.low >= 0 or x.high < 0:
        return x.low >= 0
    for monomial, coefficient in terms(x).items():
        if len(monomial) == 1 and monomial[0].op in ("min", "max"):
            rest = sub(x, mul(const(coefficient), monomial[0]))
            enough = any if (monomial[0].op == "min") == (coefficient < 0) else all
            if enough(add(rest, mul(const(coefficient), arg)).low >= 0 for arg in monomial[0].args):
                return True
    if is_size(x):
        return _survives_rounding(x)
    if all(v.op != "size" and v.high < math.inf and (v.op != "axis" or v.extent.op == "const") for v in x.free):
        return False  # With nothing dynamic, the numeric bounds were the best there are.
    least = extreme(x, -1)
    return least is not None and least.low >= 0


def _survives_rounding(x: Expr) -> bool:
    """Whether x >= 0 follows from n - (d - 1) <= d*(n // d) <= n. So the padding of a SAME window has a known sign."""
    for monomial, coefficient in terms(x).items():
        if len(monomial) == 1 and monomial[0].op == "floordiv":
            n, divisor = monomial[0].args
            if divisor.value and coefficient % divisor.value == 0:
                worst = sub(n, sub(divisor, ONE)) if coefficient > 0 else n
                rest = sub(x, mul(const(coefficient), monomial[0]))
                if add(rest, mul(const(coefficient // divisor.value), worst)).low >= 0:
                    return True
    return False


@remembered
def extreme(x: Expr, direction: int) -> Expr | None:
    """A bound on `x` in terms of sizes alone: from above for direction 1, from below for -1."""
    total: Polynomial = {}
    for monomial, coefficient in terms(x).items():
        term: Polynomial = {(): coefficient}
        for atom in monomial:
            if atom.low < 0 and len(monomial) > 1:
                return None
            bound = _atom_extreme(atom, direction if coefficient > 0 else -direction)
            if bound is None:
                return None
            term = _multiply(term, terms(bound))
        _accumulate(total, term)
    return from_terms(total)


def _atom_extreme(atom: Expr, direction: int) -> Expr | None:
    if is_size(atom):
        return atom
    if direction > 0:
        match atom:
            case Expr("axis", (extent,)) | Expr("mod", (_, extent)) if is_size(extent):
                return sub(extent, ONE)
            case Expr("floordiv", (x, divisor)) if is_size(divisor) and (top := extreme(x, 1)) is not None:
                return floordiv(top, divisor)
    elif atom.op == "floordiv" and is_size(atom.args[1]) and (bottom := extreme(atom.args[0], -1)) is not None:
        return floordiv(bottom, atom.args[1])
    end = atom.high if direction > 0 else atom.low
    return None if math.isinf(end) else const(end)


@remembered
def is_size(x: Expr) -> bool:
    """Whether `x` is fixed once the dynamic dimensions are."""
    match x.op:
        case "const" | "size":
            return True
        case "poly" | "floordiv" | "mod" | "min" | "max":
            return all(v.op == "size" for v in x.free) and all(map(is_size, x.args))
        case "select":
            return not x.reads_memory and all(v.op == "size" for v in x.free) and all(map(is_size, x.args[1:]))
    return False


def stride(x: Expr, variable: Expr) -> Expr | None:
    """How far `x` moves for each step of `variable`, or None where that is uneven."""
    slope: Polynomial = {}
    for monomial, coefficient in terms(x).items():
        uses = [atom for atom in monomial if variable in atom.free]
        if uses == [variable]:
            slope[tuple(atom for atom in monomial if atom is not variable)] = coefficient
        elif uses:
            return None
    return from_terms(slope)


def product(sizes: Iterable[Size]) -> Expr:
    return reduce(mul, map(as_index, sizes), ONE)


def ravel(indices: Sequence[Size], extents: Sequence[Size]) -> Expr:
    """The row-major position of `indices`."""
    total: Polynomial = {}
    for index, extent in zip(indices, extents, strict=True):
        total = _accumulate(_multiply(total, terms(as_index(extent))), terms(as_index(index)))
    return from_terms(total)


def unravel(position: Expr, extents: Sequence[Size]) -> list[Expr]:
    """The indices at a row-major position."""
    indices = []
    for extent in reversed(extents[1:]):
        indices.append(position % extent)
        position = position // extent
    return [ZERO if as_index(extents[0]) is ONE else position, *reversed(indices)] if extents else []
