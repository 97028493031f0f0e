"""An operator is given a tensor that nothing has written."""

import opdock as od


def faulty(dev: od.Device) -> od.Tensor:
    x = dev.empty(3)
    od.ops.relu(x, out=x)
    return x


def mended(dev: od.Device) -> od.Tensor:
    x = dev.empty(3)
    dev.memset(x, 0)
    od.ops.relu(x, out=x)
    return x
