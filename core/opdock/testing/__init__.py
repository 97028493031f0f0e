"""Hypothesis strategies that lean towards the edges of vectors and tiles, and a check for operators."""

from opdock.testing.operators import OperatorReport, check_operator
from opdock.testing.strategies import arrays, dtypes, shapes, sizes, tensors

__all__ = ["OperatorReport", "arrays", "check_operator", "dtypes", "shapes", "sizes", "tensors"]
