"""Seeded damage to each kind of file, and a process that says what became of each case.

`corruption.py KIND FOLDER FIRST_SEED COUNT` prints each seed before it is tried, so a crash names its case.
"""

import collections
import faulthandler
import json
import os
import random
import signal
import sys
import traceback
import warnings
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

import tilecast
from support.paths import TESTS
from tilecast.cli.values import read_values
from tilecast.runtime import memory

SECONDS_OF_A_CASE = 20
NUMBERS = [-(2**63), -(2**31), -7, -2, -1, 0, 0, 1, 1, 2, 3, 5, 64, 1000, 2**31, 2**40, 2**63 - 1]
GRAPHS = [
    """(float[n, 2, 6, 6] x) => (float[n, 4] y) {
        c = Conv<pads = [1, 1, 1, 1], strides = [1, 1], dilations = [1, 1], group = 1>(x, filters, bias)
        p = MaxPool<kernel_shape = [2, 2], strides = [2, 2], pads = [0, 0, 0, 0]>(c)
        f = Flatten<axis = 1>(p)  g = Gemm<transB = 0, alpha = 1.0>(f, table, bias)  y = Softmax<axis = 1>(g) }""",
    """(int64[n] ids, float[n, 4] x) => (float[2, 2, m] y, int64[n, 2] top) {
        pair = Constant<value = int64[3] {-1, 2, 2}>()  k = Constant<value_ints = [2]>()
        e = Gather<axis = 0>(table, ids)  l = LayerNormalization<axis = -1>(e, bias)  j = Concat<axis = 0>(l, x)
        r = Reshape(j, pair)  y = Transpose<perm = [2, 1, 0]>(r)  best, top = TopK<axis = 1>(x, k) }""",
    """(float[3, 4] x, bool c) => (float[3, 4] y, float[1, 6] s) {
        widths = Constant<value_ints = [0, 1, 0, 1]>()  zero = Constant<value_ints = [0]>()
        one = Constant<value_ints = [1]>()  p = Pad<mode = "edge">(x, widths)  s = Slice(p, zero, one, zero)
        y = If(c) <then_branch = a () => (float[3, 4] t) { t = Add(x, bias) },
            else_branch = b () => (float[3, 4] e) { r = ReduceSum<keepdims = 1>(x, one)  e = Div(x, r) }> }""",
]


def damaged(whole, rng):
    """What disks, downloads and editors do to bytes. Headers get more than their share."""
    at = rng.randrange(len(whole) if rng.random() < 0.7 else min(len(whole), 256))
    length = rng.choice([1, 2, 4, 8, 64, 4096])
    result = rng.choice(
        [
            *[whole[:at] + bytes([whole[at] ^ 1 << rng.randrange(8)]) + whole[at + 1 :]] * 4,
            whole[:at],
            whole[:at] + whole[at + length :],
            whole[:at] + rng.randbytes(length) + whole[at:],
            *(
                whole[:at] + new + whole[at + length :]
                for new in (rng.randbytes(length), bytes(length), b"\xff" * length)
            ),
        ]
    )
    return damaged(whole, rng) if result == whole else result


def with_a_wrong_field(model, rng):
    """A valid protobuf that is no valid model."""

    def fields(message):
        for field, value in message.ListFields():
            yield message, field
            if field.message_type:
                for inner in value if field.is_repeated else [value]:
                    yield from fields(inner)

    found = list(fields(model))
    message, field = rng.choice(found)
    value = getattr(message, field.name)
    names = [getattr(m, f.name) for m, f in found if f.name == field.name]
    if field.type == field.TYPE_STRING:
        new = rng.choice([name for each in names for name in (each if field.is_repeated else [each])] + ["", "-1"])
    else:
        new = rng.choice(NUMBERS)
    try:
        if field.is_repeated and rng.random() < 0.4:
            value.append(value[0]) if rng.random() < 0.5 else value.pop(rng.randrange(len(value)))
        elif field.is_repeated:
            value[rng.randrange(len(value))] = new
        else:
            setattr(message, field.name, new)
    except (TypeError, ValueError, AttributeError):
        message.ClearField(field.name)
    return model.SerializeToString()


def with_a_wrong_value(document, rng):
    def places(value):
        for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            if key not in ("metadata", "devices"):
                yield value, key
                yield from places(value[key])

    found = list(places(document))
    parent, key = rng.choice(found)
    alike = [p[k] for p, k in found if k == key and not isinstance(p[k], dict | list)]
    if rng.random() < 0.2:
        del parent[key]
    else:
        parent[key] = rng.choice(NUMBERS if type(parent[key]) is int else [*alike, None, []])
    return json.dumps(document).encode()


def model_of(number):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> main {GRAPHS[number % len(GRAPHS)]}')
    for name, shape in {"filters": (4, 2, 3, 3), "bias": (4,), "table": (36, 4)}.items():
        weights = np.random.default_rng(0).standard_normal(shape, "f")
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    return model


def results_of(module):
    return module.run(module.example_inputs())


def same(results, expected):
    assert all(map(np.array_equal, results, expected)), "the results changed"


def modules():
    tilecast.compile(model_of(2)).save("whole.tcm")
    originals = [path.read_bytes() for path in (Path("whole.tcm"), *sorted(TESTS.glob("*.tcm")))]

    def case(rng):
        Path("damaged.tcm").write_bytes(damaged(rng.choice(originals), rng))
        tilecast.load("damaged.tcm")
        raise AssertionError("it was loaded")

    return case


def cache_entries():
    os.environ["TILECAST_CACHE_DIR"] = "cache"
    onnx.save(model_of(0), "whole.onnx")
    expected = results_of(tilecast.compile("whole.onnx"))
    entries = {path: path.read_bytes() for path in sorted(Path("cache").glob("*/*"))}
    (model_entry,) = Path("cache/models").iterdir()

    def case(rng):
        for path in {model_entry, rng.choice(list(entries))}:
            path.write_bytes(damaged(entries[path], rng))
        same(results_of(tilecast.compile("whole.onnx")), expected)
        assert all(path.read_bytes() == whole for path, whole in entries.items()), "an entry was not rebuilt"

    return case


def onnx_bytes():
    def case(rng):
        Path("damaged.onnx").write_bytes(damaged(model_of(rng.randrange(3)).SerializeToString(), rng))
        return tilecast.compile("damaged.onnx")

    return case


def onnx_fields():
    def case(rng):
        Path("damaged.onnx").write_bytes(with_a_wrong_field(model_of(rng.randrange(3)), rng))
        return tilecast.compile("damaged.onnx")

    return case


def onnx_node_tests():
    """Every op that the standard has a test for."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        models = [each.model for each in collect_testcases() if "expanded" not in each.name]

    def case(rng):
        model = onnx.load_model_from_string(rng.choice(models).SerializeToString())
        Path("damaged.onnx").write_bytes(with_a_wrong_field(model, rng))
        return tilecast.compile("damaged.onnx")

    return case


def external_data():
    onnx.save(model_of(0), "whole.onnx", save_as_external_data=True, location="damaged.data", size_threshold=0)
    data = Path("damaged.data").read_bytes()

    def case(rng):
        model = onnx.load("whole.onnx", load_external_data=False)
        is_data_damaged = rng.random() < 0.3
        if not is_data_damaged:
            entry = rng.choice(rng.choice(model.graph.initializer).external_data)
            others = ["", ".", "..", "../damaged.data", "damaged.onnx", "a\0b", "x" * 5000, "1e3"]
            entry.value = str(rng.choice([*NUMBERS, *others]))
        Path("damaged.data").write_bytes(damaged(data, rng) if is_data_damaged else data)
        Path("damaged.onnx").write_bytes(model.SerializeToString())
        return tilecast.compile("damaged.onnx")

    return case


def _tflite_graph(rng):
    """One that the tests of the operators build, with a few of its operators."""
    sys.path.append(str(TESTS / "frontends" / "tflite"))
    import test_tflite_control as control
    import test_tflite_operators as operators
    import test_tflite_quantized as quantized

    plain = [*operators.FAMILIES, *control.LAYERS.values(), control.loop_and_branches, control.stablehlo]
    build = rng.choice([*plain, *[quantized.products, quantized.arithmetic, quantized.images] * 3])
    graph = quantized.Quantized(rng.choice(quantized.TYPES))
    build(graph)
    graph.table.outputs = rng.sample(graph.table.outputs, 1)
    needed = set(graph.table.outputs)
    for operator in reversed(list(graph.table.operators)):
        if needed.isdisjoint(operator.outputs):
            graph.table.operators.remove(operator)
        else:
            needed.update(operator.inputs)
    return graph, [graph.table.tensors[n] for n in sorted(needed)]


def tflite_bytes():
    def case(rng):
        Path("damaged.tflite").write_bytes(damaged(_tflite_graph(rng)[0].packed(), rng))
        return tilecast.compile("damaged.tflite")

    return case


def tflite_fields():
    """A valid flatbuffer that is no valid model."""

    def case(rng):
        graph, tensors = _tflite_graph(rng)
        operator = rng.choice(graph.table.operators)
        tensor = rng.choice(tensors)
        tables = [operator, operator.builtinOptions or operator.builtinOptions2, tensor, tensor.quantization]
        fields = [vars(table) for table in tables if table]
        places = [(each, key) for each in fields for key, x in each.items() if type(x) in (int, float)]
        places += [(x, n) for each in fields for x in each.values() if type(x) is list for n in range(len(x[:4]))]
        if tensor.buffer and tensor.type == 2:  # Of i32s, such as axes and sizes.
            numbers = graph.model.buffers[tensor.buffer].data.copy()
            graph.model.buffers[tensor.buffer].data = numbers
            places += [(numbers.view(np.int32), n) for n in range(len(numbers) // 4)] * 4
        parent, key = rng.choice(places)
        number = rng.choice([n for n in NUMBERS if -(2**31) <= n < 2**31])
        parent[key] = number
        try:
            contents = graph.packed()
        except TypeError:  # The field is too narrow.
            parent[key] = number % 24
            contents = graph.packed()
        Path("damaged.tflite").write_bytes(contents)
        return tilecast.compile("damaged.tflite")

    return case


def _saved_program():
    import torch
    from torch import nn

    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv1d(2, 4, 3), nn.MaxPool1d(2), nn.Flatten(), nn.Linear(8, 3), nn.Softmax(-1))
    shapes = ({0: torch.export.Dim("n")},)
    torch.export.save(torch.export.export(net, (torch.ones(3, 2, 6),), dynamic_shapes=shapes), "whole.pt2")
    return Path("whole.pt2")


def pt2_bytes():
    whole = _saved_program().read_bytes()

    def case(rng):
        Path("damaged.pt2").write_bytes(damaged(whole, rng))
        return tilecast.compile("damaged.pt2")

    return case


def pt2_members():
    """The archive's own checksums hold."""
    with zipfile.ZipFile(_saved_program()) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    documents = [name for name in members if name.endswith(("model.json", "weights_config.json"))]

    def case(rng):
        name = rng.choice([name for name in members if members[name]] if rng.random() < 0.3 else documents)
        is_document = name in documents and rng.random() < 0.8
        new = with_a_wrong_value(json.loads(members[name]), rng) if is_document else damaged(members[name], rng)
        with zipfile.ZipFile("damaged.pt2", "w") as archive:
            for each, contents in (members | {name: new}).items():
                archive.writestr(each, contents)
        return tilecast.compile("damaged.pt2")

    return case


def safetensors():
    tilecast.compile(model_of(0), external_parameters=True).save("whole.tcm", "whole.safetensors")
    whole = Path("whole.safetensors").read_bytes()
    end = 8 + int.from_bytes(whole[:8], "little")

    def case(rng):
        header = with_a_wrong_value(json.loads(whole[8:end]), rng)
        with_wrong_header = len(header).to_bytes(8, "little") + header + whole[end:]
        Path("damaged.safetensors").write_bytes(rng.choice([damaged(whole, rng), with_wrong_header]))
        return tilecast.load("whole.tcm", parameters="damaged.safetensors")

    return case


def numpy_files():
    specs = tilecast.compile(model_of(0)).inputs
    x = np.ones((1, 2, 6, 6), "f")
    np.save("whole.npy", x)
    np.savez_compressed("whole.npz", x=x)

    def case(rng):
        Path("damaged").write_bytes(damaged(Path(rng.choice(["whole.npy", "whole.npz"])).read_bytes(), rng))
        read_values(["@damaged"], specs, "input")

    return case


def outcome(case, seed):
    module = None
    try:
        if (module := case(random.Random(seed))) is not None:
            results_of(module)
    except (tilecast.InputError, tilecast.UnsupportedError, tilecast.DeviceError) as error:
        if module or "damaged" in str(error) or "out of memory" in str(error):
            return "refused"
        return f"seed {seed}: the file is not named in: {error}"
    except Exception as error:
        frames = traceback.extract_tb((error.__cause__ or error).__traceback__)[-3:]
        places = " ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
        return f"seed {seed}: {error.__cause__ or error!r} at {places}"
    return "accepted"


def give_up(*_):
    raise RuntimeError("it hangs")


def main(kind, folder, first, count):
    os.chdir(folder)
    faulthandler.enable()
    signal.signal(signal.SIGPROF, give_up)
    memory.available_bytes = lambda: 2**28  # A wrong size can make a model that is valid and enormous.
    case = globals()[kind]()
    outcomes = collections.Counter()
    for seed in range(int(first), int(first) + int(count)):
        print(seed, flush=True)
        signal.setitimer(signal.ITIMER_PROF, SECONDS_OF_A_CASE)
        faulthandler.dump_traceback_later(6 * SECONDS_OF_A_CASE, exit=True)  # Native code does not heed the timer.
        outcomes[outcome(case, seed)] += 1
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
