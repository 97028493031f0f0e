"""Calls of LSTM and GRU."""

import math
from typing import Any

import numpy as np
from hypothesis import strategies as st

from opdock import ops
from opdock.conformance.cases.drawing import SMALL, Case, Drawer, Family
from opdock.operators.definition import Array
from opdock.operators.operator import Operator
from opdock.ops.recurrent import IS_REVERSED

ULPS_PER_STEP = 8


def _recurrent(op: Operator, d: Drawer) -> Case:
    """Draw weights so small that a step does not magnify the error of the last."""
    is_lstm, random, direction = op is ops.lstm, d.generator(), d.one_of(*IS_REVERSED)
    steps, (batch, size) = d.one_of(3, 1, 2, 0), d.shape(24 if d.most < SMALL else 2000, 2, 2)
    directions, size = len(IS_REVERSED[direction]), min(size, 200)

    def normal(*shape: int) -> Array:
        return random.standard_normal(shape, np.float32)

    def optional(x: Array) -> Array | None:
        return x if d.draw(st.booleans()) else None

    columns = (4 if is_lstm else 3) * size
    inputs = [
        normal(steps, batch, directions, columns),
        normal(directions, size, columns) / np.float32(2 * math.sqrt(max(size, 1))),
        optional(random.integers(0, steps + 1, batch).astype(d.one_of(np.int32, np.int64))),
        *(optional(normal(directions, batch, size) / 2) for _ in range(2 if is_lstm else 1)),
        optional(normal(directions, 3 * size if is_lstm else size) / 2),
    ]
    attrs: dict[str, Any] = {"direction": direction, "clip": d.one_of(math.inf, 0.5)}
    attrs["input_forget" if is_lstm else "linear_before_reset"] = d.draw(st.booleans())
    return Case(inputs, attrs, ULPS_PER_STEP * max(steps, 1), 1.0, d.one_of(None, "r"))


FAMILIES = [Family(_recurrent, op, "f", dtypes=["float32"]) for op in (ops.lstm, ops.gru)]
