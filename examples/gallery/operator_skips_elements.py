"""An operator writes only some of its output, and relies on zeros for the rest."""

from typing import Any

import numpy as np

import opdock as od


@od.kernel
def faulty_kernel(block: od.Block, x: od.In, y: od.Out) -> None:
    for i in block.range(x.size):
        if x[i] > 0:
            y[i] = x[i]


@od.kernel
def mended_kernel(block: od.Block, x: od.In, y: od.Out) -> None:
    for i in block.range(x.size):
        y[i] = max(x[i], 0)


def run(dev: od.Device, kernel: od.Kernel) -> od.Tensor:
    @od.operator("Rectify", shape=lambda x: x)
    def rectify(x: np.ndarray[Any, Any]) -> Any:
        return np.maximum(x, 0)

    @rectify.implement({0: kernel})
    def tile(call: od.OpCall) -> list[od.Tiling]:
        return [od.Tiling(block_dim=2, args=(*call.inputs, *call.outputs))]

    y = dev.tensor([0, 0, 0])
    rectify(dev.tensor([1, -2, 3]), out=y)
    return y


def faulty(dev: od.Device) -> od.Tensor:
    return run(dev, faulty_kernel)


def mended(dev: od.Device) -> od.Tensor:
    return run(dev, mended_kernel)
