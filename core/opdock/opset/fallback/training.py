"""The optimisers of ai.onnx.preview.training. Each takes one step for any number of tensors."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opdock.operators.definition import Array
from opdock.opset.fallback.forms import Fallback
from opdock.opset.nodes import Node

_Settings = dict[str, Any]


def _adagrad(settings: _Settings, rate: float, count: int, x: Array, gradient: Array, squares: Array) -> Any:
    squares = squares + gradient**2
    rate /= 1 + count * settings["decay_factor"]
    return x - rate * gradient / (np.sqrt(squares) + settings["epsilon"]), squares


def _adam(
    settings: _Settings, rate: float, count: int, x: Array, gradient: Array, mean: Array, squares: Array
) -> Any:
    alpha, beta = np.float64(settings["alpha"]), np.float64(settings["beta"])
    mean = alpha * mean + (1 - alpha) * gradient
    squares = beta * squares + (1 - beta) * gradient**2
    if count > 0:
        rate *= np.sqrt(1 - beta**count) / (1 - alpha**count)
    x = x - rate * mean / (np.sqrt(squares) + settings["epsilon"])
    return (1 - settings["norm_coefficient_post"]) * x, mean, squares


def _momentum(
    settings: _Settings, rate: float, count: int, x: Array, gradient: Array, velocity: Array
) -> Any:
    if settings["mode"] not in ("standard", "nesterov"):
        raise ValueError(f"its mode is {settings['mode']!r}; give 'standard' or 'nesterov'")
    velocity = settings["alpha"] * velocity + (settings["beta"] if count > 0 else 1) * gradient
    direction = gradient + settings["alpha"] * velocity if settings["mode"] == "nesterov" else velocity
    return x - rate * direction, velocity


def _optimise(
    step: Callable[..., Any], group_size: int, node: Node, rate: Array, count: Array, *tensors: Array
) -> tuple[Array, ...]:
    """Step each tensor. The inputs are all the tensors, then all their gradients, then each kind of state."""
    tensor_count, extra = divmod(len(tensors), group_size)
    if extra:
        raise ValueError(f"it has {len(tensors)} tensors; give {group_size} for each one that it optimises")
    settings = {**node.standard_schema.float_defaults, **node.attrs}
    results = []
    for index in range(tensor_count):
        x, gradient, *states = (tensor.astype(np.float64) for tensor in tensors[index::tensor_count])
        regularised = settings["norm_coefficient"] * x + gradient
        stepped = step(settings, rate.item(), count.item(), x, regularised, *states)
        results.append([np.asarray(result, tensors[index].dtype) for result in stepped])
    return tuple(result for of_one_kind in zip(*results, strict=True) for result in of_one_kind)


FALLBACKS: dict[str, Fallback] = {
    "ai.onnx.preview.training.Adagrad": partial(_optimise, _adagrad, 3),
    "ai.onnx.preview.training.Adam": partial(_optimise, _adam, 4),
    "ai.onnx.preview.training.Momentum": partial(_optimise, _momentum, 3),
}
