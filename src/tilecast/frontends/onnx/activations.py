"""The activations that an attribute names, in recurrent layers and in ONNX Runtime's fused operations."""

from collections.abc import Iterator

from tilecast.frontends.onnx.operators import one_of
from tilecast.ops import formulas as f

# Each with the defaults of its parameters.
_ACTIVATIONS: dict[str, tuple[f.Formula, tuple[float, ...]]] = {
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1, 0)),
    "clip": (f.clamp, (float("-inf"), float("inf"))),
    "elu": (f.elu, (1,)),
    "hardsigmoid": (f.hard_sigmoid, (0.2, 0.5)),
    "hardswish": (f.hard_swish, ()),
    "leakyrelu": (f.leaky_relu, (0.01,)),
    "parametricsoftplus": (lambda x, alpha, beta: alpha * f.softplus(x * beta), (1, 1)),
    "relu": (f.relu, ()),
    "scaledtanh": (lambda x, alpha, beta: alpha * f.tanh(x * beta), (1, 1)),
    "selu": (f.elu, (1.6732632423543772, 1.0507009873554805)),
    "sigmoid": (f.sigmoid, ()),
    "softplus": (f.softplus, ()),
    "softsign": (lambda x: x / (1 + abs(x)), ()),
    "tanh": (f.tanh, ()),
    "thresholdedrelu": (lambda x, alpha: f.select(x > alpha, x, 0), (1,)),
}


def activation_named(name: bytes | str, firsts: Iterator[float], seconds: Iterator[float]) -> f.Formula:
    """It takes as many parameters as it has, or else their defaults."""
    text = name.decode(errors="replace") if isinstance(name, bytes) else name
    formula, defaults = _ACTIVATIONS[one_of(text.lower(), list(_ACTIVATIONS), "activation")]
    settings = list(map(next, (firsts, seconds), defaults))
    return lambda x: formula(x, *settings)
