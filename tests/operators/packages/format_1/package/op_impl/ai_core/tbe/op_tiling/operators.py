"""The source of a package: other kernels for the built-in Relu, and a new operator, Histogram."""

from typing import Annotated, Any

import numpy as np
from pydantic import Field

import opdock as od
from opdock import lang

WHOLE_VECTORS, ANY_LENGTH = 0, 1


@od.kernel
def relu_of_whole_vectors(block: od.Block, x: od.In, y: od.Out) -> None:
    for i in block.range(y.size, block.width):
        y.store(i, lang.maximum(0.0, x.load(i)))


@od.kernel
def relu_of_any_length(block: od.Block, x: od.In, y: od.Out) -> None:
    for i in block.range(y.size, block.width):
        y.store(i, lang.maximum(0.0, x.load(i, y.size - i)), y.size - i)


@od.ops.relu.implement(
    {WHOLE_VECTORS: relu_of_whole_vectors, ANY_LENGTH: relu_of_any_length},
    dtypes=[np.float32, np.float16],
    examples=[od.Example((64,)), od.Example((3,))],  # between them, they reach both keys
)
def tile_relu(call: od.OpCall) -> list[od.Tiling]:
    (x,), (y,) = call.inputs, call.outputs
    key = ANY_LENGTH if y.size % call.device.vector_width else WHOLE_VECTORS
    return [od.Tiling(key=key, block_dim=call.device.cores, args=(x, y))]


@od.operator("Histogram", shape=lambda x, bins: od.TensorSpec((bins,), np.dtype(np.int64)))
def histogram(x: np.ndarray[Any, Any], *, bins: Annotated[int, Field(gt=0)] = 256) -> Any:
    """How often each of the integers from 0 to `bins - 1` occurs."""
    return np.bincount(x[(x >= 0) & (x < bins)].astype(np.int64), minlength=bins)


@od.kernel(atomic_clean={"counts": 0})
def count_values(block: od.Block, x: od.In, counts: od.Out) -> None:
    for i in block.range(x.size):
        if 0 <= x[i] < counts.size:
            counts.atomic_add(x[i], 1)


@histogram.implement({0: count_values}, dtypes=[np.uint8, np.int64], deterministic=True)
def tile_histogram(call: od.OpCall) -> list[od.Tiling]:
    return [od.Tiling(block_dim=call.device.cores, args=(*call.inputs, *call.outputs))]
