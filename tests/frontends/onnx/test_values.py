"""Strings, sequences and optionals, beside ONNX Runtime."""

import random

import numpy as np
import onnx
import pytest
from onnxscript import FLOAT, script
from onnxscript import opset20 as op
from support import SEEDS, categories, onnx_model
from support.onnx_values import assert_alike, check_model
from support.paths import TESTS

import tilecast

WORDS = np.array([["cat", "dog", "émeu"], ["", "never seen", "cat"]], object)
X = np.arange(42, dtype="f").reshape(7, 6) / 4


def model_of(inputs, outputs, body, **weights):
    """The outputs are names, and their types are left open."""
    model = onnx_model(f"({inputs}) => () {{ {body} }}", **weights)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs.split())
    return model


def loop(results, initial, state, body, count="n"):
    """`state` declares what is carried, and the body gives each its next value as `NAME_next`."""
    following = ", ".join(f"{each}_next" for each in state)
    return f"""{results} = Loop({count}, , {initial}) <body = g (int64 i, bool c, {", ".join(state)})
        => (bool c_next, {following}) {{ c_next = Identity(c) {body} }}>"""


def test_strings_are_moved_and_compared():
    body = """cat = Constant<value_string = "cat">()
        pair = Constant<value_strings = ["x", "y"]>()
        is_cat = Equal(a, cat)   same = Equal(a, b)   chosen = Where(is_cat, other, b)
        joined = Concat<axis = 0>(a, b)   turned = Transpose(a)   shape = Shape(a)   picked = Gather(pair, one)
        left, right = Split<axis = 1, num_outputs = 2>(b)   list = SplitToSequence<keepdims = 0>(a)
        last = SequenceAt(list, minus_one)"""
    outputs = "is_cat same chosen joined turned shape picked right list last"
    weights = {"other": np.array(["p", "q", "r"], object), "one": 1, "minus_one": -1}
    model = model_of("string[n, 3] a, string[n, 3] b", outputs, body, **weights)
    check_model(model, {"a": WORDS, "b": WORDS[::-1].copy()}, {"a": WORDS[1:], "b": WORDS[1:]})


def test_strings_pass_through_branches_and_loops():
    body = """empty = SequenceEmpty<dtype = 8>()
        y = If(flag) <then_branch = t () => (u) { u = Identity(a) },
                      else_branch = e () => (v) { v = Constant<value_strings = ["else"]>() }>"""
    body += loop("list", "empty", ["s"], "word = Gather(a, i)  s_next = SequenceInsert(s, word)")
    calls = [{"a": WORDS[1], "flag": np.array(n > 1), "n": np.array(n)} for n in (3, 1, 0)]
    check_model(model_of("string[m] a, bool flag, int64 n", "y list", body), *calls)


def test_what_counts_as_strings():
    module = tilecast.compile(model_of("string[n] a", "b", "b = Identity(a)"))
    for given in ["a", "nan", "é"], np.array(["a", "nan", "é"]), np.array([b"a", np.nan, "é".encode()], object):
        assert_alike(module(given), np.array(["a", "nan", "é"], object))
    assert [str(spec) for spec in (*module.inputs, *module.outputs)] == ["string[n]"] * 2
    assert_alike(module([]), np.array([], object))
    with pytest.raises(tilecast.InputError, match="'a' must hold strings, but is of type int64"):
        module(np.arange(2))
    with pytest.raises(tilecast.InputError, match="rows of one length"):
        module([["a"], ["b", "c"]])
    with pytest.raises(tilecast.InputError, match=r"'a' must be string\[n\], but is string\[2, 3\]"):
        module(WORDS)


@pytest.mark.parametrize("body", ["b = Cast<to = 1>(a)", "b = Unique(a)", "b = StringConcat(a, a)"])
def test_what_needs_the_characters_is_refused(body):
    with pytest.raises(tilecast.UnsupportedError, match="not implemented"):
        tilecast.compile(model_of("string[n] a", "b", body))


def test_a_sequence_of_static_length_costs_nothing():
    body = """empty = SequenceEmpty()   a = SequenceInsert(empty, x)   row = Gather(x, one)
        b = SequenceInsert(a, row, zero)   c = SequenceInsert(b, x)   d = SequenceErase(c, one)
        first = SequenceAt(d, zero)   last = SequenceAt(d, one)   y = Add(first, last)"""
    module = check_model(model_of("float[n, 6] x", "y", body, zero=0, one=1), {"x": X})
    assert categories(module) == ["broadcast"]


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["7, 6", "n, m"])
@pytest.mark.parametrize("axis", [0, -1])
def test_splitting_and_joining(shape, axis):
    splits = {"a": "(x)", "b": "(x, two)", "c": "(x, width)", "d": "(x, lengths)"}
    body = (
        f"e = SplitToSequence<axis = {axis}, keepdims = 0>(x)  stacked = ConcatFromSequence<axis = 1, new_axis = 1>(e)"
    )
    for name, inputs in splits.items():
        body += (
            f"\n{name} = SplitToSequence<axis = {axis}>{inputs}  {name}2 = ConcatFromSequence<axis = {axis}>({name})"
        )
    inputs = f"float[{shape}] x, int64 width, int64[{3 if shape[0] == '7' else 'k'}] lengths"
    model = model_of(inputs, "a b c d e a2 b2 c2 d2 stacked", body, two=2)
    lengths = np.int64([2, 0, X.shape[axis] - 2])
    check_model(model, *({"x": X, "width": np.array(width), "lengths": lengths} for width in (1, 4, 100)))


def test_parts_of_a_constant_length_keep_a_static_shape():
    """So TorchScript's exporter spells `repeat_interleave`."""
    body = """count = Shape(sizes)   ones = ConstantOfShape<value = int64[1] {1}>(count)
        parts = SplitToSequence(sizes, ones)   shape = SequenceAt(parts, p)   y = Expand(p, shape)"""
    check_model(model_of("int64[n] sizes, int64 p", "y", body), {"sizes": np.int64([2, 3, 4]), "p": np.array(1)})


def growing_list():
    body = """count = Add(i, one)   ends = Unsqueeze(count, zeros)   part = Slice(x, zeros, ends)
        ragged_next = SequenceInsert(ragged, part)
        before = SequenceAt(even, minus_one)   after = Add(before, x)   even_next = SequenceInsert(even, after)"""
    body = "empty = SequenceEmpty()  start = SequenceConstruct(x)" + loop(
        "a, b", "empty, start", ["ragged", "even"], body
    )
    body += "count_of_a = SequenceLength(a)   stacked = ConcatFromSequence<axis = -1, new_axis = 1>(b)"
    return model_of("float[m, 6] x, int64 n", "a count_of_a stacked", body, one=1, minus_one=-1, zeros=[0])


@pytest.mark.parametrize("target", ["cpu", pytest.param("gfx950", marks=pytest.mark.slow)])
def test_lists_that_grow_in_a_loop(target):
    options = {} if target == "cpu" else {"target": target, "device": "emulator"}
    check_model(growing_list(), *({"x": X, "n": np.array(n)} for n in (9, 0, 1)), **options)


def test_appending_copies_nothing_but_when_the_room_doubles():
    """With a copy in each turn, this would move five terabytes."""
    body = "before = SequenceAt(s, minus_one)   after = Add(before, x)   s_next = SequenceInsert(s, after)"
    body = f"start = SequenceConstruct(x) {loop('list', 'start', ['s'], body)} y = SequenceAt(list, minus_one)"
    module = tilecast.compile(model_of("float[64] x, int64 n", "y", body, minus_one=-1))
    assert module(np.ones(64, "f"), np.array(200_000)).tolist() == [200_001] * 64


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(SEEDS // 12))
def test_random_edits_of_sequences(seed):
    choices = random.Random(seed)
    starts = ["s0 = Identity(given)", "s0 = SequenceConstruct(x, y, x)", "s0 = SplitToSequence(y, two)"]
    lines = [starts[seed % 3]]
    for n in range(4):
        position = choices.choice(["", ", zero", ", minus_one", ", p"])
        edit = choices.choice([f"SequenceInsert(s{n}, {x}{position})" for x in "xy"])
        edit = f"SequenceErase(s{n}{position})" if n % 2 else edit
        if choices.random() < 0.4:
            kept = f"else_branch = e () => (b{n}) {{ b{n} = Identity(s{n}) }}"
            edit = f"If(flag) <then_branch = t () => (a{n}) {{ a{n} = {edit} }}, {kept}>"
        lines.append(f"s{n + 1} = {edit}")
    lines.append("at = SequenceAt(s4, p)   joined = ConcatFromSequence<axis = 0>(s4)")
    inputs = "seq(float[k, 6]) given, float[2, 6] x, float[m, 6] y, int64 p, bool flag"
    model = model_of(inputs, "s4 at joined", "\n".join(lines), zero=0, minus_one=-1, two=2)
    feeds = {"given": [X[:1], X, X[:0], X[3:]], "x": -X[:2], "y": X + 100}
    check_model(model, *(feeds | {"p": np.array(p), "flag": np.array(p < 0)} for p in (0, -1)))


def test_mapping_over_a_sequence():
    body = "sums, shapes = SequenceMap(a, x) <body = g (float[k] p, float[1] q) => (float[k] r, int64[1] s)"
    model = model_of("seq(float[k]) a, float[1] x", "sums shapes", body + "{ r = Add(p, q)  s = Shape(p) }>")
    check_model(model, {"a": [X[0], X[1, :2]], "x": X[2, :1]}, {"a": [], "x": X[2, :1]})


def test_optionals():
    body = """has = OptionalHasElement(a)
        y = If(has) <then_branch = t () => (u) { inner = OptionalGetElement(a)  u = Add(inner, x) },
                     else_branch = e () => (v) { v = Identity(x) }>
        z = If(has) <then_branch = t () => (p) { p = Optional<type = seq(float[6])>() },
                     else_branch = e () => (q) { list = SequenceConstruct(x, x)  q = Optional(list) }>
        same = Identity(a)   others = Identity(b)"""
    model = model_of("optional(float[n]) a, optional(seq(float[k])) b, float[6] x", "y z same others", body)
    module = check_model(model, {"a": X[0], "b": None, "x": X[1]}, {"a": None, "b": [X[0], X[0, :1]], "x": X[1]})
    assert module(x=X[1])[2:] == (None, None)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = SequenceAt(s, p)", "position 2 is out of range for a sequence of 2"),
        ("y = ConcatFromSequence<axis = 0, new_axis = 1>(s)", "must have one size along axis 0"),
        ("y = OptionalGetElement(o)", "optional value is needed, but it is absent"),
    ],
)
def test_calls_that_cannot_be_answered(body, message):
    module = tilecast.compile(model_of("seq(float[k]) s, int64 p, optional(float[2]) o", "y", body))
    with pytest.raises(tilecast.InputError, match=message):
        module([X[0], X[0, :2]], np.array(2))
    with pytest.raises(tilecast.InputError, match=r"'s\[1\]' must be float32\[\?\], but is float32\[7, 6\]"):
        module([X[0], X], np.array(0))
    with pytest.raises(tilecast.InputError, match="'s' must be a list of arrays"):
        module(X, np.array(0))


@pytest.mark.slow
def test_lists_as_onnxscript_writes_them():
    @script()
    def filtered(x: FLOAT[None, 6]) -> (FLOAT[None, 6], FLOAT[None, 6]):
        parts = op.SplitToSequence(x, 2)
        kept = op.SequenceConstruct(x[:1])
        states = op.SequenceConstruct(x[0])
        for n in range(op.SequenceLength(parts)):
            part = op.SequenceAt(parts, n)
            states = op.SequenceInsert(states, op.Tanh(op.SequenceAt(states, -1) + part[0]))
            if op.ReduceSum(part, keepdims=0) > 20:
                kept = op.SequenceInsert(kept, part * 2, 0)
        return op.ConcatFromSequence(kept, axis=0), op.ConcatFromSequence(states, axis=0, new_axis=1)

    check_model(filtered.to_model_proto(ir_version=10), {"x": X}, {"x": X[:2]})


def test_a_module_of_format_version_6_still_runs():
    """The fixture has each kind of value that came with that version. It must never be regenerated."""
    module = tilecast.load(TESTS / "version_6.tcm")
    results = module(["cat", "ox"], [X[0], X[0, :2]], None, {2: 0.5})
    expected = [np.array(["feline", "ox"], object), [X[0, :2]], None, [{"a": 0.0, "b": 0.5}]]
    assert_alike(list(results), expected)
