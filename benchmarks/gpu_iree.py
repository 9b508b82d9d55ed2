"""IREE as a rival on NVIDIA's GPUs. `gpu_iree.py FOLDER` builds its modules, so that timing needs only its runtime.

They are built for sm_80, since IREE cannot build a matmul for sm_90. Weights are arguments, to keep the modules small.
"""

import json
import re
import subprocess
import sys
from pathlib import Path

from models import MAIN

BATCHES = (1, 32)
_TYPES = {"torch.bfloat16": "bf16=0.02", "torch.float32": "f32=0.02", "torch.int64": "i64=1"}


def batch_norm(x, weight, bias, mean, variance, momentum, epsilon):
    scale = weight * (variance + epsilon).rsqrt()
    return x * scale[:, None, None] + (bias - mean * scale)[:, None, None], mean[:0], variance[:0]


def build(name: str, batch: int, folder: Path) -> None:
    import torch
    from iree.compiler import compile_str
    from iree.compiler.extras.fx_importer import FxImporter

    net, x = MAIN[name].in_bf16(batch)
    state = dict(net.named_parameters()) | dict(net.named_buffers())

    class WithWeights(torch.nn.Module):
        def forward(self, x, *weights):
            return torch.func.functional_call(net, dict(zip(state, weights, strict=True)), (x,))

    arguments = (x, *(tensor.detach() for tensor in state.values()))
    table = torch.export.default_decompositions()
    table.pop(torch.ops.aten.scaled_dot_product_attention.default, None)  # IREE has a kernel of its own for it.
    # IREE fails on the norms as they are.
    table.update(torch._decomp.get_decompositions([torch.ops.aten.native_layer_norm]))
    table[torch.ops.aten._native_batch_norm_legit_no_training.default] = batch_norm
    with torch.no_grad():
        program = torch.export.export(WithWeights(), arguments).run_decompositions(table)
    importer = FxImporter()
    importer.import_frozen_program(program)
    flags = ["--iree-hal-target-device=cuda", "--iree-cuda-target=sm_80", "--iree-opt-level=O3"]
    (folder / f"{name}-{batch}.vmfb").write_bytes(compile_str(str(importer.module), extra_args=flags))
    inputs = ["x".join([*map(str, each.shape), _TYPES[str(each.dtype)]]) for each in arguments]
    (folder / f"{name}-{batch}.json").write_text(json.dumps(inputs))


def seconds(name: str, batch: int, folder: Path) -> float | None:
    """None if the module or the runtime is absent, or if the module fails."""
    module = folder / f"{name}-{batch}.vmfb"
    try:
        from iree.runtime import benchmark_exe

        inputs = [f"--input={each}" for each in json.loads(module.with_suffix(".json").read_text())]
        options = ["--device=cuda", "--device_allocator=caching", "--function=main", "--benchmark_min_time=0.2s"]
        command = [benchmark_exe(), f"--module={module}", "--benchmark_min_warmup_time=0.05", *options, *inputs]
        report = subprocess.run(command, capture_output=True, text=True, timeout=45, check=True).stdout
    except (ImportError, OSError, subprocess.SubprocessError) as error:
        print(
            f"no figure from IREE for {module.name}: {(getattr(error, 'stderr', '') or repr(error))[:300]}",
            file=sys.stderr,
        )
        return None
    return float(re.search(r"real_time\s+([\d.]+) ms", report)[1]) / 1e3


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    for model in sys.argv[2:] or MAIN:
        for size in BATCHES:
            try:
                build(model, size, Path(sys.argv[1]))
            except Exception as failure:  # A rival's failure is a result.
                print(f"IREE cannot build {model} at batch {size}: {str(failure)[:600]}", file=sys.stderr)
