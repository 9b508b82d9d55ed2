"""Operations on strings. Those that only move or compare elements run on the codes, with their usual converters."""

from collections.abc import Sequence
from functools import wraps
from typing import Any

import onnx

from tilecast.errors import InputError, UnsupportedError
from tilecast.frontends.onnx.values import Strings
from tilecast.frontends.program import Converter

# Their converters take strings as they are.
_AWARE = {"If", "Loop", "Identity", "Optional", "OptionalGetElement", "OptionalHasElement", "TfIdfVectorizer"}
_GIVING_NUMBERS = {"Equal", "SequenceLength", "Shape", "Size"}
_MOVING = {"Cast", "CastLike", "Compress", "Concat", "DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements"}
_MOVING |= {"GatherND", "OneHot", "Pad", "Reshape", "ReverseSequence", "Scatter", "ScatterElements", "ScatterND"}
_MOVING |= {"Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Trilu", "Unsqueeze", "Where"}
_MOVING |= {"ConcatFromSequence", "SequenceAt", "SequenceConstruct", "SequenceErase", "SequenceInsert"}
_MOVING |= {"SplitToSequence"}


def for_strings(op: str, converter: Converter) -> Converter:
    """A converter of the main domain, for a node that has strings among its inputs."""
    if op in _AWARE:
        return converter
    if op not in _MOVING and op not in _GIVING_NUMBERS:
        raise UnsupportedError("not implemented for strings")

    @wraps(converter)
    def convert(*inputs: Any, **options: Any) -> Any:
        are_strings = all(isinstance(x, Strings) for x in inputs[:2])
        if op in ("Cast", "CastLike"):
            if not are_strings or options.get("to", onnx.TensorProto.STRING) != onnx.TensorProto.STRING:
                raise UnsupportedError("converting between strings and numbers is not implemented")
            return inputs[0]
        if op == "SequenceInsert" and not are_strings:
            raise InputError("a sequence cannot hold both strings and numbers")
        if options.get("reduction", "none") != "none":
            raise UnsupportedError("strings cannot be reduced")
        made = converter(*(x.codes if isinstance(x, Strings) else x for x in inputs), **options)
        if op in _GIVING_NUMBERS:
            return made
        return list(map(Strings, made)) if isinstance(made, Sequence) else Strings(made)

    return convert
