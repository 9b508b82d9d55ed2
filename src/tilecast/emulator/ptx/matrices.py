"""PTX's matrix instructions: `ldmatrix`, `stmatrix`, `mma`, `wgmma`, and the sparse forms.

In all of them lane 4g + t holds parts of row g, and the four lanes t take turns along it a word at a time.
"""

import re

import ml_dtypes
import numpy as np

from tilecast.emulator.machine import Instruction
from tilecast.emulator.memory import Access, Array, Fault
from tilecast.emulator.ptx.state import RANK_SHIFT, TYPES, U32, U64, Decoder, PtxMachine, Statement, parts
from tilecast.emulator.ptx.transfers import CHUNK, shared_access, swizzled

_BYTE_FLOATS = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
}
_SWIZZLE_WIDTHS = (CHUNK, 128, 64, 32)


def _numbers(data: Array, kind: str) -> Array:
    """The values that the last axis holds, the lowest bits first."""
    raw = np.ascontiguousarray(data).view(np.uint8)
    if kind in ("s4", "u4"):
        nibbles = np.stack([raw & 15, raw >> 4], -1).reshape(*raw.shape[:-1], -1).astype(np.float64)
        return np.where((nibbles >= 8) & (kind == "s4"), nibbles - 16, nibbles)
    if kind in _BYTE_FLOATS:  # A narrower one lies in bits 0 to 5 of its byte, or 2 to 5.
        if kind == "e2m1":
            bits = raw >> 2 & 15
        elif kind in ("e3m2", "e2m3"):
            bits = raw & 63
        else:
            bits = raw
        return np.asarray(bits.view(_BYTE_FLOATS[kind]).astype(np.float64))
    values = (raw.view(U32) & 0xFFFFE000).view(np.float32) if kind == "tf32" else raw.view(TYPES[kind])
    return values.astype(np.float64)


def _rows(registers: Array, kind: str, halves: int) -> Array:
    """A fragment as a matrix of 8 or 16 rows. Registers go down the halves first, and then along the rows."""
    waves, _, count = registers.shape
    values = _numbers(registers, kind).reshape(waves, 8, 4, count // halves, halves, -1)
    return values.transpose(0, 4, 1, 3, 2, 5).reshape(waves, 8 * halves, -1)


def _expanded(kept: Array, kind: str, words: Array, selector: int, is_ordered: bool) -> Array:
    """A sparse A with its zeros. Each nibble of metadata names the two places of a chunk that hold something."""
    waves, _, stored = kept.shape
    unit = 2 if kind in ("s4", "u4") else 1  # 4-bit elements are kept in pairs.
    chunks = stored if kind == "tf32" else stored // (2 * unit)
    nibbles = (words.reshape(waves, 8, 4, 1) >> np.arange(0, 32, 4, dtype=U32) & 15).astype(np.int64)
    lanes = nibbles[:, :, selector * chunks // 4 : (selector + 1) * chunks // 4]
    # A word has four chunks of row g and then four of row g + 8. With narrower types it has eight of one of them.
    run = 4 if kind in ("f16", "bf16", "tf32") else 8
    codes = lanes.reshape(waves, 8, -1, 2, run).transpose(0, 3, 1, 2, 4).reshape(waves, 16, chunks)
    first, second = codes & 3, codes >> 2
    if kind == "tf32":
        is_illegal = ~np.isin(codes, (4, 14))
    elif is_ordered:
        is_illegal = first >= second
    else:
        is_illegal = first == second
    if is_illegal.any():
        raise Fault("the metadata has a nibble that names no legal pair of places")
    places = (first // 2)[..., None] if kind == "tf32" else np.stack([first, second], -1)
    whole = np.zeros((waves, 16, chunks, 2 * places.shape[-1], unit))
    np.put_along_axis(whole, places[..., None], kept.reshape(*places.shape, unit), 3)
    return whole.reshape(waves, 16, -1)


def _added(product: Array, sums: Array, kind: str, saturates: bool) -> Array:
    """Registers from a 16-row product and earlier registers. Each eight columns take two sums in each half."""
    waves, _, columns = product.shape
    by_lane = product.reshape(waves, 2, 8, columns // 8, 4, 2).transpose(0, 2, 4, 3, 1, 5).reshape(waves, 32, -1)
    total = by_lane + _numbers(sums, kind)
    if kind == "s32":
        total = (np.clip(total, -(2**31), 2**31 - 1) if saturates else total).astype(np.int64)
    return np.ascontiguousarray(total.astype(TYPES[kind])).view(U32)


def _multiply(s: Statement) -> Instruction:
    total, left, right, _ = s.modifiers[-4:]

    def execute(m: PtxMachine) -> None:
        a, b, c = (m.vector(operand, U32) for operand in s.operands[1:4])
        a, b = _rows(a, left, 2), _rows(b, right, 1)
        if s.has("sp"):
            a = _expanded(a, left, m.whole(s.operands[4], U32), int(s.operands[5], 0), s.has("sp::ordered"))
        m.set_vector(s.operands[0], _added(a @ b.transpose(0, 2, 1), c, total, s.has("satfinite")))

    if not s.has("m16n8"):
        raise KeyError(s.text)
    return s.together(execute)


def _from_descriptor(
    m: PtxMachine, operand: str, rows: Array, depth_bytes: int, kind: str, is_transposed: bool
) -> Array:
    """The given rows of an operand in shared memory, for each wave."""
    descriptor = m.whole(operand, U64)[:, :1, None]
    start, leading, stride = ((descriptor >> shift & 0x3FFF).astype(np.int64) << 4 for shift in (0, 16, 32))
    width = _SWIZZLE_WIDTHS[int(descriptor[0, 0, 0]) >> 62]
    if is_transposed:  # Only 16-bit types can be.
        along = 2 * rows[:, None, ::8]
        k = np.arange(depth_bytes // 2)[:, None]
        across, down = (stride, leading) if width == CHUNK else (leading, stride)
        offsets = along // width * across + along % width + k % 8 * width + k // 8 * down
    else:
        row = rows[:, :, None]
        depth = np.arange(0, depth_bytes, CHUNK)
        offsets = row // 8 * stride + row % 8 * width + (depth // CHUNK * leading if width == CHUNK else depth)
    addresses = swizzled(start + offsets, width) + (m.rank[m.rows, :, None] << RANK_SHIFT)
    waves = np.repeat(m.selected, addresses[0].size)
    access = m.in_cluster(Access(waves, np.zeros_like(waves), addresses.reshape(-1)), CHUNK)
    data = m.shared.read(access, CHUNK)
    m.products.add(access, data)
    values = _numbers(data.reshape(*addresses.shape[:2], -1), kind)
    return values.transpose(0, 2, 1) if is_transposed else values


def _multiply_async(s: Statement) -> Instruction:
    total, left, right = [modifier for modifier in s.modifiers if modifier != "satfinite"][-3:]
    columns = next(int(shape[1]) for each in s.modifiers if (shape := re.fullmatch(r"m64n(\d+)k\d+", each)))
    target, a, b, *rest = s.operands
    metadata, (adds, *rest) = (rest[:2], rest[2:]) if s.has("sp") else (None, rest)
    signs = rest[:2]
    transposed = [flag == "1" for flag in ["0", "0", *rest[2:]]]
    a_is_transposed = a[0] != "{" and transposed[-2]

    def execute(m: PtxMachine) -> None:
        if a[0] == "{":
            lefts = _rows(m.vector(a, U32), left, 2)
        else:
            own_rows = 16 * (m.selected[:, None] % m.block_waves % 4) + np.arange(16)
            lefts = _from_descriptor(m, a, own_rows, 32, left, a_is_transposed)
        if metadata:
            lefts = _expanded(lefts, left, m.whole(metadata[0], U32), int(metadata[1], 0), True)
        rights = _from_descriptor(m, b, np.arange(columns)[None], 64 if metadata else 32, right, transposed[-1])
        sums = np.stack([m.raw(name, U32) for name in parts(target)], -1) * m.whole(adds, TYPES["pred"])[..., None]
        product = lefts @ rights.transpose(0, 2, 1) * (-1) ** signs.count("-1")
        m.set_vector(target, _added(product, sums, total, s.has("satfinite")))
        for name in parts(target):
            m.product_of.setdefault(name, np.full(m.waves, -1))[m.rows] = m.products.closed[m.rows]

    return s.together(execute)


def _warpgroup(s: Statement) -> Instruction:
    def commit(m: PtxMachine) -> None:
        m.products.closed[m.selected] += 1

    if s.has("mma_async"):
        return _multiply_async(s)
    actions = {
        "fence": lambda m: None,
        "commit_group": commit,
        "wait_group": lambda m: m.products.wait(m.selected, int(s.operands[0])),
    }
    return s.together(actions[s.modifiers[0]])


def _move_matrices(s: Statement) -> Instruction:
    """Lanes 8i to 8i + 7 address the rows of matrix i, which is register i of all lanes."""
    is_load = s.name == "ldmatrix"
    is_transposed = s.has("trans")
    registers, address = s.operands if is_load else s.operands[::-1]
    count = len(parts(registers))

    def execute(m: PtxMachine) -> None:
        waves = len(m.selected)
        access = shared_access(m, address, CHUNK, is_load, np.tile(np.arange(m.width) < 8 * count, (waves, 1)))
        if is_load:
            matrices: Array = m.shared.read(access, CHUNK).view(np.uint16).reshape(waves, count, 8, 8)
            matrices = matrices.swapaxes(2, 3) if is_transposed else matrices
            m.set_vector(registers, np.ascontiguousarray(matrices).view(U32).reshape(waves, count, 32).swapaxes(1, 2))
        else:
            matrices = np.ascontiguousarray(m.vector(registers, U32).swapaxes(1, 2)).view(np.uint16).reshape(-1, 8, 8)
            matrices = matrices.swapaxes(1, 2) if is_transposed else matrices
            m.shared.write(access, np.ascontiguousarray(matrices).view(np.uint8).reshape(-1, CHUNK))

    return s.together(execute)


DECODERS: dict[str, Decoder] = {
    "mma": _multiply,
    "wgmma": _warpgroup,
    "ldmatrix": _move_matrices,
    "stmatrix": _move_matrices,
}
