"""AMD's matrix instructions, MFMA and WMMA. All lanes take part, whatever the mask says."""

import numpy as np

from tilecast.emulator.amd.state import TYPES, U32, AmdMachine, Decoders, Statement, operand
from tilecast.emulator.machine import Instruction
from tilecast.emulator.memory import Array
from tilecast.emulator.numbers import flushed


def _flushes(m: AmdMachine, kind: str) -> bool:
    """Whether subnormal operands and results become zero. See MIOpen's "MI200 MFMA behavior specifics"."""
    return m.kernel.chip == "gfx90a" and kind in ("f16", "bf16")


def _lines(m: AmdMachine, text: str, kind: str, side: int, is_replicated: bool) -> Array:
    """The rows of A or the columns of B. Lane l holds part of number l % side, and the lanes after it go on with k."""
    values = m.words(text).view(TYPES[kind])
    values = flushed(values) if _flushes(m, kind) else values
    values = values.astype(np.float64).reshape(len(m.selected), m.width // side, side, -1)
    return values[:, 0] if is_replicated else values.transpose(0, 2, 1, 3).reshape(len(values), side, -1)


def _multiply(s: Statement, family: str, total: str, side_text: str, kind: str) -> Instruction:
    s.allow(*(["neg_lo"] if kind == "iu8" else []))
    target, a, b, c = s.operands
    side = int(side_text)
    kinds = [("u8", "i8")[is_signed] for is_signed in s.flags("neg_lo")[:2]] if kind == "iu8" else [kind] * 2

    def execute(m: AmdMachine) -> None:
        is_replicated = m.generation == 11
        left, right = (_lines(m, text, each, side, is_replicated) for text, each in zip((a, b), kinds, strict=True))
        lane = np.arange(m.width)[:, None]
        register = np.arange(len(operand(target).registers))
        if family == "mfma":
            row = 8 * (register // 4) + 4 * (lane // side) + register % 4
        else:
            row = 2 * register + lane // side if is_replicated else 8 * (lane // side) + register
        sums = m.words(c).view(TYPES[total]) if operand(c).registers else m.get(c, TYPES[total])
        sums = flushed(sums) if _flushes(m, kind) else sums
        result = (left @ right.transpose(0, 2, 1))[:, row, lane % side] + sums
        result = result.astype(np.int64) if total == "i32" else result
        result = result.astype(TYPES[total])
        m.set_words(target, (flushed(result) if _flushes(m, kind) else result).view(U32), in_all_lanes=True)

    return s.does(execute)


DECODERS: Decoders = ((r"v_(mfma|wmma)_([fi]32)_(16|32)x\d+x\d+_?(bf16|f16|f32|i8|iu8)(?:_1k)?", _multiply),)
