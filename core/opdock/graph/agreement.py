"""How far two results of a model are apart."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from opdock.operators.definition import Array
from opdock.runtime.memory.conversion import number_kind

MASKED = 1e30
"""Models hide elements behind numbers beyond this, which say nothing of the scale of the rest."""
_TOLERANCES = {"float64": 1e-9, "complex128": 1e-9, "float32": 1e-4, "complex64": 1e-4, "float16": 1e-2}
_NARROW_TOLERANCE = 5e-2
MAX_FLIPPED_SHARE = 0.1
"""If more of the bytes differ, the cause is a wrong zero point or a wrong way of rounding."""
ROUNDED_TOLERANCE = 1e-2
"""Floats that are computed from activations rounded to 8 bits may differ by about one step of those."""


def error_between(wanted: Any, got: Any) -> float:
    """Return the largest difference, as a share of the largest element. NaN agrees only with NaN."""
    if isinstance(wanted, Sequence) and isinstance(got, Sequence) and len(wanted) == len(got):
        return max(map(error_between, wanted, got), default=0.0)
    if isinstance(wanted, Mapping) and isinstance(got, Mapping) and wanted.keys() == got.keys():
        return error_between(_scores(wanted, wanted), _scores(got, wanted))
    if not isinstance(wanted, np.ndarray) or not isinstance(got, np.ndarray):
        return 0.0 if wanted is got else math.inf
    if (wanted.shape, wanted.dtype) != (got.shape, got.dtype):
        return math.inf
    if wanted.dtype == object:
        return 0.0 if np.array_equal(wanted, got) else math.inf
    with np.errstate(all="ignore"):
        differs = (wanted != got) & ((wanted == wanted) | (got == got))
        return _relative_error(wanted, got, differs) if differs.any() else 0.0


def _scores(by_label: Mapping[Any, float], labels: Iterable[Any]) -> Array:
    """Return the values of a map that ZipMap made, in the order of these labels."""
    return np.array([by_label[label] for label in labels], np.float32)


def _relative_error(wanted: Array, got: Array, differs: Array) -> float:
    wide = np.complex128 if wanted.dtype.kind == "c" else np.float64
    sizes = np.abs(wanted.astype(wide))
    scales = np.maximum(sizes[differs], sizes[sizes < MASKED].max(initial=0) or 1)
    errors = np.abs(wanted[differs].astype(wide) - got[differs].astype(wide)) / scales
    # Large integers that differ may be one float.
    return max(float(np.where(np.isnan(errors), math.inf, errors).max()), 2.0**-64)


def tolerance_for(value: Any, chosen: float | None) -> float:
    """Return how far a value may differ, which is 0 unless it has floats."""
    if isinstance(value, Sequence):
        return max((tolerance_for(item, chosen) for item in value), default=0.0)
    if isinstance(value, Mapping):
        value = _scores(value, value)
    name = value.dtype.name if isinstance(value, np.ndarray) else ""
    if "float" not in name and "complex" not in name:
        return 0.0
    return _TOLERANCES.get(name, _NARROW_TOLERANCE) if chosen is None else chosen


def has_only_flipped_ties(wanted: Array, got: Array) -> bool:
    """Return whether two arrays of integers differ by at most 1, and as rarely as values lie near a tie."""
    if (wanted.shape, wanted.dtype) != (got.shape, got.dtype) or number_kind(wanted.dtype) != "integer":
        return False
    steps = np.abs(wanted.astype(np.int64) - got.astype(np.int64))
    # A step of 16 bits is so fine that the errors of float32 may flip any share of them.
    is_rare = wanted.dtype.itemsize > 1 or np.count_nonzero(steps) <= math.ceil(
        MAX_FLIPPED_SHARE * steps.size
    )
    return bool(is_rare and steps.max(initial=0) <= 1)
