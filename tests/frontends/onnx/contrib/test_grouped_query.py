"""GroupQueryAttention, against ONNX Runtime."""

import numpy as np
import pytest
from support import categories
from support.contrib import Weight, assert_close, feeds, integers, node_model, normal, plain_session

import tilecast

HEADS = {"num_heads": 6, "kv_num_heads": 2}
DEPTH = 32
# The new tokens, the length of the past, and the length of each row afterwards.
STEPS = [
    (7, 0, [7, 7]),
    (40, 0, [40, 3, 22]),  # A padded prompt.
    (1, 150, [151]),
    (1, 9, [10, 4, 7]),
    (5, 20, [25]),
    (2, 20, [22]),
    (6, 64, [6, 4]),  # These have a buffer of full length.
    (1, 64, [30, 41]),
    (9, 64, [64]),
]


def step(length, past, ends, packed=False, pairs=0, extras=(), dtype=np.float32):
    batch = len(ends)
    total = max(ends)
    projections = [normal(batch, length, heads * DEPTH, seed=n, dtype=dtype) for n, heads in enumerate((6, 2, 2))]
    angles = normal(160, pairs)
    optional = {
        "positions": integers(0, 100, batch, length, dtype=np.int64),
        "bias": normal(batch, 1, length, total, dtype=dtype),
        "sink": Weight(normal(6, dtype=dtype) + 1),
    }
    return [
        *([np.concatenate(projections, 2), None, None] if packed else projections),
        *(normal(batch, 2, past, DEPTH, seed=seed, dtype=dtype) for seed in (3, 4)),
        np.int32(ends) - 1,
        np.array(total, np.int32),
        *(Weight(function(angles).astype(dtype)) if pairs else None for function in (np.cos, np.sin)),
        *(x if name in extras else None for name, x in optional.items()),
    ]


def check(calls, options=None, oracle_calls=None, **attributes):
    """What lies past the end of a row is unspecified."""
    attributes |= HEADS | {"do_rotary": int(calls[0][7] is not None)}
    module = tilecast.compile(node_model("GroupQueryAttention", calls, "y,keys,values", **attributes), **options or {})
    oracle_calls = oracle_calls or calls
    session = plain_session(node_model("GroupQueryAttention", oracle_calls, "y,keys,values", **attributes))
    for call, oracle_call in zip(calls, oracle_calls, strict=True):
        actual = module.run(list(feeds(call).values()))
        expected = session.run(None, feeds(oracle_call))
        assert [x.shape for x in actual] == [x.shape for x in expected]
        for row, end in enumerate(call[5] + 1):
            count = call[16][row] if len(call) > 16 else end
            assert_close(actual[0][row, :count], expected[0][row, :count])
            for got, want in zip(actual[1:], expected[1:], strict=True):
                assert_close(got[row, :, :end], want[row, :, :end])
    return module


@pytest.mark.slow
@pytest.mark.parametrize(
    ("inputs", "attributes"),
    [
        ({}, {}),
        ({"packed": True, "pairs": 16}, {"scale": 0.3}),
        ({"pairs": 8}, {"rotary_interleaved": 1}),
        ({"pairs": 8, "packed": True}, {"local_window_size": 4}),
        ({"pairs": 16, "extras": ["positions"]}, {}),
        ({"extras": ["bias"]}, {"softcap": 1.5}),
        ({"extras": ["sink"]}, {"local_window_size": 3}),
        ({}, {"smooth_softmax": 1}),
        ({}, {"causal": 0}),
        ({"pairs": 16, "dtype": np.float16}, {}),
    ],
    ids=str,
)
def test_prompts_and_steps(inputs, attributes):
    module = check([step(*each, **inputs) for each in STEPS], **attributes)
    assert categories(module).count("attention") == 1


@pytest.mark.slow
@pytest.mark.parametrize("extras", [[], ["bias", "sink"]], ids=str)
def test_a_cache_that_holds_only_a_window(extras):
    """Of 9 tokens. It loses them 4 at a time."""
    steps = [(5, 9, [5, 5]), (30, 9, [30]), (1, 9, [9, 10, 13, 14, 77]), (7, 9, [20])]
    calls = [step(*each, pairs=16, extras=extras) for each in steps]
    attributes = HEADS | {"do_rotary": 1, "sliding_window_cache": 1, "local_window_size": 6}
    model = node_model("GroupQueryAttention", calls, "y,keys,values", **attributes)
    module = tilecast.compile(model)
    for call in calls:
        actual = module(**feeds(call))
        expected = plain_session(model).run(None, feeds(call))
        for row, end in enumerate(call[5] + 1):
            assert_close(actual[0][row, :end], expected[0][row, :end])
            held = end + max(end - 9, 0) // -4 * 4
            for got, want in zip(actual[1:], expected[1:], strict=True):
                assert_close(got[row, :, :held], want[row, :, :held])


@pytest.mark.slow
def test_chunks_with_padding():
    chunks = [(8, 64, [20, 5, 33], [8, 5, 2]), (1, 64, [9, 12], [1, 0])]
    calls = [[*step(*each[:3], pairs=16), *[None] * 4, np.int32(each[3])] for each in chunks]
    check(calls, local_window_size=6)


@pytest.mark.slow
def test_norms_of_queries_and_keys():
    def normalised(x, scale):
        heads = x.reshape(*x.shape[:2], -1, DEPTH)
        return (heads / np.sqrt((heads**2).mean(-1, keepdims=True) + 1e-6) * scale).reshape(x.shape)

    scales = [normal(DEPTH, seed=seed) for seed in range(2)]
    plain = [step(*each, pairs=16) for each in STEPS[:3]]
    calls = [[*call, None, None, *map(Weight, scales)] for call in plain]
    check(calls, oracle_calls=[[*map(normalised, call, scales), *call[2:]] for call in plain])


@pytest.mark.slow
@pytest.mark.parametrize("which", [1, 2])
def test_scores_are_shown(which):
    call = step(5, 20, [25], extras=["bias"])
    model = node_model("GroupQueryAttention", [call], "y,keys,values,scores", qk_output=which, softcap=2.0, **HEADS)
    assert_close(tilecast.compile(model)(**feeds(call))[3], plain_session(model).run(None, feeds(call))[3])


@pytest.mark.slow
@pytest.mark.parametrize("extras", [[], ["sink"]], ids=str)
def test_it_is_one_attention_on_a_gpu(two_gpus, extras):
    calls = [step(*each, packed=True, pairs=16, extras=extras, dtype=np.float16) for each in (STEPS[0], STEPS[3])]
    assert categories(check(calls, two_gpus, local_window_size=5)).count("attention") == 1


def test_a_decoder_step_and_lengths_that_do_not_fit():
    calls = [step(*each, packed=True, pairs=16) for each in STEPS]
    module = check(calls)
    assert categories(module).count("attention") == 1
    for lengths, total in ([-1], 151), ([151], 151), ([159], 160):
        with pytest.raises(tilecast.InputError, match="seqlens_k must"):
            module(**feeds(calls[2]) | {"x5": np.int32(lengths), "x6": np.array(total, np.int32)})
