"""A custom operator, with two tiling keys and a workspace, run on both backends.

RmsNorm scales each row to a root mean square of 1. With many rows, each block takes whole rows. With
few, the blocks share every row: they leave partial sums in the workspace for a second launch.
"""

import math
from typing import Annotated, Any

import numpy as np
from pydantic import Field

import opdock as od
from opdock import lang

Array = np.ndarray[Any, Any]


# The definition: a shape rule and a formula, which is also the reference for the kernels.


def rms_norm_shape(x: od.TensorSpec, *, epsilon: float) -> od.TensorSpec:
    if x.ndim != 2:
        raise ValueError("x must be a matrix")
    return x


@od.operator("RmsNorm", shape=rms_norm_shape)
def rms_norm(x: Array, *, epsilon: Annotated[float, Field(gt=0)] = 1e-6) -> Any:
    wide = x.astype(np.float64)
    return wide / np.sqrt(np.mean(wide * wide, axis=1, keepdims=True) + epsilon)


# The kernels. Plain functions that they call need no decorator.


def sum_of_squares(block: od.Block, x: od.In, start: int, stop: int) -> float:
    total = 0.0
    for i in range(start, stop, block.width):
        values = x.load(i, stop - i)  # lanes past the end are 0
        total += lang.sum_lanes(values * values)
    return total


def scale(block: od.Block, x: od.In, y: od.Out, start: int, stop: int, factor: float) -> None:
    for i in range(start, stop, block.width):
        y.store(i, x.load(i, stop - i) * factor, stop - i)


@od.kernel
def whole_rows(block: od.Block, x: od.In, y: od.Out, length: int, epsilon: float) -> None:
    for start in block.range(x.size, length):
        mean = sum_of_squares(block, x, start, start + length) / length
        scale(block, x, y, start, start + length, 1 / math.sqrt(mean + epsilon))


@od.kernel
def shared_rows(
    block: od.Block, x: od.In, y: od.Out, sums: od.InOut, length: int, epsilon: float, has_sums: int
) -> None:
    share = block.range(length)
    for row in range(x.size // length):
        start, stop = row * length + share.start, row * length + share.stop
        if has_sums:
            total = 0.0
            for other in range(block.count):
                total += sums[row * block.count + other]
            scale(block, x, y, start, stop, 1 / math.sqrt(total / length + epsilon))
        else:
            sums[row * block.count + block.index] = sum_of_squares(block, x, start, stop)


# The tiling: from shapes to launches. It runs once for each kind of call.

WHOLE_ROWS, SHARED_ROWS = 0, 1
BLOCKS = 8


@rms_norm.implement(
    {WHOLE_ROWS: whole_rows, SHARED_ROWS: shared_rows},
    dtypes=[np.float32],
    examples=[od.Example((50, 37)), od.Example((2, 100))],  # for `opdock build`
)
def tile(call: od.OpCall) -> list[od.Tiling]:
    (x,), (y,), epsilon = call.inputs, call.outputs, call.attrs["epsilon"]
    rows, length = x.shape
    if rows >= BLOCKS:
        return [od.Tiling(key=WHOLE_ROWS, block_dim=BLOCKS, args=(x, y, length, epsilon))]
    sums = call.workspace((rows, BLOCKS), np.float64)
    return [
        od.Tiling(key=SHARED_ROWS, block_dim=BLOCKS, args=(x, y, sums, length, epsilon, has_sums))
        for has_sums in (False, True)
    ]


def main() -> None:
    for backend in ("cpu_ref", "numba_fast"):
        with od.open(backend, fallback="error") as device:
            for shape in [(50, 37), (2, 10_001)]:
                x = np.random.default_rng(0).standard_normal(shape, np.float32)
                plan = rms_norm.plan(device.tensor(x), epsilon=1e-5)
                error = np.abs(plan.run().numpy() - rms_norm.formula(x, epsilon=1e-5)).max()
                print(
                    f"{backend} {shape}: keys {plan.tiling_keys}, "
                    f"workspace {plan.workspace_size} bytes, error {error:.1e}"
                )


if __name__ == "__main__":
    main()
