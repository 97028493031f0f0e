"""The tutorial's kernel. It has a fault, for the kit to find."""

from typing import Any

import numpy as np

from opdock import plugin

Array = np.ndarray[Any, Any]


def relu(index: int, count: int, x: Array, y: Array) -> None:
    share = y.size // count
    mine = slice(index * share, (index + 1) * share)
    y[mine] = np.maximum(x[mine], 0)


def tile(call: plugin.OpCall) -> list[plugin.Tiling]:
    (x,), (y,) = call.inputs, call.outputs
    return [plugin.Tiling(block_dim=min(4, y.size), args=(x, y))]


PARAMETERS = plugin.Parameter("x", plugin.ParameterKind.IN), plugin.Parameter("y", plugin.ParameterKind.OUT)
KERNEL = plugin.KernelCode("numpy", "relu", PARAMETERS, relu)
RELU = plugin.Implementation(op_type="Relu", dtypes=["float32"], kernels={0: KERNEL}, tiling=tile)
