"""Ways to build small models, and to compare Tilecast with an independent oracle."""

import ctypes
import mmap
import os

import numpy as np
import onnx
import onnx.parser
import torch
from torch.utils import _pytree as pytree

import tilecast
from tilecast.runtime.system.linux import libc

SEEDS = int(os.environ.get("TILECAST_FUZZ_SEEDS", 40))  # Of each random test.


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def as_module(function):
    return function.eval() if isinstance(function, torch.nn.Module) else Function(function)


def randn(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape))).to(dtype)


def randint(low, high, *shape, seed=0, dtype=torch.int64):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(seed + sum(shape))).to(dtype)


def fenced(tensor):
    """A copy that ends at an unreadable page, so that a read past its end is a crash rather than luck."""
    size = tensor.numel() * tensor.element_size()
    if not size:
        return tensor
    room = size + -size % mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, room + mmap.PAGESIZE), dtype=torch.uint8)
    assert libc().mprotect(ctypes.c_void_p(memory.data_ptr() + room), mmap.PAGESIZE, 0) == 0
    return memory[room - size : room].view(tensor.dtype).view(tensor.shape).copy_(tensor)


def assert_same(actual, expected, tolerance=None):
    """Floats agree to a few roundings of the largest magnitude; anything else agrees exactly."""
    actual, structure = pytree.tree_flatten(actual)
    expected, expected_structure = pytree.tree_flatten(expected)
    assert structure == expected_structure
    for got, want in zip(actual, expected, strict=True):
        if isinstance(want, torch.Tensor) and want.is_floating_point():
            slack = tolerance or {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3}.get(want.dtype, 2e-2)
            scale = float(want.nan_to_num(0, 0, 0).abs().max()) if want.numel() else 0
            torch.testing.assert_close(got, want, rtol=slack, atol=slack * min(scale, 1e3), equal_nan=True)
        else:
            torch.testing.assert_close(got, want, rtol=0, atol=0)


def check(function, *args, tolerance=None, **options):
    """Compile a function or module for these inputs, and compare it with eager PyTorch."""
    net = as_module(function)
    module = tilecast.compile(net, args, **options)
    with torch.no_grad():
        assert_same(module(*map(fenced, args)), net(*args), tolerance)
    return module


def categories(module):
    return [dispatch.name.split("_", 3)[3].rsplit("_", 2)[0] for dispatch in module.dispatches]


def onnx_model(text, opset=20, **weights):
    """A model from ONNX's text syntax, as in `(float[2] x) => (float[2] y) { y = Relu(x) }`."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "custom" : 1]> main {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), name) for name, v in weights.items())
    return model


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.sqrt(np.square(actual - expected).sum() / np.square(expected).sum())
