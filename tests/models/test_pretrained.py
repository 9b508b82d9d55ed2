"""The benchmark's models with their real weights, against eager PyTorch."""

import numpy as np
import pytest
import torch
from models import MAIN, export
from support import relative_error

import tilecast

pytestmark = pytest.mark.pretrained


@pytest.mark.parametrize("name", MAIN)
def test_from_onnx_and_from_pytorch(name, tmp_path):
    export(name, tmp_path)
    x, expected = np.load(tmp_path / "input.npy"), np.load(tmp_path / "expected.npy")
    for source in ([tmp_path / "model.onnx"], [tmp_path / "model.pt2"], [MAIN[name].build(), (torch.from_numpy(x),)]):
        assert relative_error(tilecast.compile(*source)(x), expected) < 1e-4


def test_one_minilm_module_serves_every_batch_and_length():
    model = MAIN["minilm"]
    net = model.build()
    dimensions = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=512)}
    with torch.no_grad():
        program = torch.export.export(net, (model.example((2, 16)),), dynamic_shapes=(dimensions,))
        for source in (program, torch.onnx.export(program, verbose=False).model_proto):
            module = tilecast.compile(source)
            for x in map(model.example, [(1, 1), (3, 37), (8, 256)]):
                assert relative_error(module(x), net(x)) < 1e-4
            with pytest.raises(tilecast.InputError, match="index 30522 is out of range"):
                module(torch.tensor([[101, 30522]]))
