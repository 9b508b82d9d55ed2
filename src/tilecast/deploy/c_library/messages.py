"""Error messages, put together without the C library.

A template is text that ends in a zero. In it, a marker and the byte after that stand for one of the values.
"""

import re
import string
from collections.abc import Sequence

from tilecast.ir.expr import ONE, ZERO, Expr, Size, as_index, const, variable
from tilecast.ir.expr.scalar import advance, apply, bitcast, is_nan, load, select
from tilecast.ir.kernel import Builder, Function, effects, symbol
from tilecast.support.dtypes import F64, I64, INDEX, POINTER, U8, U64

_INTEGER = 1
_FLOAT = 2
_LONGEST_NUMBER = 20
_FRACTION_DIGITS = 8
_TEXT = variable("text", POINTER, mutable=True)
_END = variable("end", INDEX)


class Messages:
    """The templates, which become one constant of the library."""

    SYMBOL = "templates"

    def __init__(self) -> None:
        self.contents = bytearray()
        self.longest = 0

    def add(self, message: str) -> int:
        """Takes a format string, as a requirement has. Returns the template's offset."""
        start = len(self.contents)
        count = 0
        for literal, field, form, _ in string.Formatter().parse(message):
            self.contents += re.sub(r"[\x00-\x1f\x7f]", " ", literal).encode(errors="replace")
            if field is not None:
                self.contents += bytes([_FLOAT if form == "float" else _INTEGER, int(field or count)])
                count += 1
        self.contents.append(0)
        self.longest = max(self.longest, len(self.contents) - start + count * _LONGEST_NUMBER)
        return start

    def template(self, offset: Size) -> Expr:
        return advance(symbol(self.SYMBOL), offset, U8)

    def write(self, code: Builder, text: Expr, message: str, values: Sequence[Size] = ()) -> None:
        words = code.allocate(8 * len(values))
        for n, value in enumerate(values):
            code.store(words, n, as_index(value))
        self.fill(code, text, self.add(message), words)

    def fill(self, code: Builder, text: Expr, offset: Size, values: Expr) -> None:
        code.call(symbol("fill"), text, self.template(offset), values)


def _append(code: Builder, end: Expr, characters: str) -> None:
    for n, character in enumerate(characters):
        code.store(_TEXT, end + n, const(ord(character), U8))
    code.assign(end, end + len(characters))


def _append_integer() -> Function:
    """With at least `least` digits. Like the next, it returns the new end of the text."""
    code = Builder()
    value = variable("value", I64)
    least = variable("least", INDEX)
    end = code.local(_END)
    magnitude = code.let(bitcast(abs(value), U64))
    with code.when(value < 0):
        _append(code, end, "-")
    digits, rest = code.local(ONE), code.local(magnitude)
    with code.repeat_while((rest >= 10) | (digits < least)):
        code.assign(rest, apply("quotient", rest, 10))
        code.assign(digits, digits + 1)
    code.assign(rest, magnitude)
    with code.loop(code.let(digits)) as n:
        code.store(_TEXT, end + digits - 1 - n, (rest - apply("quotient", rest, 10) * 10 + ord("0")).to(U8))
        code.assign(rest, apply("quotient", rest, 10))
    code.emit(effects.Return(end + digits))
    return Function("append_integer", (_TEXT, _END, value, least), code.body)


def _append_float() -> Function:
    code = Builder()
    value = variable("value", F64)
    end = code.local(_END)
    scaled = code.local(abs(value))
    exponent = code.local(ZERO)
    unit = 10**_FRACTION_DIGITS
    with code.when(value < 0):
        _append(code, end, "-")
    for condition, spelling in ((is_nan(scaled), "nan"), (scaled.eq(float("inf")), "inf"), (scaled.eq(0), "0")):
        with code.when(condition):
            _append(code, end, spelling)
            code.emit(effects.Return(end))
    for is_outside, step in ((scaled < 1, -1), (scaled >= 10 - 0.5 / unit, 1)):
        with code.repeat_while(is_outside):
            code.assign(scaled, scaled * 10.0**-step)
            code.assign(exponent, exponent + step)
    digits = code.let((scaled * unit + 0.5).to(INDEX))
    for before, number, least in (("", digits // unit, 1), (".", digits % unit, _FRACTION_DIGITS), ("e", exponent, 1)):
        _append(code, end, before)
        code.assign(end, code.call(symbol("append_integer"), _TEXT, end, number.to(I64), least))
    code.emit(effects.Return(end))
    return Function("append_float", (_TEXT, _END, value), code.body)


def _fill() -> Function:
    code = Builder()
    template = variable("template", POINTER)
    values = variable("values", POINTER, mutable=True)
    end, position = code.local(ZERO), code.local(ZERO)
    with code.repeat_while(load(template, position, U8).ne(0)):
        byte = code.let(load(template, position, U8))
        which = load(template, position + 1, U8).to(INDEX)
        with code.when(byte.eq(_INTEGER)):
            code.assign(end, code.call(symbol("append_integer"), _TEXT, end, load(values, which, I64), 1))
        with code.when(byte.eq(_FLOAT)):
            code.assign(end, code.call(symbol("append_float"), _TEXT, end, load(values, which, F64)))
        with code.when(byte > _FLOAT):
            code.store(_TEXT, end, byte)
            code.assign(end, end + 1)
        code.assign(position, position + select(byte > _FLOAT, ONE, 2))
    code.store(_TEXT, end, const(0, U8))
    return Function("fill", (_TEXT, template, values), code.body)


def message_functions() -> list[Function]:
    return [_append_integer(), _append_float(), _fill()]
