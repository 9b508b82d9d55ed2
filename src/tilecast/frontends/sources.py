"""Finding a model's front end. Each is imported only when needed, since its framework takes long to load."""

import os
import sys
from collections.abc import Collection, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tilecast.errors import InputError, UnsupportedError
from tilecast.frontends.program import Model, ModelFiles, Program


def _is_instance(value: object, module: str, name: str) -> bool:
    """Whoever holds one has imported its module."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def import_model(model: Any, examples: Sequence[Any], files: ModelFiles, overridden: Collection[str] = ()) -> Model:
    """`overridden` are inputs with a default that are to be ordinary inputs."""
    path = Path(model) if isinstance(model, str | os.PathLike) else None
    suffix = path.suffix.lower() if path else None
    is_module = _is_instance(model, "torch.nn", "Module")
    if not is_module and any(example is not None for example in examples):
        raise InputError("example inputs and dynamic_shapes are for an nn.Module; other models declare their own")
    functions = model if isinstance(model, Mapping) and model else {"main": model}
    if all(isinstance(each, Program) for each in functions.values()):
        return dict(functions)
    if (
        is_module
        or suffix == ".pt2"
        or all(_is_instance(x, "torch.export", "ExportedProgram") for x in functions.values())
    ):
        if find_spec("torch") is None:
            raise UnsupportedError(f"reading {path} needs PyTorch: install Tilecast with its 'torch' extra")
        from tilecast.frontends.torch import export_module, import_archive, import_programs

        if path:
            return import_archive(path, files)
        if is_module:
            functions = {"main": export_module(model, examples[0], examples[1], examples[2], may_run=True)}
        return import_programs({str(name): each for name, each in functions.items()}, files.keeps_names)
    if suffix == ".tcm":
        raise InputError(f"{path} is compiled already; open it with tilecast.load")
    if suffix in (".mlir", ".mlirbc") or _is_instance(model, "jax.export", "Exported"):
        if files.keeps_names:
            raise UnsupportedError(
                "external parameters are for PyTorch and ONNX models; pass them to MLIR as arguments"
            )
        from tilecast.frontends.mlir.sources import import_exported, import_file

        return import_file(path, files) if path else import_exported(model)
    if path or _is_instance(model, "onnx", "ModelProto"):
        from tilecast.frontends.onnx import import_onnx

        return {"main": import_onnx(path or model, files, overridden)}
    raise InputError(f"cannot compile a {type(model).__name__}; pass an ONNX, PyTorch or JAX model, or a model's path")
