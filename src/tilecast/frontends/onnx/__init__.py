"""The ONNX front end."""

import copy
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from tilecast.errors import NotAModelError
from tilecast.frontends.edits import Edits
from tilecast.frontends.files import ModelFiles
from tilecast.frontends.onnx.editing import edit
from tilecast.frontends.onnx.importer import translate_model
from tilecast.frontends.onnx.tensors import TensorReader
from tilecast.frontends.program import Program

_UNCHANGED = Edits()
# By a mark near the start of the file.
_MISTAKEN_FOR_ONNX = {
    b"git-lfs": "but a pointer to one; fetch it with `git lfs pull`",
    b"ORTM": "but in ONNX Runtime's own format; use the .onnx file that it was made from",
}


def import_onnx(source: Path | bytes | onnx.ModelProto, files: ModelFiles, edits: Edits = _UNCHANGED) -> Program:
    model = read_model(source, files)
    if replace(edits, overridden=(), origin=None) != _UNCHANGED:
        model = copy.deepcopy(model) if model is source else model
        edit(model.graph, edits)
    origin = None if edits.origin is None else Path(edits.origin)
    tensors = TensorReader(source if isinstance(source, Path) else origin, files)
    external = _weights_of(model.graph) if files.keeps_names else set()
    return translate_model(model, tensors, external, edits.overridden)


def read_model(source: Path | bytes | onnx.ModelProto, files: ModelFiles) -> onnx.ModelProto:
    with suppress(DecodeError):
        model = source if isinstance(source, onnx.ModelProto) else _parsed(source, files)
        if model.graph.output:
            return model
    name = source if isinstance(source, Path) else "the model"
    if isinstance(source, onnx.ModelProto):
        raise NotAModelError(f"{name} is not an ONNX model with outputs")
    start = files.open(source)[:64].tobytes()
    causes = (cause for mark, cause in _MISTAKEN_FOR_ONNX.items() if mark in start)
    cause = next(causes, "or it is damaged; download or export it again")
    raise NotAModelError(f"{name} is not an ONNX model with outputs, {cause}")


def _parsed(source: Path | bytes, files: ModelFiles) -> onnx.ModelProto:
    model = onnx.ModelProto()
    model.ParseFromString(files.open(source).data)
    return model


def _weights_of(graph: onnx.GraphProto) -> set[str]:
    """The initializers that are neither single numbers, nor shapes and indices, nor the scales of a resizing."""
    settings = {name for node in graph.node if node.op_type in ("Resize", "Upsample") for name in node.input[1:]}
    return {x.name for x in graph.initializer if x.dims and x.data_type != onnx.TensorProto.INT64} - settings
