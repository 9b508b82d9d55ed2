"""Small encoders, decoders and CNNs with random weights, from PyTorch and from ONNX, with dynamic dimensions."""

import pytest
import torch
from support import categories, relative_error
from support.architectures import ARCHITECTURES, build, inputs
from torch.export import Dim

import tilecast

SLOW = "Roberta", "MPNet", "GPTNeoX", "Bit", "MobileNetV2", "Bloom", "Swin", "Wav2Vec2"  # Each has quicker kin.


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n in SLOW)) for n in ARCHITECTURES])
@pytest.mark.sampled
def test_architecture(name):
    kind, net = build(name)
    example = inputs(kind, 2, 11)
    dimensions = {0: Dim.DYNAMIC, 1: Dim.DYNAMIC} if kind == "text" else {0: Dim.DYNAMIC}
    with torch.no_grad():
        program = torch.export.export(net, example, dynamic_shapes=[dimensions] * len(example))
        modules = [tilecast.compile(program), tilecast.compile(torch.onnx.export(program, verbose=False).model_proto)]
        for batch, length in ((1, 3 if name == "Bart" else 1), (3, 37)):
            args = inputs(kind, batch, length)
            for module in modules:
                assert relative_error(module(*args), net(*args)) < 1e-4
    if name not in ("ResNet", "ConvNext", "MobileNetV2", "Bit"):
        assert all("attention" in categories(module) for module in modules)


@pytest.mark.parametrize(
    ("name", "opset"), [("Bert", 14), ("Llama", 17), ("ResNet", 11), ("ConvNext", 13), ("ViT", 17)]
)
@pytest.mark.sampled
def test_architecture_from_the_torchscript_exporter(name, opset, tmp_path):
    kind, net = build(name)
    names = ["x", "mask"] if kind == "text" else ["x"]
    axes = {name: {0: "batch", 1: "length"} if kind == "text" else {0: "batch"} for name in names}
    path = tmp_path / "model.onnx"
    torch.onnx.export(
        net, inputs(kind, 2, 11), path, dynamo=False, opset_version=opset, input_names=names, dynamic_axes=axes
    )
    args = inputs(kind, 3, 37)
    with torch.no_grad():
        assert relative_error(tilecast.compile(path)(*args), net(*args)) < 1e-4
