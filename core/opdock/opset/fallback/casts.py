"""Fallbacks for the casts from and to strings."""

from typing import Any

import numpy as np

from opdock.graph.ir.building import constant
from opdock.graph.ir.evaluation import evaluate
from opdock.operators.definition import Array
from opdock.opset.element_types import numpy_dtype
from opdock.opset.fallback import strings
from opdock.opset.fallback.forms import Fallback
from opdock.opset.lowering.casts import converted
from opdock.opset.lowering.small_dtypes import decoded, is_small_dtype
from opdock.opset.nodes import Node
from opdock.runtime.memory.conversion import number_kind


def _cast(node: Node, x: Array, target: np.dtype[Any]) -> Any:
    """Print numbers or parse strings. The lowering rules convert between those and the small dtypes."""
    if x.dtype == target:
        return x
    if "c" in (x.dtype.kind, target.kind):
        raise ValueError(f"{x.dtype} cannot be cast to {target}; give real numbers or strings")
    if target.hasobject:
        return strings.numbers_to_strings(evaluate([decoded(constant(x))])[0])
    if not is_small_dtype(target):
        return strings.strings_to_numbers(x, target)
    parsed_as = np.int64 if number_kind(target) == "integer" else np.float64
    numbers = strings.strings_to_numbers(x, np.dtype(parsed_as))
    return evaluate([converted(node, constant(numbers), target)])[0]


FALLBACKS: dict[str, Fallback] = {
    "Cast": lambda node, x: _cast(node, x, numpy_dtype("its result", node.attrs["to"])),
    "CastLike": lambda node, x, other: _cast(node, x, other.dtype),
}
