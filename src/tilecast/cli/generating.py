"""`tilecast generate`."""

import sys
from typing import Annotated

from typer import Argument, Option

import tilecast
from tilecast.cli.options import Device, Precision, Target, Threads
from tilecast.cli.reports import printable


def generate(
    model: Annotated[str, Argument(metavar="MODEL_ID_OR_DIR", help="A Hugging Face causal model, by name or folder.")],
    prompt: Annotated[str, Option(help="The text to continue.")],
    max_new_tokens: Annotated[int | None, Option(min=0, help="How many tokens at most.  [default: 128]")] = None,
    chat: Annotated[bool, Option("--chat", help="Put the prompt into the model's chat template.")] = False,
    temperature: Annotated[float | None, Option(min=0, help="Sample at this temperature.  [default: greedy]")] = None,
    top_p: Annotated[float | None, Option(help="Sample from the likeliest tokens that make up this share.")] = None,
    seed: Annotated[int | None, Option(min=0, help="Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, Option(help="Stop before this text.")] = None,
    generation_config: Annotated[bool, Option(help="Follow the model's generation_config.json.")] = True,
    context: Annotated[int | None, Option(help="The most tokens in all.  [default: the model's, up to 8192]")] = None,
    precision: Precision = None,
    target: Target = None,
    device: Device = None,
    threads: Threads = None,
) -> None:
    """Continue a prompt, and print the text as it comes."""
    opened = tilecast.LanguageModel(
        model, precision=precision, context=context, target=target or "cpu", device=device, threads=threads
    )
    pieces = opened.stream(
        prompt,
        max_new_tokens,
        chat=chat,
        temperature=temperature,
        top_p=top_p,
        seed=seed,
        stop=stop or (),
        generation_config=generation_config,
    )
    for piece in pieces:
        print("".join(c if c in "\n\t" or not sys.stdout.isatty() else printable(c) for c in piece), end="", flush=True)
    print(flush=True)
    speed = opened.speed
    stages = (
        ("prompt", speed.prompt_tokens, speed.prompt_tokens, speed.prompt_seconds),
        ("new", speed.new_tokens, speed.decoded_tokens, speed.decode_seconds),
    )
    rates = (
        f"{count} {name} tokens" + (f" at {timed / seconds:.1f} tokens/s" if seconds else "")
        for name, count, timed, seconds in stages
    )
    print(", ".join(rates), file=sys.stderr)
