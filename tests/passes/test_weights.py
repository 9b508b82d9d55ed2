"""Passes that make more of a model's weights, beside ONNX's reference evaluator."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from support import onnx_model

import tilecast

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def test_faint_weights_are_zeros_only_beside_ordinary_ones():
    faint = np.full((32, 32), 1e-40, np.float32)
    mixed = np.concatenate([faint, normal(32, 32)], 1)
    text = "(float[n, 32] x) => (float[n, 64] y, float[n, 32] z) { y = MatMul(x, mixed) z = MatMul(x, faint) }"
    x = np.ones((3, 32), np.float32)
    y, z = tilecast.compile(onnx_model(text, mixed=mixed, faint=faint))(x)
    assert not y[:, :32].any()
    np.testing.assert_allclose(y[:, 32:], x @ mixed[:, 32:], atol=1e-5)
    np.testing.assert_allclose(z, 32e-40, rtol=1e-3)


RECURRENT = """(float[t, n, 24] x, int64 turns, float[n, 40] start) => (float[n, 40] y) {
    y, unused = Loop(turns, "", start, w) <body = turn (int64 i, bool c, float[?, 40] h, float[24, 40] carried)
        => (bool d, float[?, 40] next, float[24, 40] same) {
        d = Identity(c)
        same = Identity(carried)
        now = Gather(x, i)
        a = MatMul(now, carried)
        b = MatMul(h, r)
        s = Add(a, b)
        next = Tanh(s)
    }>
}"""


def test_a_loop_multiplies_its_sequence_with_carried_weights_once():
    w, r = normal(24, 40) / 5, normal(40, 40) / 6
    module = tilecast.compile(onnx_model(RECURRENT, w=w, r=r))
    x, start = normal(9, 3, 24), normal(3, 40)
    for turns in 0, 4, 9:
        expected = start
        for now in x[:turns]:
            expected = np.tanh(now @ w + expected @ r)
        np.testing.assert_allclose(module(x, np.array(turns), start), expected, atol=1e-5)
    with pytest.raises(tilecast.InputError, match="out of range"):
        module(x, np.array(10), start)

    def products(turns):
        spans = module.profile([x, np.array(turns), start], 2).spans
        return [span.flops for span in spans if "matmul" in span.name]

    assert products(4) == [2 * 9 * 3 * 24 * 40, 4 * 2 * 3 * 40 * 40]  # A profile counts every turn.


def test_many_tables_and_sizes_share_a_few_kernels():
    count = 150
    tables = {f"t{n}": normal(5 + n, 4) for n in range(count)}
    columns = {f"c{n}": np.int64(n) for n in range(count)}
    nodes = " ".join(f"i{n} = Gather<axis = 1>(ids, c{n}) e{n} = Gather(t{n}, i{n})" for n in range(count))
    sums = " ".join(f"s{n} = ReduceMax(x{n}, zero)" for n in range(40))
    inputs = "".join(f", float[n{n}, 3] x{n}" for n in range(40))
    outputs = "".join(f", float[1, 3] s{n}" for n in range(40))
    text = f"""(int64[b, {count}] ids {inputs}) => (float[?, ?] y {outputs}) {{
        {nodes} {sums} y = Concat<axis = 1>({", ".join(f"e{n}" for n in range(count))})
    }}"""
    model = onnx_model(text, zero=np.int64([0]), **tables, **columns)
    lengths = 5 + np.arange(count)
    feed = {"ids": np.stack([lengths - 1, -lengths, RNG.integers(lengths)])}
    feed |= {f"x{n}": normal(1 + n, 3) for n in range(40)}
    module = tilecast.compile(model)
    for ours, expected in zip(module(**feed), ReferenceEvaluator(model).run(None, feed), strict=True):
        np.testing.assert_array_equal(ours, expected)
    assert len({dispatch.kernel for dispatch in module.dispatches}) < 45
