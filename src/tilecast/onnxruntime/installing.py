"""Taking the name `onnxruntime`, so that other people's packages run unchanged."""

import sys
from collections.abc import Iterator
from importlib import import_module
from importlib.machinery import PathFinder
from typing import Any

VERSION = "1.32.0"  # The release that this follows. Packages compare it to choose their features.
_PACKAGE = "tilecast.onnxruntime"
_ALIASES = {
    "onnxruntime": _PACKAGE,
    "onnxruntime.capi": f"{_PACKAGE}.capi",
    "onnxruntime.capi.onnxruntime_pybind11_state": f"{_PACKAGE}.capi.onnxruntime_pybind11_state",
    "onnxruntime.capi._pybind_state": f"{_PACKAGE}.capi.onnxruntime_pybind11_state",
    "onnxruntime.capi.onnxruntime_inference_collection": f"{_PACKAGE}.capi.onnxruntime_pybind11_state",
}


def install() -> None:
    """From here on, `import onnxruntime` gives this package.

    If ONNX Runtime is installed too, its tools in Python, such as `onnxruntime.quantization`, can still be imported.
    Their sessions are ours, since the native library lies behind `onnxruntime.capi`.
    """
    package = import_module(_PACKAGE)
    if sys.modules.get("onnxruntime") is package:
        return
    for name in [name for name in sys.modules if name.partition(".")[0] == "onnxruntime"]:
        del sys.modules[name]
    sys.modules.update({alias: import_module(name) for alias, name in _ALIASES.items()})
    if original := PathFinder.find_spec("onnxruntime"):
        package.__path__ = [*package.__path__, *(original.submodule_search_locations or ())]
    sys.meta_path.append(_Metadata())


class _Metadata:
    """Answers `importlib.metadata.version("onnxruntime")`, by which packages tell whether they can use it."""

    def find_spec(self, *args: Any) -> None:
        return None

    def find_distributions(self, context: Any) -> Iterator[Any]:
        from importlib.metadata import Distribution

        class Installed(Distribution):
            def read_text(self, filename: str) -> str | None:
                return f"Name: onnxruntime\nVersion: {VERSION}\n" if filename == "METADATA" else None

            def locate_file(self, path: Any) -> Any:
                return path

        if context.name == "onnxruntime":
            yield Installed()
