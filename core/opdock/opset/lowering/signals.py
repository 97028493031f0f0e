"""Windows and mel filter banks. They depend only on a few sizes, so each is folded to a constant."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from opdock.graph.ir.building import constant
from opdock.graph.ir.host_memory import require_room
from opdock.graph.ir.nodes import Value
from opdock.operators.definition import Array
from opdock.opset.element_types import FLOAT, numpy_dtype
from opdock.opset.nodes import Node, Rule, numbers, require_known


def _scalars(*values: Value) -> list[Any]:
    require_known(*values)
    if any(value.spec.size != 1 for value in values):
        raise ValueError(f"its inputs have the shapes {[value.shape for value in values]}; give scalars")
    return [numbers(value)[0] for value in values]


def _as_output(node: Node, table: Array) -> Value:
    dtype = numpy_dtype(f"the output of {node}", node.attrs.get("output_datatype", FLOAT))
    with np.errstate(invalid="ignore"):
        return constant(table.astype(dtype))


def _cosine_window(coefficients: Sequence[float], node: Node, size: Value) -> Value:
    """Return the sum of a constant and of cosines, each of which has one more period than the last."""
    (length,) = _scalars(size)
    if length < 0:
        raise ValueError(f"its size is {length}; give one from 0")
    require_room(f"the output of {node}", (length,), np.dtype(np.float64))
    with np.errstate(invalid="ignore"):  # a symmetric window of one point has no period, and is NaN
        angles = 2 * np.pi * np.arange(length) / (length if node.attrs.get("periodic", 1) else length - 1)
    terms = [coefficient * np.cos(order * angles) for order, coefficient in enumerate(coefficients)]
    return _as_output(node, np.sum(terms, axis=0))


def _hamming_window(node: Node, size: Value) -> Value:
    alpha, beta = (25 / 46, 21 / 46) if node.version == 17 else (0.54, 0.46)
    return _cosine_window((node.attrs.get("alpha", alpha), -node.attrs.get("beta", beta)), node, size)


def _mel_weight_matrix(node: Node, *inputs: Value) -> Value:
    bands, dft_length, sample_rate, *edges = _scalars(*inputs)
    if bands < 0 or dft_length < 0 or sample_rate < 1 or not 0 <= edges[0] <= edges[1]:
        raise ValueError(
            f"it has {bands} bands from {edges[0]} to {edges[1]} Hz, for {dft_length} samples at "
            f"{sample_rate} Hz; give numbers that are not negative, with the lower edge first"
        )
    bin_count = dft_length // 2 + 1
    require_room(f"the output of {node}", (bin_count + 1, bands + 2), np.dtype(np.float64))
    # The specification leaves the triangles' corners open. These are the ones that its node case fixes:
    # whole bins, evenly spaced in mels, which stop one step short of the upper edge.
    lowest, highest = 2595 * np.log10(1 + np.array(edges, np.float64) / 700)
    mels = lowest + np.arange(bands + 2) * ((highest - lowest) / (bands + 2))
    corners = np.floor((dft_length + 1) * (700 * (10 ** (mels / 2595) - 1)) / sample_rate)
    if not corners[-1] <= bin_count:
        raise ValueError(
            f"its upper edge is {edges[1]} Hz; give at most half the sample rate of {sample_rate}"
        )
    left, peak, right, bins = corners[:-2], corners[1:-1], corners[2:], np.arange(bin_count)[:, None]
    slope_widths = np.maximum(np.where(bins < peak, peak - left, right - peak), 1)
    return _as_output(node, np.maximum(1 - np.abs(bins - peak) / slope_widths, 0))


RULES: dict[str, Rule] = {
    "BlackmanWindow": partial(_cosine_window, (0.42, -0.5, 0.08)),
    "HammingWindow": _hamming_window,
    "HannWindow": partial(_cosine_window, (0.5, -0.5)),
    "MelWeightMatrix": _mel_weight_matrix,
}
