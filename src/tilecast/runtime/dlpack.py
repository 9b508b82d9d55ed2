"""Arrays that come through DLPack. NumPy lacks some of its types, so those cross over as integers."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilecast.support import dtypes

# From dlpack.h: the codes of DLDataTypeCode, and where that field lies in each kind of capsule.
_UNSIGNED = 1
_FLOAT8 = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
_UNKNOWN_TO_NUMPY = {4: dtypes.BF16} | {code: dtypes.BY_NAME[f"f8{form}"] for code, form in enumerate(_FLOAT8, 7)}
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Relabelled:
    """Exports what `producer` does, and notes the type if it had to hide it."""

    def __init__(self, producer: Any) -> None:
        self._producer = producer
        self.dtype: dtypes.DType | None = None

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._producer.__dlpack__(**options)
        name = _name_of(capsule)
        code = ctypes.c_uint8.from_address(_pointer_in(capsule, name) + _CODE_OFFSETS[name])
        self.dtype = _UNKNOWN_TO_NUMPY.get(code.value)
        if self.dtype is not None:
            code.value = _UNSIGNED
        return capsule


def from_dlpack(producer: Any, may_copy: bool) -> NDArray[Any]:
    relabelled = _Relabelled(producer)
    array = np.from_dlpack(relabelled, device="cpu" if may_copy else None)
    return array if relabelled.dtype is None else array.view(relabelled.dtype.numpy)
