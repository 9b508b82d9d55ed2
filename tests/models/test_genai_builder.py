"""Decoders from onnxruntime-genai's builder, in int4, against ONNX Runtime."""

import runpy
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from huggingface_hub.constants import HF_HUB_CACHE
from support import categories, relative_error

import tilecast

pytestmark = pytest.mark.pretrained

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPE = {
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 512,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
WINDOWED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
ARCHITECTURES = {
    "Qwen2": {},
    "Qwen3": {"tie_word_embeddings": True},
    "Phi": {"partial_rotary_factor": 0.5, "num_key_value_heads": 4},
    "Phi3": {  # Its angles change when the text passes 20 tokens.
        "original_max_position_embeddings": 20,
        "rope_parameters": {
            "rope_type": "longrope",
            "type": "longrope",
            "rope_theta": 1e4,
            "short_factor": [1.0] * 16,
            "long_factor": [4.0] * 16,
        },
    },
    "Gemma2": WINDOWED,
    "Gemma3Text": WINDOWED,
    "Lfm2Moe": {
        "num_hidden_layers": 3,
        "layer_types": ["full_attention", "conv", "full_attention"],
        "num_dense_layers": 1,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
    },
}


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    """Only its Python files run, and not its native library."""
    folder = tmp_path_factory.mktemp("genai")
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
    subprocess.run([*install, "onnxruntime-genai==0.20.0"], check=True)
    return folder / "onnxruntime_genai" / "models"


@pytest.fixture
def build(builder, tmp_path, monkeypatch):
    def run(*source):
        options = ["-o", tmp_path / "built", "-p", "int4", "-e", "cpu", "-c", HF_HUB_CACHE]
        monkeypatch.syspath_prepend(builder)
        monkeypatch.setattr(
            sys, "argv", ["builder", *map(str, [*source, *options]), "--extra_options", "hf_token=false"]
        )
        runpy.run_path(str(builder / "builder.py"), run_name="__main__")
        return tmp_path / "built" / "model.onnx"

    return run


def session_in_floats(path):
    """The builder allows ONNX Runtime to round the data to 8 bits, which would hide small faults."""
    model = onnx.load(path)
    for node in model.graph.node:
        for attribute in node.attribute:
            if attribute.name == "accuracy_level":
                attribute.i = 0
    return onnxruntime.InferenceSession(model.SerializeToString())


def decode(run, session, prompt, steps, depth):
    """The likeliest tokens, and the logits behind them. Only a window's cache has room from the start."""
    ids = np.array([prompt])
    names = [y.name for y in session.get_outputs()]
    sizes = {"batch_size": 1, "kv_cache_dim": depth}
    cache = {
        x.name: np.zeros(
            [n if isinstance(n, int) else sizes.get(n, 12 * ("sliding" in n)) for n in x.shape], np.float32
        )
        for x in session.get_inputs()
        if x.name.startswith("past")
    }
    logits = []
    for total in range(len(prompt), len(prompt) + steps):
        given = {"input_ids": ids, "attention_mask": np.ones((1, total), np.int64), **cache}
        given["position_ids"] = np.arange(total - ids.shape[1], total)[None]
        given["rope_context_length"] = np.array(total)
        results = dict(zip(names, run({x.name: given[x.name] for x in session.get_inputs()}), strict=True))
        cache = {name: results[name.replace("_key_values", "").replace("past", "present")] for name in cache}
        logits.append(results["logits"][0, -1])
        ids = logits[-1].argmax().reshape(1, 1)
    return np.argmax(logits, 1).tolist(), np.array(logits)


def compare(path, prompt, steps, depth):
    module = tilecast.compile(path)
    oracle = session_in_floats(path)
    tokens, logits = decode(lambda given: module(**given), oracle, prompt, steps, depth)
    expected_tokens, expected = decode(lambda given: oracle.run(None, given), oracle, prompt, steps, depth)
    assert tokens == expected_tokens
    assert relative_error(logits, expected) < 1e-4
    assert module.weight_bytes <= 1.05 * sum(part.stat().st_size for part in path.parent.glob("model.onnx*"))
    return module, tokens


def test_smollm2_gives_the_same_tokens_and_keeps_its_size(build):
    path = build("-m", SMOL)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    module, tokens = compare(path, prompt, 40, 64)
    assert categories(module).count("attention") == 30
    assert len({dispatch.kernel for dispatch in module.dispatches}) < 30
    answer = tokens[: tokens.index(tokenizer.eos_token_id)] if tokenizer.eos_token_id in tokens else tokens
    session = onnxruntime.InferenceSession(path)
    assert decode(lambda given: session.run(None, given), session, prompt, len(answer), 64)[0] == answer
    assert "Paris" in tokenizer.decode(answer)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_other_architectures_with_random_weights(name, build, tmp_path):
    torch.manual_seed(0)
    config = getattr(transformers, f"{name}Config")(**SHAPE | ARCHITECTURES[name])
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "source")
    transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(tmp_path / "source")
    module, _ = compare(build("-i", tmp_path / "source"), list(range(3, 20)), 12, 32)
    assert categories(module).count("attention") == 2
