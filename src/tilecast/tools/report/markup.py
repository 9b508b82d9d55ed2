"""Building HTML and SVG as a tree. Only its serialiser writes markup, so a model's names cannot become any."""

from collections.abc import Iterable
from xml.etree.ElementTree import Element

from tilecast.errors import printable

Content = Element | str | Iterable["Content"]


def tag(name: str, /, *contents: Content, **attributes: object) -> Element:
    """In an attribute's name, `class_` is `class` and `data_key` is `data-key`."""
    element = Element(name, {key.rstrip("_").replace("_", "-"): _spelled(x) for key, x in attributes.items()})
    _append(element, contents)
    return element


def _spelled(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _append(element: Element, content: Content) -> None:
    if isinstance(content, Element):
        element.append(content)
    elif not isinstance(content, str):
        for part in content:
            _append(element, part)
    elif len(element):
        element[-1].tail = (element[-1].tail or "") + printable(content)
    else:
        element.text = (element.text or "") + printable(content)


def verbatim(name: str, text: str) -> Element:
    """An element that keeps its text's lines."""
    element = Element(name)
    element.text = text
    return element
