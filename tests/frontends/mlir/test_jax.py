"""JAX programs through `jax.export`, beside JAX itself. They stand for StableHLO's operations too."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax

import tilecast

jax.config.update("jax_enable_x64", True)
RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def assert_agrees(actual, expected, tolerance=2e-5):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, want in zip(jax.tree.leaves(actual), map(np.asarray, jax.tree.leaves(expected)), strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if want.dtype.kind in "fc":
            scale = np.abs(want[np.isfinite(want)]).max(initial=0)
            np.testing.assert_allclose(got, want, tolerance, tolerance * min(scale, 100))
        else:
            np.testing.assert_array_equal(got, want)


X = normal(5, 7)
Y = normal(5, 7)
IMAGE = normal(2, 9, 8, 4)
Z = X + 1j * Y
SQUARE = normal(2, 6, 6)
WHOLE = np.array([-(2**31), 2**31 - 1, -7, 7, 0, -1, 33, 5], np.int32)
IDS = np.array([3, 0, -1, 9, 3], np.int32)
STACKED = normal(3, 64, 64) / 8


def convolve(x, kernel, strides=(1, 1), padding="SAME", **options):
    return lax.conv_general_dilated(x, kernel, strides, padding, dimension_numbers=("NHWC", "HWIO", "NHWC"), **options)


def pooled(x):
    return lax.reduce_window(x, -np.inf, lax.max, (1, 3, 2, 1), (1, 2, 2, 1), "SAME")


def bits(state, algorithm):
    shapes = [((3, 4), np.uint32), ((5, 3), np.uint32), ((7,), np.uint64), ((), np.uint32)]
    return [lax.rng_bit_generator(state, shape, dtype, algorithm) for shape, dtype in shapes]


CASES = {
    "maths": (
        lambda x, y: (jnp.arctan2(x, y), jnp.cbrt(x), jnp.sign(x), lax.round(x * 4), x % y, jnp.nextafter(x, y)),
        X,
        Y,
    ),
    "special functions": (
        lambda x: (lax.erf(x), lax.erfc(x * 3), lax.erf_inv(jnp.tanh(x)), lax.lgamma(x * 5), lax.digamma(abs(x) + 0.1)),
        X,
    ),
    "integers": (
        lambda a, b: (
            lax.div(a, b),
            lax.rem(a, b),
            a // b,
            a << b,
            a >> b,
            lax.shift_right_logical(a, b),
            lax.clz(a),
            lax.population_count(a),
        ),
        WHOLE[:, None] + 0 * WHOLE,
        WHOLE + 0 * WHOLE[:, None],
    ),
    "bits": (
        lambda x: (
            lax.bitcast_convert_type(x, np.uint8),
            lax.bitcast_convert_type(x[:, :2], np.int64),
            lax.reduce_precision(x * 1e4, 5, 3),
        ),
        X,
    ),
    "narrow types": (
        lambda x: [(x.astype(t) * 2).astype(np.float32) for t in (jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e5m2)],
        X,
    ),
    "complex": (
        lambda z: (
            z * z / (z + 3),
            abs(z),
            jnp.exp(z),
            jnp.log(z),
            jnp.sqrt(z),
            jnp.tanh(z),
            z**z,
            z.sum(0),
            z @ z.conj().T,
        ),
        Z,
    ),
    "shapes": (
        lambda x: (
            x[::-2, 1:6:2].T,
            lax.pad(x, np.float32(2), [(1, -1, 2), (-2, 3, 1)]),
            jnp.tile(x, (2, 1)),
            jnp.tril(x),
        ),
        X,
    ),
    "slices that are moved to fit": (
        lambda x, i: [
            (lax.dynamic_slice(x, (n, n), (2, 3)), lax.dynamic_update_slice(x, x[:2, :2], (n, n))) for n in i
        ],
        X,
        IDS,
    ),
    "gathers": (
        lambda x, i: (
            x[i],
            x[:, i],
            x[i, i],
            x.at[i].get(mode="fill"),
            jnp.take_along_axis(x, i[:, None] % 7, 1),
            jax.vmap(lambda a, n: a[n])(x, i),
        ),
        X,
        IDS,
    ),
    "scatters": (
        lambda x, i: (
            x.at[i].add(x),
            x.at[:, i].max(0.5),
            x.at[i, i].multiply(2.0, unique_indices=False),
            x.at[i[:4]].set(x[1:]),
            x.at[i].apply(jnp.sin),
        ),
        X,
        IDS,
    ),
    "reductions": (
        lambda x: (
            x.argmax(1),
            x.argmin(),
            (x > 0).any(0),
            x.prod(1),
            lax.reduce(x.view(np.int32), np.int32(0), lax.bitwise_xor, (1,)),
        ),
        X,
    ),
    "running": (
        lambda x: (
            x.cumsum(1),
            lax.cummax(x, 0, reverse=True),
            lax.cumlogsumexp(x, 1),
            lax.associative_scan(jnp.add, x),
        ),
        X,
    ),
    "sorts": (
        lambda x: (
            jnp.sort(x, 0),
            jnp.argsort(x.round(), descending=True),
            lax.top_k(x, 3),
            lax.sort((x.round(), x), num_keys=2),
        ),
        normal(3, 300),
    ),
    "products": (
        lambda a, b: (jnp.einsum("bhwc,bxwc->hbx", a, a), jnp.dot(b, b, preferred_element_type=np.int32)),
        IMAGE,
        WHOLE.astype(np.int8),
    ),
    "convolutions": (
        lambda x, k: (
            convolve(x, k, (2, 1), [(1, -1), (2, 0)], rhs_dilation=(1, 2)),
            convolve(x, k, padding=[(2, 1), (0, 3)], lhs_dilation=(2, 3)),
            convolve(x, k[:, :, :2], (2, 2), [(1, 1)] * 2, lhs_dilation=(2, 1), feature_group_count=2),
            convolve(x, k, batch_group_count=2),
        ),
        IMAGE,
        normal(3, 2, 4, 6),
    ),
    "gradients": (
        jax.grad(lambda x, k: (pooled(convolve(x, k, (2, 2))) ** 2).sum(), (0, 1)),
        IMAGE,
        normal(3, 2, 4, 6),
    ),
    "transforms": (
        lambda x, y: (
            jnp.fft.fft2(x),
            jnp.fft.rfft(y),
            jnp.fft.irfft(x, 9),
            jnp.fft.ifft(y[:, :1031]),
            jnp.fft.irfft2(x),
            jnp.fft.fft(y[:, :74]),
        ),
        Z,
        normal(2, 2400),
    ),
    "branches": (
        lambda x, i: [
            (lax.cond(n > 0, jnp.sin, jnp.cos, x), lax.switch(n, [jnp.exp, abs, jnp.negative, jnp.tanh], x)) for n in i
        ],
        X,
        IDS,
    ),
    "loops": (
        lambda x: lax.while_loop(
            lambda s: s[0].sum() < 1e3,
            lambda s: (lax.fori_loop(0, s[2], lambda n, v: v + abs(s[1]), s[0]), s[0], s[2] + 1),
            (abs(x), x, 1),
        ),
        X,
    ),
    "scan over layers": (lambda x: lax.scan(lambda h, w: (jnp.tanh(h @ w), h.sum(1)), x, STACKED), normal(4, 64)),
    "random numbers": (
        lambda seed: (
            jax.random.normal(jax.random.key(seed), (9,), np.float32),
            jax.random.permutation(jax.random.key(seed), 9),
        ),
        np.int32(7),
    ),
    "philox": (lambda state: bits(state, lax.RandomAlgorithm.RNG_PHILOX), np.array([2**63 + 5, 2**64 - 2], np.uint64)),
    "threefry": (
        lambda state: bits(state, lax.RandomAlgorithm.RNG_THREE_FRY),
        np.array([2**63 + 5, 2**32 - 2], np.uint64),
    ),
    "structures": (lambda d, unused: {"sum": d["a"] + d["b"][0], "none": None}, {"b": [X], "a": Y}, X),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled
def test_program(name):
    function, *args = CASES[name]
    exported = export.export(jax.jit(function))(*args)
    assert_agrees(tilecast.compile(exported)(*args), exported.call(*args))


@pytest.mark.parametrize("name", ["scatters", "branches", "loops", "scan over layers"])
@pytest.mark.sampled
def test_on_gpus(name, two_gpus):
    function, *args = CASES[name]
    exported = export.export(jax.jit(function))(*args)
    assert_agrees(tilecast.compile(exported, **two_gpus)(*args), exported.call(*args))


def test_factorisations():
    def solve(a, b):
        lower = jnp.linalg.cholesky(a @ a.mT + jnp.eye(6, dtype=a.dtype))
        sides = ({"left_side": left, "lower": left, "transpose_a": not left} for left in (True, False))
        return lower, [lax.linalg.triangular_solve(lower + lower.mT, b, **each) for each in sides]

    # For the CPU, JAX calls LAPACK instead.
    exported = export.export(jax.jit(solve), platforms=["tpu"])(SQUARE, SQUARE)
    assert_agrees(tilecast.compile(exported)(SQUARE, SQUARE), solve(SQUARE, SQUARE))


WEIGHTS = [normal(32, 32) / 6 for _ in range(5)]
FILTERS = normal(3, 3, 4, 16) / 6


def transformer(x):
    query, key, value = ((jax.nn.standardize(x) @ w).reshape(*x.shape[:2], 4, 8) for w in WEIGHTS[:3])
    x += jax.nn.dot_product_attention(query, key, value, is_causal=True).reshape(x.shape) @ WEIGHTS[3]
    return jax.nn.log_softmax(jax.nn.gelu(x @ WEIGHTS[4])).mean(1)


def recurrent(x):
    def step(hidden, row):
        gate = jax.nn.sigmoid(row @ WEIGHTS[0] + hidden @ WEIGHTS[1])
        hidden = gate * hidden + (1 - gate) * jnp.tanh(row @ WEIGHTS[2])
        return hidden, hidden

    return lax.scan(step, jnp.zeros_like(x[:, 0]), x.swapaxes(0, 1))


MODELS = {
    "transformer": (transformer, "b, t, 32", [(1, 5, 32), (3, 17, 32)]),
    "recurrent": (recurrent, "b, t, 32", [(1, 1, 32), (3, 17, 32)]),
    "convolutional": (
        lambda x: pooled(jax.nn.relu(convolve(x, FILTERS))).reshape(x.shape[0], -1).argmax(1),
        "b, 9, 8, 4",
        [(1, 9, 8, 4), (5, 9, 8, 4)],
    ),
    "running": (lambda x: (x.cumsum(1), jnp.sort(x), x.argmax(1), x[:, 1:] - x[:, :-1]), "b, t", [(2, 3), (3, 400)]),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", MODELS)
def test_dynamic_dimensions(name):
    function, symbols, shapes = MODELS[name]
    module = tilecast.compile(
        export.export(jax.jit(function))(jax.ShapeDtypeStruct(export.symbolic_shape(symbols), np.float32))
    )
    for x in (normal(*shape) for shape in shapes):
        assert_agrees(module(x), jax.jit(function)(x))
    if name == "transformer":
        assert any("attention" in dispatch.name for dispatch in module.dispatches)


def test_bytecode_and_the_generic_form(tmp_path):
    function, *args = CASES["convolutions"]
    exported = export.export(jax.jit(function))(*args)
    (tmp_path / "model.mlirbc").write_bytes(exported.mlir_module_serialized)
    (tmp_path / "model.mlir").write_text(
        jax.jit(function).lower(*args).compiler_ir().operation.get_asm(print_generic_op_form=True)
    )
    for path in tmp_path.iterdir():
        assert_agrees(tilecast.compile(path)(*args), exported.call(*args))
