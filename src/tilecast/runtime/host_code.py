"""A function's host program, which runs on the CPU whatever its kernels run on."""

from collections.abc import Callable, Sequence

from tilecast.errors import DeviceError
from tilecast.runtime.abi import ENTRIES, TILE_CHECK, WRONG_TILES
from tilecast.runtime.archive import Archive
from tilecast.runtime.arrays import Array, allocator_for
from tilecast.runtime.context import Context, Entry, Record
from tilecast.runtime.machine import address_of, map_code, require_runnable
from tilecast.runtime.memory import exhaustion
from tilecast.runtime.signature import resolved
from tilecast.support import dtypes


class HostCode:
    """A function's `plan`, and its `run` if it has one."""

    def __init__(self, archive: Archive) -> None:
        self.manifest = manifest = archive.manifest
        require_runnable(manifest)
        self._code = map_code(archive.code)
        self.entries = {
            name: Entry(address_of(self._code) + manifest.entries[name]) for name in ENTRIES if name in manifest.entries
        }
        if TILE_CHECK in self.entries and self.entries[TILE_CHECK](0):
            raise DeviceError(WRONG_TILES)
        self._sized_by_data = [
            (n, entry, entry.growable) for n, entry in enumerate(manifest.outputs) if entry.growable is not None
        ]

    def plan(self, sizes: Sequence[int]) -> list[int]:
        """Check the dynamic sizes, and return the quantities that follow from them."""
        record = Record(self.manifest)
        record.words[record.sizes_at : record.derived_at] = sizes
        if status := self.entries["plan"](record.address):
            raise record.failure(status)
        return record.derived_sizes

    def results_sized_by_data(self, context: Context, copy: Callable[[Array, int], object]) -> dict[int, Array]:
        """Those whose shapes only running could tell, by their positions. `copy` fills one from an address."""
        results = {}
        derived_sizes = context.derived_sizes
        for position, entry, growable in self._sized_by_data:
            shape = tuple([resolved(extent, derived_sizes) for extent in entry.shape])
            try:
                results[position] = allocator_for(shape)(shape, dtypes.BY_NAME[entry.dtype].numpy)
            except MemoryError as error:
                raise exhaustion(error) from None
            copy(results[position], context.address_in(growable))
        return results
