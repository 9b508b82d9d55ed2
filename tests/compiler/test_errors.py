"""Bad input is refused with its place and its cause."""

import io
import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from support import as_module, assert_same, onnx_model, randn
from torch import nn

import tilecast
from tilecast import InputError, UnsupportedError


def test_all_unsupported_onnx_ops_come_in_one_message():
    model = onnx_model(
        """(float[2, 2] x) => (float[2, 2] y) {
        [first] a = custom.Mystery(x)  b = Relu(a)  [second] c = StringNormalizer(b)  [third] d = custom.Mystery(c)
        [fourth] e = Resize<mode = "sinc">(cube)  y = Add(d, e)
    }""",
        cube=np.zeros((1, 1, 2), "f"),
    )
    with pytest.raises(UnsupportedError) as caught:
        tilecast.compile(model)
    assert str(caught.value).splitlines()[1:] == [
        "  custom.Mystery at node 'first', 'third': unknown operation",
        "  StringNormalizer at node 'second': not implemented",
        "  Resize at node 'fourth': the mode 'sinc' is not implemented",
        "Export it again with other operations in their place, or without that part.",
    ]


def test_all_unsupported_torch_ops_come_in_one_message():
    with pytest.raises(UnsupportedError, match=r"(?s)i0.*'i0' \(\w+\.py:\d+\).*igamma.*'igamma'"):
        tilecast.compile(as_module(lambda x: x.i0().relu().igamma(x)), (randn(3),))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = MatMul(x, x)", "MatMul 'y': the inner dimensions .* 3 and 2"),
        ("y = Add(x, w)", "Add 'y': dimensions of 3 and 4"),
        ("y = Add(x, i)", "Add 'y': its inputs must be of one type, but they are f32 and i64"),
        ("y = Exp(i)", "Exp 'y': its input input cannot be of type i64"),
        ("y = Relu(nowhere)", "Relu 'y': 'nowhere' is used, but"),
        ("y = Softmax<axis = 2>(x)", "Softmax 'y': axis 2 is out of range"),
        ("y = Concat(x, x)", "Concat 'y': the attribute 'axis' is missing"),
        ("y = Gather(x, i)", "Gather 'y': index 7 is out of range for a dimension of 2"),
        ("y = Conv(x, w)", "Conv 'y': "),
    ],
)
def test_malformed_onnx(body, message):
    with pytest.raises(InputError, match=message):
        tilecast.compile(onnx_model(f"(float[2, 3] x) => (float[2, 3] y) {{ {body} }}", w=np.ones(4, "f"), i=7))


@pytest.mark.parametrize("name", ["model.onnx", "model.pt2"])
@pytest.mark.parametrize("contents", [None, b"", b"not a model at all"])
def test_files_that_are_no_models(tmp_path, name, contents):
    if contents is not None:
        (tmp_path / name).write_bytes(contents)
    with pytest.raises(InputError, match=name):
        tilecast.compile(tmp_path / name)


def test_wrong_arguments_to_compile():
    net = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout())
    for call, error, message in [
        (lambda: tilecast.compile(42), InputError, "cannot compile a int"),
        (lambda: tilecast.compile(net), InputError, "needs example inputs"),
        (lambda: tilecast.compile(net, (randn(2, 3),)), UnsupportedError, r"training mode.*\.eval\(\)"),
        (lambda: tilecast.compile(nn.Linear(4, 4), (randn(2, 3),)), InputError, "could not trace"),
        (lambda: tilecast.compile(net, (randn(2, 3),), target="pentium"), InputError, "'pentium'.*znver4"),
        (lambda: tilecast.compile(net, (randn(2, 3),), threads=0), InputError, "threads must be"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_wrong_inputs_name_what_was_expected_and_what_came():
    module = tilecast.compile(onnx_model("(float[n, 3] x, float[n, 3] mask) => (float[n, 3] y) { y = Mul(x, mask) }"))
    x = np.ones((2, 3), "f")
    for args, kwargs, message in [
        ((x, x.astype("d")), {}, r"input 'mask' must be float32\[n, 3\], but is float64\[2, 3\]"),
        ((x.T, x), {}, r"input 'x' must be float32\[n, 3\], but is float32\[3, 2\]"),
        ((x[0], x), {}, r"input 'x' must be float32\[n, 3\], but is float32\[3\]"),
        ((x, x[:1]), {}, r"input 'mask' .* float32\[1, 3\], and input 'x' makes n 2"),
        ((x, [1, 2]), {}, "input 'mask' must be an array or a tensor, but is of type list"),
        ((x,), {}, "input 'mask' is missing"),
        ((x, x, x), {}, "3 inputs were given"),
        ((x,), {"masc": x}, "input 'masc' is unknown; the model takes 'x', 'mask'"),
        ((x, x), {"x": x}, "input 'x' is given twice"),
    ]:
        with pytest.raises(InputError, match=message):
            module(*args, **kwargs)


@pytest.mark.parametrize("bad", [10, -1, 2**40, 2**63 - 1, -(2**63)])
def test_a_token_past_the_table_is_an_error(bad):
    net = nn.Embedding(10, 16)
    ids = torch.tensor([[1, 2, 9]])
    module = tilecast.compile(net, (ids,))
    with pytest.raises(InputError, match=f"embedding.*index {bad} is out of range for a dimension of 10"):
        module(torch.tensor([[1, bad, 9]]))
    assert_same(module(ids), net(ids).detach())


def test_onnx_indices_wrap_once_and_are_checked_even_when_computed():
    model = onnx_model(
        "(int64[2] i) => (float[2] y) { j = Mul(i, i) k = Sub(i, j) y = Gather(t, k) }", t=np.arange(6, dtype="f")
    )
    module = tilecast.compile(model)
    assert module(np.array([2, 3])).tolist() == [4, 0]
    with pytest.raises(InputError, match="Gather 'y': index -12 is out of range for a dimension of 6"):
        module(np.array([2, 4]))


class Touches:
    """Creates a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def saved_by_torch(value):
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def pickled_weight(files, marker):
    config = json.loads(files["data/weights/model_weights_config.json"])
    config["config"]["weight"]["use_pickle"] = True
    files["data/weights/model_weights_config.json"] = json.dumps(config)
    files[f"data/weights/{config['config']['weight']['path_name']}"] = saved_by_torch(Touches(marker))


def pickled_constant(files, marker):
    entry = {"path_name": "opaque_obj_0", "is_param": False, "use_pickle": True, "tensor_meta": None}
    files["data/constants/model_constants_config.json"] = json.dumps({"config": {"thing": entry}})
    files["data/constants/opaque_obj_0"] = pickle.dumps(Touches(marker))


def pickled_sample(files, marker):
    files["data/sample_inputs/model.pt"] = saved_by_torch(((Touches(marker),), {}))


def code_in_a_size(files, marker):
    files["models/model.json"] = files["models/model.json"].replace(
        b"Symbol(", f"open('{marker}', 'w') and Symbol(".encode()
    )


def code_in_a_name(files, marker):
    files["models/model.json"] = files["models/model.json"].replace(b'"input"', f"\"x=open('{marker}', 'w')\"".encode())


@pytest.mark.parametrize("plant", [pickled_weight, pickled_constant, pickled_sample, code_in_a_size, code_in_a_name])
def test_reading_a_pt2_runs_no_code_from_it(tmp_path, plant):
    path, marker = tmp_path / "model.pt2", tmp_path / "marker"
    torch.export.save(
        torch.export.export(nn.Linear(3, 2), (randn(4, 3),), dynamic_shapes=({0: torch.export.Dim("n")},)), path
    )
    with zipfile.ZipFile(path) as archive:
        files = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    plant(files, marker)
    with zipfile.ZipFile(path, "w") as archive:
        for name, contents in files.items():
            archive.writestr(f"model/{name}", contents)
    with pytest.raises(InputError, match=r"model\.pt2.*could run code"):
        tilecast.compile(path)
    assert not marker.exists()


@pytest.mark.parametrize("kind", ["int32", "int64"])
def test_one_index_among_many_is_checked_to_the_last_place(kind):
    model = onnx_model(f"(float[n] x, {kind}[m] i) => (float[m] y) {{ y = Gather(x, i) }}")
    module = tilecast.compile(model)
    x = np.arange(6, dtype="f")
    limits = np.iinfo(kind)
    assert module(x[:0], np.zeros(0, kind)).shape == (0,)
    for count in 1, 31, 300:
        ids = np.resize([-6, 5, 0, -1], count).astype(kind)
        np.testing.assert_array_equal(module(x, ids), x[ids])
        for bad in 6, -7, limits.min, limits.max:
            ids[-1] = bad
            with pytest.raises(InputError, match=f"index {bad} is out of range for a dimension of 6"):
                module(x, ids)
