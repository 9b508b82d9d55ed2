"""`generation_config.json`, chat templates and streaming, beside transformers."""

import json
import random

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from support.generation import by_transformers, save_model
from tokenizers import decoders, models, pre_tokenizers
from transformers import generation

import tilecast
from tilecast.generation import chat, sampling
from tilecast.generation.text import Vocabulary

PROMPT = "the ferry left the bay"
COUNT = 30


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model("Llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def opened(folder):
    return tilecast.LanguageModel(folder)


@pytest.fixture(scope="module")
def greedy(opened):
    """The tokens that come without any setting."""
    tokens = opened.vocabulary.encode(PROMPT)
    for _ in range(COUNT):
        tokens.append(int(opened.logits(tokens).argmax()))
    return tokens[-COUNT:]


# Each makes its settings from the greedy tokens, so that they change the text.
SETTINGS = {
    "repetition": lambda t: {"repetition_penalty": 3.0},
    "repetition of the prompt": lambda t: {"encoder_repetition_penalty": 2.0},
    "single tokens": lambda t: {"no_repeat_ngram_size": 1},
    "triples": lambda t: {"no_repeat_ngram_size": 3, "sequence_bias": [[[t[0]], 30.0], [[t[1]], 20.0]]},
    "pairs of the prompt": lambda t: {"encoder_no_repeat_ngram_size": 2, "encoder_repetition_penalty": 9.0},
    "biases": lambda t: {"sequence_bias": [[t[2:4], -9.0], [[70], 2.0]]},
    "bad words": lambda t: {"bad_words_ids": [t[4:7], [t[1], t[9]], [257]]},
    "suppression": lambda t: {"suppress_tokens": [t[5], 999], "begin_suppress_tokens": [t[0]]},
    "least length": lambda t: {"sequence_bias": [[[257], 50.0]], "min_length": len(PROMPT) + 7},
    "fewest new tokens": lambda t: {"sequence_bias": [[[257], 50.0]], "min_new_tokens": 4, "min_length": 40},
    "forced end": lambda t: {"forced_eos_token_id": 70, "remove_invalid_values": True},
    "decay": lambda t: {"exponential_decay_length_penalty": [3, 1.8]},
    "stop strings": lambda t: {"sequence_bias": [[[64], 50.0]], "stop_strings": ["yaaa", "zz"]},
    "time": lambda t: {"max_time": 1e-9},
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_means_what_it_does_to_transformers(name, folder, opened, greedy, monkeypatch):
    monkeypatch.setattr(opened, "_settings", settings := SETTINGS[name](greedy))
    text = "".join(opened.stream(PROMPT, COUNT))
    assert text == by_transformers(folder, PROMPT, COUNT, **settings)
    assert text != "".join(opened.stream(PROMPT, COUNT, generation_config=False))


def test_settings_come_from_the_file_and_other_searches_are_refused(tmp_path):
    path = save_model("GPT2", tmp_path) / "generation_config.json"
    plain = by_transformers(tmp_path, "A", 5)
    settings = {"eos_token_id": 257, "forced_bos_token_id": 70, "begin_suppress_tokens": list(range(128))}
    path.write_text(json.dumps(settings | {"max_length": 6, "do_sample": True}))
    assert tilecast.generate(tmp_path, "A") == by_transformers(tmp_path, "A", 5) != plain
    path.write_text(json.dumps({"num_beams": 4}))
    with pytest.raises(tilecast.UnsupportedError, match=r"sets num_beams to 4.*generation_config=False"):
        tilecast.generate(tmp_path, "A", 5)
    assert tilecast.generate(tmp_path, "A", 5, generation_config=False) == plain


def test_a_setting_that_makes_no_sense_is_named(opened, monkeypatch):
    monkeypatch.setattr(opened, "_settings", {"bad_words_ids": [[9999]]})
    with pytest.raises(tilecast.InputError, match=r"cannot have bad_words_ids = \[\[9999\]\]"):
        list(opened.stream(PROMPT))
    monkeypatch.setattr(opened, "_settings", {"suppress_tokens": list(range(258))})
    with pytest.raises(tilecast.InputError, match="no token can be sampled"):
        list(opened.stream(PROMPT, temperature=1))


WARPERS = {
    "top_h": (generation.TopHLogitsWarper, 0.7),
    "top_k": (generation.TopKLogitsWarper, 9),
    "top_p": (generation.TopPLogitsWarper, 0.9),
    "min_p": (generation.MinPLogitsWarper, 0.1),
    "typical_p": (generation.TypicalLogitsWarper, 0.8),
    "epsilon_cutoff": (generation.EpsilonLogitsWarper, 0.03),
    "eta_cutoff": (generation.EtaLogitsWarper, 0.05),
}


@pytest.mark.parametrize("names", [*([name] for name in WARPERS), list(WARPERS)[1:]], ids=" ".join)
def test_sampling_has_the_distribution_of_transformers(names):
    logits = np.random.default_rng(len(names[0])).normal(size=24).astype(np.float32)
    scores = torch.from_numpy(logits)[None] / 0.8
    for name in names:
        warper, value = WARPERS[name]
        scores = warper(value)(None, scores)
    choose = sampling.sampler(0.8, None, 0, {name: WARPERS[name][1] for name in names})
    shares = np.bincount([choose(logits) for _ in range(3000)], minlength=24) / 3000
    assert ((shares > 0) == scores[0].isfinite().numpy()).all()
    np.testing.assert_allclose(shares, scores[0].softmax(0), atol=0.03)


@pytest.mark.parametrize(
    "template",
    [
        "{{ tools is none }} {{ documents is none }} {{ tools is defined }} {{ add_generation_prompt }}",
        "{% for m in messages %}{{ 'tool_calls' in m }} {{ m.reasoning_content }} {{ m.thinking }}{% endfor %}",
        "{{ messages[0] | tojson }} {{ messages[0] | tojson(true, 1) }} {{ eos_token }}",
        "{% for m in messages %}\n  {%- generation %}{{ m.role }}{% endgeneration -%}\n{% break %}{% endfor %}",
    ],
    ids=["tools", "fields", "json", "tags"],
)
def test_a_template_sees_what_transformers_gives_it(template, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    messages = [
        {"role": "user", "content": "<é>"},
        {"role": "assistant", "content": "so", "tool_calls": None, "reasoning": "hm"},
    ]
    options = {"chat_template": template, "add_generation_prompt": True, "tokenize": False}
    expected = tokenizer.apply_chat_template(messages, **options)
    assert chat.rendered(template, messages, tokenizer.special_tokens_map) == expected


def test_what_is_no_chat_is_refused(opened):
    for messages in [], ["Hello"]:
        with pytest.raises(tilecast.InputError, match="a chat must be one or more messages"):
            opened.stream(messages)


def with_byte_tokens():
    """As Llama 2's: a character that is no token is spelled in bytes, and the text's first space is dropped."""
    words = [*(f"<0x{n:02X}>" for n in range(256)), "▁", "▁b", "a", "é"]
    tokenizer = tokenizers.Tokenizer(models.BPE({word: n for n, word in enumerate(words)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def of_bytes():
    words = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġb", "©a", "aÃ"]
    tokenizer = tokenizers.Tokenizer(models.BPE({word: n for n, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


@pytest.mark.parametrize("make", [with_byte_tokens, of_bytes])
def test_streamed_text_is_that_of_all_tokens_at_once(make):
    tokenizer = make()
    chance = random.Random(0)
    tokenizer.add_special_tokens(["<s>"])
    vocabulary = Vocabulary({"tokenizer": tokenizer.to_str(), "splits_special_tokens": False, "ends": []})
    parts = [*(vocabulary.encode(text) for text in "🙂語\né"), *([n] for n in (130, 230, *range(256, 263)))]
    letter = vocabulary.encode("a")
    for _ in range(300):
        prompt = vocabulary.encode("".join(chance.choices("a🙂語\n", k=3)))
        new = [token for part in chance.choices(parts, k=6) for token in part]
        assert "a" + "".join(vocabulary.decode(new, prompt)) == tokenizer.decode(letter + new)
