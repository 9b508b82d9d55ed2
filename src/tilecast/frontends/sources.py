"""Finding a model's front end. Each is imported only when needed, since its framework takes long to load."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tilecast.errors import InputError, UnsupportedError
from tilecast.frontends.dimensions import Dimensions
from tilecast.frontends.edits import Edits
from tilecast.frontends.files import ModelFiles, is_instance, plain_source
from tilecast.frontends.program import Model, Program


def import_model(model: Any, examples: Sequence[Any], files: ModelFiles, edits: Edits) -> Model:
    source = plain_source(model)
    if not is_instance(source, "torch.nn", "Module") and any(example is not None for example in examples):
        raise InputError("example inputs and dynamic_shapes are for an nn.Module; other models declare their own")
    dimensions = Dimensions(edits.dims)
    if (functions := _import_other_than_onnx(source, examples, files, dimensions)) is not None:
        dimensions.require_all_found()
        return functions if edits.outputs is None else _keeping(functions, edits.outputs)
    if isinstance(source, Path | bytes) or is_instance(source, "onnx", "ModelProto"):
        from tilecast.frontends.onnx import import_onnx

        return {"main": import_onnx(source, files, edits)}
    raise InputError(f"cannot compile a {type(model).__name__}; pass an ONNX, PyTorch or JAX model, or a model's path")


def _import_other_than_onnx(
    source: Any, examples: Sequence[Any], files: ModelFiles, dimensions: Dimensions
) -> Model | None:
    path = source if isinstance(source, Path) else None
    suffix = path.suffix.lower() if path else None
    is_module = is_instance(source, "torch.nn", "Module")
    functions = source if isinstance(source, Mapping) and source else {"main": source}
    if all(isinstance(each, Program) for each in functions.values()):
        return dict(functions)
    if (
        is_module
        or suffix == ".pt2"
        or all(is_instance(x, "torch.export", "ExportedProgram") for x in functions.values())
    ):
        if find_spec("torch") is None:
            raise UnsupportedError(f"reading {path} needs PyTorch: install Tilecast with its 'torch' extra")
        from tilecast.frontends.torch import export_module, import_archive, import_programs

        if path:
            return import_archive(path, files, dimensions)
        if is_module:
            functions = {"main": export_module(source, examples[0], examples[1], examples[2], may_run=True)}
        programs = {str(name): each for name, each in functions.items()}
        return import_programs(programs, dict.fromkeys(programs, dimensions), files.keeps_names)
    if suffix == ".tflite" or (isinstance(source, bytes) and source[4:8] == b"TFL3"):
        if find_spec("tflite") is None:
            raise UnsupportedError("reading a TFLite model needs its schema: install Tilecast with its 'tflite' extra")
        _refuse_external_parameters(files, "TFLite")
        from tilecast.frontends.tflite import import_tflite

        return import_tflite(source, files, dimensions)
    if suffix == ".tcm":
        raise InputError(f"{path} is compiled already; open it with tilecast.load")
    if suffix in (".mlir", ".mlirbc") or is_instance(source, "jax.export", "Exported"):
        _refuse_external_parameters(files, "MLIR")
        from tilecast.frontends.mlir.sources import import_exported, import_file

        return import_file(path, files, dimensions) if path else import_exported(source, dimensions)
    return None


def _refuse_external_parameters(files: ModelFiles, kind: str) -> None:
    if files.keeps_names:
        raise UnsupportedError(f"external parameters are for PyTorch and ONNX models; pass them to {kind} as arguments")


def _keeping(functions: Model, names: Sequence[str]) -> Model:
    """A function that has none of the outputs stays whole."""
    known = dict.fromkeys(name for program in functions.values() for name in program.output_names)
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"the model has no output '{unknown[0]}'; it has {', '.join(map(repr, known))}")
    return {
        function: program if set(names).isdisjoint(program.output_names) else program.keeping(names)
        for function, program in functions.items()
    }
