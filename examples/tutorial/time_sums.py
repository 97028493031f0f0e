"""Time a sum of rows on the backend that `OPDOCK_BACKEND` chooses."""

import opdock as od
from opdock import testing

with od.open() as dev:
    x = dev.ones((1024, 1000))
    print("tiling keys", od.ops.reduce_sum.plan(x, axes=[-1]).tiling_keys)
    print(testing.benchmark(lambda: od.ops.reduce_sum(x, axes=[-1]), dev))
