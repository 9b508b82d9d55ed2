"""The timeline and the roofline, in SVG. Each mark links to its dispatch."""

import math
import re
from collections.abc import Callable, Sequence
from xml.etree.ElementTree import Element

import numpy as np

from tilecast.runtime.profile import Span
from tilecast.tools.report.markup import Content, tag
from tilecast.tools.report.roofs import Roofs

_WIDTH = 720
_LEFT = 100
_RIGHT = 700
_LANE = 22
_ROOFLINE_TOP = 12
_ROOFLINE_BOTTOM = 280
_COLOURS = ("#2f6fd0", "#e07b1a", "#1a9a77", "#c4438f", "#7b5cd6", "#a08a10", "#2aa3c4", "#d1483c", "#7a8594")

Scale = Callable[[float], float]


def category_of(span: Span) -> str:
    match = re.search(r".*_dispatch_\d+_(\w+)_[^_]+_[^_]+$", span.name)
    return match[1] if match else "other"


def colours_of(spans: Sequence[Span]) -> dict[str, str]:
    """By category, the costliest first."""
    totals = dict.fromkeys(map(category_of, spans), 0.0)
    for span in spans:
        totals[category_of(span)] += span.seconds
    ranked = sorted(totals, key=lambda category: -totals[category])
    return {category: _COLOURS[min(n, len(_COLOURS) - 1)] for n, category in enumerate(ranked)}


def _mark(span: Span, shape: Element) -> Element:
    return tag("a", tag("title", f"{span.name}: {span.seconds * 1e3:.3f} ms"), shape, href=f"#{span.name}")


def _chart(name: str, height: float, *contents: Content) -> Element:
    return tag("svg", *contents, id=name, viewBox=f"0 0 {_WIDTH} {height}", aria_label=name)


def _column(x: float, top: float, bottom: float, label: str) -> list[Element]:
    return [tag("line", x1=x, x2=x, y1=top, y2=bottom), tag("text", label, x=x, y=bottom + 14, text_anchor="middle")]


def _row_label(y: float, label: str) -> Element:
    return tag("text", label, x=_LEFT - 8, y=y + 4, text_anchor="end")


def _caption(y: float, label: str) -> Element:
    return tag("text", label, x=(_LEFT + _RIGHT) / 2, y=y, text_anchor="middle")


def timeline(spans: Sequence[Span], colours: dict[str, str]) -> Element:
    """The run of median length, with a lane for each category."""
    stamps = np.array([span.nanoseconds for span in spans])
    lengths = stamps.max((0, 2)) - stamps.min((0, 2))
    run = stamps[:, np.argsort(lengths)[len(lengths) // 2]]
    milliseconds = (run - run.min()) / 1e6
    total = max(float(milliseconds.max()), 1e-6)
    bottom = _LANE * len(colours)
    pixels = (_RIGHT - _LEFT) / total
    step = next(s for n in (1, 2, 5, 10) if total / (s := n * 10 ** math.floor(math.log10(total / 8))) <= 8)
    lanes = {category: _LANE * n for n, category in enumerate(colours)}

    def bar(span: Span, start: float, end: float) -> Element:
        category = category_of(span)
        width = max((end - start) * pixels - 0.5, 1.0)
        place = {"x": _LEFT + start * pixels, "y": lanes[category] + 3, "width": width, "height": _LANE - 6}
        return _mark(span, tag("rect", fill=colours[category], **place))

    return _chart(
        "timeline",
        bottom + 36,
        (_column(_LEFT + n * step * pixels, 0, bottom, f"{n * step:g}") for n in range(int(total / step) + 1)),
        (_row_label(y + _LANE / 2, category) for category, y in lanes.items()),
        (bar(span, *times) for span, times in zip(spans, milliseconds.tolist(), strict=True)),
        _caption(bottom + 32, "milliseconds"),
    )


def _logarithmic(values: Sequence[float], start: float, end: float) -> tuple[Scale, list[float]]:
    """A scale over whole decades, and those."""
    low, high = math.floor(math.log10(min(values) / 1.2)), math.ceil(math.log10(max(values) * 1.2))
    decades = [10.0**n for n in range(low, high + 1)]
    return lambda value: start + (end - start) * (math.log10(value) - low) / (high - low), decades


def roofline(spans: Sequence[Span], colours: dict[str, str], roofs: Roofs | None) -> Element:
    """`spans` must have done arithmetic, moved memory and taken time."""
    points = [(span.flops / span.bytes, span.flops / span.seconds / 1e9) for span in spans]
    ridge = [(roofs.flops / roofs.bytes, roofs.flops / 1e9)] if roofs else []
    x, columns = _logarithmic([point[0] for point in points + ridge], _LEFT, _RIGHT)
    y, rows = _logarithmic([point[1] for point in points + ridge], _ROOFLINE_BOTTOM, _ROOFLINE_TOP)
    longest = max(span.seconds for span in spans)
    outline = []
    for intensity, peak in ridge:
        first = max(columns[0], intensity * rows[0] / peak)
        corners = (first, peak * first / intensity), (intensity, peak), (columns[-1], peak)
        outline.append(tag("polyline", points=" ".join(f"{x(a):.1f},{y(b):.1f}" for a, b in corners)))

    def dot(span: Span, intensity: float, rate: float) -> Element:
        radius = 3 + 6 * math.sqrt(span.seconds / longest)
        return _mark(span, tag("circle", cx=x(intensity), cy=y(rate), r=radius, fill=colours[category_of(span)]))

    return _chart(
        "roofline",
        _ROOFLINE_BOTTOM + 36,
        (_column(x(value), _ROOFLINE_TOP, _ROOFLINE_BOTTOM, f"{value:g}") for value in columns),
        ([tag("line", x1=_LEFT, x2=_RIGHT, y1=y(v), y2=y(v)), _row_label(y(v), f"{v:g}")] for v in rows),
        outline,
        (dot(span, *point) for span, point in sorted(zip(spans, points, strict=True), key=lambda p: -p[0].seconds)),
        _caption(_ROOFLINE_BOTTOM + 32, "FLOP per byte"),
        tag("text", "GFLOP/s", text_anchor="middle", transform=f"translate(20 {_ROOFLINE_BOTTOM / 2}) rotate(-90)"),
    )
