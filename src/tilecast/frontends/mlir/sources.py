"""Where MLIR comes from: text, StableHLO's bytecode, and JAX."""

from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tilecast.errors import InputError, UnsupportedError
from tilecast.frontends.dimensions import Dimensions
from tilecast.frontends.files import ModelFiles
from tilecast.frontends.mlir.importer import import_text
from tilecast.frontends.mlir.parser import decoded
from tilecast.frontends.program import Model
from tilecast.runtime.structure import Tree

_BYTECODE = b"ML\xefR"


def import_file(path: Path, files: ModelFiles, dimensions: Dimensions) -> Model:
    contents = files.map(path).tobytes()
    text = _from_bytecode(contents, path) if contents.startswith(_BYTECODE) else decoded(contents, path)
    return import_text(text, str(path), dimensions)


def _from_bytecode(contents: bytes, path: Path) -> str:
    if find_spec("jaxlib") is None:
        raise UnsupportedError(f"reading the bytecode in {path} needs JAX: install Tilecast with its 'jax' extra")
    context = import_module("jax.interpreters.mlir").make_ir_context()
    try:
        return str(import_module("jaxlib.mlir.dialects.stablehlo").deserialize_portable_artifact(context, contents))
    except (ValueError, RuntimeError):
        raise InputError(f"{path} is not StableHLO's portable bytecode, or it is damaged") from None


def import_exported(exported: Any, dimensions: Dimensions) -> Model:
    """Arguments and results keep their structure."""
    if len(exported.platforms) > 1 or exported.ordered_effects:
        raise UnsupportedError("the function must be exported for one platform, and have no ordered effects")
    kept = list(exported.module_kept_var_idx)
    names = [
        [str(extent) if str(extent).isidentifier() else None for extent in exported.in_avals[n].shape] for n in kept
    ]
    program = import_text(exported.mlir_module(), f"<{exported.fun_name}>", dimensions, names)["main"]

    def tree(value: Any) -> Tree:
        if isinstance(value, dict):
            return {"dict": [[key, tree(value[key])] for key in sorted(value)]}
        if isinstance(value, list | tuple):
            return {"list" if isinstance(value, list) else "tuple": list(map(tree, value))}
        if value is not None and not isinstance(value, _Leaf):
            raise UnsupportedError(f"a {type(value).__name__} cannot be an argument; use tuples, lists and dicts")
        if value is None:
            return {"constant": None}
        if value.position is None:
            return {"unused": None}
        return {"tensor": value.position}

    positional, named = exported.in_tree.unflatten(
        [_Leaf(kept.index(n) if n in kept else None) for n in range(len(exported.in_avals))]
    )
    parameters = {f"arg{n}": tree(value) for n, value in enumerate(positional)} | {
        name: tree(named[name]) for name in sorted(named)
    }
    leaves = [_Leaf(n) for n in range(len(exported.out_avals))]
    try:
        result = tree(exported.out_tree.unflatten(leaves))
    except UnsupportedError:  # A saved module then gives the leaves.
        result = tree(tuple(leaves))
    has_constants = "'constant'" in str(result)
    return {
        "main": replace(
            program,
            parameters=parameters,
            result=result,
            restructure=None if has_constants else exported.out_tree.unflatten,
        )
    }


class _Leaf:
    def __init__(self, position: int | None) -> None:
        self.position = position
