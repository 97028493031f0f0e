"""Activations. NaN stays NaN in all of them."""

import math
from typing import Any

import numpy as np

from opdock.operators.definition import Array
from opdock.operators.operator import operator
from opdock.ops.functions import each
from opdock.ops.rules import FLOATS, NUMBERS, elementwise, widened


def wide_gelu(x: Array) -> Any:
    wide = widened(x)
    return 0.5 * wide * each(math.erfc, -wide / math.sqrt(2))


def _logistic(x: Array) -> Any:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


@operator("Relu", shape=elementwise(NUMBERS), in_place=True)
def relu(x: Array) -> Any:
    """`max(x, 0)`."""
    return np.maximum(widened(x), 0)


@operator("LeakyRelu", shape=elementwise(FLOATS), in_place=True)
def leaky_relu(x: Array, *, alpha: float = 0.01) -> Any:
    """`x`, or below zero `alpha * x`."""
    return np.where(x < 0, alpha * widened(x), x)


@operator("Elu", shape=elementwise(FLOATS), in_place=True)
def elu(x: Array, *, alpha: float = 1.0) -> Any:
    """`x`, or below zero `alpha * (exp(x) - 1)`."""
    return np.where(x < 0, alpha * np.expm1(widened(x)), x)


@operator("Clip", shape=elementwise(FLOATS), in_place=True)
def clip(x: Array, *, low: float = -math.inf, high: float = math.inf) -> Any:
    """`min(max(x, low), high)`."""
    return np.minimum(np.maximum(widened(x), low), high)


@operator("Gelu", shape=elementwise(FLOATS), in_place=True)
def gelu(x: Array) -> Any:
    """`x * (1 + erf(x / sqrt(2))) / 2`."""
    return wide_gelu(x)


@operator("GeluTanh", shape=elementwise(FLOATS), in_place=True)
def gelu_tanh(x: Array) -> Any:
    """`x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))) / 2`."""
    wide = widened(x)
    return wide * _logistic(math.sqrt(8 / math.pi) * (wide + 0.044715 * wide**3))


@operator("Sigmoid", shape=elementwise(FLOATS), in_place=True)
def sigmoid(x: Array) -> Any:
    """`1 / (1 + exp(-x))`."""
    return _logistic(widened(x))


@operator("HardSigmoid", shape=elementwise(FLOATS), in_place=True)
def hard_sigmoid(x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Any:
    """`alpha * x + beta`, clipped to lie from 0 to 1."""
    return np.clip(alpha * widened(x) + beta, 0, 1)


@operator("Swish", shape=elementwise(FLOATS), in_place=True)
def swish(x: Array, *, alpha: float = 1.0) -> Any:
    """`x * sigmoid(alpha * x)`, which by default is SiLU."""
    return x * _logistic(alpha * widened(x))


@operator("HardSwish", shape=elementwise(FLOATS), in_place=True)
def hard_swish(x: Array) -> Any:
    """`x * clip(x / 6 + 0.5, 0, 1)`."""
    return x * np.clip(widened(x) / 6 + 0.5, 0, 1)


@operator("Softplus", shape=elementwise(FLOATS), in_place=True)
def softplus(x: Array) -> Any:
    """`log(1 + exp(x))`."""
    return np.logaddexp(widened(x), 0)
