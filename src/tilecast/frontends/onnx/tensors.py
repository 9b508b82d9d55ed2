"""ONNX's element types and stored tensors, including those in external files."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from tilecast.errors import InputError
from tilecast.frontends.files import ModelFiles
from tilecast.ir.graph.tensors import Tensor
from tilecast.runtime.machine import Bytes
from tilecast.support import dtypes

_NEEDLE_BYTES = 256
_VALUES_IN_A_BYTE = {"int4": 2, "uint4": 2, "float4_e2m1fn": 2, "int2": 4, "uint2": 4}


def element_type(code: int) -> dtypes.DType:
    if code not in onnx.helper.get_all_tensor_dtypes():
        raise InputError(f"{code} is no ONNX element type")
    name = onnx.helper.tensor_dtype_to_np_dtype(code).name
    return dtypes.from_numpy_name("string" if name == "object" else name)


def type_code(x: Tensor) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(x.dtype.numpy)


def type_of(x: Tensor | None) -> onnx.TypeProto:
    return onnx.helper.make_tensor_type_proto(type_code(x), [e.value for e in x.shape]) if x else onnx.TypeProto()


def _lies_beside(data: Path, model: Path) -> bool:
    """Whether `data` is in the model's folder, or is a link from there to where a model cache keeps its files."""
    folder = model.parent.resolve()
    target = Path(os.path.realpath(data))
    if target.is_relative_to(folder):
        return True
    is_linked = Path(os.path.realpath(data.parent)).is_relative_to(folder) and data.is_symlink()
    return is_linked and any(map(target.is_relative_to, [model.resolve().parent, *_hub_stores(folder)]))


def _hub_stores(folder: Path) -> list[Path]:
    """In Hugging Face's cache, CACHE/REPOSITORY/snapshots/… links into REPOSITORY/blobs, and that into CACHE/blobs."""
    repository = next((parent.parent for parent in folder.parents if parent.name == "snapshots"), None)
    if repository is None or "--" not in repository.name:
        return []
    shared = repository.parent / "blobs"
    return [repository / "blobs", *([shared] if (shared / ".huggingface-shared-blobs").is_file() else [])]


class TensorReader:
    def __init__(self, model_path: Path | None, files: ModelFiles) -> None:
        self._path = model_path
        self._files = files
        self._searched = 0

    def read(self, proto: onnx.TensorProto) -> NDArray[Any]:
        dtype = element_type(proto.data_type).numpy
        try:
            if min(proto.dims, default=0) < 0:
                raise ValueError("a dimension is negative")
            if proto.data_location == onnx.TensorProto.EXTERNAL and dtype.name in _VALUES_IN_A_BYTE:
                packed = self._external(proto, -(-math.prod(proto.dims) // _VALUES_IN_A_BYTE[dtype.name]))
                proto = onnx.TensorProto(dims=proto.dims, data_type=proto.data_type, raw_data=packed.tobytes())
            if proto.data_location == onnx.TensorProto.EXTERNAL:
                return self._external(proto, math.prod(proto.dims) * dtype.itemsize).view(dtype).reshape(proto.dims)
            return onnx.numpy_helper.to_array(proto)
        except (ValueError, TypeError, OverflowError) as error:
            raise InputError(f"the data of tensor '{proto.name}' is malformed: {error}") from None

    def read_in_place(self, proto: onnx.TensorProto) -> NDArray[Any]:
        """For a graph's initializers, in their order: find the same bytes in the model's file, and keep no copy."""
        array = self.read(proto)
        file = self._files.map(self._path) if self._path and self._files.held is None else self._files.held
        if file is None or not proto.HasField("raw_data") or array.nbytes < _NEEDLE_BYTES:
            return array
        wanted = array.reshape(-1).view(np.uint8)
        start = file.base.obj.find(wanted[:_NEEDLE_BYTES].tobytes(), self._searched)  # type: ignore[union-attr]
        found = file[max(start, 0) :][: len(wanted)]
        if not np.array_equal(found, wanted):
            return array
        self._searched = start + len(wanted)
        return found.view(array.dtype).reshape(array.shape)

    def _external(self, proto: onnx.TensorProto, needed: int) -> Bytes:
        fields = {entry.key: entry.value for entry in proto.external_data}
        location = fields.get("location", "")
        offset = int(fields.get("offset", 0))
        if self._path is None:
            raise InputError(
                f"tensor '{proto.name}' is stored in '{location}'; pass the model's path, so that it is found"
            )
        path = self._path.parent / location
        if path.absolute() not in self._files and not _lies_beside(path, self._path):
            raise InputError(f"the external data '{location}' of tensor '{proto.name}' lies outside the model's folder")
        file = self._files.map(path, f"read the external data of tensor '{proto.name}' from")
        data = file[offset:][: min(int(fields.get("length", needed)), needed)] if offset >= 0 else file[:0]
        if len(data) != needed:
            raise InputError(f"tensor '{proto.name}' needs {needed} bytes of {path}, but has {len(data)}")
        return data
