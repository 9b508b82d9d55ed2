"""Nested arguments and results. A `Tree` is JSON with one key that says what it is:

{"tensor": position}    {"constant": value}    {"unused": null}
{"size": position}      {"tuple" or "list": [trees]}    {"dict": [[key, tree]]}

A size is a whole number to the caller. Its input is an empty tensor, [0, size], so it is bound like any dimension.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tilecast.errors import InputError

Tree = dict[str, Any]


def flatten(tree: Tree, value: Any, place: str) -> Iterator[Any]:
    """The tensors in an argument, which must have the structure that the model was compiled with."""
    ((kind, contents),) = tree.items()
    if kind == "tensor":
        yield value
    elif kind == "size":
        yield _carrying(value, place)
    elif kind == "unused":
        return
    elif kind == "constant":
        if not isinstance(value, int | float | str | None) or value != contents:
            raise InputError(
                f"argument '{place}' was fixed to {contents!r} when the model was compiled, but is {value!r}"
            )
    elif kind == "dict":
        keys = [key for key, _ in contents]
        if not isinstance(value, Mapping) or value.keys() != set(keys):
            raise InputError(f"argument '{place}' must be a mapping with the keys {keys}")
        for key, child in contents:
            yield from flatten(child, value[key], f"{place}[{key}]")
    else:
        if not isinstance(value, list | tuple) or len(value) != len(contents):
            raise InputError(f"argument '{place}' must be a {kind} of {len(contents)}")
        for position, child in enumerate(contents):
            yield from flatten(child, value[position], f"{place}[{position}]")


def _carrying(size: Any, place: str) -> Any:
    if isinstance(size, np.ndarray) and size.ndim == 2:  # As `example_inputs` has it.
        return size
    if not isinstance(size, int | np.integer) or not 0 <= size < 2**63:
        raise InputError(f"argument '{place}' is a size, so it must be a whole number from 0 on, but is {size!r}")
    return np.empty((0, int(size)), np.uint8)


def build(tree: Tree, tensors: Sequence[Any]) -> Any:
    ((kind, contents),) = tree.items()
    if kind == "tensor":
        return tensors[contents]
    if kind == "constant":
        return contents
    if kind == "dict":
        return {key: build(child, tensors) for key, child in contents}
    return (tuple if kind == "tuple" else list)(build(child, tensors) for child in contents)


def leaves(tree: Tree) -> list[Tree]:
    ((kind, contents),) = tree.items()
    if kind not in ("tuple", "list", "dict"):
        return [tree]
    return [leaf for child in contents for leaf in leaves(child[1] if kind == "dict" else child)]
