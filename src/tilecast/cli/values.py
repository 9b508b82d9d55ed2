"""Tensors on the command line, written as `iree-run-module` takes them."""

import math
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tilecast.errors import InputError
from tilecast.runtime.arrays import Array
from tilecast.runtime.signature import TensorSpec
from tilecast.runtime.strings import Codebook
from tilecast.support import dtypes
from tilecast.support.files import refusing_os_errors, replacing

_LITERAL = re.compile(r"\s*((?:\d+x)*)([a-z][a-z\d]*)\s*(?:=(.*))?", re.DOTALL)
_TYPES = dtypes.BY_NAME | {f"s{name}": dtype for name, dtype in dtypes.BY_NAME.items() if dtype.kind == "signed"}
_MOST_SHOWN = 1024


def read_values(texts: Sequence[str], specs: Sequence[TensorSpec], role: str) -> list[Array]:
    """One array for each of `specs`. An .npz file gives several, matched by name if it has their names."""
    arrays: list[Array] = []
    for text in texts:
        arrays += _read_file(Path(text[1:]), specs[len(arrays) :]) if text.startswith("@") else [_parse(text)]
    if len(arrays) != len(specs):
        listed = ", ".join(f"{spec.name}: {spec}" for spec in specs)
        raise InputError(f"the model has {len(specs)} {role}s ({listed}), but {len(arrays)} were given")
    return [
        array.view(spec.dtype.numpy) if array.dtype == _in_files(spec.dtype) else array
        for array, spec in zip(arrays, specs, strict=True)
    ]


def as_codes(arrays: Sequence[Array], specs: Sequence[TensorSpec], codebook: Codebook) -> list[Array]:
    """Strings come in .npy files, and a module's flat inputs are their codes."""
    return [codebook.encode(x, spec.name) if spec.holds_strings else x for x, spec in zip(arrays, specs, strict=True)]


def as_strings(arrays: Sequence[Array], specs: Sequence[TensorSpec], codebook: Codebook) -> list[Array]:
    return [codebook.decode(y).astype(str) if spec.holds_strings else y for y, spec in zip(arrays, specs, strict=True)]


def _as_saved(array: Array, spec: TensorSpec) -> Array:
    return array if spec.holds_strings else array.view(_in_files(spec.dtype))


def _in_files(dtype: dtypes.DType) -> np.dtype[Any]:
    """Of a type that NumPy lacks, an .npy file can say only how many bytes an element has."""
    return np.dtype(f"V{dtype.bytes}") if dtype is dtypes.BF16 or dtype.is_coded else dtype.numpy


def _read_file(path: Path, specs: Sequence[TensorSpec]) -> list[Array]:
    try:
        arrays = _loaded(path, specs)
    except InputError:
        raise
    except Exception:  # NumPy passes on whatever zipfile, zlib and Python's parser raise.
        arrays = []
    if not arrays or not all(isinstance(array, np.ndarray) for array in arrays):
        raise InputError(f"{path} is not an .npy or .npz file of numbers, or it is damaged")
    return arrays


def _loaded(path: Path, specs: Sequence[TensorSpec]) -> list[Array]:
    with refusing_os_errors("read", path):
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return [loaded]
        with loaded:
            names = [spec.name for spec in specs[: len(loaded)]]
            if set(names) == set(loaded):
                return [loaded[name] for name in names]
            if not all(name.startswith("arr_") for name in loaded):
                raise InputError(f"{path} holds {list(loaded)}, but the model's names are {[s.name for s in specs]}")
            return list(loaded.values())


def _parse(text: str) -> Array:
    match = _LITERAL.fullmatch(text)
    if match is None or match[2] not in _TYPES:
        raise InputError(
            f"{text!r} is not a value like 2x2xf32=1,2,3,4 or @x.npy; the types are {', '.join(dtypes.BY_NAME)}"
        )
    shape = [int(extent) for extent in match[1].split("x")[:-1]]
    dtype = _TYPES[match[2]]
    contents = (match[3] or "0").strip()
    try:
        if contents.startswith("@"):
            with refusing_os_errors("read", contents[1:]):
                return _from_bytes(Path(contents[1:]), shape, dtype)
        words = re.findall(r"[^\s,\[\]]+", contents.replace("true", "1").replace("false", "0"))
        numbers = _numbers(words, dtype)
        if len(numbers) not in (1, math.prod(shape)):
            raise InputError(f"{text!r} has {len(numbers)} elements, but its shape needs {math.prod(shape)}")
        if len(numbers) > 1:
            _check_rows(contents, shape)
        return np.resize(numbers, shape)
    except (ValueError, OverflowError, MemoryError) as error:
        raise InputError(f"{text!r} is not a valid {dtype} value: {error}") from None


def _from_bytes(path: Path, shape: Sequence[int], dtype: dtypes.DType) -> Array:
    contents = bytearray(path.read_bytes())
    needed = math.prod(shape) * dtype.bytes
    if len(contents) != needed:
        raise ValueError(f"{path} has {len(contents)} bytes, but the shape needs {needed}")
    return np.frombuffer(contents, dtype.numpy).reshape(shape)


def _numbers(words: Sequence[str], dtype: dtypes.DType) -> Array:
    """Floats are rounded. Nothing wraps around, saturates or becomes infinite."""
    given = [float(word) if "float" in dtype.kind else int(word) for word in words]
    with np.errstate(over="ignore"):
        numbers = np.array(given, dtype.numpy)
    low, high = dtype.real.limits
    for word, exact, stored in zip(words, given, numbers, strict=True):
        if dtype.is_float or not math.isfinite(exact):
            fits = math.isinf(stored) == ("inf" in word.lower()) and math.isnan(stored) == math.isnan(exact)
        else:
            fits = dtype.is_complex or low <= exact <= high
        if not fits:
            raise ValueError(f"{word} is out of its range")
    return numbers


def _check_rows(contents: str, shape: Sequence[int]) -> None:
    """Each pair of brackets holds one whole row, or one whole slice of rows, and so on."""
    slices = {math.prod(shape[axis:]) for axis in range(len(shape))}
    starts: list[int] = []
    count = 0
    for token in re.findall(r"[\[\]]|[^\s,\[\]]+", contents):
        if token == "[":
            starts.append(count)
        elif token != "]":
            count += 1
        elif not starts:
            raise ValueError("a bracket is closed that was not opened")
        elif (length := count - starts.pop()) not in slices or count % length:
            raise ValueError(f"{length} elements in brackets are not a row of the shape")
    if starts:
        raise ValueError("a bracket is not closed")


def show_value(array: Array) -> str:
    if array.dtype.kind == "U":
        shown = array.tolist() if array.size <= _MOST_SHOWN else [*array.reshape(-1)[:16].tolist(), "..."]
        return "x".join([*map(str, array.shape), f"string={shown!r}"])
    head = "x".join([*map(str, array.shape), dtypes.from_numpy_name(array.dtype.name).name])

    def rows(part: Array) -> str:
        return " ".join(map(str, part.reshape(-1))) if part.ndim <= 1 else "".join(f"[{rows(row)}]" for row in part)

    numbers = array.astype(np.uint8) if array.dtype == np.bool_ else array
    return f"{head}={rows(numbers) if array.size <= _MOST_SHOWN else rows(numbers.reshape(-1)[:16]) + ' ...'}"


def write_values(destinations: Sequence[str], arrays: Sequence[Array], specs: Sequence[TensorSpec]) -> None:
    """A destination is @FILE.npy, - to print, or empty to skip. One @FILE.npz takes all."""
    if len(destinations) == 1 and destinations[0].endswith(".npz"):
        with replacing(destinations[0].removeprefix("@")) as file, zipfile.ZipFile(file, "w") as archive:
            for array, spec in zip(arrays, specs, strict=True):
                with archive.open(f"{spec.name}.npy", "w", force_zip64=True) as member:
                    np.save(member, _as_saved(array, spec))
        return
    if len(destinations) != len(arrays):
        raise InputError(f"the model has {len(arrays)} outputs, but --output was given {len(destinations)} times")
    for position, (destination, array) in enumerate(zip(destinations, arrays, strict=True)):
        if destination == "-":
            print(f"result[{position}]: {show_value(array)}")
        elif destination:
            with replacing(destination.removeprefix("@")) as file:
                np.save(file, _as_saved(array, specs[position]))


def difference(actual: Array, expected: Array, tolerance: float | None, scale: float = 1) -> str | None:
    """How `actual` departs from `expected`, if it does. Floats may differ by tolerance * (scale + |expected|)."""
    are_strings = actual.dtype.kind == expected.dtype.kind == "U"
    if actual.shape != expected.shape or not (are_strings or actual.dtype == expected.dtype):
        return f"it is {actual.dtype}{list(actual.shape)}, but {expected.dtype}{list(expected.shape)} was expected"
    agrees = actual == expected
    dtype = None if are_strings else dtypes.from_numpy_name(actual.dtype.name)
    if dtype and (dtype.is_complex or "float" in dtype.kind):
        if tolerance is not None:
            slack = tolerance
        elif actual.itemsize >= 4:
            slack = 1e-4
        else:
            slack = 1e-2
        wide = np.complex128 if dtype.is_complex else np.float64
        agrees = np.isclose(actual.astype(wide), expected.astype(wide), slack, slack * scale, equal_nan=True)
    if agrees.all():
        return None
    first = np.unravel_index(np.argmin(agrees), actual.shape)
    count = f"{actual.size - np.count_nonzero(agrees)} of {actual.size} elements differ"
    return f"{count}; at {list(map(int, first))} it is {actual[first]!s}, but {expected[first]!s} was expected"
