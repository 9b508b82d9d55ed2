"""Tilecast compiles ONNX, PyTorch and MLIR models to native code.

module = tilecast.compile("model.onnx")
y = module(x)
module.save("model.tcm")
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tilecast.errors import DeviceError, InputError, InternalError, TilecastError, UnsupportedError

if TYPE_CHECKING:
    from tilecast.compiler.compile import compile
    from tilecast.deploy.c_library import save_library
    from tilecast.generation import LanguageModel, generate
    from tilecast.runtime.module import Module, load
    from tilecast.tools.prune import prune_to_2_of_4

__version__ = "0.1.0"
__all__ = [
    "DeviceError",
    "InputError",
    "InternalError",
    "LanguageModel",
    "Module",
    "TilecastError",
    "UnsupportedError",
    "compile",
    "generate",
    "load",
    "prune_to_2_of_4",
    "save_library",
]

# Imported on first use, so that a program that only loads modules never imports the compiler.
_HOMES = {
    "prune_to_2_of_4": "tilecast.tools.prune",
    "compile": "tilecast.compiler.compile",
    "generate": "tilecast.generation",
    "LanguageModel": "tilecast.generation",
    "load": "tilecast.runtime.module",
    "save_library": "tilecast.deploy.c_library",
    "Module": "tilecast.runtime.module",
}


def __getattr__(name: str) -> Any:
    if name in ("onnx_backend", "onnxruntime"):
        return import_module(f"tilecast.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'tilecast' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
