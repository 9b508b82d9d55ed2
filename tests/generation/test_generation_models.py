"""Language models that take more care than most: their positions, their windows and their files."""

import numpy as np
import pytest
import torch
import transformers
from support import relative_error
from support.generation import by_transformers, save_model

import tilecast
from tilecast.generation import decoder, export

TOKENS = np.random.default_rng(0).integers(256, size=80).tolist()


def loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def error(ours, reference, length):
    expected = reference(torch.tensor([TOKENS[:length]])).logits[0, -1]
    return relative_error(ours.logits(TOKENS[:length]), expected)


def test_long_rope_turns_all_keys_by_the_factors_of_the_whole_text(tmp_path, monkeypatch):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [5.0] * 8}
    save_model("Phi3", tmp_path, original_max_position_embeddings=32, rope_parameters=rope)
    monkeypatch.setattr(decoder, "PREFILL_TOKENS", 10)
    ours = tilecast.LanguageModel(tmp_path)
    reference = loaded(tmp_path)
    for length in 70, 20, 31, 32, 33, 34, 32, 80, 33:
        assert error(ours, reference, length) < 1e-4, length
    assert "".join(ours.stream("x" * 25, 20)) == by_transformers(tmp_path, "x" * 25, 20)


def test_a_text_may_fill_the_whole_context(tmp_path):
    ours = tilecast.LanguageModel(save_model("XGLM", tmp_path), context=20)
    assert max(error(ours, loaded(tmp_path), length) for length in (1, 20, 19, 20)) < 1e-4


@pytest.mark.parametrize(("name", "may"), [("Llama", True), ("Mistral", True), ("GPTNeo", False), ("Falcon", False)])
def test_which_models_may_have_their_window_padded(name, may, tmp_path):
    assert export.takes_padding(export.load_model(save_model(name, tmp_path)), 700) == may


@pytest.mark.slow
def test_a_model_that_counts_back_from_its_last_key_on_a_gpu(tmp_path):
    save_model("GPTNeo", tmp_path, window_size=8)
    ours = tilecast.LanguageModel(tmp_path, target="sm_80", device="emulator")
    assert max(error(ours, loaded(tmp_path), length) for length in (12, 13)) < 0.05


@pytest.mark.slow
def test_an_adapter_is_compiled_again_when_its_base_changes(tmp_path):
    import peft

    base = save_model("Phi3", tmp_path / "base")
    adapter = tmp_path / "adapter"
    settings = peft.LoraConfig(r=4, target_modules=["o_proj"], init_lora_weights=False)
    peft.get_peft_model(loaded(base), settings).save_pretrained(adapter)
    transformers.AutoTokenizer.from_pretrained(base).save_pretrained(adapter)
    first = tilecast.generate(adapter, "Hi", 8)
    save_model("Phi3", base, seed=1)
    assert first != tilecast.generate(adapter, "Hi", 8) == by_transformers(adapter, "Hi", 8)


@pytest.mark.parametrize("kind", ["whisper", "bart"])
def test_a_decoder_is_not_run_without_its_encoder(kind, tmp_path):
    sizes = {"d_model": 16, "vocab_size": 9, "pad_token_id": 0}
    for side in "encoder", "decoder":
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 16}
    transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **sizes)).save_pretrained(tmp_path)
    with pytest.raises(tilecast.UnsupportedError, match="has an encoder"):
        tilecast.LanguageModel(tmp_path)
