"""NVIDIA's own bindings, over a stand-in for the driver that hands launches to the emulator.

The bindings' releases differ in what their functions take and give. Run as a script, this file is the process that
loads them, since they keep the first driver that they find.
"""

import ctypes
import struct
import subprocess
import sys
from collections import Counter
from ctypes import c_float, c_int, c_int64

import numpy as np

import tilecast
from tilecast import emulator
from tilecast.emulator.memory import GlobalMemory
from tilecast.runtime.machine import bytes_at
from tilecast.support.launch import TensorMap

FUNCTION = ctypes.CFUNCTYPE(c_int, *[c_int64] * 12)
LIBRARY = """
void *(*look_up)(const char *, int);
int cuGetProcAddress_v2(const char *name, void **found, int version) { *found = look_up(name, version); return 0; }
"""
# The compute capability, the units, and the shared memory of a block.
ATTRIBUTES = {75: 9, 76: 0, 16: 4, 97: 227 * 1024}
WEIGHTS = (np.arange(64 * 48).reshape(64, 48) % 5).astype(np.float16)


def put(address, value, kind=c_int64):
    kind.from_address(address).value = value


def read(layout, address):
    return struct.unpack(layout, bytes_at(address, struct.calcsize(layout)))


class Driver:
    """Its methods have the names and parameters of the C functions. Those that it lacks succeed and do nothing."""

    def __init__(self, path):
        self.memory = GlobalMemory()
        self.calls = Counter()
        self.objects = [None]  # A handle is a position in this.
        self.captured = None
        self.callbacks = [ctypes.CFUNCTYPE(c_int64, ctypes.c_char_p, c_int)(self.look_up)]
        c_int64.in_dll(ctypes.CDLL(path), "look_up").value = ctypes.cast(self.callbacks[0], ctypes.c_void_p).value

    def look_up(self, name, version):
        def function(*arguments):
            self.calls[name.decode()] += 1
            getattr(self, name.decode(), lambda *_: None)(*arguments)
            return 0

        if name == b"cuStreamGetCaptureInfo" and version >= 12030:
            name = b"cuStreamGetCaptureInfo_v3"
        self.callbacks.append(FUNCTION(function))
        return ctypes.cast(self.callbacks[-1], ctypes.c_void_p).value

    def handle(self, thing):
        self.objects.append(thing)
        return len(self.objects) - 1

    def cuDeviceGetCount(self, count, *_):
        put(count, 1, c_int)

    def cuDeviceGetName(self, name, *_):
        ctypes.memmove(name, b"card\0", 5)

    def cuDeviceGetAttribute(self, value, attribute, *_):
        put(value, ATTRIBUTES[attribute % 2**32], c_int)

    def cuEventElapsedTime(self, milliseconds, *_):
        put(milliseconds, 20, c_float)

    def cuMemAlloc(self, result, size, *_):
        put(result, self.memory.allocate(size))

    def cuMemcpyHtoDAsync(self, target, source, size, *_):
        self.memory.view(target, size)[:] = bytes_at(source, size)

    def cuMemcpyDtoHAsync(self, target, source, size, *_):
        bytes_at(target, size)[:] = self.memory.view(source, size)

    def cuModuleLoadDataEx(self, result, text, *_):
        put(result, self.handle(ctypes.string_at(text).decode()))

    def cuModuleGetFunction(self, result, module, name, *_):
        put(result, self.handle(emulator.read_kernel(self.objects[module], ctypes.string_at(name).decode())))

    def cuTensorMapEncodeTiled(self, result, kind, rank, address, extents, strides, box, _, __, swizzle, *___):
        rank %= 2**32
        item_bytes = {0: 1, 1: 2, 2: 4}[kind % 2**32]
        shape = read(f"{rank}Q", extents), read(f"{rank - 1}Q", strides), read(f"{rank}I", box)
        put(result, -self.handle(TensorMap(address, item_bytes, *shape, swizzle % 2**32 > 0)))

    def launch(self, function, geometry, parameters):
        kernel = self.objects[function]
        words = [read("q", place)[0] for place in read(f"{len(kernel.facts['parameters'])}q", parameters)]
        arguments = [self.objects[-word] if word < 0 else word for word in words]
        return lambda: emulator.run(
            kernel, emulator.Grid(geometry[:3], geometry[3:6], geometry[6]), arguments, self.memory
        )

    def cuLaunchKernelEx(self, config, function, parameters, *_):
        launch = self.launch(function, read("7I", config), parameters)
        launch() if self.captured is None else self.captured.append(launch)

    def cuStreamBeginCapture(self, *_):
        self.captured = []

    def cuStreamGetCaptureInfo(self, stream, status, number, graph, nodes, count, *_):
        self.last_node = c_int64(len(self.captured))
        put(status, 1, c_int)
        put(nodes, ctypes.addressof(self.last_node))
        put(count, 1)

    def cuStreamGetCaptureInfo_v3(self, stream, status, number, graph, nodes, edges, count, *_):
        self.edge = c_int64()
        put(edges, ctypes.addressof(self.edge))
        self.cuStreamGetCaptureInfo(stream, status, number, graph, nodes, count)

    def cuStreamEndCapture(self, stream, graph, *_):
        put(graph, self.handle(self.captured))
        self.captured = None

    def cuGraphInstantiateWithFlags(self, result, graph, *_):
        put(result, graph)

    def cuGraphExecKernelNodeSetParams(self, graph, node, record, *_):
        function, *geometry, parameters = read("q7Iq", record)
        self.objects[graph][node - 1] = self.launch(function, tuple(geometry), parameters)

    def cuGraphLaunch(self, graph, *_):
        for launch in self.objects[graph]:
            launch()


def run_on_the_stand_in(folder):
    driver = Driver(f"{folder}/libcuda.so.1")
    module = tilecast.load(f"{folder}/model.tcm")
    for seed, rows in enumerate([3, 3, 3, 200, 3]):  # The larger call moves the buffers that the graph has recorded.
        x = np.random.default_rng(seed).integers(3, size=(rows, 64)).astype(np.float16)
        assert (module(x) == x @ WEIGHTS).all()
    assert (driver.calls["cuGraphLaunch"], driver.calls["cuGraphExecKernelNodeSetParams"]) == (3, 1)
    assert driver.calls["cuTensorMapEncodeTiled"]
    assert module.profile([x], runs=1).spans[0].seconds == 2e-3


def test_launches_graphs_and_tensor_maps_reach_the_driver(tmp_path):
    from support import onnx_model

    options = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(["cc", "-x", "c", "-", *options], input=LIBRARY, text=True, check=True)
    model = onnx_model("(float16[n, 64] x) => (float16[n, 48] y) { y = MatMul(x, weights) }", weights=WEIGHTS)
    tilecast.compile(model, target="sm_90a").save(tmp_path / "model.tcm")
    done = subprocess.run([sys.executable, __file__, tmp_path], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


if __name__ == "__main__":
    run_on_the_stand_in(sys.argv[1])
