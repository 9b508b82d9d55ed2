"""Nested arguments and results. A `Tree` is JSON with one key that says what it is:

{"tensor": position}    {"constant": value}    {"unused": null}
{"size": position}      {"tuple" or "list": [trees]}    {"dict": [[key, tree]]}

A size is a whole number to the caller. Its input is an empty tensor, [0, size], so it is bound like any dimension.

Since format version 6 there are also ONNX's values; see `containers` and `strings`:

{"sequence": {"rows": position, "ragged": [dimensions]}}    a list of arrays; the extents follow the rows
{"optional": {"is_present": position, "value": tree}}       None, or the value
{"map": [tree of the keys, tree of the values]}             a dict
{"zipped": {"keys": [keys], "rows": position}}              a dict for each row; results only
{"strings": tree}                                           arrays of str, where the tree has their codes
{"vocabulary": {"strings": [strings], "result": tree}}      around the whole result, if there are any strings
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tilecast.errors import InputError
from tilecast.runtime import containers
from tilecast.runtime.strings import Codebook

if TYPE_CHECKING:
    from tilecast.runtime.manifest import Input

Tree = dict[str, Any]
Builder = Callable[[Sequence[Any], Codebook], Any]  # Takes a call's flat results.


def flatten(tree: Tree, value: Any, place: str, inputs: "Sequence[Input]", codebook: Codebook) -> Iterator[Any]:
    """The tensors in an argument, which must have the structure that the model was compiled with."""
    ((kind, contents),) = tree.items()
    match kind:
        case "tensor":
            yield value
        case "size":
            yield _carrying(value, place)
        case "constant":
            if not isinstance(value, int | float | str | None) or value != contents:
                raise InputError(
                    f"argument '{place}' was fixed to {contents!r} when the model was compiled, but is {value!r}"
                )
        case "dict":
            keys = [key for key, _ in contents]
            if not isinstance(value, Mapping) or value.keys() != set(keys):
                raise InputError(f"argument '{place}' must be a mapping with the keys {keys}")
            for key, child in contents:
                yield from flatten(child, value[key], f"{place}[{key}]", inputs, codebook)
        case "tuple" | "list":
            if not isinstance(value, list | tuple) or len(value) != len(contents):
                raise InputError(f"argument '{place}' must be a {kind} of {len(contents)}")
            for position, child in enumerate(contents):
                yield from flatten(child, value[position], f"{place}[{position}]", inputs, codebook)
        case "strings" if "tensor" in contents:
            yield containers.in_shape(codebook.encode(value, place), inputs[contents["tensor"]])
        case "strings":
            codes = [codebook.encode(x, place) for x in containers.as_list(value, place)]
            yield from flatten(contents, codes, place, inputs, codebook)
        case "sequence":
            yield from containers.padded(value, inputs[contents["rows"]], contents["ragged"], place)
        case "optional":
            yield np.array(value is not None)
            if value is None:
                yield from (containers.blank(inputs[n]) for n in positions(contents["value"]))
            else:
                yield from flatten(contents["value"], value, place, inputs, codebook)
        case "map":
            for child, column in zip(contents, containers.columns(value, place), strict=True):
                if "strings" in child:
                    yield codebook.encode(column, place)
                else:
                    yield containers.vector(column, inputs[child["tensor"]], place)


def _carrying(size: Any, place: str) -> Any:
    if isinstance(size, np.ndarray) and size.ndim == 2:  # As `example_inputs` has it.
        return size
    if not isinstance(size, int | np.integer) or not 0 <= size < 2**63:
        raise InputError(f"argument '{place}' is a size, so it must be a whole number from 0 on, but is {size!r}")
    return np.empty((0, int(size)), np.uint8)


def builder(tree: Tree) -> Builder:
    """The tree is read once, since that takes as long as a small model does."""
    ((kind, contents),) = tree.items()
    parts = list(map(builder, _children(tree)))
    match kind:
        case "tensor":
            return lambda tensors, _: tensors[contents]
        case "constant":
            return lambda *_: contents
        case "dict":
            keys = [key for key, _ in contents]
            return lambda *call: {key: part(*call) for key, part in zip(keys, parts, strict=True)}
        case "vocabulary":
            return parts[0]
        case "strings":
            return lambda tensors, codebook: codebook.decode(parts[0](tensors, codebook))
        case "sequence":
            return lambda tensors, _: containers.unpadded(tensors[contents["rows"] :], contents["ragged"])
        case "optional":
            return lambda tensors, codebook: parts[0](tensors, codebook) if tensors[contents["is_present"]] else None
        case "map":
            return lambda *call: dict(zip(*(part(*call).tolist() for part in parts), strict=True))
        case "zipped":
            return containers.zipper(contents["keys"], contents["rows"])
    collection = tuple if kind == "tuple" else list
    return lambda tensors, codebook: collection([part(tensors, codebook) for part in parts])


def _children(tree: Tree) -> list[Tree]:
    ((kind, contents),) = tree.items()
    match kind:
        case "tuple" | "list" | "map":
            return list(contents)
        case "dict":
            return [child for _, child in contents]
        case "strings":
            return [contents]
        case "optional":
            return [contents["value"]]
        case "vocabulary":
            return [contents["result"]]
    return []


def leaves(tree: Tree) -> list[Tree]:
    """What tuples, lists and dicts hold."""
    if tree.keys().isdisjoint(("tuple", "list", "dict", "vocabulary")):
        return [tree]
    return [leaf for child in _children(tree) for leaf in leaves(child)]


def positions(tree: Tree) -> list[int]:
    """Those of the flat tensors that it is made of."""
    ((kind, contents),) = tree.items()
    match kind:
        case "tensor" | "size":
            return [contents]
        case "sequence" | "zipped":
            return [contents["rows"] + n for n in range(1 + len(contents.get("ragged", ())))]
    own = [contents["is_present"]] if kind == "optional" else []
    return own + [position for child in _children(tree) for position in positions(child)]


def string_positions(tree: Tree) -> list[int]:
    """Those of the flat tensors that hold codes of strings."""
    if "strings" in tree:
        return [positions(leaf)[0] for leaf in leaves(tree["strings"])]
    return [position for child in _children(tree) for position in string_positions(child)]


def vocabulary(result: Tree) -> list[str]:
    return list(result["vocabulary"]["strings"]) if "vocabulary" in result else []
