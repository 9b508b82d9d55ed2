"""TFLite's subgraphs, variables and recurrent layers, against LiteRT."""

import numpy as np
import pytest
from flatbuffers import flexbuffers
from support.tflite_graphs import KERNELS, RELU, TANH, Graph, check, interpreter_for, options

import tilecast


def applying(g, name, count=2, shape=(), dtype="float32"):
    inner = Graph(g)
    inner.op(name, *(inner.input(*shape, dtype=dtype) for _ in range(count)), to=[inner.tensor(shape)])
    return inner.number


def loop_and_branches(g):
    condition, body = Graph(g), Graph(g)
    count, _, _ = condition.feed(0), condition.input(1, 3), condition.input(1, 3)
    condition.op("LESS", count, 4, to="bool")
    count, rows, row = body.feed(0), body.input(1, 3), body.input(1, 3)
    longer = body.op("CONCATENATION", body.op("TANH", rows), row, options("Concatenation"))
    body.gives(body.op("ADD", count, 1), longer, row)
    how = options("While", cond_subgraph_index=condition.number, body_subgraph_index=body.number)
    g.op("WHILE", g.feed(1), g.input(1, 3), g.weights(1, 3), how, to=["int32", "float32", "float32"])
    sides = options(
        "If", then_subgraph_index=applying(g, "ADD", shape=[4]), else_subgraph_index=applying(g, "MUL", shape=[4])
    )
    for holds in False, True:
        g.op("IF", g.feed([holds]), g.input(4), g.input(4), sides, to="float32")


def stablehlo(g):
    x = g.input(4, 5)
    called = options(
        "StableHLOComposite",
        name="own.product",
        composite_attributes=list(flexbuffers.Dumps({})),
        decomposition_subgraph_index=applying(g, "MUL", shape=[4, 5]),
    )
    g.op("STABLEHLO_COMPOSITE", x, x, called, to=[g.tensor([4, 5])])
    widths = options("StablehloPad", edge_padding_low=[1, -1], edge_padding_high=[0, 2], interior_padding=[1, 0])
    g.op("STABLEHLO_PAD", x, 0.5, widths)
    rows = g.feed([[3], [0], [3]])
    along = {"index_vector_dim": 1, "indices_are_sorted": False}
    picked = options(
        "StablehloGather", offset_dims=[1], collapsed_slice_dims=[0], start_index_map=[0], slice_sizes=[1, 4], **along
    )
    g.op("STABLEHLO_GATHER", x, rows, picked, to=[g.tensor([3, 4])])
    along |= {"update_window_dims": [1], "inserted_window_dims": [0], "scatter_dims_to_operand_dims": [0]}
    added = options("StablehloScatter", update_computation_subgraph_index=applying(g, "STABLEHLO_ADD"), **along)
    g.op("STABLEHLO_SCATTER", x, rows, g.input(3, 5), added)
    windows = {"window_dimensions": [2, 3], "window_strides": [1, 2], "padding": [0, 1, 1, 1]}
    windows |= {
        "base_dilations": [1, 1],
        "window_dilations": [2, 1],
        "body_subgraph_index": applying(g, "STABLEHLO_MAXIMUM"),
    }
    g.op("STABLEHLO_REDUCE_WINDOW", x, -9.0, options("StablehloReduceWindow", **windows))
    for algorithm in range(3):
        results = [g.tensor([2], "uint64"), g.tensor([2, 6], "uint32")]
        state = g.feed(np.array([5, 7], np.uint64))
        g.op("STABLEHLO_RNG_BIT_GENERATOR", state, options("StablehloRngBitGenerator", algorithm=algorithm), to=results)


@pytest.mark.parametrize("build", [loop_and_branches, stablehlo])
def test_subgraphs(build):
    graph = Graph()
    build(graph)
    check(graph)


def test_a_case_out_of_range_takes_the_last_branch():
    g = Graph()
    cases = options("StablehloCase", branch_subgraph_indices=[applying(g, name) for name in ("ADD", "SUB", "MUL")])
    g.op("STABLEHLO_CASE", g.feed(0), 5.0, 3.0, cases, to="float32")
    module = tilecast.compile(g.packed())
    assert [module(np.array(n, np.int32)).item() for n in range(-1, 4)] == [15, 8, 2, 15, 15]


def handle(g):
    return g.op("VAR_HANDLE", options("VarHandle", shared_name="total", container=""), to="resource")


@pytest.mark.parametrize("is_computed", [False, True])
def test_signatures_share_their_variables(is_computed):
    adding = Graph()
    reading, start = Graph(adding), Graph(adding)
    first = start.op("NEG", start.weights(3)) if is_computed else start.weights(3)
    start.op("ASSIGN_VARIABLE", handle(start), first, to=[])
    for g, name, combine in (adding, "add", "ADD"), (reading, "read", "MUL"):
        g.op("CALL_ONCE", options("CallOnce", init_subgraph_index=start.number), to=[])
        x = g.input(3)
        y = g.op(combine, g.op("READ_VARIABLE", handle(g), to=[g.tensor([3])])[0], x)
        if g is adding:
            g.op("ASSIGN_VARIABLE", handle(g), y, to=[])
        g.gives(y)
        g.sign(name, {"x": x}, {"y": y})
    module = tilecast.compile(adding.packed())
    oracle = interpreter_for(adding.packed(), "optimised")
    runners = {name: oracle.get_signature_runner(name) for name in ("add", "read")}
    x = np.float32([1, 2, 3])
    first = runners["read"](x=x)["y"]
    for name in "read", "add", "add", "read":
        np.testing.assert_allclose(module.function(name)(x=x), runners[name](x=x)["y"], 1e-6)
    module.reset_state()
    np.testing.assert_allclose(module.function("read")(x), first, 1e-6)


BATCH, STEPS, FEATURES, UNITS = 2, 5, 8, 12


def state(g, width, **given):
    return g.tensor([BATCH, width], isVariable=True, **given)


def matrix(g, rows, columns, is_hybrid=False):
    if is_hybrid:
        return g.weights(rows, columns, dtype="int8", grid=(0.004, 0))
    return g.weights(rows, columns, spread=0.4)


def cell(g, couples=False, peeps=False, outputs=UNITS, is_hybrid=False):
    """The 17 parameters of an LSTM."""

    def gates(make, count=4):
        return [None if couples and n == 0 else make() for n in range(count)]

    return [
        *gates(lambda: matrix(g, UNITS, FEATURES, is_hybrid)),
        *gates(lambda: matrix(g, UNITS, outputs, is_hybrid)),
        *gates(lambda: g.weights(UNITS) if peeps else None, 3),
        *gates(lambda: g.weights(UNITS)),
        *([matrix(g, outputs, UNITS), g.weights(outputs)] if outputs != UNITS else [None, None]),
    ]


def sequence(g, time_major):
    return g.input(*((STEPS, BATCH) if time_major else (BATCH, STEPS)), FEATURES)


def lstm(g, time_major=False, outputs=UNITS, norms=False, clip=0.0, **kind):
    how = {"fused_activation_function": TANH, "cell_clip": clip, "proj_clip": clip, "time_major": time_major}
    gains = [g.weights(UNITS) if norms else None for _ in range(4)]
    given = [*cell(g, outputs=outputs, **kind), state(g, outputs), state(g, UNITS), *gains]
    g.op("UNIDIRECTIONAL_SEQUENCE_LSTM", sequence(g, time_major), *given, options("UnidirectionalSequenceLSTM", **how))


def plain_cell(g):
    return matrix(g, UNITS, FEATURES), matrix(g, UNITS, UNITS), g.weights(UNITS), state(g, UNITS)


def single_steps(g):
    x = g.input(BATCH, FEATURES)
    g.op("RNN", x, *plain_cell(g), options("RNN", fused_activation_function=RELU))
    g.op("LSTM", x, *cell(g), state(g, UNITS), state(g, UNITS), options("LSTM", fused_activation_function=TANH))
    given = matrix(g, 6, FEATURES), g.weights(6, 2), g.weights(3), state(g, 12)
    g.op("SVDF", x, *given, options("SVDF", rank=2, fused_activation_function=RELU))


def plain_sequences(g):
    how = {"fused_activation_function": TANH}
    g.op("UNIDIRECTIONAL_SEQUENCE_RNN", sequence(g, False), *plain_cell(g), options("SequenceRNN", **how))
    further = sequence(g, True), matrix(g, UNITS, FEATURES), matrix(g, UNITS, FEATURES)
    both = options("BidirectionalSequenceRNN", time_major=True, **how)
    g.op(
        "BIDIRECTIONAL_SEQUENCE_RNN",
        sequence(g, True),
        *plain_cell(g),
        *plain_cell(g),
        *further,
        both,
        to=["float32"] * 2,
    )


def lstm_both_ways(g):
    for merges in False, True:  # LiteRT mixes up the states of a batch if it merges outputs that are not time-major.
        how = options(
            "BidirectionalSequenceLSTM", fused_activation_function=TANH, merge_outputs=merges, time_major=merges
        )
        given = *cell(g), *cell(g), *(state(g, UNITS) for _ in range(4)), *[None] * 9
        g.op("BIDIRECTIONAL_SEQUENCE_LSTM", sequence(g, merges), *given, how, to=["float32"] * (2 - merges))


def integer_lstm(g):
    grid = (1 / 128, -3)
    given = [matrix(g, UNITS, columns, True) for columns in [FEATURES] * 4 + [UNITS] * 4] + [None] * 3
    given += [g.constant(g.random([UNITS], "int32") // 4, (0.00016, 0)) for _ in range(4)] + [None] * 2
    given += [state(g, UNITS, dtype="int8", grid=grid), state(g, UNITS, dtype="int16", grid=(2**-11, 0)), *[None] * 4]
    how = options("UnidirectionalSequenceLSTM", fused_activation_function=TANH, cell_clip=10.0)
    x = g.input(BATCH, 200, FEATURES, dtype="int8", grid=(0.04, 5))
    inner = [*(g.tensor([0]) for _ in range(4)), g.tensor([0], "int8", grid)]
    g.op("UNIDIRECTIONAL_SEQUENCE_LSTM", x, *given, how, grid=grid, intermediates=inner)


LAYERS = {
    "lstm": lstm,
    "lstm with all extras": lambda g: lstm(g, True, 7, norms=True, clip=0.8, peeps=True),
    "lstm with coupled gates": lambda g: lstm(g, couples=True, peeps=True),
    "lstm of dynamic range": lambda g: lstm(g, is_hybrid=True),
    "lstm of integers": integer_lstm,
    "lstm both ways": lstm_both_ways,
    "single steps": single_steps,
    "plain sequences": plain_sequences,
}


@pytest.mark.sampled
@pytest.mark.parametrize("layer", LAYERS)
def test_recurrent_layers_keep_their_state(layer):
    graph = Graph()
    LAYERS[layer](graph)
    check(graph, list(KERNELS)[1:], calls=3)
