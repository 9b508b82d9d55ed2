"""One engine running one model, in a process of its own: `engines.py SUITE ENGINE FOLDER THREADS`.

It prints a line of JSON when it is ready, and then one for each line of input, which says for how long to measure.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from models import MODELS

IREE_FLAGS = [
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
    "--iree-opt-level=O3",
    "--iree-llvmcpu-stack-allocation-limit=262144",
]
_IM2COL = "--iree-global-opt-use-im2col-for-convs"
IREE_VARIANTS = {
    "plain": [],
    "tiled": ["--iree-opt-data-tiling"],
    "tiled-im2col": ["--iree-opt-data-tiling", _IM2COL],
    "early-tiled-im2col": ["--iree-opt-experimental-early-data-tiling", _IM2COL],
}


def _timed_command(program, *arguments):
    start = time.perf_counter()
    subprocess.run([Path(sys.executable).with_name(program), *arguments], check=True, stdout=sys.stderr)
    return time.perf_counter() - start


# Each engine returns a function from the input to the result, and its compile time if it compiles ahead of time.


def run_tilecast(folder, threads, source="model.onnx", flags=()):
    import tilecast

    with tempfile.TemporaryDirectory() as cold_cache:
        os.environ["TILECAST_CACHE_DIR"] = cold_cache
        module = Path(cold_cache, "model.tcm")
        seconds = _timed_command("tilecast", "compile", folder / source, "-o", module, *flags)
        return tilecast.load(module, threads=threads), seconds


def run_iree(variant, folder, threads):
    import iree.runtime

    # IREE takes minutes over all its variants, so its modules and their compile times are kept.
    module, record = folder / f"{variant}.vmfb", folder / f"{variant}.seconds"
    if not record.exists():
        with tempfile.NamedTemporaryFile(suffix=".mlir") as text:
            seconds = _timed_command("iree-import-onnx", folder / "model.onnx", "-o", text.name)
            seconds += _timed_command("iree-compile", text.name, *IREE_FLAGS, *IREE_VARIANTS[variant], "-o", module)
        record.write_text(str(seconds))
    iree.runtime.flags.parse_flags(f"--task_topology_cpu_ids={','.join(map(str, os.sched_getaffinity(0)))}")
    loaded = iree.runtime.load_vm_flatbuffer_file(str(module), driver="local-task")
    entry = loaded["main_graph"]
    return lambda x: entry(x).to_host(), float(record.read_text())


def run_onnxruntime(folder, threads, source="model.onnx"):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(folder / source, options, ["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda x: session.run(None, {name: x})[0], None


def run_openvino(folder, threads, source="model.onnx", precision="f32", instructions="ALL"):
    os.environ["ONEDNN_MAX_CPU_ISA"] = instructions
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": precision, "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    request = openvino.Core().compile_model(folder / source, "CPU", settings).create_infer_request()
    return lambda x: request.infer([x], share_inputs=True, share_outputs=True)[0], None


def run_torch_compile(folder, threads):
    cold_cache = tempfile.TemporaryDirectory()
    os.environ |= {"TORCHINDUCTOR_FREEZING": "1", "TORCHINDUCTOR_CACHE_DIR": cold_cache.name}
    import torch

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    compiled = torch.compile(MODELS[folder.name].build())
    start = time.perf_counter()
    compiled(torch.from_numpy(np.load(folder / "input.npy")))
    return lambda x, keep=cold_cache: compiled(torch.from_numpy(x)).numpy(), time.perf_counter() - start


# In each suite, the engines whose names do not begin with "tilecast" are the rivals.
SUITES = {
    "f32": {
        "tilecast": run_tilecast,
        "tilecast-pt2": partial(run_tilecast, source="model.pt2"),
        **{f"iree-{variant}": partial(run_iree, variant) for variant in IREE_VARIANTS},
        "onnxruntime": run_onnxruntime,
        "openvino": run_openvino,
        "torch.compile": run_torch_compile,
    },
    "bf16": {
        "tilecast": partial(run_tilecast, flags=["--precision=bf16"]),
        "openvino": partial(run_openvino, precision="bf16"),
    },
    "int8": {
        "tilecast": partial(run_tilecast, source="int8.onnx"),
        "tilecast-precision": partial(run_tilecast, flags=["--precision=int8"]),
        "onnxruntime": partial(run_onnxruntime, source="int8.onnx"),
        "openvino": partial(run_openvino, source="int8.onnx"),
    },
    "avx2": {
        "tilecast": partial(run_tilecast, flags=["--target=x86-64-v3"]),
        "openvino": partial(run_openvino, instructions="AVX2"),
    },
    "avx2-int8": {
        "tilecast": partial(run_tilecast, source="int8.onnx", flags=["--target=x86-64-v3"]),
        "tilecast-precision": partial(run_tilecast, flags=["--target=x86-64-v3", "--precision=int8"]),
        "f32": partial(run_tilecast, flags=["--target=x86-64-v3"]),
    },
    "dynamic": {"tilecast": partial(run_tilecast, source="dynamic.onnx"), "static": run_tilecast},
}


def _peak_mebibytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def main(suite, engine, folder, threads):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Whatever an engine prints must not pass for a reply.
    x, expected = np.load(folder / "input.npy"), np.load(folder / "expected.npy")
    start = time.perf_counter()
    run, compile_seconds = SUITES[suite][engine](folder, threads)
    compile_seconds = compile_seconds or time.perf_counter() - start
    error = float(np.sqrt(np.square(run(x) - expected).sum() / np.square(expected).sum()))
    flops = sum(dispatch.flops for dispatch in getattr(run, "dispatches", ()) if suite == "f32")
    Path("/proc/self/clear_refs").write_text("5")  # Forget the peak so far.
    print(json.dumps({"compile_seconds": compile_seconds, "error": error, "flops": flops}), file=replies)
    for line in sys.stdin:
        run(x)
        times = []
        deadline = time.perf_counter() + float(line)
        while len(times) < 3 or time.perf_counter() < deadline:
            start = time.perf_counter()
            run(x)
            times.append(time.perf_counter() - start)
        print(json.dumps({"times": times, "mebibytes": _peak_mebibytes()}), file=replies)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]), int(sys.argv[4]))
