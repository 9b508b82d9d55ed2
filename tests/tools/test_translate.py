"""`nvvm.mma.sp.sync`, from MLIR text to LLVM IR and PTX."""

import csv
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.gpu import assemble
from support.paths import TESTS

import tilecast
from tilecast.targets.sparse_mma import VARIANTS
from tilecast.tools.nvvm import translate

with (TESTS / "data" / "mma_sp_variants.csv").open() as file:
    ROWS = list(csv.DictReader(file))
MLIR_TYPES = {"<2 x half>": "vector<2xf16>", "float": "f32", "i32": "i32"}
S8 = next(row for row in ROWS if row["ptx_opcode"] == "mma.sp.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32")
HALF = next(row for row in ROWS if row["ptx_opcode"] == "mma.sp.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32")


def function(row, form="new", name="f"):
    """`form` is the older spelling, the newer one, or the generic form."""
    operand, total = (MLIR_TYPES[row[key]] for key in ("ab_llvm_type", "cd_llvm_type"))
    counts = [int(row[key]) for key in ("a_regs", "b_regs", "cd_regs")]
    a, b, c = (", ".join([f"%{letter}"] * count) for letter, count in zip("abc", counts, strict=True))
    result = f"!llvm.struct<({', '.join([total] * counts[2])})>"
    shape = "<m = {}, n = {}, k = {}>".format(*re.findall(r"\d+", row["shape"]))
    overflow = ("satfinite" if row["satfinite"] == "1" else "wrapped") if row["cd_type"] == "s32" else ""
    settings = [
        ("int_overflow", "intOverflowBehavior", "mma_int_overflow", overflow),
        ("multiplicand_a_ptx_type", "multiplicandAPtxType", "mma_type", row["a_type"]),
        ("multiplicand_b_ptx_type", "multiplicandBPtxType", "mma_type", row["b_type"]),
        ("kind", "kind", "mma_kind", row["kind"]),
    ]
    is_ordered = row["ordered_metadata"] == "1"
    new = [
        f"shape = {shape}",
        *(f"{key} = {value}" for key, _, _, value in settings if value),
        *["ordered_metadata"] * is_ordered,
    ]
    old = [
        f"shape = #nvvm.shape{shape}",
        *(f"{key} = #nvvm.{kind}<{value}>" for _, key, kind, value in settings if value),
    ]
    old += ["orderedMetadata"] * is_ordered
    if form == "generic":
        types = ", ".join([operand] * (counts[0] + counts[1]) + [total] * counts[2] + ["i32"] * 2)
        old.append(f"operandSegmentSizes = array<i32: {', '.join(map(str, counts))}, 1, 1>")
        operation = f'"nvvm.mma.sp.sync"({a}, {b}, {c}, %e, %s) <{{{", ".join(old)}}}> : ({types})'
    else:
        attributes = ", ".join(new) if form == "new" else f"{{{', '.join(old)}}}"
        operation = f"nvvm.mma.sp.sync A[{a}] B[{b}] C[{c}] sparseMetadata[%e] selector[%s] {attributes}"
        operation += f" : ({operand}, {operand}, {total})"
    return f"""llvm.func @{name}(%a: {operand}, %b: {operand}, %c: {total}, %e: i32) -> {total} {{
  %s = llvm.mlir.constant({row["selectors"][-1]} : i32) : i32
  %d = {operation} -> {result}
  %first = llvm.extractvalue %d[0] : {result}
  llvm.return %first : {total}
}}
"""


def functions(rows, form="new"):
    return "".join(function(row, form, f"variant_{n}") for n, row in enumerate(rows))


@pytest.fixture
def translated(tmp_path):
    def run(text, target="sm_120a", as_ptx=False):
        (tmp_path / "in.mlir").write_bytes(text.encode())
        return translate(tmp_path / "in.mlir", target, as_ptx)

    return run


def test_the_rules_give_exactly_the_variants_of_the_table():
    def described(v):
        sizes = v.operand_registers, v.operand_registers, v.total_registers
        flags = f"m16n8k{v.k}", v.a, v.b, v.total, int(v.saturates), int(v.is_ordered), v.kind
        types = v.operand_type, v.total_type, " ".join(map(str, v.selectors))
        return tuple(map(str, (*flags, *sizes, *types, v.least_chip, v.least_ptx, v.intrinsic, v.opcode)))

    assert len(VARIANTS) == 138
    assert sorted(map(described, VARIANTS)) == sorted(tuple(row.values())[:17] for row in ROWS)


def test_all_three_forms_give_each_variants_intrinsic(translated):
    old, new, generic = (translated(functions(ROWS, form)) for form in ("old", "new", "generic"))
    assert old == new == generic
    assert re.findall(r"@(llvm\.[\w.]+)", new) == [row["llvm_intrinsic"] for row in ROWS]


@pytest.mark.parametrize("printing", [[], ["--mlir-print-op-generic", "--mlir-print-debuginfo"]])
def test_what_mlir_itself_prints_is_read(printing, translated):
    command = [Path(sys.executable).with_name("iree-opt"), *printing]
    printed = subprocess.run(
        command, input=functions(ROWS, "generic"), text=True, capture_output=True, check=True
    ).stdout
    assert translated(printed) == translated(functions(ROWS))


@pytest.mark.parametrize(("chip", "count"), [("sm_120a", 138), ("sm_90a", 88), ("sm_89", 88), ("sm_80", 80)])
def test_the_variants_of_each_chip_assemble_and_the_others_are_refused(chip, count, translated):
    rows = [row for row in ROWS if chip in row["llvmlite_to_ptxas_ok"].split()]
    ptx = translated(functions(rows), chip, as_ptx=True)
    assert len(rows) == count
    assert re.findall(r"mma\.sp\S+", ptx) == [row["ptx_opcode"] for row in rows]
    assemble(ptx, chip)
    for row in (row for row in ROWS if row not in rows):
        with pytest.raises(tilecast.InputError, match=f"needs {row['min_sm']}, but the target is {chip}"):
            translated(function(row), chip)


@pytest.mark.parametrize(
    ("row", "old", "new", "cause"),
    [
        (S8, "k = 32", "k = 16", "the shape is m16n8k16, but for .* it must be m16n8k32 or m16n8k64"),
        (S8, "m = 16", "m = 8", "the shape is m8n8k32"),
        (S8, "A[%a, %a]", "A[%a]", r"A must be 2 of i32 for mma\.sp.*, but is \(i32\)"),
        (S8, "C[%c, %c, %c, %c]", "C[%c, %c]", "C must be 4 of i32"),
        (S8, "b_ptx_type = s8", "b_ptx_type = s4", "B's type is s4, but for .* it must be s8 or u8"),
        (S8, "int_overflow = wrapped, ", "", "the overflow behaviour is not given"),
        (S8, "multiplicand_a_ptx_type = s8, ", "", "A's type is not given"),
        (S8, "(1 : i32)", "(2 : i32)", "the selector is 2, but must be 0 or 1"),
        (S8, "selector[%s]", "selector[%e]", "the selector must be a constant"),
        (S8, "-> !llvm.struct<(i32, i32, i32, i32)>", "-> !llvm.struct<(i32, i32, i32, i32)>, ", "expected a name"),
        (S8, ": (i32, i32, i32)", ": (f32, i32, i32)", r"the operands are \(i32, i32\), but they are said to be"),
        (
            S8,
            "_type = s8",
            "_type = e2m1",
            "the shape is m16n8k32, but for mma.sp, A's type e2m1.* it must be m16n8k64",
        ),
        (HALF, "shape =", "kind = f8f6f4, shape =", "the kind is f8f6f4, but for .* it must be absent"),
        (HALF, "shape =", "int_overflow = satfinite, shape =", "the overflow behaviour is satfinite"),
        (HALF, "(f32, f32, f32, f32)", "(f32, f32)", r"the result must be !llvm.struct<\(f32, f32, f32, f32\)>"),
        (HALF, "sparseMetadata[%e]", "sparseMetadata[%c]", "sparseMetadata must be 1 of i32"),
        (HALF, "B[%b, %b]", "B[%b, %q]", "%q is not defined"),
        (ROWS[-1], ", ordered_metadata", "", "the metadata is unordered"),
        (ROWS[-1], ", kind = f8f6f4", "", "the kind is not given, but .* it must be f8f6f4"),
    ],
)
def test_a_wrong_operation_is_refused_with_its_place_and_cause(row, old, new, cause, translated):
    assert old in function(row)
    with pytest.raises(tilecast.InputError, match=rf"in\.mlir:3:\d+: {cause}.*\n.*\n +\^"):
        translated(function(row).replace(old, new))


def test_files_as_users_save_them(translated):
    text = '\ufeff// A comment.\nmodule attributes {note = [1, "}"]} {\n' + function(HALF, "old") + "}\n"
    bare = re.sub(r", multiplicand\w+ = #nvvm.mma_type<f16>", "", text)
    assert translated(bare.replace("\n", "\r\n")) == translated(function(HALF))


def test_constants_and_names(translated):
    text = """llvm.func @"a b\\22"() -> vector<2xf16> {
      %0 = llvm.mlir.constant(dense<[1.0, -2.5]> : vector<2xf16>) : vector<2xf16>
      llvm.return %0 : vector<2xf16>
    }"""
    assert '@"a\\20b\\22"' in translated(text)
    with pytest.raises(tilecast.InputError, match="PTX does not allow the name"):
        translated(text, as_ptx=True)
    assert str(0xC100_3C00 - 2**32) in translated(text.replace('"a b\\22"', "pair"), as_ptx=True)


def test_damaged_text_gives_only_located_errors(translated):
    rng = random.Random(0)
    pieces = [*'{}()<>[]%"^#!:,=x-\n', "9" * 30, "i32", "llvm.return", "(" * 500, "é", "\0"]
    for _ in range(1500):
        text = function(rng.choice(ROWS), rng.choice(["old", "new", "generic"]))
        start = rng.randrange(len(text))
        try:
            translated(text[:start] + rng.choice(["", *pieces]) + text[start + rng.choice([0, 1, 1, 9, 999]) :])
        except tilecast.TilecastError as error:
            assert re.search(r"in\.mlir:\d+:\d+: ", str(error))


def test_the_command(tmp_path):
    (tmp_path / "in.mlir").write_text(function(S8))
    command = [sys.executable, "-m", "tilecast", "translate", tmp_path / "in.mlir", "--emit", "ptx", "--target"]
    assert S8["ptx_opcode"] in subprocess.run([*command, "sm_80"], capture_output=True, text=True, check=True).stdout
    refused = subprocess.run([*command, "gfx950"], capture_output=True, text=True)
    assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
