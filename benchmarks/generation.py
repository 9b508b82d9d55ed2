"""SmolLM2 on the CPU beside llama.cpp at equal bits, and against the memory's bandwidth. Also its perplexity.

It needs the `gguf` and `llama-cpp-python` packages; pip builds the second for this CPU.
"""

import argparse
import json
import math
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

import ml_dtypes  # noqa: F401
import numpy as np
import onnx.parser
import safetensors.numpy

import tilecast
from tilecast.generation.store import folder_of
from tilecast.runtime.machine import allocate, available_cores

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMATS = {None: "BF16", "int8-weights": "Q8_0", "int4-weights": "Q4_0"}
ROUNDS = 3
DECODED = 64
PROMPTS = (32, 512)
LATE = 2000


def timed(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def bandwidth(threads):
    """The best that NumPy or generated code reaches in reading 1 GiB."""
    x = allocate(2**30).view(np.float32).reshape(2**12, -1)
    x[:] = 1
    text = f"main (float{list(x.shape)} x) => (float[?] y) {{ y = ReduceSum<axes = [1], keepdims = 0>(x) }}"
    module = tilecast.compile(
        onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 11]> {text}'), threads=threads
    )
    with ThreadPoolExecutor(threads) as pool:
        readers = lambda: module(x), lambda: list(pool.map(np.max, np.array_split(x, threads)))
        return x.nbytes / min(timed(read) for read in readers for _ in range(8))


def write_gguf(path, kind):
    """Every matrix in one format. It is for timing, so the heads are not permuted as llama.cpp would have them."""
    import gguf

    config = json.loads((folder_of(MODEL) / "config.json").read_text())
    writer = gguf.GGUFWriter(path, "llama")
    for add, key in (
        (writer.add_block_count, "num_hidden_layers"),
        (writer.add_context_length, "max_position_embeddings"),
        (writer.add_embedding_length, "hidden_size"),
        (writer.add_feed_forward_length, "intermediate_size"),
        (writer.add_head_count, "num_attention_heads"),
        (writer.add_head_count_kv, "num_key_value_heads"),
        (writer.add_layer_norm_rms_eps, "rms_norm_eps"),
        (writer.add_vocab_size, "vocab_size"),
    ):
        add(config[key])
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, array in safetensors.numpy.load_file(folder_of(MODEL) / "model.safetensors").items():
        form = gguf.GGMLQuantizationType[kind if array.ndim == 2 else "F32"]
        writer.add_tensor(
            names.get_name(name, (".weight",)), gguf.quantize(array.astype(np.float32), form), raw_dtype=form
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp(path, threads, flash_attn):
    from llama_cpp import Llama

    model = Llama(
        str(path), n_ctx=4096, n_threads=threads, n_threads_batch=threads, flash_attn=flash_attn, verbose=False
    )

    def feed(tokens, start):
        model.n_tokens = start
        model.eval(tokens[start:])

    return feed


def measure(feed, rng):
    """Seconds a token: in prompts of each length, in decoding from the start, and in decoding late."""
    figures = [timed(lambda n=n: feed(rng.integers(40000, size=n).tolist(), 0)) / n for n in PROMPTS]
    for start in 1, LATE:
        tokens = rng.integers(40000, size=start + DECODED).tolist()
        feed(tokens[:start], 0)
        figures.append(
            statistics.median(timed(lambda n=n, t=tokens: feed(t[: n + 1], n)) for n in range(start, len(tokens)))
        )
    time.sleep(0.3)  # For its threads to stop spinning.
    return figures


def speeds(threads, rounds):
    rng = np.random.default_rng(0)
    peak = bandwidth(threads)
    print(f"{threads} threads read {peak / 1e9:.1f} GB/s. Tokens a second, with llama.cpp's in brackets:\n")
    columns = [*(f"prompt of {n}" for n in PROMPTS), "decode", "weights' GB/s", f"decode at {LATE}", "cache's GB/s"]
    print(f"| weights | {' | '.join(columns)} |")
    print("|---" * 7 + "|")
    for precision, kind in FORMATS.items():
        model = tilecast.LanguageModel(MODEL, precision=precision, threads=threads)
        with tempfile.TemporaryDirectory() as folder:
            write_gguf(path := Path(folder, "model.gguf"), kind)
            feeds = [
                lambda tokens, _, model=model: model.logits(tokens),
                *(llama_cpp(path, threads, each) for each in (False, True)),
            ]
            ours, *theirs = np.median([[measure(feed, rng) for feed in feeds] for _ in range(rounds)], axis=0)
        config = json.loads((folder_of(MODEL) / "config.json").read_text())
        read = model.module.weight_bytes - 2 * config["vocab_size"] * config["hidden_size"]  # All but the embeddings.
        cached = sum(x.nbytes for x in model.module.state().values()) * LATE / model.context
        cells = [f"{1 / a:.0f} ({1 / b:.0f})" for a, b in zip(ours, np.min(theirs, axis=0), strict=True)]
        cells.insert(3, f"{read / ours[2] / 1e9:.0f}")
        print(f"| {kind} | {' | '.join(cells)} | {cached / (ours[3] - ours[2]) / 1e9:.0f} |", flush=True)


def perplexities(text, threads):
    """Over four windows of 512 tokens."""
    for precision in FORMATS:
        model = tilecast.LanguageModel(MODEL, precision=precision, threads=threads)
        losses = []
        for window in np.reshape(model.vocabulary.encode(text[:50_000])[:2048], (4, -1)).tolist():
            for n in range(1, len(window)):
                logits = model.logits(window[:n])
                losses.append(np.log(np.exp(logits - logits.max()).sum()) + logits.max() - logits[window[n]])
        print(f"{precision or 'bf16'}: perplexity {math.exp(np.mean(losses)):.2f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "perplexity"])
    parser.add_argument("--threads", type=int, default=available_cores())
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--text", type=Path, help="for the perplexity; by default Python's reference on its data model")
    options = parser.parse_args()
    if options.what == "speed":
        speeds(options.threads, options.rounds)
    else:
        perplexities(options.text.read_text() if options.text else topics["objects"] + topics["types"], options.threads)


if __name__ == "__main__":
    main()
