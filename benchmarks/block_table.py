"""Time each of `blocks` beside ONNX Runtime and eager PyTorch: `block_table.py [--seed N] [WORD...]`.

A block is exported once, with its free sizes open. Tilecast and ONNX Runtime each make of that file a static build for
each scale, and one dynamic build for both. What PyTorch cannot export, Tilecast takes from PyTorch itself.
"""

import argparse
import contextlib
import io
import os
import warnings
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from blocks import BLOCKS, ELEMENTS, Block, Draw
from turns import figure, in_turns, summary

import tilecast


@dataclass
class Case:
    block: torch.nn.Module
    inputs: tuple
    free_axes: list

    @classmethod
    def of(cls, name, seed, scale):
        draw = Draw(f"{name} {seed}", scale)
        function, *inputs = BLOCKS[name](draw)
        block = function if isinstance(function, torch.nn.Module) else Block(function)
        return cls(block.eval(), tuple(inputs), [draw.free_axes[id(x)] for x in inputs])

    @property
    def dims(self):
        pairs = zip(self.inputs, self.free_axes, strict=True)
        return {name: x.shape[n] for x, axes in pairs for n, name in axes.items()}

    @property
    def feed(self):
        return {f"x{n}": x.numpy() for n, x in enumerate(self.inputs)}

    def exported(self):
        file = io.BytesIO()
        axes = dict(zip(self.feed, self.free_axes, strict=True))
        with contextlib.suppress(torch.onnx.OnnxExporterError):
            torch.onnx.export(self.block, self.inputs, file, input_names=list(axes), dynamic_axes=axes, dynamo=False)
        return file.getvalue()

    def compiled(self, model, is_static, threads, **options):
        if model:
            return tilecast.compile(model, dims=self.dims if is_static else None, threads=threads, **options)
        shapes = torch.export.ShapesCollection()
        for x, axes in zip(self.inputs, self.free_axes, strict=True):
            shapes[x] = dict.fromkeys(() if is_static else axes, torch.export.Dim.AUTO)
        return tilecast.compile(self.block, self.inputs, dynamic_shapes=shapes, threads=threads, **options)

    def session(self, model, is_static, threads):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 4
        for name, size in self.dims.items() if is_static else ():
            options.add_free_dimension_override_by_name(name, size)
        return onnxruntime.InferenceSession(model, options)

    def check(self, module):
        """The first result is enough, and the positions of equal keys could differ."""
        results = module(*self.feed.values()), self.block(*self.inputs)
        ours, expected = (np.asarray(y[0] if isinstance(y, tuple) else y) for y in results)
        is_close = np.abs(ours - expected) <= 1e-3 * np.abs(expected).max()
        assert ours.shape == expected.shape and is_close.mean() > (0.99 if ours.dtype.kind == "i" else 0.99999)


def times(name, seed, threads, source):
    """Ours and the faster rival's, for each scale, static and then dynamic."""
    cases = [Case.of(name, seed, scale) for scale in ELEMENTS]
    model = cases[0].exported()
    ours = model if source == "onnx" else None
    dynamic = cases[0].compiled(ours, False, threads)
    for case in cases:
        runs = []
        for module in (case.compiled(ours, True, threads), dynamic):
            case.check(module)
            runs.append(partial(module, *case.feed.values()))
        sessions = [case.session(model, is_static, threads) for is_static in (True, False) if model]
        runs += [partial(case.block, *case.inputs), *(partial(each.run, None, case.feed) for each in sessions)]
        *own, eager = (measured := in_turns(runs, threads))[:3]
        yield from zip(own, [min(eager, time) for time in measured[3:]] or [eager] * 2, strict=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--source", choices=["onnx", "torch"], default="onnx", help="what Tilecast compiles")
    given = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    warnings.simplefilter("ignore")
    torch._C._jit_set_onnx_log_output_stream("stderr")  # An export that fails prints its graph.
    torch.set_num_threads(given.threads)
    torch.set_grad_enabled(False)
    print("| Block | Small (µs) | Lead | Dynamic | Lead | Large | Lead | Dynamic | Lead |\n|---" + "|---:" * 8 + "|")
    leads = []
    for name in BLOCKS:
        if not any(word in name for word in given.words):
            continue
        cells = [name]
        try:
            for ours, theirs in times(name, given.seed, given.threads, given.source):
                leads.append(theirs / ours)
                cells += [figure(ours * 1e6), f"{leads[-1]:.2f}x"]
        except (tilecast.TilecastError, AssertionError) as error:
            cells.append(f"FAILED: {error!r}")
        print(f"| {' | '.join(cells)} |", flush=True)
    print(f"\n{summary(leads, 0.8)}")


if __name__ == "__main__":
    main()
