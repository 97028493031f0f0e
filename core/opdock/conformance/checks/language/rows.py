"""Let one kernel show many vectors, by storing each at the start of a row of its output."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from opdock.conformance.checks.language.verdicts import are_identical
from opdock.conformance.trials import Trial
from opdock.kernels import Out
from opdock.kernels.language import lang
from opdock.operators.definition import Array
from opdock.plugin import CheckError, kind_of
from opdock.runtime.tensors.tensor import Tensor

ROW = 4 * 256 + 64
"""A row's length holds the bytes of the widest vector, keeps any alignment, and leaves room for overruns."""
UNWRITTEN = 99
Rows = Mapping[str, npt.ArrayLike]
"""Each row's expected lanes, in order, under the expression that gives them. A scalar fills a vector."""


def store_rows(y: Out, vectors: tuple[lang.Vector | lang.IntVector, ...]) -> None:
    """In a kernel, store each vector in a row of its own."""
    start = 0
    for vector in vectors:
        y.store(start, vector)
        start += ROW


def blank_rows(trial: Trial, count: int, dtype: npt.DTypeLike) -> Tensor:
    """Return a flat tensor of `count` rows, with `UNWRITTEN` in every element."""
    return trial.dev.tensor(np.full(count * ROW, UNWRITTEN).astype(dtype))


def expect_rows(trial: Trial, y: Tensor, wanted: Rows, **operands: Any) -> None:
    """Require each row to hold its lanes and nothing more. A failure shows the operands in the wrong lane."""
    for got, (name, lanes) in zip(y.numpy().reshape(-1, ROW), wanted.items(), strict=True):
        row = np.full(ROW, UNWRITTEN).astype(got.dtype)
        row[: np.size(lanes) if np.ndim(lanes) else trial.dev.info.vector_width] = np.asarray(lanes)
        if (wrong := np.flatnonzero(~are_identical(got, row))).size:
            lane = wrong[0]
            shown = ", ".join(
                f"{operand} = {value[lane % len(value)] if np.ndim(value) else value}"
                for operand, value in operands.items()
            )
            raise CheckError(f"{name} is {got[lane]} at [{lane}], not {row[lane]}, for {shown}")


def in_vectors(trial: Trial, *operands: Array) -> Iterator[tuple[Array, ...]]:
    """Cut equally long arrays into whole vectors. The last is filled up from their start."""
    width = trial.dev.info.vector_width
    count = -(-len(operands[0]) // width)
    return zip(*(np.resize(each, (count, width)) for each in operands), strict=True)


def first_aligned_index(trial: Trial, dtype: np.dtype[Any]) -> int:
    """Return the first index above 0 at which the device can load or store a vector."""
    return max(trial.dev.info.vector_alignment // dtype.itemsize, 1)


def float_dtypes(trial: Trial) -> list[np.dtype[Any]]:
    """Return float32, and the trial's other dtypes that a vector can be loaded from."""
    narrow = [dtype for dtype in trial.dtypes if kind_of(dtype) == "f" and dtype.itemsize == 2]
    return [np.dtype(np.float32), *narrow]


def integer_dtypes(trial: Trial) -> list[np.dtype[Any]]:
    """Return int32, and the trial's other dtypes that an integer vector can be loaded from."""
    others = [dtype for dtype in trial.dtypes if kind_of(dtype) != "f" and dtype != np.int32]
    return [np.dtype(np.int32), *others]


def loadable(dtype: np.dtype[Any], size: int) -> tuple[Array, Array]:
    """Return varied elements of a dtype, with its top bit set in some, and the lanes that they load as."""
    signed = np.arange(size) * 37 % 193 - 96
    if dtype == np.bool_:
        elements = signed % 3 != 0
    else:
        elements = (abs(signed) if dtype == np.uint64 else signed).astype(dtype)  # a uint64 must fit int32
    return elements, elements.astype(np.float32 if kind_of(dtype) == "f" else np.int32)
