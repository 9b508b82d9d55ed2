"""A model's `generation_config.json`: the settings that change logits before a token is chosen, as in transformers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilecast.errors import InputError, UnsupportedError
from tilecast.runtime.arrays import Array

Settings = Mapping[str, Any]

# Other ways to generate, each with the values that leave it off.
_REFUSED: dict[str, tuple[object, ...]] = {
    "num_beams": (1,),
    "penalty_alpha": (0,),
    "guidance_scale": (1,),
    "token_healing": (False,),
    "constraints": (),
    "force_words_ids": (),
    "dola_layers": (),
    "watermarking_config": (),
}


@dataclass(frozen=True)
class Text:
    """One that is being generated."""

    tokens: list[int]
    prompt_length: int
    most_new: int
    ends: list[int]
    settings: Settings

    @property
    def prompt(self) -> list[int]:
        return self.tokens[: self.prompt_length]

    @property
    def new(self) -> int:
        return len(self.tokens) - self.prompt_length

    def ends_with(self, tokens: Sequence[int]) -> bool:
        return not tokens or self.tokens[-len(tokens) :] == list(tokens)


def _bias(logits: Array, text: Text, biases: Sequence[Any]) -> None:
    for (*before, token), bias in {tuple(tokens): bias for tokens, bias in biases}.items():
        if text.ends_with(before):
            logits[token] += bias


def _penalize(logits: Array, tokens: Sequence[int], penalty: float) -> None:
    if not penalty > 0:
        raise ValueError("it must be above 0")
    seen = logits[tokens]
    logits[tokens] = np.where(seen < 0, seen * penalty, seen / penalty)


def _forbid(logits: Array, tokens: Sequence[int]) -> None:
    logits[[token for token in tokens if 0 <= token < len(logits)]] = -np.inf


def _forbid_repeats(logits: Array, text: Text, source: Sequence[int], length: int) -> None:
    """Of any `length` tokens in a row of `source`."""
    if 0 < length <= len(source):
        runs = np.lib.stride_tricks.sliding_window_view(source, length)
        begun = text.tokens[len(text.tokens) - length + 1 :]
        logits[runs[(runs[:, :-1] == begun).all(1), -1]] = -np.inf


def _forbid_words(logits: Array, text: Text, words: Sequence[Sequence[int]]) -> None:
    _bias(logits, text, [(word, -np.inf) for word in words if len(word) > 1 or word[0] not in text.ends])


def _go_on_to_length(logits: Array, text: Text, length: int) -> None:
    if len(text.tokens) < length and "min_new_tokens" not in text.settings:
        _forbid(logits, text.ends)


def _force(logits: Array, tokens: int | Sequence[int], is_due: bool) -> None:
    if is_due:
        logits[:] = -np.inf
        logits[tokens] = 0


def _remove_invalid(logits: Array, text: Text, is_wanted: bool) -> None:
    if is_wanted:
        np.nan_to_num(logits, copy=False)


def _hasten_the_end(logits: Array, text: Text, decay: tuple[int, float]) -> None:
    start, factor = decay
    if text.new > start:
        ends = [token for token in text.ends if np.isfinite(logits[token])]
        logits[ends] += abs(logits[ends]) * np.float32(np.float64(factor) ** (text.new - start) - 1)


def _forbid_at_first(logits: Array, text: Text, tokens: Sequence[int]) -> None:
    is_first_forced = text.prompt_length == 1 and "forced_bos_token_id" in text.settings
    if text.new == int(is_first_forced):
        _forbid(logits, tokens)


# In the order of transformers. What it calls the encoder's tokens are the prompt's.
_RULES: dict[str, Callable[[Array, Text, Any], None]] = {
    "sequence_bias": _bias,
    "encoder_repetition_penalty": lambda logits, text, penalty: _penalize(logits, text.prompt, 1 / penalty),
    "repetition_penalty": lambda logits, text, penalty: _penalize(logits, text.tokens, penalty),
    "no_repeat_ngram_size": lambda logits, text, length: _forbid_repeats(logits, text, text.tokens, length),
    "encoder_no_repeat_ngram_size": lambda logits, text, length: _forbid_repeats(logits, text, text.prompt, length),
    "bad_words_ids": _forbid_words,
    "min_length": _go_on_to_length,
    "min_new_tokens": lambda logits, text, count: _forbid(logits, text.ends if text.new < count else []),
    "forced_bos_token_id": lambda logits, text, token: _force(logits, token, len(text.tokens) == 1),
    "forced_eos_token_id": lambda logits, text, tokens: _force(logits, tokens, text.new == text.most_new - 1),
    "remove_invalid_values": _remove_invalid,
    "exponential_decay_length_penalty": _hasten_the_end,
    "suppress_tokens": lambda logits, text, tokens: _forbid(logits, tokens),
    "begin_suppress_tokens": _forbid_at_first,
}


def check_supported(settings: Settings) -> None:
    for name, off in _REFUSED.items():
        if name in settings and settings[name] not in off:
            raise UnsupportedError(
                f"the model's generation_config.json sets {name} to {settings[name]}, which is not implemented; "
                "generation_config=False (--no-generation-config) generates without that file"
            )


def adjusted(logits: Array, text: Text) -> Array:
    """The logits of the token after `text`, under its settings."""
    for name, rule in _RULES.items():
        if name in text.settings:
            logits = logits.copy()
            try:
                with np.errstate(over="ignore"):
                    rule(logits, text, text.settings[name])
            except (ArithmeticError, LookupError, TypeError, ValueError) as error:
                raise InputError(
                    f"the model's generation_config.json cannot have {name} = {text.settings[name]}: {error}"
                ) from None
    return logits
