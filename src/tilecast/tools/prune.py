"""Pruning a model's weights to 2:4, which NVIDIA's tensor cores multiply faster. The compiler itself never does."""

from collections.abc import Callable
from typing import Any

from tilecast.errors import InputError
from tilecast.runtime.arrays import is_torch


def prune_to_2_of_4[Model](model: Model, keep_dense: Callable[[str], bool] = lambda name: False) -> Model:
    """Zero the two smallest of every four weights along the input features of each linear layer, in place.

    `model` is a torch module, and is returned. A layer stays dense if `keep_dense` says so of its name, if its input
    features are not a multiple of four, or if an embedding shares its weights. Pruning changes the model's results.
    """
    if not callable(named_modules := getattr(model, "named_modules", None)):
        raise InputError(f"only a torch.nn.Module can be pruned, and not a {type(model).__name__}")
    layers: dict[str, Any] = {name: x for name, x in named_modules() if is_torch(getattr(x, "weight", None))}
    tied = {id(layer.weight) for layer in layers.values() if hasattr(layer, "num_embeddings")}
    for name, layer in layers.items():
        weight = layer.weight.detach()
        if weight.ndim != 2 or id(layer.weight) in tied or keep_dense(name):
            continue
        if hasattr(layer, "in_features") or hasattr(
            layer, "nf"
        ):  # The second is transformers' transposed linear layer.
            rows = weight if hasattr(layer, "in_features") else weight.T
            if rows.shape[1] % 4 == 0:
                groups = rows.unflatten(1, (-1, 4))
                groups.scatter_(2, groups.abs().argsort(dim=2, stable=True)[..., :2], 0)
    return model
