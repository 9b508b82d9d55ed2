"""Single instructions that LLVM picks only now and then, with values worked out from AMD's manuals."""

import numpy as np
import pytest

from tilecast import emulator
from tilecast.emulator.memory import GlobalMemory

KERNEL = """.amdgcn_target "amdgcn-amd-amdhsa--gfx1201"
kernel:
s_load_b64 s[2:3], s[0:1], 0
s_wait_kmcnt 0
v_mov_b32 v1, 0xaaaa0000
{}
global_store_b32 v0, v1, s[2:3]
s_endpgm
.section
.amdhsa_kernel kernel
.amdhsa_group_segment_fixed_size 0
.amdhsa_user_sgpr_kernarg_segment_ptr 1
.end_amdhsa_kernel
"""
# Each leaves its result in v1 or s4.
CASES = {
    "s_absdiff_i32 s4, -3, 4": 7,
    "s_bcnt0_i32_b32 s4, 0x70": 29,
    "s_bcnt1_i32_b64 s4, -2": 63,
    "s_ctz_i32_b32 s4, 0": 2**32 - 1,
    "s_ff1_i32_b64 s4, 40": 3,
    "s_clz_i32_u64 s4, 5": 61,
    "s_flbit_i32_i64 s4, -5": 61,
    "s_mov_b64 s[4:5], 0; s_bitset1_b64 s[4:5], 33; s_mov_b32 s4, s5": 2,
    "s_mov_b32 s5, 0x3c000000; s_cvt_hi_f32_f16 s4, s5": 0x3F800000,
    "v_bcnt_u32_b32 v1, 7, 10": 13,
    "v_ffbl_b32 v1, 48": 4,
    "v_sad_u32 v1, 3, 10, 1": 8,
    "v_ashr_pk_i8_i32 v1, -12, 4000, 2": 0xAAAA7FFD,
    "v_ashr_pk_u8_i32 v1, -12, 4000, 2": 0xAAAAFF00,
    "v_sat_pk_u8_i16 v1.l, 0x0100fffe": 0xAAAAFF00,
    "v_cvt_pk_i16_i32 v1, -40000, 5": 0x00058000,
    "v_cvt_pk_u16_u32 v1, 5, 70000": 0xFFFF0005,
    "v_minimummaximum_f32 v1, 4.0, 1.0, 2.0": 0x40000000,
    "v_maximumminimum_f32 v1, 0x7fc00000, 1.0, 2.0": 0x7FC00000,
    "v_swap_b16 v1.l, v1.h": 0x0000AAAA,
    "v_dot4_i32_iu8 v1, 0x02ff, 0x03ff, 1000 neg_lo:[1,0,0]": 1000 - 255 + 6,
    "v_dot8_u32_u4 v1, 0xf2, 0xf3, 1": 225 + 6 + 1,
}


@pytest.mark.parametrize("source", CASES)
def test_instruction(source):
    lines = source.split("; ")
    if source.startswith("s_"):
        lines.append("v_mov_b32 v1, s4")
    memory = GlobalMemory()
    result = memory.allocate(4)
    kernel = emulator.read_kernel(KERNEL.format("\n".join(lines)), "kernel")
    emulator.run(kernel, emulator.Grid((1, 1, 1), (1, 1, 1)), [result], memory)
    assert memory.view(result, 4).view(np.uint32)[0] == CASES[source]
