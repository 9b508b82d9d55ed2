"""What exporters write, where it runs because of how ONNX Runtime reads it. That runtime is the oracle."""

import itertools
import math
import os
import re

import numpy as np
import onnx
import onnxruntime
import pytest
from support import categories, onnx_model

import tilecast
from tilecast.frontends.edits import Edits
from tilecast.frontends.files import ModelFiles
from tilecast.frontends.onnx import import_onnx

LOWEST = -(2**63)
HIGHEST = 2**63 - 1


def ramp(*shape):
    return np.arange(1, math.prod(shape) + 1, dtype=np.float32).reshape(shape)


def check(model, *calls, **options):
    module = tilecast.compile(model, **options)
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings)
    for call in calls:
        inputs = list(map(np.asarray, call))
        expected = session.run(None, {spec.name: x for spec, x in zip(module.inputs, inputs, strict=True)})
        for got, want in zip(module.run(inputs), expected, strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6, strict=True)
    return module


@pytest.mark.parametrize(
    ("inputs", "attributes", "space"),
    [
        ("x, w, moves", "", (5, 5)),
        ("x, w, moves, b, mask", "<pads = [1, 0, 2, 1], strides = [2, 1], group = 2, offset_group = 3>", (4, 6)),
        ('x, w, moves, "", mask', "<dilations = [2, 3], offset_group = 3>", (3, 3)),
    ],
)
def test_deformable_convolutions(inputs, attributes, space):
    random = np.random.default_rng(0)
    taps = 6 * (3 if "offset_group" in attributes else 1)
    weights = random.integers(-2, 3, (4, 3 if "group = 2" in attributes else 6, 3, 2)).astype(np.float32)
    model = onnx_model(
        "(float[n, 6, h, v] x, float[n, ?, ?, ?] moves, float[n, ?, ?, ?] mask) => (float[n, 4, ?, ?] y)"
        f"{{ y = DeformConv {attributes} ({inputs}) }}",
        w=weights,
        b=ramp(4),
    )
    shapes = (2, 6, 7, 6), (2, 2 * taps, *space), (2, taps, *space)
    x, moves, mask = (random.integers(-12, 12, shape).astype(np.float32) / 4 for shape in shapes)
    module = check(model, (x, moves, mask), (x[:1], 100 * moves[:1], mask[:1]))
    with pytest.raises(tilecast.InputError, match="the offsets"):
        module(x, moves[:, 1:], mask)


MERGED_DECODER = """(float[batch, tokens, 8] x, float[batch, source, 8] encoded, float[batch, 1, source] mask,
    float[batch, source, 8] past, bool[1] use_cache_branch) => (float[batch, tokens, 8] result, float[?, ?, 8] kept)
<int64[1] zero = {0}, int64[1] two = {2}, int64[2] rest = {-1, 8}> {
    result, kept = If(use_cache_branch) <
        then_branch = cached () => (y, present) {
            ATTEND(past)
            present = Constant <value = float[0, 1, 8] {}> ()
        },
        else_branch = first () => (y, present) {
            batch = Shape <end = 1> (x)
            shape = Concat <axis = 0> (batch, rest)
            projected = MatMul(encoded, w)
            present = Reshape(projected, shape)
            ATTEND(present)
        }>
}"""
ATTEND = """keys = Transpose <perm = [0, 2, 1]> (\\1)
    length = Shape <start = 2> (keys)
    visible = Slice(mask, zero, length, two)
    products = MatMul(x, keys)
    scores = Add(products, visible)
    shares = Softmax(scores)
    y = MatMul(shares, \\1)"""


def test_a_merged_decoder_as_optimum_writes_it():
    """Its first call gets a dummy cache, whose length has the name of the encoder's."""
    random = np.random.default_rng(0)
    x, encoded, mask, w = (random.random(shape, np.float32) for shape in ((2, 3, 8), (2, 9, 8), (2, 1, 9), (8, 8)))
    model = onnx_model(re.sub(r"ATTEND\((\w+)\)", ATTEND, MERGED_DECODER), w=w)
    module = check(model, (x, encoded, mask, encoded[:, :0], [False]), (x[:, :1], encoded, mask, encoded @ w, [True]))
    assert categories(module).count("attention") == 2


# Loops


@pytest.mark.parametrize("test", ["Identity(goes)", "Less(step, one)"])
def test_a_sum_that_starts_as_a_scalar(test):
    model = onnx_model(
        f"""(float[n, 3] x, int64 count) => (float[?] y)
        <float zero = {{0}}, int64 one = {{1}}, int64[1] flat = {{-1}}> {{
            total = Loop(count, "", zero) <body = body (int64 step, bool goes, float[] before) => (more, after) {{
                row = Gather(x, step)
                after = Add(before, row)
                more = {test}
            }}>
            y = Reshape(total, flat)
        }}"""
    )
    check(model, *((ramp(4, 3), count) for count in range(5)))


@pytest.mark.parametrize("start", ["yes", ""])
@pytest.mark.parametrize(
    "test",
    [
        "length = Size(new)  more = Less(length, five)",
        "length = Size(old)  short = Less(length, five)  more = And(go, short)",
        "more = Less(i, five)",
        "more = Identity(go)",
    ],
)
def test_a_loop_ends_when_its_body_says_so(start, test):
    text = f"""(float[1] x, int64 most) => (float[?] y) {{
        y = Loop(most, {start}, x) <body = grow (int64 i, bool go, float[?] old) => (bool more, float[?] new) {{
            new = Concat<axis = 0>(old, x)  {test} }}> }}"""
    check(onnx_model(text, yes=True, five=5), *((ramp(1), most) for most in (0, 2, 20)))


@pytest.mark.parametrize("shape", ["", "[1]"])
def test_a_loop_gives_its_body_the_shapes_that_it_declares(shape):
    text = f"""(int64[1] most) => (counts, flags) {{
        counts, flags = Loop(most, yes) <body = turn (int64{shape} i, bool{shape} go) => (more, count, flag) {{
            more = Identity(go)  count = Identity(i)  flag = Not(go) }}> }}"""
    check(onnx_model(text, yes=np.full([1] * len(shape[:1]), True)), [[3]])


def test_a_trip_count_that_means_no_limit_on_a_gpu(two_gpus):
    text = """(float x, int64 most) => (y) {
        y = Loop(most, yes, x) <body = twice (int64 i, bool go, old) => (more, new) {
            new = Add(old, old)  more = Less(new, limit) }> }"""
    check(onnx_model(text, yes=True, limit=np.float32(9)), (np.float32(1), HIGHEST), (np.float32(1), 2), **two_gpus)


# Slices and shapes


@pytest.mark.sampled
@pytest.mark.parametrize("step", [1, -1, 3, 2**31, -(2**40), LOWEST, HIGHEST])
def test_the_sentinels_of_a_slice(step):
    bounds = [(start, end) for start in (-1, 1, LOWEST, HIGHEST) for end in (LOWEST, -(2**31), 2**31 - 1, HIGHEST)]
    results = ", ".join(f"float[?, 3] y{n}" for n in range(len(bounds)))
    nodes = " ".join(f"y{n} = Slice(x, start{n}, end{n}, axes, step)" for n in range(len(bounds)))
    stored = {f"{name}{n}": [pair[k]] for n, pair in enumerate(bounds) for k, name in enumerate(("start", "end"))}
    check(onnx_model(f"(float[n, 3] x) => ({results}) {{ {nodes} }}", axes=[0], step=[step], **stored), [ramp(5, 3)])
    text = (
        "(float[n, 3] x, int64[1] a, int64[1] b, int64[1] step) => (float[?, 3] y) { y = Slice(x, a, b, axes, step) }"
    )
    check(onnx_model(text, axes=[0]), *((ramp(5, 3), [start], [end], [step]) for start, end in bounds))


@pytest.mark.parametrize(("start", "end"), [(2**31 + 1, 2**31 + 4), (2**31 - 1, 2**31 + 2), (-(2**31) - 6, 5)])
def test_bounds_past_32_bits_are_positions(start, end):
    x = np.zeros(2**31 + 8, np.uint8)  # Its untouched pages take no memory.
    x[:8] = range(8)
    x[-16:] = range(16)
    model = onnx_model("(uint8[n] x) => (uint8[?] y) { y = Slice(x, start, end) }", start=[start], end=[end])
    np.testing.assert_array_equal(tilecast.compile(model)(x), x[start:end])


@pytest.mark.parametrize("tail", ["y = Reshape(x, shape)", "z = Reshape(x, shape)  y = Neg(z)"])
def test_a_computed_0_copies_a_dimension(tail):
    text = f"(float[a, b] x, float[n] like) => (y) {{ n = Shape(like)  shape = Concat<axis = 0>(n, rest)  {tail} }}"
    check(onnx_model(text, rest=[-1]), (ramp(2, 6), ramp(0)), (ramp(2, 6), ramp(4)))
    text = f"(float[a, b] x) => (y) {{ n = Shape(x)  shape = Sub(n, cut)  {tail} }}"
    check(onnx_model(text, cut=[2, 0]), [ramp(2, 6)])


def test_a_computed_0_in_the_shape_of_an_empty_tensor_is_right_or_refused():
    start = "(float[a, b] x) => (y) { b = Shape<start = 1>(x)  shape = Concat<axis = 0>(b, rest)"
    check(onnx_model(start + " y = Reshape(x, shape) }", rest=[-1]), [ramp(2, 0)], [ramp(2, 3)])
    module = check(onnx_model(start + " z = Reshape(x, shape)  y = Neg(z) }", rest=[-1]), [ramp(2, 3)])
    with pytest.raises(tilecast.InputError, match="Reshape 'z': the new shape has a computed 0"):
        module(ramp(2, 0))


@pytest.mark.parametrize(("opset", "scales"), [(10, "s"), (13, ", s")])
@pytest.mark.parametrize("scale", [0.35, 0.6, 0.7, 1.1, 5 / 3, 3.3333333])
def test_a_resize_is_worked_out_in_f32(opset, scales, scale):
    text = f"(float[1, 1, n] x) => (float[1, 1, ?] y) {{ y = Resize(x, {scales}) }}"
    check(onnx_model(text, opset, s=np.float32([1, 1, scale])), *([ramp(1, 1, n)] for n in (3, 8, 10, 640)))


@pytest.mark.parametrize("settings", ['mode = "linear"', 'mode = "cubic", antialias = 1'])
def test_a_resize_of_bytes_saturates_and_keeps_flat_areas(settings):
    text = f"(uint8[1, 1, 6, 12] x) => (uint8[1, 1, ?, ?] y) {{ y = Resize<{settings}>(x, , s) }}"
    model = onnx_model(text, s=np.float32([1, 1, 1.7, 2.3]))
    edge = np.uint8([[[[0] * 6 + [255] * 6] * 6]])
    y = tilecast.compile(model)(edge).astype(int)
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": edge})
    assert abs(y - expected).max() <= 1
    assert (y[..., -8:] == 255).all()


# Ranks


def squeezed(result, x, axis):
    """`x.squeeze(axis)`, as PyTorch exports it for a dynamic axis."""
    return f"""{result}_size = Shape<start = {axis}, end = {axis + 1}>({x})
        {result}_is_1 = Equal({result}_size, one)
        {result} = If({result}_is_1) <
            then_branch = narrow () => ({result}_a) {{
                {result}_axes = Constant<value_ints = [{axis}]>()  {result}_a = Squeeze({x}, {result}_axes) }},
            else_branch = wide () => ({result}_b) {{ {result}_b = Identity({x}) }}>"""


def in_a_branch(nodes):
    return f"""z = If(flag) <
        then_branch = yes () => (inner) {{ {nodes} }}, else_branch = no () => (other) {{ other = Neg(x) }}>"""


UNITS_OR_NOT = [[ramp(m, n), np.array(flag)] for m in (1, 2) for n in (1, 3) for flag in (True, False)]
HANGING_RANKS = {
    "a later op joins them": f"{squeezed('z', 'x', 1)}  s = Softmax(z)  y = Reshape(s, flat)",
    "two conditions meet": f"{squeezed('a', 'x', 0)}  {squeezed('b', 'x', 1)}  c = Add(a, b)  y = Reshape(c, flat)",
    "the rank is read": f"{squeezed('z', 'x', 1)}  s = Shape(z)  y = Concat<axis = 0>(s, one)",
    "they leave a branch": f"{in_a_branch(squeezed('inner', 'x', 1))}  t = Transpose(z)  y = Reshape(t, flat)",
    "on data": f"{in_a_branch('inner = Unsqueeze(x, one)')}  s = Softmax<axis = 1>(z)  y = Reshape(s, flat)",
    "squeeze without axes": """z = Squeeze(x)  s = Shape(z)  axes = Constant<value_ints = [0]>()
        u = Unsqueeze(z, axes)  t = Neg(u)  v = Reshape(t, flat)  y = Unsqueeze(v, axes)""",
    "in a loop": f"""count = Size(x)  y = Loop(count, flag, x) <body = turn (int64 i, bool go, old) => (more, new) {{
        {squeezed("z", "old", 1)}  s = Softmax(z)  like = Shape(old)  new = Reshape(s, like)
        more = Identity(go) }}>""",
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", HANGING_RANKS)
def test_ranks_that_hang_on_whether_a_size_is_1(name):
    check(
        onnx_model(f"(float[m, n] x, bool flag) => (y) {{ {HANGING_RANKS[name]} }}", one=[1], flat=[-1]), *UNITS_OR_NOT
    )


def test_ranks_that_hang_on_a_size_on_a_gpu(two_gpus):
    text = f"(float[m, n] x, bool flag) => (y) {{ {HANGING_RANKS['two conditions meet']} }}"
    check(onnx_model(text, one=[1], flat=[-1]), *UNITS_OR_NOT[::2], **two_gpus)


def test_many_such_ranks_in_a_row_do_not_multiply_the_code():
    nodes = (f"{squeezed(f'z{n}', f'x{n}', 1)}  t{n} = Softmax(z{n})  x{n + 1} = Reshape(t{n}, s)" for n in range(20))
    model = onnx_model(f"(float[m, n] x0) => (x20) {{ s = Shape(x0)  {' '.join(nodes)} }}", one=[1])
    assert len(check(model, [ramp(2, 1)], [ramp(2, 3)]).dispatches) < 100


@pytest.mark.parametrize(("declared", "taken", "refused"), [("float[n, 3] y", 2, 1), ("float[3] y", 1, 2), ("y", 2, 1)])
def test_an_output_has_the_rank_that_the_model_declares(declared, taken, refused):
    module = check(onnx_model(f"(float[n, 1, 3] x) => ({declared}) {{ y = Squeeze(x) }}"), [ramp(taken, 1, 3)])
    with pytest.raises(tilecast.InputError, match=r"this call would .*'y'"):
        module(ramp(refused, 1, 3))


def test_the_back_end_gives_ranks_that_follow_from_small_inputs():
    text = f"(float[9, 9] x, bool flag) => (z) {{ {in_a_branch('inner = Unsqueeze(x, one)')} }}"
    prepared = tilecast.onnx_backend.prepare(onnx_model(text, one=[1]))
    assert [prepared.run([ramp(9, 9), flag]).z.shape for flag in (True, False)] == [(9, 1, 9), (9, 9)]


def test_too_many_open_conditions_are_refused():
    with pytest.raises(tilecast.UnsupportedError, match="at node 'y', ranks hang on more than 5 conditions"):
        tilecast.compile(onnx_model("(float[a, b, c, d, e, f] x) => (y) { y = Squeeze(x) }"))


# Names of dimensions


@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        ("(float[n] a, float[n] b) => (y) { y = Concat<axis = 0>(a, b) }", [[2], [3]]),
        ("(float[n] a, float[n] b) => (y) { c = Concat<axis = 0>(a, b)  y = Reshape(c, pairs) }", [[1], [3]]),
        ("(float[n, 1] a, float[1, n] b) => (y) { y = Add(a, b) }", [[2, 1], [1, 3]]),
        ("(float[n, n] a, float[n, n] b) => (y) { y = MatMul(a, b) }", [[2, 3], [3, 4]]),
        ("(float[n, 1, n, n] a) => (y) { y = MaxPool<kernel_shape = [2, 2]>(a) }", [[1, 1, 4, 6]]),
        ("(float[n] a, float[n] b) => (y) { s = Shape(a)  t = Shape(b)  y = Equal(s, t) }", [[2], [3]]),
    ],
)
def test_one_name_for_sizes_that_no_op_compares(text, shapes):
    check(onnx_model(text, pairs=[-1, 2]), [ramp(*shape) for shape in shapes])


@pytest.mark.parametrize("name", ["-1", "*", "?", "None"])
def test_a_placeholder_names_no_size(name):
    model = onnx_model("(float[?, ?] a, float[?, ?] b) => (y) { y = Add(a, b) }")
    for dimension in (dim for value in model.graph.input for dim in value.type.tensor_type.shape.dim):
        dimension.dim_param = name
    check(model, (ramp(2, 1), ramp(1, 3)))


def test_sizes_of_one_name_that_ops_compare_are_one_size():
    text = """(float[b, s, 8] x, float[b, s, 8] types, float[b, 1, t] mask, float[b, p, 8] k, float[b, p, 8] v) => (y) {
        length = Shape<start = 1, end = 2>(x)  positions = Slice(table, zero, length, zero)
        typed = Add(x, types)  q = Add(typed, positions)
        keys = Concat<axis = 1>(k, q)  values = Concat<axis = 1>(v, q)  turned = Transpose<perm = [0, 2, 1]>(keys)
        scores = MatMul(q, turned)  masked = Add(scores, mask)  shares = Softmax(masked)
        y = MatMul(shares, values) }"""
    inputs = [ramp(*shape) / 99 for shape in [(2, 3, 8), (2, 3, 8), (2, 1, 7), (2, 4, 8), (2, 4, 8)]]
    module = check(onnx_model(text, table=ramp(16, 8) / 99, zero=[0]), inputs)
    assert [spec.shape for spec in module.inputs] == [("b", "s", 8)] * 2 + [("b", 1, "t")] + [("b", "p", 8)] * 2


def test_names_keep_attention_whole():
    text = """(float[b, s, 8] q, float[b, 1, s] mask) => (y) { turned = Transpose<perm = [0, 2, 1]>(q)
        scores = MatMul(q, turned)  masked = Add(scores, mask)  shares = Softmax(masked)  y = MatMul(shares, q) }"""
    assert categories(tilecast.compile(onnx_model(text))) == ["attention"]


def test_only_newer_models_have_defaults():
    model = onnx_model("(float[2] w, float[2] x) => (float[2] y) { y = Mul(x, w) }", w=ramp(2))
    assert import_onnx(model, ModelFiles()).overridable == ("w",)
    assert [x.name for x in import_onnx(model, ModelFiles(), Edits(overridden=("w",))).graph.inputs] == ["x", "w"]
    prepared = tilecast.onnx_backend.prepare(model)
    assert prepared.run([ramp(2)]).y.tolist() == [1, 4]
    assert prepared.run({"x": ramp(2), "w": -ramp(2)}).y.tolist() == [-1, -4]
    model.ir_version = 3
    assert import_onnx(model, ModelFiles()).overridable == ()


# Single ops


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (13, "y = LayerNormalization(x, scale)"),
        (14, "y = SimplifiedLayerNormalization<epsilon = 0.1>(x, scale)"),
        (9, "y = ThresholdedRelu<alpha = 2.5>(x)"),
        (9, "y = DynamicSlice(x, one, three, one)"),
        (17, "y = STFT(x, two, , two)"),
        (11, "z = Unsqueeze<axes = [0, 2]>(x)  y = Squeeze<axes: ints = []>(z)"),
        (13, "z = Unsqueeze(x, one)  y = Squeeze(z, none)"),
        (13, "z = Slice(x, one, one)  y = ReduceMean<axes = [0]>(z)"),
        (23, "z = Sqrt(x)  q = Cast<to = 22>(z)  y = Cast<to = 1>(q)"),
        (13, "z = Div(x, zero)  y = Clip(z, zero)"),
        (13, "z = Sub(zero, x)  r = Sqrt(z)  y = Sign(r)"),
    ],
)
def test_ops_as_onnx_runtime_has_them(opset, node):
    stored = {"scale": ramp(4), "one": [1], "three": [3], "two": 2, "none": np.int64([]), "zero": np.float32(0)}
    check(onnx_model(f"(float[2, 4] x) => (y) {{ {node} }}", opset, **stored), [ramp(2, 4)])


def test_the_mean_of_integers_whose_sum_would_wrap():
    check(onnx_model("(int32[3] x) => (y) { y = ReduceMean(x) }"), [np.int32([2**31 - 1, 2**31 - 1, 1])])


@pytest.mark.parametrize("op", ["Div", "Mod", "Mod<fmod = 1>"])
def test_dividing_integers_by_zero_is_an_error(op):
    module = check(onnx_model(f"(int32[n] a, int32[n] b) => (y) {{ y = {op}(a, b) }}"), np.int32([[7, -7], [2, 2]]))
    with pytest.raises(tilecast.InputError, match="'y': an integer is divided by zero"):
        module(*np.int32([[7, -7], [2, 0]]))


@pytest.mark.parametrize(("scale", "result"), [("float16", "float"), ("bfloat16", "float"), ("bfloat16", "float16")])
def test_dequantising_multiplies_in_the_type_of_its_result(scale, result):
    codes = [getattr(onnx.TensorProto, name.upper()) for name in (scale, result)]
    text = f"(int8[3] x, {scale} s) => (y) {{ y = DequantizeLinear<output_dtype = {codes[1]}>(x, s) }}"
    x = np.int8([127, -101, 3])
    narrow, wide = map(onnx.helper.tensor_dtype_to_np_dtype, codes)
    actual = tilecast.compile(onnx_model(text, 23))(x, np.array(100.5, narrow))
    np.testing.assert_array_equal(actual, (x * 100.5).astype(wide), strict=True)


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_keeps_its_digits_far_below_0(approximate):
    x = np.linspace(-9, 9, 4001, dtype=np.float32)
    wide = x.astype(np.float64)
    gates = {
        "none": np.vectorize(math.erfc)(-wide / math.sqrt(2)) / 2,
        "tanh": 1 / (1 + np.exp(-2 * math.sqrt(2 / math.pi) * (wide + 0.044715 * wide**3))),
    }
    y = tilecast.compile(onnx_model(f'(float[n] x) => (y) {{ y = Gelu<approximate = "{approximate}">(x) }}'))(x)
    np.testing.assert_allclose(y, wide * gates[approximate], rtol=1e-3)
    np.testing.assert_allclose(y, wide * gates[approximate], rtol=2e-7, atol=7e-7)


# Hugging Face's cache


def cached_model(cache, shared, location="model.onnx_data"):
    """Each file is a link into the repository's blobs, and the `shared` ones link on into the cache's."""
    repository = cache / "models--owner--name"
    folder = repository / "snapshots" / "revision" / "onnx"
    for made in folder, repository / "blobs", cache / "blobs":
        made.mkdir(parents=True)
    (cache / "blobs" / ".huggingface-shared-blobs").write_text("1\n")
    model = onnx_model("(float[4] x) => (float[4] y) { y = Add(x, w) }", w=ramp(4))
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="model.onnx_data", size_threshold=0)
    model.graph.initializer[0].external_data[0].value = location
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    for name, digest in ("model.onnx", "aa11"), ("model.onnx_data", "bb22"):
        chain = [folder / name, repository / "blobs" / digest]
        chain += [cache / "blobs" / digest[:2] / digest] if name in shared else []
        for link, target in itertools.pairwise(chain):
            target.parent.mkdir(exist_ok=True)
            link.rename(target)
            link.symlink_to(os.path.relpath(target, link.parent))
    return folder / "model.onnx"


@pytest.mark.parametrize("shared", [[], ["model.onnx"], ["model.onnx_data"], ["model.onnx", "model.onnx_data"]])
def test_external_data_behind_the_links_of_the_cache(shared, tmp_path):
    np.testing.assert_array_equal(tilecast.compile(cached_model(tmp_path, shared))(ramp(4)), 2 * ramp(4))


@pytest.mark.parametrize("location", ["../../../../blobs/bb/bb22", "../../../blobs/bb22", "elsewhere"])
def test_a_model_cannot_name_other_files_of_the_cache(location, tmp_path):
    path = cached_model(tmp_path, ["model.onnx_data"], location)
    (tmp_path / "token").write_bytes(bytes(16))
    (path.parent / "elsewhere").symlink_to(tmp_path / "token")
    with pytest.raises(tilecast.InputError, match="outside the model's folder"):
        tilecast.compile(path)
