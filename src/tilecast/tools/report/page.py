"""A profile as one page that needs no other file: charts and a table, which lead to each dispatch's details."""

import base64
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from xml.etree.ElementTree import Element, tostring

from tilecast.runtime.module import Dispatch, Module
from tilecast.runtime.profile import Profile, Span
from tilecast.tools.report import charts
from tilecast.tools.report.markup import Content, tag, verbatim
from tilecast.tools.report.roofs import Roofs


def render(
    title: str, module: Module, inputs: str, profile: Profile, assembly: Mapping[str, str], roofs: Roofs | None
) -> str:
    """`assembly` is by kernel."""
    style, script = (resources.files(__package__).joinpath(f"page.{kind}").read_text() for kind in ("css", "js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{title}: profile"),
        verbatim("style", style),
    )
    colours = charts.colours_of(profile.spans)
    total = max(profile.seconds, 1e-9)
    overview = tag(
        "main",
        tag("h1", title),
        _summary(module, inputs, profile),
        _charts([span for span in profile.spans if span.has_run], colours, roofs),
        tag("h2", "Dispatches"),
        _table(profile.spans, colours, total),
    )
    details = tag(
        "aside",
        (_details(each, span, assembly) for each, span in zip(module.dispatches, profile.spans, strict=True)),
        tag("p", "Choose a dispatch, in the table or in a chart, for its source, schedule and code.", class_="hint"),
    )
    body = tag("body", overview, details, verbatim("script", script))
    return "<!doctype html>\n" + tostring(tag("html", head, body, lang="en"), "unicode", "html")


def _facts(facts: Mapping[str, object]) -> Element:
    return tag("dl", ([tag("dt", name), tag("dd", str(value))] for name, value in facts.items() if value is not None))


def _summary(module: Module, inputs: str, profile: Profile) -> Element:
    place = f"{module.threads} threads" if module.device == "cpu" else module.device
    warning = "; the emulator's times say nothing of a GPU's" if module.device == "emulator" else ""
    runs = max((len(span.nanoseconds) for span in profile.spans), default=0)
    return _facts(
        {
            "time": f"{profile.seconds * 1e3:.3f} ms, the sum of each dispatch's median of {runs} runs",
            "target": f"{module.target} on {place}{warning}",
            "inputs": inputs or None,
            "dispatches": f"{len(profile.spans)}, with {len({each.kernel for each in module.dispatches})} kernels",
            "weights": f"{module.weight_bytes:,} bytes",
        }
    )


def _charts(spans: Sequence[Span], colours: dict[str, str], roofs: Roofs | None) -> Iterator[Content]:
    if spans:
        yield tag("h2", "Timeline"), charts.timeline(spans, colours)
    if counted := [span for span in spans if span.flops and span.bytes and span.seconds]:
        yield tag("h2", "Roofline"), charts.roofline(counted, colours, roofs)
        note = "A larger dot took longer. Each element counts once, and dispatches without arithmetic are left out."
        if roofs:
            note += (
                f" The roofs were measured with Tilecast's own kernels: {roofs.flops / 1e9:,.0f} GFLOP/s in a large"
                f" {roofs.operands} matrix product, and {roofs.bytes / 1e9:,.0f} GB/s reading memory."
                " A dispatch whose data is in a cache can lie above the slope."
            )
        yield tag("p", note, class_="hint")


def _table(spans: Sequence[Span], colours: dict[str, str], total: float) -> Element:
    def number(value: float, form: str) -> Element:
        return tag("td", format(value, form) if value else "-", data_key=float(value))

    def row(position: int, span: Span) -> Element:
        swatch = tag("i", style=f"background: {colours[charts.category_of(span)]}")
        return tag(
            "tr",
            tag("td", swatch, tag("a", span.name, href=f"#{span.name}"), data_key=-position),
            number(span.seconds * 1e3, ".3f"),
            number(span.seconds / total, ".1%"),
            (number(span.seconds and amount / span.seconds / 1e9, ".1f") for amount in (span.flops, span.bytes)),
        )

    headings = (tag("th", tag("button", name)) for name in ("dispatch", "ms", "share", "GFLOP/s", "GB/s"))
    return tag("table", tag("thead", tag("tr", headings)), tag("tbody", map(row, range(len(spans)), spans)))


def _details(dispatch: Dispatch, span: Span, assembly: Mapping[str, str]) -> Element:
    figures = {
        "time": f"{span.seconds * 1e3:.3f} ms" if span.has_run else "none: it did not run",
        "FLOP": f"{span.flops:,}",
        "bytes": f"{span.bytes:,}" if span.bytes else None,
        "bank conflicts": span.bank_conflicts,
    }
    sources = (
        tag("li", tag("b", x["op"]), f" {x['node']}", f" ({x['line']})" * bool(x["line"])) for x in dispatch.sources
    )
    return tag(
        "section",
        tag("h2", dispatch.name),
        _facts(figures),
        tag("h3", "Source"),
        tag("ul", sources, class_="sources"),
        tag("h3", "Schedule"),
        _facts(dispatch.schedule),
        tag("ul", (tag("li", reason) for reason in dispatch.reasons), class_="reasons"),
        tag("h3", "Assembly"),
        _code(dispatch, assembly),
        id=dispatch.name,
    )


def _code(dispatch: Dispatch, assembly: Mapping[str, str]) -> Element:
    if dispatch.kernel not in assembly:
        return tag("p", "A module for a CPU holds only machine code. Profile the source model to see its assembly.")
    if dispatch.kernel != dispatch.name:  # The script shows it here too.
        return tag("p", "The kernel of ", tag("a", dispatch.kernel, href=f"#{dispatch.kernel}", class_="kernel"))
    return verbatim("pre", assembly[dispatch.kernel])
