"""A module's inputs and outputs, and checking a call against them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilecast.errors import SIZES_DISAGREE, InputError
from tilecast.runtime.arrays import Array
from tilecast.runtime.manifest import Dimension, Input, Manifest, Output, Quantity
from tilecast.support import dtypes


def shown(quantity: Quantity | Dimension) -> int | str:
    return quantity if isinstance(quantity, int) else quantity.formula


def resolved(quantity: Quantity, derived_sizes: Sequence[int]) -> int:
    return quantity if isinstance(quantity, int) else derived_sizes[quantity.position]


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: dtypes.DType
    shape: tuple[int | str, ...]  # A dynamic dimension is a name, or a formula in such names.
    holds_strings: bool = False  # If so, its integers are positions in the module's vocabulary.

    @classmethod
    def from_manifest(cls, entry: Input | Output, holds_strings: bool = False) -> "TensorSpec":
        return cls(entry.name, dtypes.BY_NAME[entry.dtype], tuple(map(shown, entry.shape)), holds_strings)

    def __str__(self) -> str:
        return _show("string" if self.holds_strings else self.dtype.numpy_name, self.shape)


def _show(dtype: object, shape: Sequence[int | str]) -> str:
    return f"{dtype}[{', '.join(map(str, shape))}]"


def bind_sizes(manifest: Manifest, arrays: Sequence[Array]) -> list[int]:
    """Check the inputs' types and shapes, and find the dynamic sizes from them."""
    found: dict[int, tuple[int, str]] = {}
    for entry, array in zip(manifest.inputs, arrays, strict=True):
        spec = TensorSpec.from_manifest(entry)
        mismatch = f"input '{spec.name}' must be {spec}, but is {_show(array.dtype.name, array.shape)}"
        if array.dtype.name != spec.dtype.numpy_name or array.ndim != len(spec.shape):
            raise InputError(mismatch)
        if spec.dtype is dtypes.U8 and array.ndim == 2 and spec.shape[0] == array.shape[0] == 0:  # It carries a size.
            mismatch = f"argument '{spec.name}', the size {spec.shape[1]}, is {array.shape[1]}"
        for expected, extent in zip(entry.shape, array.shape, strict=True):
            if isinstance(expected, int):
                if extent != expected:
                    raise InputError(mismatch)
                continue
            size = manifest.sizes[expected.size]
            value, rest = divmod(extent - expected.offset, expected.scale)
            earlier, source = found.setdefault(expected.size, (value, spec.name))
            if rest:
                raise InputError(mismatch)
            if value != earlier:
                raise InputError(f"{mismatch}{SIZES_DISAGREE}{source}' makes {size.name} {earlier}")
            if value < size.least:
                raise InputError(f"{mismatch}, and {size.name} must be at least {size.least}")
            if value > (math.inf if size.greatest is None else size.greatest):
                raise InputError(f"{mismatch}, and {size.name} must be at most {size.greatest}")
    return [found[position][0] for position in range(len(found))]


def example_shapes(manifest: Manifest, wanted: Mapping[str, int]) -> list[tuple[int, ...]]:
    """Input shapes with the `wanted` sizes. Otherwise a leading dimension is 1, and any other 128, within limits."""
    if unknown := wanted.keys() - {size.name for size in manifest.sizes}:
        raise InputError(f"the model has no dynamic dimension '{min(unknown)}'")
    inner = {d.size for entry in manifest.inputs for d in entry.shape[1:] if not isinstance(d, int)}
    values = [
        wanted.get(
            size.name if size.name in wanted else size.name.rpartition("#")[0],  # A name that ONNX reused.
            min(max(128 if position in inner else 1, size.least), size.greatest or 128 + size.least),
        )
        for position, size in enumerate(manifest.sizes)
    ]
    return [
        tuple(d if isinstance(d, int) else values[d.size] * d.scale + d.offset for d in entry.shape)
        for entry in manifest.inputs
    ]
