"""A transformers model as a module with two functions, `prefill` and `decode`, whose state is the cache.

Both take (tokens, start, window). The tokens are written to the cache from position `start` on, and attention reads as
many positions as the empty tensor `window` is wide. They give the logits that follow the last token.
"""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch.export import Dim
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicLayer, DynamicSlidingWindowLayer

from tilecast.errors import InputError, UnsupportedError
from tilecast.frontends.dimensions import Dimensions
from tilecast.frontends.program import Model
from tilecast.frontends.torch import export_module, import_programs

LONGEST_DEFAULT_CONTEXT = 8192


class _Layer(CacheLayerMixin):
    """Sliding windows are left to the model's masks, so every layer keeps all positions."""

    is_compileable = True
    is_sliding = False

    def __init__(self, buffers: list[torch.Tensor], positions: torch.Tensor, width: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.buffers = buffers
        self.positions = positions
        self.width = width
        self.is_initialized = True

    def lazy_initialization(self, *_: Any) -> None:
        pass

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any) -> Any:
        pairs = zip(self.buffers, (key_states, value_states), strict=True)
        return tuple(buffer.index_copy_(2, self.positions, new).narrow(2, 0, self.width) for buffer, new in pairs)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.width, 0

    def get_seq_length(self) -> Any:
        return self.positions[0]

    def get_max_length(self) -> int:
        return self.buffers[0].shape[2]


class _Step(torch.nn.Module):
    def __init__(self, model: Any, shapes: list[list[torch.Size]], context: int) -> None:
        super().__init__()
        self.model = model
        self.layers = len(shapes)
        for number, pair in enumerate(shapes):
            for kind, (_, heads, _, depth) in zip(("keys", "values"), pair, strict=True):
                # One position is spare, since a trace may hold only for windows that are narrower than the cache.
                zeros = torch.zeros(1, heads, context + 1, depth, dtype=model.dtype)
                self.register_buffer(f"{kind}{number}", zeros, persistent=False)

    def forward(self, tokens: torch.Tensor, start: torch.Tensor, window: torch.Tensor) -> Any:
        positions = start + torch.arange(tokens.shape[1])
        buffers = ([getattr(self, f"{kind}{n}") for kind in ("keys", "values")] for n in range(self.layers))
        cache = Cache([_Layer(pair, positions, window.shape[1]) for pair in buffers])
        results = self.model(tokens, position_ids=positions[None], cache=cache, use_cache=True, logits_to_keep=1)
        return results.logits[0, -1].float()


def load_model(folder: Path) -> Any:
    transformers.utils.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype="auto", trust_remote_code=False, output_loading_info=True
        )
    except Exception as error:  # It raises all kinds for a folder that it cannot read.
        raise InputError(
            f"{folder} is not a causal language model that transformers can load: {str(error).splitlines()[0]}"
        ) from None
    model, report = loaded
    if _has_an_encoder(folder):
        raise UnsupportedError(f"{folder} has an encoder, without which its decoder's text would mean nothing")
    if report["missing_keys"]:
        raise InputError(f"the weights in {folder} lack '{min(report['missing_keys'])}'")
    return model.eval()


def _has_an_encoder(folder: Path) -> bool:
    """transformers loads the decoder of such a model alone, and then takes the encoder out of its configuration."""
    if not (folder / "config.json").exists():  # An adapter.
        return False
    return bool(
        getattr(transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False), "is_encoder_decoder", False)
    )


def context_of(model: Any, wanted: int | None) -> int:
    longest = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if wanted is not None and longest is not None and wanted > longest:
        raise InputError(f"the model's context is at most {longest} tokens, so it cannot be {wanted}")
    return wanted or min(longest or LONGEST_DEFAULT_CONTEXT, LONGEST_DEFAULT_CONTEXT)


def switches_of(model: Any) -> list[int]:
    """The lengths past which LongRoPE turns queries and keys by other factors. Each kind of layer may have its own."""
    parameters = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    kinds = [each for each in (parameters, *parameters.values()) if isinstance(each, dict)]
    return [kind["original_max_position_embeddings"] for kind in kinds if kind.get("rope_type") == "longrope"]


def _cache_shapes(model: Any) -> list[list[torch.Size]]:
    try:
        results = model(torch.zeros(1, 1, dtype=torch.long), use_cache=True)
    except Exception as error:  # The model's own code.
        raise UnsupportedError(f"transformers cannot run this model on tokens alone: {error!r}") from None
    layers: Any = next((getattr(each, "layers", None) for each in results.values() if isinstance(each, Cache)), None)
    is_plain = layers and all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)
    if not is_plain or any(getattr(layer.keys, "ndim", 0) != 4 for layer in layers):
        raise UnsupportedError(
            "only models whose layers all cache keys and values, and nothing else, can generate text"
        )
    return [[layer.keys.shape, layer.values.shape] for layer in layers]


@torch.no_grad()
def takes_padding(model: Any, context: int) -> bool:
    """Whether the window may be wider than the text. Some models count back from its end, or never look at it."""
    step = _Step(model, _cache_shapes(model), context)
    tokens = torch.tensor([[1, 2]])
    try:
        exact, padded = (step(tokens, torch.tensor(0), torch.empty(0, width)) for width in (2, context))
    except Exception:  # The model's own code, on shapes that it does not expect.
        return False
    return bool((padded - exact).norm() <= max(torch.finfo(model.dtype).eps, 1e-5) * exact.norm())


@torch.no_grad()
def export_model(model: Any, context: int, widens: bool) -> Model:
    """If it `widens`, it computes in f32, from weights that stay in their own type. The model is used up."""
    shapes = _cache_shapes(model)
    stored = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        stored[f"model.{name}"] = parameter.data
    for parameter in model.parameters() if widens else ():
        parameter.data = (
            torch.empty(parameter.shape) if parameter.is_floating_point() else parameter.data
        )  # Never touched.
    example = torch.zeros(1, 2, dtype=torch.long), torch.tensor(1), torch.zeros(0, 3, dtype=torch.uint8)
    program = export_module(_Step(model, shapes, context), example, None, ({1: Dim.DYNAMIC}, None, {1: Dim.DYNAMIC}))
    dimensions = {"prefill": Dimensions(), "decode": Dimensions({"tokens_dim1": 1})}
    return import_programs(dict.fromkeys(dimensions, program), dimensions, stored=stored)


def describe_text(folder: Path, model: Any) -> dict[str, Any]:
    """What turns text into tokens and back, in a form that needs neither transformers nor torch."""
    try:
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        definition = tokenizer.backend_tokenizer.to_str()
    except Exception as error:
        raise InputError(f"{folder} has no tokenizer that can be read: {str(error).splitlines()[0]}") from None
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{folder} has no tokenizer")
    ends = model.generation_config.eos_token_id
    template = tokenizer.chat_template
    return {
        "tokenizer": definition,
        "template": template.get("default") if isinstance(template, dict) else template,
        "special_tokens": {name: str(token) for name, token in tokenizer.special_tokens_map.items()},
        "splits_special_tokens": tokenizer.split_special_tokens,
        "sanitizes_messages": tokenizer.sanitize_control_tokens,
        "ends": [] if ends is None else [ends] if isinstance(ends, int) else list(ends),
    }
