"""`dims` and `outputs`, for each front end."""

import numpy as np
import onnx
import pytest
import torch
from support import as_module, onnx_model, randn
from support.command_line import command

import tilecast

X = randn(2, 3).numpy()
MODEL = onnx_model(
    """(float[batch, ?] x, float[batch, 1] z) => (float[batch, ?] y, float[?] other) {
        hidden = Relu(x)
        y = Add(hidden, z)
        other = custom.Unknown(y)
    }"""
)


def test_onnx_keeps_only_what_the_outputs_need():
    before = MODEL.SerializeToString()
    module = tilecast.compile(MODEL, dims={"batch": 2, "x_dim1": 3}, outputs=["y", "hidden"])
    assert [spec.shape for spec in (*module.inputs, *module.outputs)] == [(2, 3), (2, 1), (2, 3), (2, 3)]
    y, hidden = module(X, X[:, :1])
    np.testing.assert_array_equal(hidden, np.maximum(X, 0))
    np.testing.assert_array_equal(y, hidden + X[:, :1])
    assert MODEL.SerializeToString() == before
    np.testing.assert_array_equal(tilecast.compile(before, outputs=["hidden"])(X, X[:, :1]), hidden)


def test_a_fixed_dimension_settles_a_rank():
    model = onnx_model("(float[n, 3] x) => (float[3] y) { y = Squeeze(x) }")
    assert tilecast.compile(model, dims={"n": 2})(X).shape == (2, 3)
    assert tilecast.compile(model, dims={"n": 1})(X[:1]).shape == (3,)


def test_pytorch_keeps_its_updates():
    def function(x, counter):
        counter += 1
        return x.sin(), x.cos(), x.exp()

    counter = torch.zeros(1)
    shapes = [({0: torch.export.Dim("rows", max=9)}, None)]
    program = torch.export.export(as_module(function), (torch.from_numpy(X), counter), dynamic_shapes=shapes)
    whole = tilecast.compile(program)
    rows = whole.inputs[0].shape[0]
    names = [spec.name for spec in whole.outputs if len(spec.shape) == 2]
    module = tilecast.compile(program, dims={rows: 5}, outputs=[names[2], names[0]])
    x = randn(5, 3)
    counter.zero_()
    torch.testing.assert_close(module(x, counter), (x.exp(), x.sin()))
    assert (module.inputs[0].shape, counter.item()) == ((5, 3), 1)
    with pytest.raises(tilecast.InputError, match="must be at most 9, but is 10"):
        tilecast.compile(program, dims={rows: 10})


def test_mlir(tmp_path):
    path = tmp_path / "f.mlir"
    path.write_text(
        """func.func @main(%x: tensor<?x3xf32>) -> (tensor<?x3xf32>, tensor<?x3xf32>) {
            %y = stablehlo.negate %x : tensor<?x3xf32>
            return %x, %y : tensor<?x3xf32>, tensor<?x3xf32>
        }"""
    )
    module = tilecast.compile(path, dims={"arg0_dim0": 2}, outputs=[tilecast.compile(path).outputs[1].name])
    assert module.inputs[0].shape == (2, 3)
    np.testing.assert_array_equal(module(X), -X)
    with pytest.raises(tilecast.InputError, match="no dynamic dimension 'batch'; it has 'arg0_dim0'"):
        tilecast.compile(path, dims={"batch": 2})
    with pytest.raises(tilecast.InputError, match="no output 'y'; it has"):
        tilecast.compile(path, outputs=["y"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dims": {"rows": 1}}, "no dynamic dimension 'rows'; it has 'batch', 'x_dim1'"),
        ({"dims": {"batch": -1}}, "'batch' must be a whole number"),
        ({"dims": {"batch": 1.5}}, "'batch' must be a whole number"),
        ({"dims": [1]}, "dims must map"),
        ({"outputs": ["logits"]}, "no value 'logits'; its outputs are 'y', 'other'"),
        ({"outputs": []}, "one or more different names"),
        ({"outputs": ["y", "y"]}, "one or more different names"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(tilecast.InputError, match=message):
        tilecast.compile(MODEL, **options)


def test_the_command(tmp_path):
    onnx.save(MODEL, tmp_path / "m.onnx")
    assert command("compile --dim batch=4 --keep hidden", str(tmp_path / "m.onnx"))[0] == 0
    (output,) = tilecast.load(tmp_path / "m.tcm").outputs
    assert (output.name, output.shape) == ("hidden", (4, "x_dim1"))
