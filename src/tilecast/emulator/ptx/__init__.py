"""PTX, as the manual "Parallel Thread Execution ISA" defines it."""

import re

from tilecast.emulator.machine import Instruction, Kernel, undecodable
from tilecast.emulator.ptx import arithmetic, control, matrices, mbarriers, transfers
from tilecast.emulator.ptx.state import PtxMachine, Statement
from tilecast.errors import InputError

_DECODERS = arithmetic.DECODERS | control.DECODERS | transfers.DECODERS | mbarriers.DECODERS | matrices.DECODERS
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s]+")


def read_ptx(text: str, name: str) -> Kernel:
    text = re.sub(r"//.*", "", text)
    entry = re.search(rf"\.entry\s+{re.escape(name)}\s*\(([^)]*)\)([^{{]*)\{{(.*?)^\}}", text, re.S | re.M)
    target = re.search(r"\.target\s+(\w+)", text)
    if entry is None or target is None:
        raise InputError(f"the PTX has no kernel called {name}")
    kernel = Kernel(name, target[1], PtxMachine, 32)
    kernel.facts = {"parameters": re.findall(r"([\w$]+)(?:\[\d+\])?\s*(?:,|$)", entry[1].strip()), "widths": {}}
    if cluster := re.search(r"\.reqnctapercluster\s+(\d+)", entry[2]):
        kernel.cluster = int(cluster[1])
    if re.search(r"st\.shared\.[bu](8|16)", entry[3]):
        kernel.shared_word = 1
    for source in entry[3].split(";"):
        source = " ".join(source.split()).lstrip("{} ")
        while label := re.match(r"([\w$]+):(?!:)[{} ]*", source):
            kernel.labels[label[1]] = len(kernel.instructions)
            source = source[label.end() :]
        if declaration := re.match(r"\.reg \.([a-z]+)(\d*) (.*)", source):
            for register in re.findall(r"[%\w]+(?=<|,|$)", declaration[3]):
                kernel.facts["widths"][register] = int(declaration[2] or 0) // 8
        elif source and not source.startswith("."):
            kernel.instructions.append(_decoded(source))
    return kernel


def _decoded(source: str) -> Instruction:
    guard, opcode, operands = re.fullmatch(r"(?:@(\S+) )?(\S+) ?(.*)", source).groups()  # type: ignore[union-attr]
    name, *modifiers = opcode.split(".")
    try:
        instruction = _DECODERS[name](Statement(source, name, modifiers, _OPERAND.findall(operands)))
    except (KeyError, StopIteration):
        return Instruction(source, undecodable("the opcode is unknown"))
    if guard:
        unguarded = instruction.execute
        instruction.execute = lambda machine: machine.guarded(guard, unguarded)
    return instruction
