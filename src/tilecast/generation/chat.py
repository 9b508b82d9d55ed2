"""A chat's messages as the text of a prompt, by the model's template. It sees what transformers would give it."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tilecast.errors import InputError

Messages = Sequence[Mapping[str, Any]]
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _normalized(message: Mapping[str, Any]) -> dict[str, Any]:
    """Templates ask whether a field is there, and know an assistant's reasoning by one of two names."""
    fields = {name: value for name, value in message.items() if value is not None}
    for name in _REASONING_FIELDS:
        if name in fields:
            return {"thinking": fields[name], **fields, "reasoning_content": fields[name]}
    return fields


def rendered(template: str | None, messages: Messages, special_tokens: Mapping[str, str]) -> str:
    if not template:
        raise InputError("the model has no chat template")
    if not messages or not all(isinstance(message, Mapping) for message in messages):
        raise InputError("a chat must be one or more messages, such as {'role': 'user', 'content': 'Hello'}")
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _refuse, "strftime_now": datetime.now().strftime}
    # These tags only mark the assistant's turns, for training.
    source = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})", r"\1with", template)
    given = {"messages": list(map(_normalized, messages)), "tools": None, "documents": None}
    try:
        return environment.from_string(source).render(**special_tokens, **given, add_generation_prompt=True)
    except Exception as error:  # A template is the model's own code.
        raise InputError(f"the chat template cannot take these messages: {error}") from None
