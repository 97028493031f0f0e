"""The source of the files in this folder, which the first release wrote. It imports a constant."""

import numpy as np
from scaling_settings import FACTOR

import opdock as od


@od.operator("StoredScale", shape=lambda x: x)
def scale(x):
    return x * FACTOR


@od.kernel
def scale_kernel(block: od.Block, x: od.In, y: od.Out) -> None:
    for i in block.range(y.size, block.width):
        y.store(i, x.load(i, y.size - i) * FACTOR, y.size - i)


@scale.implement({0: scale_kernel}, dtypes=[np.float32])
def tile(call):
    return [od.Tiling(block_dim=1, args=(*call.inputs, *call.outputs))]
