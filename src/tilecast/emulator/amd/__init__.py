"""The assembly of AMD's CDNA and RDNA chips, as their instruction set manuals define it."""

import re
from collections.abc import Iterator

from tilecast.emulator.amd import lanes, matrices, scalar, transfers, vector
from tilecast.emulator.amd.state import AmdMachine, Statement
from tilecast.emulator.machine import Instruction, Kernel, undecodable
from tilecast.errors import InputError

_DECODERS = (*transfers.DECODERS, *matrices.DECODERS, *lanes.DECODERS, *scalar.DECODERS, *vector.DECODERS)
_TOKEN = re.compile(r"(?:[^\s,(\[]|\([^)]*\)|\[[^\]]*\])+")
_FLAGS = {"offen", "idxen", "lds", "glc", "slc", "dlc", "sc0", "sc1", "nt", "clamp", "row_mirror", "row_half_mirror"}
# RDNA's names for what CDNA has too.
_SPELLINGS = {
    r"_(e32|e64|sdwa|dpp|e64_dpp)$|_nc(?=_)|_num(?=_)|(?<=v)_dual": "",
    r"^(v_add)_co_ci": r"\1c_co",
    r"^(v_sub)(rev)?_co_ci": r"\1b\2_co",
    r"^s_add_co_ci": "s_addc",
    r"^s_sub_co_ci": "s_subb",
    r"^(s_add|s_sub|s_addk|v_mad)_co": r"\1",
    r"_(and|or)_not1": r"_\1n2",
    r"_(cls_i32|flbit_i32)_i64": "_ffbh_i64",
    r"_cls_i32": "_ffbh_i32",
    r"_(clz_i32_u|flbit_i32_b)": "_ffbh_u",
    r"_(ctz|ff1)_i32": "_ffbl",
    r"(_bcnt[01]?)_[iu]32": r"\1",
    r"_flbit_i32$": "_ffbh_i32",
}


def read_amd(text: str, name: str) -> Kernel:
    body = re.search(rf"^{re.escape(name)}:(.*?)^\s*\.section", text, re.S | re.M)
    descriptor = re.search(rf"\.amdhsa_kernel {re.escape(name)}\n(.*?)\.end_amdhsa_kernel", text, re.S)
    target = re.search(r'\.amdgcn_target "[\w.-]*?(gfx\w+)', text)
    if body is None or descriptor is None or target is None:
        raise InputError(f"the assembly has no kernel called {name}")
    facts = {key: int(value) for key, value in re.findall(r"\.amdhsa_(\w+) (\d+)$", descriptor[1], re.M)}
    facts["generation"] = int(target[1][3:-2])
    kernel = Kernel(name, target[1], AmdMachine, 32 if facts.get("wavefront_size32") else 64, facts=facts)
    kernel.shared_bytes = facts["group_segment_fixed_size"]
    if re.search(r"ds_(write|store)_b(8|16)", body[1]):
        kernel.shared_word = 1
    for line in _lines(body[1], skips_prologue=facts.get("user_sgpr_kernarg_preload_length", 0) > 0):
        if line.endswith(":"):
            kernel.labels[line[:-1]] = len(kernel.instructions)
        else:
            kernel.instructions.append(_decoded(line))
    return kernel


def _lines(body: str, skips_prologue: bool) -> Iterator[str]:
    """Hardware that preloads arguments starts 256 bytes in, past code that would load them."""
    for source in (body.partition(".p2align\t8")[2] if skips_prologue else body).splitlines():
        line = source.partition(";")[0].strip()
        if line and (line.endswith(":") or not line.startswith(".")):
            yield line


def _decoded(line: str) -> Instruction:
    if "::" in line:
        first, second = (_decoded(part.strip()).execute for part in line.split("::"))
        return Instruction(line, lambda machine: machine.at_once(first, second))
    opcode, *tokens = _TOKEN.findall(line)
    for pattern, replacement in _SPELLINGS.items():
        opcode = re.sub(pattern, replacement, opcode)
    modifiers = [token for token in tokens if token in _FLAGS or re.match(r"[a-z_]{2,}\w*:", token)]
    options = {key: value for key, _, value in (modifier.partition(":") for modifier in modifiers)}
    statement = Statement(line, opcode, [token for token in tokens if token not in modifiers], options)
    for pattern, decode in _DECODERS:
        if match := re.fullmatch(pattern, opcode):
            try:
                return decode(statement, *match.groups())
            except KeyError:
                break
    return Instruction(line, undecodable("the opcode, or a modifier of it, is unknown"))
