"""ONNX's element types and stored tensors, including those in external files."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from tilecast import dtypes
from tilecast.errors import InputError
from tilecast.files import refusing_os_errors


def element_type(code: int) -> dtypes.DType:
    if code not in onnx.helper.get_all_tensor_dtypes():
        raise InputError(f"{code} is no ONNX element type")
    name = onnx.helper.tensor_dtype_to_np_dtype(code).name
    return dtypes.from_numpy_name("string" if name == "object" else name)


def read_tensor(proto: onnx.TensorProto, model_path: Path | None) -> NDArray[Any]:
    dtype = element_type(proto.data_type).numpy
    try:
        if proto.data_location == onnx.TensorProto.EXTERNAL:
            return _map_external(proto, dtype, model_path)
        return onnx.numpy_helper.to_array(proto)
    except ValueError as error:
        raise InputError(f"the data of tensor '{proto.name}' is malformed: {error}") from None


def _map_external(proto: onnx.TensorProto, dtype: np.dtype[Any], model_path: Path | None) -> NDArray[Any]:
    fields = {entry.key: entry.value for entry in proto.external_data}
    location, offset = fields.get("location", ""), int(fields.get("offset", 0))
    if model_path is None:
        raise InputError(f"tensor '{proto.name}' is stored in '{location}'; pass the model's path, so that it is found")
    path = (model_path.parent / location).resolve()
    # Model caches link a model and its data into one shared folder, so the model's real folder counts too.
    if not any(path.is_relative_to(folder) for folder in (model_path.parent.resolve(), model_path.resolve().parent)):
        raise InputError(f"the external data '{location}' of tensor '{proto.name}' lies outside the model's folder")
    needed = math.prod(proto.dims) * dtype.itemsize
    with refusing_os_errors(f"read the external data of tensor '{proto.name}' from", path):
        available = min(path.stat().st_size - offset, int(fields.get("length", needed)))
        if available < needed:
            raise InputError(f"tensor '{proto.name}' needs {needed} bytes of {path}, but has {max(available, 0)}")
        data = np.memmap(path, np.uint8, "r", offset, (needed,)) if needed else np.empty(0, np.uint8)
    return np.asarray(data).view(dtype).reshape(proto.dims)
