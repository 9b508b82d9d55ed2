"""Choosing the next token from its logits.

Each filter takes the probabilities of the tokens that are left, and gives the positions of those that it keeps.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tilecast.errors import InputError
from tilecast.runtime.arrays import Array

_TOP_H_TOKENS = 100


def _surprises(shares: Array) -> Array:
    return np.asarray(-np.log(np.maximum(shares, np.finfo(np.float32).tiny)))


def _entropy(shares: Array) -> float:
    return float(shares @ _surprises(shares))


def _up_to(shares: Array, order: Array, mass: float) -> Array:
    """As many as it takes to reach `mass`."""
    return order[: np.searchsorted(np.cumsum(shares[order], dtype=np.float64), mass) + 1]


def _at_least(shares: Array, least: float) -> Array:
    return np.flatnonzero(shares >= min(least, shares.max()))


def _top_k(shares: Array, count: float) -> Array:
    place = max(len(shares) - int(count), 0)
    return _at_least(shares, np.partition(shares, place)[place])


def _top_p(shares: Array, mass: float) -> Array:
    # All that weigh less come to under 1 - mass together, so they need no sorting.
    likely = _at_least(shares, (1 - mass) / len(shares))
    return _up_to(shares, likely[np.argsort(-shares[likely], kind="stable")], mass)


def _top_h(shares: Array, part: float) -> Array:
    order = np.argsort(-shares, kind="stable")[:_TOP_H_TOKENS]
    best = shares[order] / shares[order].sum()
    entropies = np.cumsum(best * _surprises(best))
    return order[: max(int(np.searchsorted(entropies, part * entropies[-1], side="right")), 1)]


def _typical(shares: Array, mass: float) -> Array:
    return _up_to(shares, np.argsort(abs(_surprises(shares) - _entropy(shares))), mass)


def _eta(shares: Array, cutoff: float) -> Array:
    return _at_least(shares, min(cutoff, math.sqrt(cutoff) * math.exp(-_entropy(shares))))


# By their names and in their order in transformers, each with the value that leaves it off, and its largest.
_FILTERS: dict[str, tuple[Callable[[Array, float], Array], float | None, float]] = {
    "top_h": (_top_h, None, 1),
    "top_k": (_top_k, 0, math.inf),
    "top_p": (_top_p, 1, 1),
    "min_p": (lambda shares, part: _at_least(shares, part * shares.max()), 0, 1),
    "typical_p": (_typical, 1, 1),
    "epsilon_cutoff": (_at_least, 0, 1),
    "eta_cutoff": (_eta, 0, 1),
}


def sampler(
    temperature: float | None, top_p: float | None, seed: int | None, settings: Mapping[str, Any]
) -> Callable[[Array], int]:
    """Greedy, unless a temperature or a `top_p` is given. The model's `settings` then fill in the rest."""
    if temperature is None:
        temperature = settings.get("temperature", 1) if top_p is not None and top_p < 1 else 0
    if not 0 <= temperature < math.inf or not (top_p is None or 0 < top_p <= 1) or (seed or 0) < 0:
        raise InputError("the temperature and the seed must be 0 or more, and top_p above 0 and at most 1")
    if not temperature:
        return lambda logits: int(logits.argmax())
    if top_p is not None:
        settings = {**settings, "top_p": top_p}
    filters = []
    for name, (keep, off, largest) in _FILTERS.items():
        if (value := settings.get(name, off)) != off:
            if not isinstance(value, int | float | np.number) or not 0 <= value <= largest:
                raise InputError(f"the model's generation_config.json cannot have {name} = {value}")
            filters.append((keep, float(value)))
    generator = np.random.default_rng(seed)

    def sample(logits: Array) -> int:
        if not math.isfinite(largest := logits.max()):
            raise InputError(f"no token can be sampled, since the largest of the model's logits is {largest}")
        with np.errstate(over="ignore"):
            weights = np.exp((logits - largest) / np.float32(max(temperature, 1e-30)))
        tokens = np.arange(len(weights))
        for keep, value in filters:
            kept = keep(weights / weights.sum(), value)
            tokens, weights = tokens[kept], weights[kept]
        running = np.cumsum(weights, dtype=np.float64)
        return int(tokens[np.searchsorted(running, generator.random() * running[-1], side="right")])

    return sample
