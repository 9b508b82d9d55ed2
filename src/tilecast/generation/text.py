"""Between text and tokens: the tokenizer, and stopping at a phrase."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tokenizers import Tokenizer

from tilecast.errors import InputError
from tilecast.generation import chat

_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_BROKEN = "\N{REPLACEMENT CHARACTER}"


class Vocabulary:
    def __init__(self, description: Mapping[str, Any]) -> None:
        self._description = description
        self._tokenizer = Tokenizer.from_str(description["tokenizer"])
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = description["splits_special_tokens"]
        added = self._tokenizer.get_added_tokens_decoder()
        self._special = {number: token.content for number, token in added.items() if token.special}
        self.ends = frozenset(description["ends"])

    def encode(self, prompt: str | chat.Messages) -> list[int]:
        """Messages go through the model's template, which adds any special tokens itself."""
        text = prompt if isinstance(prompt, str) else self._conversation(prompt)
        if any("\ud800" <= character <= "\udfff" for character in text):
            raise InputError("the prompt is not valid Unicode")
        tokens: list[int] = self._tokenizer.encode(text, add_special_tokens=isinstance(prompt, str)).ids
        if not tokens and (first := self._description["special_tokens"].get("bos_token")):
            number = self._tokenizer.token_to_id(first)
            return [] if number is None else [number]
        return tokens

    def _conversation(self, messages: chat.Messages) -> str:
        text = chat.rendered(self._description["template"], messages, self._description["special_tokens"])
        if self._description["sanitizes_messages"]:
            written = str(messages)
            for token in self._special.values():
                if token in written:
                    raise InputError(f"a message holds {token}, which this model's tokenizer keeps for its template")
        return text

    def decode(self, tokens: Iterable[int], after: Sequence[int]) -> Iterator[str]:
        """Pieces of text, each as soon as no later token can change it.

        Spaces depend on what comes before, so each piece is decoded behind the last. The prompt's own tail might begin
        inside a character, so a letter stands for it.
        """
        has_text = any(token not in self._special for token in after)
        before = self._tokenizer.encode("a", add_special_tokens=False).ids if has_text else []
        waiting: list[int] = []

        def piece() -> str:
            return str(self._tokenizer.decode(before + waiting)[len(self._tokenizer.decode(before)) :])

        for token in tokens:
            spelling = self._tokenizer.id_to_token(token)
            if spelling is None or token in self._special:
                continue
            waiting.append(token)
            # A run of byte tokens is decoded as a whole: one wrong byte breaks all of it.
            if not _BYTE_TOKEN.fullmatch(spelling) and (text := piece()) and not text.endswith(_BROKEN):
                yield text
                before = waiting
                waiting = []
        if text := piece():
            yield text

    def completes(self, tokens: Sequence[int], phrases: Sequence[str]) -> bool:
        """Whether one of the phrases ends within the last token."""
        start = len(self._tokenizer.decode(tokens[:-1], skip_special_tokens=False).rstrip(_BROKEN))
        text = self._tokenizer.decode(tokens, skip_special_tokens=False)
        return any(phrase in text[max(start - len(phrase) + 1, 0) :] for phrase in phrases)


def until(pieces: Iterable[str], stops: Sequence[str]) -> Iterator[str]:
    """The text before the first of `stops`. What may turn out to begin one is held back."""
    held = ""
    for piece in pieces:
        held += piece
        if found := [held.index(stop) for stop in stops if stop in held]:
            held = held[: min(found)]
            break
        safe = next((n for n in range(len(held)) if any(stop.startswith(held[n:]) for stop in stops)), len(held))
        if safe:
            yield held[:safe]
        held = held[safe:]
    if held:
        yield held
