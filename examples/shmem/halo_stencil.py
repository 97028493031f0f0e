"""Heat spreads over a plate whose rows are shared among the PEs. The host queues all steps, and waits once.

opdock spawn -n 4 examples/shmem/halo_stencil.py
mpiexec -n 4 python examples/shmem/halo_stencil.py
"""

import hashlib

import numpy as np

import opdock as od
from opdock import shmem

ROWS, COLUMNS, STEPS = 60, 32, 12


@od.kernel
def relax(block: od.Block, old: od.In, new: od.Out, rows: int, columns: int) -> None:
    """Rows 0 and rows + 1 are the halo. The first and last columns keep their values."""
    for row in block.range(rows):
        start = (row + 1) * columns
        new[start], new[start + columns - 1] = old[start], old[start + columns - 1]
        for i in range(start + 1, start + columns - 1):
            new[i] = 0.25 * (old[i - columns] + old[i + columns] + old[i - 1] + old[i + 1])


me, n_pes = shmem.my_pe(), shmem.n_pes()
edges = [ROWS * pe // n_pes for pe in range(n_pes + 1)]
heights = np.diff(edges)
rows = int(heights[me])
plate = np.random.default_rng(0).random((ROWS + 2, COLUMNS), np.float32)

# Symmetric arrays are as large on every PE, though some PEs have a row less to work on.
grids = shmem.zeros((2, heights.max() + 2, COLUMNS), np.float32)
grids[:, : rows + 2] = plate[edges[me] :][: rows + 2]
from_above, from_below = shmem.new_signal(), shmem.new_signal()

dev, tensors = shmem.device(), shmem.tensor(grids)
for step in range(1, STEPS + 1):
    old, new = 1 - step % 2, step % 2
    dev.launch(relax, tensors[old], tensors[new], rows, COLUMNS, block_dim=4)
    if me > 0:
        halo = grids[new, heights[me - 1] + 1]
        shmem.put_signal_on_stream(halo, tensors[new][1], me - 1, from_below, step, shmem.SIGNAL_SET)
    if me < n_pes - 1:
        shmem.put_signal_on_stream(
            grids[new, 0], tensors[new][rows], me + 1, from_above, step, shmem.SIGNAL_SET
        )
        shmem.signal_wait_until_on_stream(from_below, ">=", step)
    if me > 0:
        shmem.signal_wait_until_on_stream(from_above, ">=", step)
dev.synchronize()

result = shmem.empty((ROWS, COLUMNS), np.float32)
shmem.collect(result, grids[STEPS % 2, 1 : rows + 1])

if me == 0:
    for _ in range(STEPS):
        wide = plate.astype(np.float64)
        plate[1:-1, 1:-1] = 0.25 * (wide[:-2, 1:-1] + wide[2:, 1:-1] + wide[1:-1, :-2] + wide[1:-1, 2:])
    print(f"{n_pes} PE(s) on {dev.backend}: digest {hashlib.sha256(result.data).hexdigest()[:16]}")
    print(f"largest difference from NumPy in one process: {np.abs(result - plate[1:-1]).max():.1e}")
