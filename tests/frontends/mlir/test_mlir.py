"""MLIR text: linalg and TOSA beside PyTorch, control flow, self-checking files, and errors."""

import random
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import SEEDS, assert_same, categories, randint, randn

import tilecast
from tilecast.frontends.dimensions import Dimensions
from tilecast.frontends.mlir.importer import import_text

A = randn(6, 20)
B = randn(20, 9)
IMAGE = randn(2, 7, 8, 4)
SPELLINGS = {torch.float32: "f32", torch.float16: "f16", torch.int32: "i32", torch.int8: "i8", torch.int64: "i64"}


def type_of(x):
    return f"tensor<{'x'.join([*map(str, x.shape), SPELLINGS[x.dtype]])}>"


def function(body, args, result):
    """Arguments are %a, %b and %c, of the types A, B and C. The result is %y, of the type Y."""
    types = dict(zip("ABC", map(type_of, args), strict=False)) | {"Y": type_of(result)}
    head = ", ".join(f"%{name.lower()}: {name}" for name in "ABC"[: len(args)])
    text = f"func.func @main({head}) -> Y {{\n{body}\nreturn %y : Y\n}}"
    return re.sub(r"\b[ABCY]\b", lambda name: types[name[0]], text)


def nchw(x):
    return x.permute(0, 3, 1, 2)


def nhwc(x):
    return x.permute(0, 2, 3, 1)


def filled(value="0.0", dtype="f32"):
    return f"""%v = arith.constant {value} : {dtype}  %e = tensor.empty() : Y
    %z = linalg.fill ins(%v : {dtype}) outs(%e : Y) -> Y\n"""


def tosa_constant(name, value, declared):
    return f'%{name} = "tosa.const"() <{{values = dense<{value}> : {declared}}}> : () -> {declared}\n'


def tosa_shape(name, values):
    n = len(values)
    return f"%{name} = tosa.const_shape {{values = dense<{values}> : tensor<{n}xindex>}} : () -> !tosa.shape<{n}>\n"


ZERO_POINT = tosa_constant("p", 0.0, "tensor<1xf32>")
STRIDES = "{strides = dense<[2, 1]> : tensor<2xi64>, dilations = dense<[1, 2]> : tensor<2xi64>}"
CASES = {
    "generic product": (
        filled()
        + """%y = linalg.generic {
            indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (k, n)>,
                affine_map<(m, n, k) -> (m, n)>],
            iterator_types = ["parallel", "parallel", "reduction"]} ins(%a, %b : A, B) outs(%z : Y) {
        ^bb0(%l: f32, %r: f32, %sum: f32):
            %0 = arith.mulf %l, %r fastmath<fast> : f32
            %1 = arith.addf %sum, %0 : f32
            linalg.yield %1 : f32
        } -> Y""",
        torch.mm,
        A,
        B,
    ),
    "a recurrence is not reordered": (
        filled("1.0")
        + """%y = linalg.reduce ins(%a : A) outs(%z : Y) dimensions = [1] (%x: f32, %sum: f32) {
            %0 = math.tanh %sum : f32
            %1 = arith.subf %x, %0 : f32
            linalg.yield %1 : f32
        }""",
        lambda a: torch.stack([y := torch.ones(6), *(y := x - y.tanh() for x in a.T)])[-1],
        A,
    ),
    "named payloads": (
        filled("0xFF800000")
        + """%m = linalg.map { math.absf } ins(%a : A) outs(%a : A)
        %y = linalg.reduce { arith.maxnumf } ins(%m : A) outs(%z : Y) dimensions = [0]""",
        lambda a: a.abs().amax(0),
        A,
    ),
    "depthwise": (
        filled() + f"%y = linalg.depthwise_conv_2d_nhwc_hwc {STRIDES} ins(%a, %b : A, B) outs(%z : Y) -> Y",
        lambda a, b: nhwc(F.conv2d(nchw(a), b.permute(2, 0, 1)[:, None], None, (2, 1), 0, (1, 2), 4)),
        IMAGE,
        randn(3, 2, 4),
    ),
    "pooling": (
        filled("0xFF800000") + f"%y = linalg.pooling_nchw_max {STRIDES} ins(%a, %b : A, B) outs(%z : Y) -> Y",
        lambda a, b: F.max_pool2d(a, (3, 2), (2, 1), 0, (1, 2)),
        IMAGE,
        randn(3, 2),
    ),
    "a loop over rows": (
        filled()
        + """%0 = arith.constant 0 : index  %1 = arith.constant 1 : index
        %n = tensor.dim %a, %0 : A
        %y = scf.for %i = %1 to %n step %1 iter_args(%so_far = %z) -> (Y) {
            %before = affine.apply affine_map<(d0) -> (d0 - 1)>(%i)
            %x = tensor.extract %a[%i, %0] : A
            %is_negative = arith.cmpf olt, %x, %v : f32
            %row = scf.if %is_negative -> (tensor<20xf32>) {
                %r = tensor.extract_slice %so_far[%before, 0] [1, 20] [1, 1] : Y to tensor<20xf32>
                scf.yield %r : tensor<20xf32>
            } else {
                %r = tensor.extract_slice %a[%i, 0] [1, 20] [1, 1] : A to tensor<20xf32>
                scf.yield %r : tensor<20xf32>
            }
            %next = tensor.insert_slice %row into %so_far[%i, 0] [1, 20] [1, 1] : tensor<20xf32> into Y
            scf.yield %next : Y
        }""",
        lambda a: torch.stack([y := torch.zeros(20), *(y := y if x[0] < 0 else x for x in a[1:])]),
        A,
    ),
    "tosa convolution": (
        ZERO_POINT
        + """%y = tosa.conv2d %a, %b, %c, %p, %p {acc_type = f32, pad = array<i64: 1, 1, 0, 2>,
        stride = array<i64: 2, 1>, dilation = array<i64: 1, 2>} : (A, B, C, tensor<1xf32>, tensor<1xf32>) -> Y""",
        lambda a, b, c: nhwc(F.conv2d(F.pad(nchw(a), (0, 2, 1, 1)), nchw(b), c, (2, 1), 0, (1, 2))),
        IMAGE,
        randn(5, 3, 2, 4),
        randn(5),
    ),
    "tosa with keywords": (
        ZERO_POINT
        + """%y = tosa.transpose_conv2d %a, %b, %c, %p, %p out_pad([0, 0, -1, -1]) stride([2, 3]) acc_type(f32)
        : (A, B, C, tensor<1xf32>, tensor<1xf32>) -> Y""",
        lambda a, b, c: nhwc(F.conv_transpose2d(nchw(a), b.permute(3, 0, 1, 2), c, (2, 3), (0, 1))),
        IMAGE,
        randn(5, 3, 4, 4),
        randn(5),
    ),
    "tosa before 1.0": (
        """%0 = "tosa.depthwise_conv2d"(%a, %b, %c) {pad = [0, 0, 0, 0], stride = [1, 1], dilation = [1, 1],
            quantization_info = #tosa.conv_quant<input_zp = -3, weight_zp = 2>} : (A, B, C) -> tensor<1x3x3x6xi32>
        %1 = "tosa.rescale"(%0) {input_zp = 0 : i32, output_zp = 5 : i32, multiplier = [1073741824 : i32],
            shift = [38 : i32], scale32 = true, double_round = false, per_channel = false}
            : (tensor<1x3x3x6xi32>) -> tensor<1x3x3x6xi8>
        %y = "tosa.reshape"(%1) {new_shape = [9, -1]} : (tensor<1x3x3x6xi8>) -> Y""",
        lambda a, b, c: (
            (
                nhwc(F.conv2d(nchw(a) + 3.0, b.flatten(2).permute(2, 0, 1)[:, None] - 2.0, c.float(), groups=3)) / 256
                + 5.5
            )
            .floor()
            .clamp(-128, 127)
            .char()
            .reshape(9, 6)
        ),
        randint(-128, 128, 1, 4, 4, 3, dtype=torch.int8),
        randint(-128, 128, 2, 2, 3, 2, dtype=torch.int8),
        randint(-999, 999, 6, dtype=torch.int32),
    ),
    "tosa resizing": (
        tosa_shape("s", [4, 2, 4, 2])
        + tosa_shape("o", [-1, -1])
        + tosa_shape("d", [1, 1])
        + '%y = tosa.resize %a, %s, %o, %d {mode = "BILINEAR"}'
        + ": (A, !tosa.shape<4>, !tosa.shape<2>, !tosa.shape<2>) -> Y",
        lambda a: nhwc(F.interpolate(nchw(a), None, 2, "bilinear")),
        IMAGE,
    ),
    "tosa pooling": (
        """%y = tosa.avg_pool2d %a {kernel = array<i64: 3, 3>, stride = array<i64: 1, 1>,
        pad = array<i64: 1, 1, 1, 1>} : (A) -> Y""",
        lambda a: nhwc(F.avg_pool2d(nchw(a).double(), 3, 1, 1, False, False)).mul(1 + 1e-9).round().char(),
        randint(-128, 128, 1, 5, 5, 3, dtype=torch.int8),
    ),
    "quantised types": (
        """%q = stablehlo.uniform_quantize %a : (A) -> tensor<6x20x!quant.uniform<i8:f32, 0.25:3>>
        %s = stablehlo.add %q, %q
            : (tensor<6x20x!quant.uniform<i8:f32, 0.25:3>>, tensor<6x20x!quant.uniform<i8:f32, 0.25:3>>)
            -> tensor<6x20x!quant.uniform<i8<-4:4>:f32, 0.5>>
        %y = stablehlo.uniform_dequantize %s : (tensor<6x20x!quant.uniform<i8<-4:4>:f32, 0.5>>) -> Y""",
        lambda a: ((a * 4).round() / 2).clamp(-2, 2),
        A,
    ),
}

COLLATZ = """
util.global private mutable @longest = 3 : i32
func.func @main(%start: i32) -> (i32, i32) {
  %0 = arith.constant 0 : i32  %1 = arith.constant 1 : i32  %3 = arith.constant 3 : i32
  cf.br ^test(%start, %0 : i32, i32)
^test(%n: i32, %steps: i32):
  %count = arith.addi %steps, %1 : i32
  %is_one = arith.cmpi eq, %n, %1 : i32
  cf.cond_br %is_one, ^done, ^step
^step:
  %is_odd = arith.trunci %n : i32 to i1
  cf.cond_br %is_odd, ^odd, ^even
^odd:
  %tripled = arith.muli %n, %3 : i32
  %up = arith.addi %tripled, %1 : i32
  cf.br ^next(%up : i32)
^even:
  %down = arith.shrui %n, %1 : i32
  cf.br ^next(%down : i32)
^next(%m: i32):
  %before = util.global.load @longest : i32
  %most = arith.maxsi %before, %m : i32
  util.global.store %most, @longest : i32
  cf.br ^test(%m, %count : i32, i32)
^done:
  %peak = util.global.load @longest : i32
  return %count, %peak : i32, i32
}
func.func @doubled_past(%x: f32, %limit: f32) -> f32 {
  %y = scf.while (%v = %x) : (f32) -> f32 {
    %twice = arith.addf %v, %v : f32
    %goes_on = arith.cmpf ole, %twice, %limit : f32
    scf.condition(%goes_on) %twice : f32
  } do {
  ^bb0(%v: f32):
    scf.yield %v : f32
  }
  %w = arith.constant dense_resource<weights> : tensor<2xf32>
  %1 = arith.constant 1 : index
  %scale = tensor.extract %w[%1] : tensor<2xf32>
  %z = arith.mulf %y, %scale : f32
  return %z : f32
}
{-# dialect_resources: { builtin: { weights: "0x040000000000803F000040C0" } } #-}
"""
CHECKED = """
func.func @sum() {
  %x = util.unfoldable_constant dense<[1.0, 2.5]> : tensor<2xf32>
  %y = stablehlo.add %x, %x : tensor<2xf32>
  check.expect_almost_eq_const(%y, dense<[2.0, 5.00001]> : tensor<2xf32>) : tensor<2xf32>
  return
}
"""


def compiled(text, folder, **options):
    (folder / "model.mlir").write_text(text, newline="")
    return tilecast.compile(folder / "model.mlir", **options)


def text_of(name):
    body, reference, *args = CASES[name]
    return function(body, args, reference(*args))


@pytest.mark.sampled
@pytest.mark.parametrize("name", CASES)
def test_operation(name, tmp_path):
    _, reference, *args = CASES[name]
    module = compiled(text_of(name), tmp_path)
    assert_same(module(*args), reference(*args))
    assert name != "generic product" or categories(module) == ["matmul"]


def in_generic_form(text):
    tool = Path(sys.executable).with_name("iree-opt")
    return subprocess.run(
        [tool, "--mlir-print-op-generic"], input=text, text=True, capture_output=True, check=True
    ).stdout


@pytest.mark.parametrize("spelling", [str, in_generic_form, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_blocks_globals_and_resources(spelling, tmp_path):
    module = compiled(spelling(COLLATZ), tmp_path)
    assert [module(np.int32(n)) for n in (1, 6, 27, 2)] == [(1, 3), (9, 16), (112, 9232), (2, 9232)]
    assert module.function("doubled_past")(np.float32(3), np.float32(100)) == -3 * 192


def test_unfoldable_constants_reach_generated_code(tmp_path):
    assert "elementwise" in categories(
        compiled(CHECKED.replace("check.", "%z = util.optimization_barrier %y : tensor<2xf32>\n check."), tmp_path)
    )


def test_the_check_command(tmp_path):
    texts = {
        "good": CHECKED,
        "wrong": CHECKED.replace("5.00001", "5.01"),
        "broken": CHECKED.replace("%x, %x", "%x, %w"),
    }
    for name, text in texts.items():
        (tmp_path / f"{name}.mlir").write_text(text)
    command = [sys.executable, "-m", "tilecast", "check", *(f"{name}.mlir" for name in texts)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    good, wrong, broken = done.stdout.splitlines()
    assert (done.returncode, good, broken) == (
        1,
        "PASS good.mlir",
        "FAIL broken.mlir: broken.mlir:4:26: %w is not defined",
    )
    assert re.fullmatch(r"FAIL wrong.mlir: @sum: .*wrong.mlir:5.*element 1 is 5, but 5.01\d* was expected", wrong)
    assert "  %y = stablehlo.add %x, %w : tensor<2xf32>\n" + " " * 27 + "^" in done.stderr


@pytest.mark.parametrize(
    ("body", "kind", "cause"),
    [
        (
            "%y = stablehlo.infeed %a : A",
            tilecast.UnsupportedError,
            "stablehlo.infeed: this operation is not supported",
        ),
        (
            "%y = stablehlo.slice %a [0:6, 1:21] : (A) -> Y",
            tilecast.InputError,
            "1:21:1 is no slice of a dimension of 20",
        ),
        ("%y = stablehlo.transpose %a, dims = [1, 0] : (A) -> Y", tilecast.InputError, "they are 6 and 20"),
        ("%y = call @main(%a) : (A) -> Y", tilecast.UnsupportedError, "recursion is not supported"),
    ],
)
def test_errors_show_the_place(body, kind, cause, tmp_path):
    with pytest.raises(kind, match=rf"model.mlir:2:6: .*{cause}\n  %y = .*\n       \^"):
        compiled(function(body, [A], A), tmp_path)


def test_damaged_text_gives_only_located_errors():
    rng = random.Random(0)
    texts = [*map(text_of, CASES), COLLATZ, CHECKED]
    words = [re.findall(r"\s*(?:[%^@#!]?[\w.]+|\S)", text) for text in texts]
    for _ in range(40 * SEEDS):
        own = list(rng.choice(words))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(own))
            other = rng.choice(rng.choice([own, rng.choice(words), [" -1", " 0", " 9999999999"]]))
            own[at : at + rng.choice([0, 1, 1, 3])] = [other] * rng.randrange(2)
        try:
            import_text("".join(own), "fuzz.mlir", Dimensions())
        except (tilecast.InputError, tilecast.UnsupportedError) as error:
            assert re.match(r"fuzz.mlir(:\d+:\d+: | has no public function)", str(error))


def test_a_long_chain_meets_no_recursion_limit(tmp_path):
    lines = [f"%{n + 1} = {'math.tanh' if n % 2 else 'arith.negf'} %{n} : A" for n in range(3000)]
    expected = A.double()
    for _ in range(1500):
        expected = (-expected).tanh()
    body = "\n".join(["%0 = tensor.cast %a : A to A", *lines, "%y = tensor.cast %3000 : A to Y"])
    assert_same(compiled(function(body, [A], A), tmp_path)(A), expected.float(), 1e-3)
