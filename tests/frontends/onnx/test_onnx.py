"""The ONNX front end against the standard's own node tests and against ONNX Runtime."""

import numpy as np
import onnx
import onnx_nodes
import onnxruntime
import pytest
from support import categories, onnx_model
from tally import Ledger, Outcome

import tilecast
from tilecast.frontends.onnx.domains import DOMAINS

RNG = np.random.default_rng(0)
FROM_FUNCTION_BODIES = ["Attention", "Celu", "GroupNormalization", "RotaryEmbedding", "Selu", "Softsign", "Swish"]


def run_onnxruntime(model, *inputs):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run(None, dict(zip((x.name for x in session.get_inputs()), inputs, strict=True)))


# These have no test of their own that can pass: there is none, or its sequence does not declare a rank.
UNTESTED = ("ConcatFromSequence", "Optional", *(op for op in DOMAINS[""] if op.startswith("Sequence")))


@pytest.mark.sampled
@pytest.mark.parametrize(
    "op",
    sorted(
        op
        for op in (*DOMAINS[""], *FROM_FUNCTION_BODIES)
        if not op.startswith(onnx_nodes.RANDOM) and op not in UNTESTED
    ),
)
def test_the_standard_node_tests_keep_their_outcomes(op):
    nodes = {name: case.model.graph.node for name, case in onnx_nodes.cases().items()}
    names = [name for name, (first, *others) in nodes.items() if first.op_type == op and not others]
    outcomes = {name: onnx_nodes.outcome(name) for name in names}
    ledger = Ledger("onnx_nodes")
    assert not [(step, x.reason) for name, x in outcomes.items() for step in ledger.steps_back(name, x.figures)]
    assert Outcome("passed") in outcomes.values()


def test_a_new_refusal_or_a_doubled_error_is_a_step_back():
    ledger = Ledger("onnx_nodes")
    recorded = ledger.recorded["test_dft_inverse"]["error"]
    assert not ledger.steps_back("test_dft_inverse", Outcome("different", error=recorded).figures)
    assert ledger.steps_back("test_dft_inverse", Outcome("different", error=2 * recorded).figures)
    assert ledger.steps_back("test_add", Outcome("refused").figures)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


OLDER_SPELLINGS = {
    "softmax flattens": (11, "y = Softmax<axis = 1>(x)"),
    "axes as attributes": (
        11,
        "s = ReduceSum<axes = [1], keepdims = 1>(x) t = Squeeze<axes = [1]>(s) y = Unsqueeze<axes = [0]>(t)",
    ),
    "slice attributes": (9, "y = Slice<starts = [1, -3], ends = [100, -1], axes = [1, 3]>(x)"),
    "clip and pad attributes": (9, "c = Clip<min = -0.5>(x) y = Pad<pads = [0, 0, 1, 2, 0, 0, 3, 0], value = 2.0>(c)"),
    "split attribute": (11, "a, y = Split<axis = 1, split = [1, 2]>(x)"),
    "upsample": (7, 'y = Upsample<scales = [1.0, 1.0, 2.0, 1.5], mode = "linear">(x)'),
    "resize without roi": (10, "s = Constant<value = float[4] {1, 1, 2, 3}>() y = Resize(x, s)"),
}


@pytest.mark.parametrize("name", OLDER_SPELLINGS)
def test_older_opsets(name):
    opset, body = OLDER_SPELLINGS[name]
    model = onnx_model(f"(float[2, 3, 4, 5] x) => (float[?, ?, ?, ?] y) {{ {body} }}", opset)
    x = normal(2, 3, 4, 5)
    np.testing.assert_allclose(tilecast.compile(model)(x), *run_onnxruntime(model, x), rtol=1e-5, atol=1e-6)


def test_local_functions_and_branches_on_shapes():
    model = onnx_model("""(float[n, 3] x) => (float[n, 3] y) {
            s = Shape<start = 1>(x)
            three = Constant<value_ints = [3]>()
            wide = Equal(s, three)
            y = If(wide) <
                then_branch = yes () => (float[n, 3] a) { a = custom.Leaky<slope = 0.25>(x) },
                else_branch = no () => (float[n, 3] b) { b = Neg(x) }
            >
        }
        <domain: "custom", opset_import: ["" : 20]>
        Leaky<slope>(v) => (w) { w = LeakyRelu<alpha: float = @slope>(v) }""")
    x = normal(4, 3)
    np.testing.assert_array_equal(tilecast.compile(model)(x), np.where(x < 0, x / 4, x))


def test_nodes_out_of_order():
    model = onnx_model("(float[2] x) => (float[2] y) { y = Neg(b) b = Add(a, x) a = Relu(x) }")
    assert tilecast.compile(model)(np.array([-1, 2], "f")).tolist() == [1, -4]


def test_a_spelled_out_norm_and_gelu_fuse():
    model = onnx_model(
        """(float[7, 24] x) => (float[7, 40] y) {
            mean = ReduceMean<axes = [-1]>(x)  centred = Sub(x, mean)  squares = Pow(centred, two)
            variance = ReduceMean<axes = [-1]>(squares)  padded = Add(variance, half)  spread = Sqrt(padded)
            normal = Div(centred, spread)  product = MatMul(normal, w)  biased = Add(product, b)
            scaled = Div(biased, two)  gate = Erf(scaled)  lifted = Add(gate, half)  y = Mul(biased, lifted)
        }""",
        opset=11,
        w=normal(24, 40),
        b=normal(40),
        two=np.float32(2),
        half=np.float32(0.5),
    )
    module = tilecast.compile(model)
    x = normal(7, 24)
    assert categories(module) == ["norm", "matmul"]
    np.testing.assert_allclose(module(x), *run_onnxruntime(model, x), rtol=1e-4, atol=1e-5)


@pytest.fixture
def external(tmp_path):
    """A model whose weights are in a file beside it."""
    weights = normal(64, 32)
    path = tmp_path / "model" / "net.onnx"
    path.parent.mkdir()
    model = onnx_model("(float[2, 64] x) => (float[2, 32] y) { y = MatMul(x, w) }", w=weights)
    onnx.save(model, path, save_as_external_data=True, location="weights.bin")
    return path, weights


def test_external_data(external):
    path, weights = external
    x = normal(2, 64)
    module = tilecast.compile(path)
    (path.parent / "weights.bin").write_bytes(b"")  # The module has its own copy.
    np.testing.assert_allclose(module(x), x @ weights, rtol=1e-4, atol=1e-5)


def test_external_data_that_is_short_or_missing(external):
    path, _ = external
    (path.parent / "weights.bin").write_bytes(bytes(100))
    with pytest.raises(tilecast.InputError, match=r"'w' needs 8192 bytes of .*weights\.bin, but has 100"):
        tilecast.compile(path)
    (path.parent / "weights.bin").unlink()
    with pytest.raises(tilecast.InputError, match=r"'w' from .*weights\.bin: No such file"):
        tilecast.compile(path)


@pytest.mark.parametrize("how", ["relative", "absolute", "link"])
def test_external_data_cannot_leave_the_folder(external, how):
    path, _ = external
    outside = (path.parent / "weights.bin").rename(path.parent.parent / "outside.bin")
    (path.parent / "link").symlink_to(outside)
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = {"relative": "../outside.bin", "absolute": str(outside)}.get(
        how, how
    )
    path.write_bytes(model.SerializeToString())
    with pytest.raises(tilecast.InputError, match="outside the model's folder"):
        tilecast.compile(path)


def test_a_long_chain_needs_no_recursion():
    steps = " ".join(f"v{n + 1} = {'Neg' if n % 2 else 'Tanh' if n % 500 == 0 else 'Abs'}(v{n})" for n in range(3000))
    model = onnx_model(f"(float[5] v0) => (float[5] v3000) {{ {steps} }}")
    x = normal(5)
    np.testing.assert_allclose(tilecast.compile(model)(x), *run_onnxruntime(model, x), rtol=1e-5)


@pytest.mark.sampled
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op", "gates", "attributes"),
    [
        ("RNN", 1, "clip = 0.7"),
        ("GRU", 3, "clip = 9.0"),
        ("GRU", 3, "linear_before_reset = 1"),
        ("LSTM", 4, "clip = 9.0"),
    ],
)
def test_recurrent_layers_on_sequences_of_several_lengths(op, gates, attributes, direction):
    ways = 1 + (direction == "bidirectional")
    more = ", first, p" * (op == "LSTM")
    weights = {"w": normal(ways, gates * 6, 5), "r": normal(ways, gates * 6, 6) / 3, "b": normal(ways, gates * 12)}
    body = f'y, h = {op}<hidden_size = 6, direction = "{direction}", {attributes}>(x, w, r, b, lengths, first{more})'
    signature = (
        f"(float[19, n, 5] x, int32[n] lengths, float[{ways}, n, 6] first) => (float[?,?,?,?] y, float[?,?,?] h)"
    )
    model = onnx_model(f"{signature} {{ {body} }}", **weights, p=normal(ways, 18) / 3)
    inputs = normal(19, 3, 5), np.array([19, 1, 7], np.int32), normal(ways, 3, 6)
    for actual, expected in zip(tilecast.compile(model)(*inputs), run_onnxruntime(model, *inputs), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_the_back_end_follows_the_values_that_give_shapes():
    model = onnx_model("(float[2, 6] x, int64[2] shape) => (float[?, ?] y) { y = Reshape(x, shape) }")
    prepared = tilecast.onnx_backend.prepare(model)
    x = normal(2, 6)
    for shape in (3, 4), (12, 1), (3, 4):
        np.testing.assert_array_equal(prepared.run({"shape": np.array(shape), "x": x}).y, x.reshape(shape))
    with pytest.raises(tilecast.InputError, match="takes the inputs"):
        prepared.run([x])
    assert tilecast.onnx_backend.supports_device("CPU")
    assert not tilecast.onnx_backend.supports_device("CUDA:99")


@pytest.mark.parametrize("size", [(1, 1, 2, 3), (2, 1, 1, 4), (1, 2, 3, 1, 2)])
@pytest.mark.parametrize("aligns", [0, 1])
def test_affine_grids_with_sizes_of_1(size, aligns):
    theta = normal(size[0], len(size) - 2, len(size) - 1)
    rank = ", ".join("?" * len(size))
    text = f"(float[n, ?, ?] theta) => (float[{rank}] y) {{ y = AffineGrid<align_corners = {aligns}>(theta, size) }}"
    model = onnx_model(text, size=np.array(size))
    np.testing.assert_allclose(tilecast.compile(model)(theta), *run_onnxruntime(model, theta), rtol=1e-5, atol=1e-6)
