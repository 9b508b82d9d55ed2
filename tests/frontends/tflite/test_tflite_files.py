"""TFLite files as a whole: signatures, where the weights lie, and refusals."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from support.command_line import command
from support.tflite_graphs import SAME, Graph, assert_matches, check, interpreter_for, invoke, options

import tilecast
from tilecast.frontends import sources


def dense_layer(rows=4):
    g = Graph()
    g.op("FULLY_CONNECTED", g.input(2, 512, name="x"), g.weights(rows, 512), g.weights(rows), options("FullyConnected"))
    return g


def test_a_signature_names_inputs_outputs_and_dynamic_dimensions():
    g = Graph()
    image = g.input(1, 1, 1, 3, shapeSignature=[-1, -1, -1, 3])
    gain = g.input(1)
    y = g.op(
        "CONV_2D", image, g.weights(4, 3, 3, 3), g.weights(4), options("Conv2D", padding=SAME, stride_h=2, stride_w=2)
    )
    scaled, shape = g.op("MUL", y, gain), g.op("SHAPE", y, options("Shape", out_type=2), to="int32")
    g.sign("serving_default", {"gain": gain, "image": image}, {"extent": shape, "features": scaled})
    contents = g.file()
    module = tilecast.compile(contents)
    assert list(module.functions) == ["serving_default"]
    assert [x.name for x in (*module.inputs, *module.outputs)] == ["image", "gain", "features", "extent"]
    for size in (1, 7, 8, 3), (3, 4, 5, 3):
        feeds = {"image": g.random(size), "gain": g.random([1])}
        expected = interpreter_for(contents).get_signature_runner()(**feeds)
        for name, actual in zip(["features", "extent"], module(**feeds), strict=True):
            assert_matches(name, actual, [expected[name]])
    fixed = tilecast.compile(contents, dims={"image_dim0": 2}, outputs=["extent"])
    assert fixed(g.random([2, 4, 4, 3]), g.random([1])).tolist() == [2, 2, 2, 4]


def test_a_file_without_signatures_has_the_names_of_its_tensors():
    module = check(dense_layer())
    assert (module.name, module.inputs[0].name, module.outputs[0].name) == ("main", "x", "FULLY_CONNECTED_0")


def test_the_commands_take_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    g = dense_layer()
    (tmp_path / "model.tflite").write_bytes(g.file())
    np.save("x.npy", g.feeds[0])
    np.save("y.npy", invoke(interpreter_for(g.file()), g.feeds)[0])
    assert command("compile model.tflite -o model.tcm")[0] in (0, None)
    for name in "model.tflite", "model.tcm":
        assert command(f"run {name} --input @x.npy --expected_output @y.npy")[0] in (0, None)


def test_weights_after_the_flatbuffer_are_read_in_place_and_not_cached(tmp_path, monkeypatch):
    g = dense_layer(512)
    expected = invoke(interpreter_for(g.file()), g.feeds)
    buffer = g.model.buffers[1]
    data = buffer.data.tobytes()
    buffer.data, buffer.offset, buffer.size = None, 2**14, len(data)
    path = tmp_path / "large.tflite"
    path.write_bytes(g.packed().ljust(2**14, b"\0") + data)
    monkeypatch.setenv("TILECAST_CACHE_DIR", str(tmp_path / "cache"))
    assert_matches("cold", tilecast.compile(path)(*g.feeds), expected)
    (entry,) = (tmp_path / "cache" / "models").iterdir()
    assert entry.stat().st_size < len(data) / 8
    monkeypatch.setattr("tilecast.compiler.pipeline.import_model", None)
    assert_matches("warm", tilecast.compile(path)(*g.feeds), expected)
    monkeypatch.undo()
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(tilecast.InputError, match=r"large\.tflite is damaged: it has \d+ bytes, but its data ends at"):
        tilecast.compile(path)


@pytest.mark.parametrize("block", [1, 4])
def test_sparse_weights(block):
    g = Graph()
    kept = g.rng.random((6, 16 // block)) < 0.4

    def level(size=0, *vectors):
        table = schema.DimensionMetadataT(int(bool(vectors)), size)
        if vectors:
            table.arraySegmentsType, table.arraySegments = 1, schema.Int32VectorT(vectors[0].tolist())
            table.arrayIndicesType, table.arrayIndices = 3, schema.Uint8VectorT(vectors[1].tolist())
        return table

    levels = [level(6), level(0, np.cumsum([0, *kept.sum(1)]), kept.nonzero()[1])]
    sparsity = schema.SparsityParametersT([0, 1], [], levels)
    if block > 1:
        sparsity = schema.SparsityParametersT([0, 1, 2], [1], [*levels, level(block)])
    g.op("DENSIFY", g.tensor([6, 16], data=g.random([kept.sum(), block]).tobytes(), sparsity=sparsity))
    check(g)


def test_one_message_names_all_that_is_unsupported():
    g = Graph()
    g.op("LSH_PROJECTION", g.op("RELU", g.op("FlexErfinv", g.input(3))))
    g.op("OwnOperator", g.input(3))
    g.table.inputs.append(g.tensor([1], "string", name="words").index)
    with pytest.raises(tilecast.UnsupportedError) as caught:
        tilecast.compile(g.packed())
    assert str(caught.value).splitlines()[1:-1] == [
        "  input at node 'words': the element type string is not supported",
        "  FlexErfinv at node 'FlexErfinv_0': a Flex op needs TensorFlow itself; "
        "convert the model with TFLITE_BUILTINS alone, or to ONNX or StableHLO",
        "  LSH_PROJECTION at node 'LSH_PROJECTION_2': not implemented",
        "  OwnOperator at node 'OwnOperator_3': not implemented",
    ]


@pytest.mark.parametrize("field", ["builtinCode", "deprecatedBuiltinCode"])
def test_either_field_may_name_an_operator(field):
    g = dense_layer()
    setattr(g.model.operatorCodes[0], field, 0)
    check(g)


def test_a_wrong_operator_is_named():
    g = Graph()
    g.op("ADD", g.input(3), g.input(4))
    with pytest.raises(tilecast.InputError, match="ADD 'ADD_0': dimensions of 3 and 4 cannot be broadcast together"):
        tilecast.compile(g.packed())


@pytest.mark.parametrize("length", [0, 6, 40, 4000])
def test_a_file_that_is_cut_short(length, tmp_path):
    (tmp_path / "cut.tflite").write_bytes(dense_layer().packed()[:length])
    with pytest.raises(tilecast.InputError, match=r"cut\.tflite is .*damaged"):
        tilecast.compile(tmp_path / "cut.tflite")


def test_without_the_schema_it_names_the_extra(monkeypatch):
    monkeypatch.setattr(sources, "find_spec", lambda name: None)
    with pytest.raises(tilecast.UnsupportedError, match="install Tilecast with its 'tflite' extra"):
        tilecast.compile(dense_layer(3).packed())
