"""Decoding with a model of 1.2 billion random weights on a GPU, beside the bandwidth that a large sum reaches."""

import argparse
import statistics
import time

import torch
import transformers

from tilecast.compiler.options import Options
from tilecast.compiler.pipeline import compile_archive
from tilecast.generation.export import export_model
from tilecast.generation.model import Decoder
from tilecast.runtime.module import open_module
from tilecast.targets import find_target

SHAPE = {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
SHAPE |= {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True}
CONTEXT = 1024
PROMPT = 16


def bandwidth() -> float:
    x = torch.ones(2**30, device="cuda")
    times = []
    for _ in range(10):
        start = time.perf_counter()
        x.sum().item()
        times.append(time.perf_counter() - start)
    return x.nbytes / min(times)


def decode(shape, precision, target="cuda", device=None, count=128):
    """The bytes of weights that a token reads, and its time."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**shape), dtype=torch.bfloat16)
    model.to_empty(device="cpu").init_weights()
    table = model.get_input_embeddings().weight.nbytes  # A token reads one row of it.
    archive = compile_archive(
        export_model(model.eval(), CONTEXT, False), Options(find_target(target, device), 1, precision)
    )
    decoder = Decoder(open_module(archive, None, device), CONTEXT)
    tokens = list(range(PROMPT))
    times = []
    for _ in range(count):
        start = time.perf_counter()
        tokens.append(int(decoder.logits(tokens).argmax()))
        times.append(time.perf_counter() - start)
    return decoder.module.weight_bytes - table, statistics.median(times[1:])


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    peak = bandwidth()
    print(f"## decode, on an {torch.cuda.get_device_name()} that reads {peak / 1e9:.0f} GB/s\n")
    print("| weights | tokens/s | share of the bandwidth |\n|---|---|---|")
    for precision in None, "int8-weights", "int4-weights":
        size, seconds = decode(SHAPE, precision)
        print(f"| {precision or 'bf16'} | {1 / seconds:.0f} | {size / seconds / peak:.0%} |", flush=True)


if __name__ == "__main__":
    main()
