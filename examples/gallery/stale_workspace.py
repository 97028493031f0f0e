"""An operator's workspace holds whatever the last call left there."""

from typing import Any

import numpy as np

import opdock as od


@od.kernel
def faulty_kernel(block: od.Block, x: od.In, y: od.Out, carry: od.InOut) -> None:
    for i in range(x.size):
        carry[0] += x[i]
        y[i] = carry[0]


@od.kernel
def mended_kernel(block: od.Block, x: od.In, y: od.Out, carry: od.InOut) -> None:
    carry[0] = 0
    for i in range(x.size):
        carry[0] += x[i]
        y[i] = carry[0]


def run(dev: od.Device, kernel: od.Kernel) -> od.Tensor:
    @od.operator("RunningSum", shape=lambda x: x)
    def running_sum(x: np.ndarray[Any, Any]) -> Any:
        return np.cumsum(x)

    @running_sum.implement({0: kernel})
    def tile(call: od.OpCall) -> list[od.Tiling]:
        return [od.Tiling(block_dim=1, args=(*call.inputs, *call.outputs, call.workspace(1, np.int64)))]

    # Zeros hide the fault on a first run, but not from the checker.
    y: od.Tensor = running_sum.plan(dev.tensor([1, 2, 3])).run(workspace=dev.tensor([0]))
    return y


def faulty(dev: od.Device) -> od.Tensor:
    return run(dev, faulty_kernel)


def mended(dev: od.Device) -> od.Tensor:
    return run(dev, mended_kernel)
