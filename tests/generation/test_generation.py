"""Generating text, beside transformers, with small models of random weights; and weights in fewer bits."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from support import as_module, assert_same, fenced, randn, relative_error
from support.generation import by_transformers, save_model
from torch.export import Dim

import tilecast
from tilecast.generation.sampling import sampler
from tilecast.generation.text import until


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model("Llama", tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize("name", ["Llama", "GPT2", "Mistral", "Mixtral"])
@pytest.mark.sampled
def test_greedy_text_is_that_of_transformers(name, tmp_path):
    folder = save_model(name, tmp_path)
    for prompt, chat in ("A", False), ("Grüße", True), ("many words " * 50, False), ("many more", False):
        assert tilecast.generate(folder, prompt, 20, chat=chat) == by_transformers(folder, prompt, 20, chat)


@pytest.mark.pretrained
@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_pretrained_text(model):
    prompts = [
        "The capital of France is",
        "def fibonacci(n):",
        "Once upon a time, in a café far away,",
        "1, 2, 3, " * 70,
    ]
    for prompt, chat in [
        *((each, False) for each in prompts),
        *[("Why is the sky blue?", True)] * ("Instruct" in model),
    ]:
        assert tilecast.generate(model, prompt, 96, chat=chat) == by_transformers(model, prompt, 96, chat)


def test_weights_are_stored_once_and_the_cache_stays_in_place(llama):
    module = tilecast.LanguageModel(llama).module
    assert module.weight_bytes < 1.15 * (llama / "model.safetensors").stat().st_size
    updates = [d for d in module.function("decode").dispatches if "_scatter_" in d.name]
    assert len(updates) == 4 and all("in place" in d.reasons[-1] for d in updates)
    assert not any("_copy_2x701" in d.name for d in module.function("decode").dispatches)


@pytest.mark.parametrize("precision", [None, pytest.param("int4-weights", marks=pytest.mark.slow)])
@pytest.mark.sampled
def test_decoding_on_a_gpu(precision, llama, two_gpus):
    ours, reference = (
        tilecast.LanguageModel(llama, precision=precision, context=300, **options) for options in (two_gpus, {})
    )
    for length in 5, 6, 7:
        assert relative_error(ours.logits(list(range(length))), reference.logits(list(range(length)))) < 0.05


def test_the_command_streams_and_starts_again_without_torch(llama):
    expected = tilecast.generate(llama, "Hello", 9, temperature=0.8, top_p=0.9, seed=3)
    assert expected != tilecast.generate(llama, "Hello", 9, temperature=0.8, top_p=0.9, seed=4)
    script = "import sys; sys.modules['torch'] = None; from tilecast.cli import main; main()"
    options = ["--prompt", "Hello", "--max-new-tokens", "9", "--temperature", "0.8", "--top-p", "0.9", "--seed", "3"]
    done = subprocess.run([sys.executable, "-c", script, "generate", llama, *options], capture_output=True)
    assert done.stdout.decode() == expected + "\n"
    assert b"5 prompt tokens at" in done.stderr and done.stderr.endswith(b"tokens/s\n")


def test_changed_files_are_compiled_again(tmp_path):
    for seed in range(2):
        assert tilecast.generate(save_model("GPT2", tmp_path, seed), "Hi", 8) == by_transformers(tmp_path, "Hi", 8)


def test_streams_can_take_turns(llama):
    streams = [tilecast.generate(llama, prompt, 12, stream=True) for prompt in ("one", "other")]
    pieces = [[next(stream, "") for stream in streams] for _ in range(13)]
    assert ["".join(each) for each in zip(*pieces, strict=True)] == [
        tilecast.generate(llama, p, 12) for p in ("one", "other")
    ]


def test_refusals(llama, tmp_path):
    with pytest.raises(tilecast.InputError, match="690 tokens and 11 new ones do not fit the context of 700"):
        tilecast.generate(llama, "x" * 690, 11)
    with pytest.raises(tilecast.InputError, match="top_p above 0"):
        tilecast.generate(llama, "x", top_p=0)
    with pytest.raises(tilecast.InputError, match="not a causal language model"):
        tilecast.generate(tmp_path, "x")


def test_stopping_at_a_phrase():
    assert list(until(["a b", "ST", "O", " ST", "OP c"], ["STOP", "zz"])) == ["a b", "STO "]
    assert list(until(["a S"], ["STOP"])) == ["a ", "S"]


def test_sampling_follows_the_nucleus():
    choose = sampler(0.5, 0.8, 0, {})
    logits = np.log(np.float32([0.05, 0.3, 0.45, 0.1, 0.1])) / 2
    shares = np.bincount([choose(logits) for _ in range(5000)], minlength=5) / 5000
    np.testing.assert_allclose(shares, np.array([0, 0.3, 0.45, 0.1, 0]) / 0.85, atol=0.02)


def on_a_grid(bits, rows, depth):
    """Weights that the format holds exactly, so that the product must be exact too."""
    generator = torch.Generator().manual_seed(bits)
    codes = torch.randint(-7, 8, (rows, depth), generator=generator) * (1 if bits == 4 else 16)
    codes[:, ::32] = -8 if bits == 4 else 127
    scales = 2.0 ** torch.randint(-9, -5, (rows, depth // 32 if bits == 4 else 1), generator=generator)
    return codes * scales.repeat_interleave(depth // scales.shape[1], 1)


def check_products(bits, shapes, dtype=torch.float32, **options):
    weights = on_a_grid(bits, 75, 96).to(dtype)
    bias = randn(75, dtype=dtype)
    net = as_module(lambda x: torch.nn.functional.linear(x, weights, bias).relu())
    for rows, is_dynamic in shapes:
        dynamic_shapes = (({0: Dim.DYNAMIC},),) if is_dynamic else None
        module = tilecast.compile(
            net,
            (randn(rows, 96, dtype=dtype),),
            dynamic_shapes=dynamic_shapes,
            precision=f"int{bits}-weights",
            **options,
        )
        assert_same(module(fenced(x := randn(rows, 96, dtype=dtype))), net(x))
        assert f"xi{bits}x" in module.dispatches[0].name and module.weight_bytes < 96 * 96 * (bits + 1.5) / 8


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.sampled
def test_weights_in_fewer_bits(bits, target):
    check_products(bits, [(1, False), (3, False), (5, False), (31, True)], target=target)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.sampled
def test_weights_in_fewer_bits_on_a_gpu(bits, gpu):
    check_products(bits, [(1, False), (20, True)], torch.bfloat16, **gpu)


@pytest.mark.parametrize(("bits", "bound"), [(8, 0.01), (4, 0.09)])
def test_the_error_of_rounding_weights(bits, bound):
    """That of uniform steps on normal numbers is 0.7% with 8 bits, and 8.6% with 4 bits in groups of 32."""
    net = torch.nn.Linear(512, 200, bias=False).requires_grad_(False)
    x = randn(8, 512)
    net.weight.copy_(randn(200, 512))[7] = 0
    assert relative_error(tilecast.compile(net, (x,), precision=f"int{bits}-weights")(x), net(x)) < bound
