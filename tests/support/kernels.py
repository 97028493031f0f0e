"""Small kernels. They live outside the test modules, where pytest would rewrite an assert."""

import numpy as np

import opdock as od


@od.kernel
def scale(block: od.Block, x: od.In, y: od.Out, factor: float) -> None:
    for i in block.range(x.size):
        y[i] = factor * x[i]


@od.kernel
def fill(block: od.Block, y: od.Out, value: int) -> None:
    for i in block.range(y.size):
        y[i] = value


@od.kernel
def fold_in(block: od.Block, x: od.In, y: od.InOut, addend: int) -> None:
    """The result depends on the order of launches."""
    for i in block.range(y.size):
        y[i] = (y[i] * 31 + x[i] + addend) % 1000003


@od.kernel
def count_blocks(block: od.Block, counts: od.InOut) -> None:
    counts.atomic_add(block.index % counts.size, 1)


@od.kernel
def positive_copy(block: od.Block, x: od.In, y: od.Out) -> None:
    for i in block.range(x.size):
        assert x[i] > 0, "not positive"
        y[i] = x[i]


@od.kernel
def meet(block: od.Block, arrived: od.InOut) -> None:
    """Ends only if all of its blocks run at once."""
    arrived.atomic_add(0, 1)
    for _ in range(2_000_000_000):
        if arrived.atomic_add(0, 0) == block.count:
            return
    block.fail("the other blocks never came")


@od.kernel
def describe_block(block: od.Block, seen: od.Out) -> None:
    seen[block.index] = block.count


@od.kernel
def use_local(block: od.Block, y: od.Out, nbytes: int) -> None:
    block.local(nbytes, np.uint8)
    y[0] = block.local_bytes


@od.kernel
def look_up(block: od.Block, table: od.In, y: od.Out, addend: int) -> None:
    for i in block.range(y.size):
        y[i] = table[i % table.size] + addend


@od.kernel
def held_blocks(block: od.Block, flag: od.InOut, started: od.InOut) -> None:
    """Counts the blocks that start. None ends until the host sets the flag."""
    started.atomic_add(0, 1)
    while flag.atomic_add(0, 0) == 0:
        pass


@od.kernel(atomic_clean={"total": 0, "most": -7})
def add_up(block: od.Block, x: od.In, total: od.Out, most: od.Out) -> None:
    for i in block.range(x.size):
        total.atomic_add(i % total.size, x[i])
