"""Hypothesis strategies that lean towards the edges of tiles, a check for operators, and a timer."""

from opdock.runtime.timing import Timing, benchmark
from opdock.testing.operators import OperatorReport, check_operator
from opdock.testing.strategies import arrays, dtypes, shapes, sizes, tensors

__all__ = [
    "OperatorReport",
    "Timing",
    "arrays",
    "benchmark",
    "check_operator",
    "dtypes",
    "shapes",
    "sizes",
    "tensors",
]
