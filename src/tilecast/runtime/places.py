"""Results that go to a caller's memory: a NumPy array, or a `DeviceArray`.

Generated code writes to a place directly if nothing else of the call lies there. Otherwise it is filled afterwards.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilecast.runtime.arrays import Array
from tilecast.runtime.device_arrays import DeviceArray
from tilecast.runtime.machine import address_of
from tilecast.runtime.manifest import Manifest

Wanted = tuple[Callable[..., Array], tuple[int, ...], np.dtype[Any]]  # As in `Plan.outputs`.


def _span(x: Array | DeviceArray) -> range:
    start = x.address if isinstance(x, DeviceArray) else address_of(x)
    return range(start, start + x.nbytes)


def direct_places(
    manifest: Manifest, wanted: Sequence[Wanted], operands: Sequence[Any], places: Sequence[Any]
) -> list[Any]:
    """The places that a call may write, and None for the others. All that are given are dense, and on its device."""
    spans = {number: _span(x) for number, x in enumerate([*operands, *places]) if x is not None and x.size}
    shared = _overlapping(spans)
    direct = []
    for position, (place, (_, shape, dtype)) in enumerate(zip(places, wanted, strict=True)):
        number = len(operands) + position
        fits = number in spans and (place.shape, place.dtype) == (shape, dtype)
        others = shared.get(number, ())
        is_free = all(
            (other, position) in manifest.in_place and spans[other] == spans[number] and operands[other].shape == shape
            for other in others
        )
        direct.append(place if fits and is_free and manifest.outputs[position].growable is None else None)
    return direct


def _overlapping(spans: dict[int, range]) -> dict[int, list[int]]:
    found: dict[int, list[int]] = {}
    open_ones: list[int] = []
    for number in sorted(spans, key=lambda number: spans[number].start):
        open_ones = [other for other in open_ones if spans[other].stop > spans[number].start]
        for other in open_ones:
            found.setdefault(number, []).append(other)
            found.setdefault(other, []).append(number)
        open_ones.append(number)
    return found


def delivered(result: Any, place: Any) -> Any:
    """The place, filled with the result. If it does not fit, the result in new memory on the place's device."""
    if place is None or result is place or not isinstance(result, np.ndarray | DeviceArray):
        return result
    if (result.shape, result.dtype) == (place.shape, place.dtype) and result.dtype != object:
        place[...] = result
        return place
    if isinstance(place, DeviceArray) and isinstance(result, np.ndarray) and result.dtype != object:
        return DeviceArray.copy_of(result, place.device)
    return result
