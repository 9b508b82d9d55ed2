"""The loop that generates tokens."""

import json
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from tilecast.errors import InputError
from tilecast.generation import store
from tilecast.generation.decoder import Decoder
from tilecast.generation.sampling import sampler
from tilecast.generation.settings import Settings, Text, adjusted, check_supported
from tilecast.runtime.arrays import Array
from tilecast.runtime.module import open_module
from tilecast.support.files import PathLike
from tilecast.targets import find_target

DEFAULT_NEW_TOKENS = 128
_MODELS_KEPT = 2
_OF_A_TEXT = ("chat", "temperature", "top_p", "seed", "stop", "generation_config")  # The options of `stream`.


@dataclass
class Speed:
    """That of the last generation."""

    prompt_tokens: int = 0
    prompt_seconds: float = 0
    new_tokens: int = 0
    decoded_tokens: int = 0  # The first new token comes with the prompt.
    decode_seconds: float = 0


class LanguageModel(Decoder):
    """A Hugging Face causal model, by name or folder. The options are those of `tilecast.compile`.

    `context` is the most tokens of a prompt and its continuation. By default it is the model's own, up to 8192.
    """

    def __init__(
        self,
        model: PathLike,
        *,
        precision: str | None = None,
        context: int | None = None,
        target: str = "cpu",
        device: str | None = None,
        threads: int | None = None,
    ) -> None:
        store.require_libraries("tokenizers", "jinja2")
        from tilecast.generation.text import Vocabulary

        if context is not None and context < 4:
            raise InputError(f"the context must be at least 4 tokens, but is {context}")
        archive = store.compiled(store.folder_of(model), find_target(target, device), context, precision)
        super().__init__(open_module(archive, threads, device), **archive.manifest.attachments["decoder"])
        self.vocabulary = Vocabulary(archive.manifest.attachments["text"])
        self.speed = Speed()
        self._settings: Settings = json.loads(archive.manifest.attachments["settings"])

    def stream(
        self,
        prompt: Any,
        max_new_tokens: int | None = None,
        *,
        chat: bool = False,
        temperature: float | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        generation_config: bool = True,
    ) -> Iterator[str]:
        """The new text, piece by piece. `prompt` is text, or a chat's messages; `chat` makes text a user's message."""
        from tilecast.generation.text import until

        if not isinstance(prompt, str | list | tuple):
            raise InputError(f"the prompt must be text or a list of messages, but is a {type(prompt).__name__}")
        settings = self._settings if generation_config else {}
        check_supported(settings)
        tokens = self.vocabulary.encode(
            [{"role": "user", "content": prompt}] if chat and isinstance(prompt, str) else prompt
        )
        room = self.context - len(tokens)
        count = max_new_tokens
        if count is None:
            count = max(min(DEFAULT_NEW_TOKENS, room, _most_new_tokens(settings, len(tokens))), 1)
        if not tokens or count < 0:
            raise InputError("the prompt cannot be empty, nor the number of new tokens negative")
        if count > room:
            raise InputError(
                f"a prompt of {len(tokens)} tokens and {count} new ones do not fit the context of {self.context}"
            )
        text = Text(list(tokens), len(tokens), count, sorted(self.vocabulary.ends), settings)
        new = self._continuation(text, sampler(temperature, top_p, seed, settings))
        return until(self.vocabulary.decode(new, tokens), _phrases(stop))

    def _continuation(self, text: Text, choose: Callable[[Array], int]) -> Iterator[int]:
        tokens = text.tokens
        last_phrases = _phrases(text.settings.get("stop_strings", ()))
        deadline = time.perf_counter() + text.settings.get("max_time", math.inf)
        speed = self.speed = Speed(len(tokens))
        for number in range(text.most_new):
            start = time.perf_counter()
            tokens.append(choose(adjusted(self.logits(tokens), text)))
            if number:
                speed.decoded_tokens = number
                speed.decode_seconds = speed.decode_seconds + time.perf_counter() - start
            else:
                speed.prompt_seconds = time.perf_counter() - start
            if tokens[-1] in self.vocabulary.ends:
                return
            speed.new_tokens += 1
            yield tokens[-1]
            if time.perf_counter() > deadline or (last_phrases and self.vocabulary.completes(tokens, last_phrases)):
                return


def _phrases(given: str | Sequence[str]) -> list[str]:
    return list(filter(None, [given] if isinstance(given, str) else given))


def _most_new_tokens(settings: Settings, prompt_length: int) -> int:
    """By the model's settings. A length that the prompt has passed already says nothing."""
    by_length = settings.get("max_length", 0) - prompt_length
    return int(settings.get("max_new_tokens", by_length if by_length > 0 else DEFAULT_NEW_TOKENS))


@lru_cache(_MODELS_KEPT)
def _opened(model: str, files: str, **options: Any) -> LanguageModel:
    return LanguageModel(model, **options)


def generate(
    model: PathLike, prompt: Any, max_new_tokens: int | None = None, *, stream: bool = False, **options: Any
) -> Any:
    """Continue `prompt`, and return the new text, or with `stream` an iterator over its pieces.

    The options are those of `LanguageModel` and of its `stream`.
    """
    sampling = {name: options.pop(name) for name in _OF_A_TEXT if name in options}
    folder = store.folder_of(model) if os.path.isdir(model) else None
    opened = _opened(os.fspath(folder or model), str(folder and store.fingerprint(folder)), **options)
    pieces = opened.stream(prompt, max_new_tokens, **sampling)
    return pieces if stream else "".join(pieces)
