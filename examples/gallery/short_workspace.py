"""A workspace is counted in elements, where the plan counts bytes."""

from typing import Any

import numpy as np

import opdock as od


@od.kernel
def copy(block: od.Block, x: od.In, y: od.Out) -> None:
    for i in block.range(y.size):
        y[i] = x[i]


@od.operator("CopyThroughWorkspace", shape=lambda x: x)
def copy_through_workspace(x: np.ndarray[Any, Any]) -> Any:
    return x


@copy_through_workspace.implement({0: copy})
def tile(call: od.OpCall) -> list[od.Tiling]:
    (x,), (y,) = call.inputs, call.outputs
    scratch = call.workspace(x.shape, x.dtype)
    return [od.Tiling(block_dim=1, args=(x, scratch)), od.Tiling(block_dim=1, args=(scratch, y))]


def run(dev: od.Device, counts_bytes: bool) -> od.Tensor:
    plan = copy_through_workspace.plan(dev.tensor([1, 2, 3]))
    y: od.Tensor = plan.run(workspace=dev.empty(plan.workspace_size if counts_bytes else 3, np.uint8))
    return y


def faulty(dev: od.Device) -> od.Tensor:
    return run(dev, counts_bytes=False)


def mended(dev: od.Device) -> od.Tensor:
    return run(dev, counts_bytes=True)
