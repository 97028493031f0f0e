"""A tensor-parallel MLP: each PE holds a share of the hidden units, and one all-reduce joins their results.

opdock spawn -n 4 examples/shmem/parallel_mlp.py
mpiexec -n 4 python examples/shmem/parallel_mlp.py
"""

import numpy as np

import opdock as od
from opdock import shmem

BATCH, WIDTH, HIDDEN = 16, 128, 512

me, n_pes, dev = shmem.my_pe(), shmem.n_pes(), shmem.device()
random = np.random.default_rng(0)
x = dev.tensor(random.standard_normal((BATCH, WIDTH)), np.float32)
up = random.standard_normal((WIDTH, HIDDEN)) / WIDTH**0.5
down = random.standard_normal((HIDDEN, WIDTH)) / HIDDEN**0.5


def mlp(units: slice, out: od.Tensor | None = None) -> od.Tensor:
    hidden = od.ops.gelu(od.ops.matmul(x, dev.tensor(up[:, units], np.float32)))
    result: od.Tensor = od.ops.matmul(hidden, dev.tensor(down[units], np.float32), out=out)
    return result


y = shmem.empty((BATCH, WIDTH), np.float32)
mlp(slice(HIDDEN * me // n_pes, HIDDEN * (me + 1) // n_pes), out=shmem.tensor(y))
dev.synchronize()
shmem.sum_reduce(y, y)

if me == 0:
    print(f"{n_pes} PE(s) on {dev.backend}: y[0, 0] = {y[0, 0]:.4f}")
    print(f"largest difference from one process: {np.abs(y - mlp(slice(None)).numpy()).max():.1e}")
