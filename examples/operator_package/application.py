"""A program that knows nothing of `my_operators.py`. It gets those kernels through OPDOCK_OPP_PATH."""

import sys

import numpy as np

import opdock as od

with od.open(fallback="error") as device:
    plan = od.ops.relu.plan(device.tensor([-1, 2, -3], np.float32))
    (binary,) = plan.tasks[0].binaries
    print("Relu:", plan.run().numpy(), "by", binary.function(plan.tiling_keys[0]).name)
    histogram = od.find_operator("Histogram")
    print("Histogram:", histogram(device.tensor([0, 2, 2, 9]), bins=3).numpy())
    print("Numba was imported:", "numba" in sys.modules)
