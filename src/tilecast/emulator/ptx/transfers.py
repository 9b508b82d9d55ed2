"""PTX instructions that move data: loads and stores, `cp.async`, and TMA."""

from collections.abc import Iterator

import numpy as np

from tilecast.emulator.machine import Instruction, gathered
from tilecast.emulator.memory import Access, Array, Fault
from tilecast.emulator.ptx.mbarriers import addressed, mbarrier_at
from tilecast.emulator.ptx.state import RANK_SHIFT, TYPES, U32, U64, Decoder, PtxMachine, Statement, parts
from tilecast.emulator.shared import InFlight
from tilecast.support.launch import TensorMap

CHUNK = 16  # Bytes: what swizzles move as one.


def swizzled(addresses: Array, width: int) -> Array:
    """Within rows of `width` bytes, the number of a chunk is XORed with that of its 128-byte line."""
    return addresses ^ (addresses >> 7 & width // CHUNK - 1) << 4


def shared_access(m: PtxMachine, operand: str, size: int, is_read: bool, active: Array | None) -> Access:
    addresses = m.address(operand)
    m.count_conflicts(addresses, active, size, is_read)
    return m.in_cluster(m.aligned(addresses, size, active), size)


def _load(s: Statement) -> Instruction:
    target, source = s.operands
    dtype = s.types[-1]
    size = dtype.itemsize * len(parts(target))

    def from_parameter(m: PtxMachine) -> None:
        """A parameter's address is its number, and each lane may have picked its own."""
        address, _, offset = parts(source)[0].partition("+")
        words = np.array([0 if isinstance(x, TensorMap) else x for x in m.arguments], np.int64)
        picked = words.take(m.get(address, TYPES["s64"]), mode="clip") >> 8 * int(offset or 0)
        m.set_vector(target, picked[..., None].view(dtype))

    def from_memory(m: PtxMachine) -> None:
        if s.has("shared"):
            data = m.shared.read(shared_access(m, source, size, True, m.active), size)
        else:
            data = m.memory.read(m.aligned(m.address(source), size, m.active), size)
        m.set_vector(target, m.spread(data, m.active).view(dtype))

    return s.does(from_parameter if s.has("param") else from_memory)


def _store(s: Statement) -> Instruction:
    def execute(m: PtxMachine) -> None:
        data = gathered(m.vector(s.operands[1], s.types[-1]), m.active)
        if s.has("shared"):
            m.shared.write(shared_access(m, s.operands[0], data.shape[1], False, m.active), data)
        else:
            m.memory.write(m.aligned(m.address(s.operands[0]), data.shape[1], m.active), data)

    return s.does(execute)


def _copy_async(m: PtxMachine, s: Statement) -> None:
    size = int(s.operands[2])
    lengths = gathered(m.vector(s.operands[-1], U32), m.active).view(U32)[:, 0]
    source = m.access(m.address(s.operands[1]), m.active)
    data = np.zeros((len(lengths), size), np.uint8)
    source.refuse(
        (lengths > 0) & ((source.addresses % size != 0) | (lengths != size)), "the copy is not whole and aligned"
    )
    data[lengths > 0] = m.memory.read(source.part(lengths > 0), size)
    destination = shared_access(m, s.operands[0], size, False, m.active)
    m.shared.begin_write(destination, size)
    m.copies.add(destination, data)


def _arrive_after_copies(m: PtxMachine, s: Statement) -> None:
    for wave, address, count in addressed(m, s.operands[0]):
        mbarrier = mbarrier_at(m, address)
        mbarrier.coming += [(t.access, t.data) for t in m.copies.take(lambda t, wave=wave: t.access.waves == wave)]  # type: ignore[misc]
        mbarrier.arrive(wave, count)
    m.shared.tick(m.selected)


def _boxes(
    m: PtxMachine, tensor: str, tile: str, is_store: bool = False
) -> Iterator[tuple[int, int, TensorMap, Access, Array, Access]]:
    """For each active lane: its row and lane, the map, the elements that exist, which those are, and the chunks."""
    number, *corner = parts(tensor)
    maps = m.whole(number, U64)
    starts = np.broadcast_to(m.address(tile), m.present.shape)
    corners = np.stack([m.whole(coordinate, TYPES["s32"]) for coordinate in corner], -1).astype(np.int64)
    for row, lane in np.argwhere(m.present if m.active is None else m.active):
        described = m.arguments[int(maps[row, lane])]
        start = int(starts[row, lane])
        line = described.box[0] * described.item_bytes
        if start % 128 or line % CHUNK or any(x % CHUNK for x in (described.address, *described.strides)):
            raise Fault("the tile or its tensor is not aligned as TMA needs", int(m.selected[row]), int(lane))
        places = np.indices(described.box[::-1]).reshape(len(corner), -1)[::-1].T + corners[row, lane]
        extents = np.array(described.extents)
        if is_store:  # As recorded on hardware, a store writes all of a chunk that begins within the tensor.
            extents[0] += -extents[0] % (CHUNK // described.item_bytes)
        exists = ((places >= 0) & (places < extents)).all(1)
        elements = described.address + places[exists] @ (described.item_bytes, *described.strides)
        chunks = start + CHUNK * np.arange(len(places) * described.item_bytes // CHUNK)
        chunks = swizzled(chunks, line) if described.is_swizzled else chunks
        in_global, in_shared = (
            Access(np.full(len(x), m.selected[row]), np.full(len(x), lane), x) for x in (elements, chunks)
        )
        yield int(row), int(lane), described, in_global, exists, in_shared


def _load_tile(m: PtxMachine, s: Statement) -> None:
    mbarriers = np.broadcast_to(m.address(s.operands[2]), m.present.shape)
    for row, lane, described, source, exists, chunks in _boxes(m, s.operands[1], s.operands[0]):
        data = np.zeros((len(exists), described.item_bytes), np.uint8)
        data[exists] = m.memory.read(source, described.item_bytes)
        receivers = [n for n in range(16) if int(s.operands[3]) >> n & 1] if s.has("multicast") else None
        for rank in receivers or [int(chunks.addresses[0]) >> RANK_SHIFT]:
            places = np.append(chunks.addresses, mbarriers[row, lane]) % 2**RANK_SHIFT + (rank << RANK_SHIFT)
            destination = m.in_cluster(chunks._replace(addresses=places[:-1]), CHUNK)
            signal = m.in_cluster(chunks.part(np.arange(1))._replace(addresses=places[-1:]), 8)
            m.shared.begin_write(destination, CHUNK)
            mbarrier = mbarrier_at(m, int(signal.addresses[0]))
            mbarrier.coming.append((destination, data.reshape(-1, CHUNK)))
            mbarrier.change(expected_bytes=-data.size)


def _store_tile(m: PtxMachine, s: Statement) -> None:
    for _, _, described, destination, exists, chunks in _boxes(m, s.operands[0], s.operands[1], is_store=True):
        source = m.in_cluster(chunks, CHUNK)
        data = m.shared.read(source, CHUNK)
        m.stores.add(source, data)
        m.memory.write(destination, data.reshape(-1, described.item_bytes)[exists])


def _copy(s: Statement) -> Instruction:
    def queue(m: PtxMachine) -> InFlight:
        return m.stores if s.has("bulk") else m.copies

    def commit(m: PtxMachine) -> None:
        queue(m).closed[m.selected] += 1

    if s.has("commit_group"):
        return s.does(commit)
    if s.has("wait_group"):
        return s.does(lambda m: queue(m).wait(m.selected, int(s.operands[0])))
    if s.has("tensor"):
        action = _store_tile if s.has("bulk_group") else _load_tile
    else:
        action = {"ca": _copy_async, "cg": _copy_async, "mbarrier": _arrive_after_copies}[s.modifiers[1]]
    return s.does(lambda m: action(m, s))


DECODERS: dict[str, Decoder] = {"ld": _load, "st": _store, "cp": _copy}
