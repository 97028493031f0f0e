"""What the passes may ask of the device that a graph is compiled for."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from opdock.graph.ir.nodes import Value
from opdock.library.elementwise.chains import Step
from opdock.operators.operator import Operator


class Target(Protocol):
    """A device's answers. The passes force no fusion and no layout on it."""

    @property
    def prefers_channels_last(self) -> bool:
        """Whether images should be NHWC between the operators that slide over them."""

    @property
    def prefers_speed(self) -> bool:
        """Whether the device's mode would give up some accuracy for speed."""

    def is_overridden(self, op: Operator, dtype: np.dtype[Any]) -> bool:
        """Return whether a user, a package or the device's mode has its own way to compute an operator."""

    def has_kernel(self, op: Operator, dtype: np.dtype[Any], attrs: Mapping[str, Any]) -> bool:
        """Return whether a call with this first input and these attributes runs with no fallback."""

    def is_served_by_library(self, op: Operator, dtype: np.dtype[Any], attrs: Mapping[str, Any]) -> bool:
        """Return whether such a call runs the portable library's kernel, and not one of the backend's own."""

    def takes_chain(self, op: Operator, attrs: Mapping[str, Any], steps: Sequence[Step]) -> bool:
        """Return whether the kernels of a float32 product can do these steps before they store a result."""

    def is_exact_in_bfloat16(self, constant: Value) -> bool:
        """Return whether a constant is float32, and bfloat16 holds each of its elements bit for bit."""
