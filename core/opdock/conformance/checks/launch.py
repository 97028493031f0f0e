"""The parameters of a launch, seen from inside a kernel."""

import math
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from hypothesis import strategies as st

from opdock.conformance.trials import NotProvidedError, Trial, check, expect_equal
from opdock.kernels import Block, In, InOut, Kernel, Out, kernel
from opdock.kernels.language import lang
from opdock.operators.definition import Array
from opdock.plugin import LaunchConfig, ScheduleMode, dtype_of
from opdock.testing import arrays, sizes

INT64S = st.integers(-(2**63), 2**63 - 1)


@kernel
def sign_in(block: Block, visits: InOut, counts: InOut) -> None:
    visits[block.index] += 1
    counts[block.index] = block.count


class Grid(NamedTuple):
    block_dim: int
    block_offset: int
    later_blocks: int


def _run_grid(trial: Trial, grid: Grid) -> None:
    total = sum(grid)
    visits, counts = (trial.dev.tensor([0] * (total + 1)) for _ in range(2))
    config = LaunchConfig(block_offset=grid.block_offset, total_blocks=total)
    trial.dev.launch(sign_in, visits, counts, block_dim=grid.block_dim, config=config)
    wanted = np.array([0] * grid.block_offset + [1] * grid.block_dim + [0] * (grid.later_blocks + 1))
    expect_equal(visits.numpy(), wanted, "the number of runs of each block")
    expect_equal(counts.numpy(), wanted * total, "block.count in each block")


@check
def every_block_runs_once(trial: Trial) -> None:
    trial.need_kernels()
    grids = sizes(1, min(trial.dev.info.max_block_dim, 300)).map(lambda blocks: Grid(blocks, 0, 0))
    trial.for_all(grids, lambda grid: _run_grid(trial, grid))


@check
def block_offset_and_total_blocks(trial: Trial) -> None:
    trial.need_kernels()
    few = st.integers(1, min(trial.dev.info.max_block_dim, 9))
    trial.for_all(
        st.builds(Grid, few, st.integers(0, 9), st.integers(0, 9)), lambda grid: _run_grid(trial, grid)
    )


@kernel
def keep_scalars(block: Block, whole: int, integers: Out, real: float, floats: Out) -> None:
    integers[0], floats[0] = whole, real


@check
def scalars_arrive_whole(trial: Trial) -> None:
    trial.need_kernels()

    def run(scalars: tuple[int, float]) -> None:
        integers, floats = trial.dev.tensor([7]), trial.dev.tensor([7.0])
        trial.dev.launch(keep_scalars, scalars[0], integers, scalars[1], floats)
        expect_equal(integers.numpy(), scalars[:1], "an int argument")
        expect_equal(floats.numpy(), scalars[1:], "a float argument")

    trial.for_all(st.tuples(INT64S, st.floats(allow_subnormal=False)), run)


@kernel
def copy_scalars(block: Block, x: In, y: Out) -> None:
    for i in block.range(y.size):
        y[i] = x[i]


@kernel
def copy_vectors(block: Block, x: In, y: Out) -> None:
    for i in block.range(y.size, block.width):
        y.store(i, x.load(i, y.size - i), y.size - i)


class Views(NamedTuple):
    size: int
    x_offset: int
    y_offset: int


def _copy_views(trial: Trial, copy: Kernel, dtype: npt.DTypeLike, step: int = 1) -> None:
    def run(views: Views) -> None:
        x, wanted = (np.arange(start, start + 100) % 97 for start in (1, 50))
        x, wanted = x.astype(dtype), wanted.astype(dtype)
        source, target = (slice(at * step, at * step + views.size) for at in views[1:])
        y = trial.dev.tensor(wanted)
        trial.dev.launch(
            copy, trial.dev.tensor(x)[source], y[target], block_dim=min(3, trial.dev.info.max_block_dim)
        )
        wanted[target] = x[source]
        expect_equal(y.numpy(), wanted, f"the {np.dtype(dtype)} tensor around a kernel's output")

    offsets = st.integers(0, 32 // step)
    trial.for_all(st.builds(Views, sizes(0, 67), offsets, offsets), run, max(trial.options.examples // 3, 1))


@check
def buffers_have_their_offset_size_and_dtype(trial: Trial) -> None:
    trial.need_kernels()
    for dtype in trial.dtypes:
        _copy_views(trial, copy_scalars, dtype)


@check
def vectors_stop_at_their_count(trial: Trial) -> None:
    trial.need_kernels()
    for dtype in map(dtype_of, ("float32", "float16", "bfloat16")):
        _copy_views(trial, copy_vectors, dtype, max(trial.dev.info.vector_alignment // dtype.itemsize, 1))


@kernel
def join_tables(block: Block, first: In, y: Out, second: In) -> None:
    for i in range(y.size):
        y[i] = first[i] if i < first.size else second[i - first.size]


@check
def tiling_data_arrives_by_placeholders(trial: Trial) -> None:
    trial.need_kernels()

    def run(tables: tuple[list[int], list[int]]) -> None:
        first, second = tables
        y = trial.dev.tensor([7] * len(first + second), np.int64)
        trial.dev.launch(join_tables, tuple(first), y, tuple(second))
        expect_equal(y.numpy(), first + second, "the tiling data")

    trial.for_all(st.tuples(st.lists(INT64S, max_size=5), st.lists(INT64S, max_size=5)), run)


@check
def arguments_may_lie_in_device_memory(trial: Trial) -> None:
    trial.need_kernels()
    dev = trial.dev
    function, x, y = dev.load([copy_scalars]).function(0), dev.tensor([1, 2, 3]), dev.tensor([0, 0, 0])
    function.launch(dev.tensor([0, 3, 0, 2]), block_dim=1, tensors={0: x, 16: y})
    expect_equal(y.numpy(), [1, 2, 0], "a copy whose count of elements lies in device memory")


@kernel
def use_local(block: Block, y: Out, count: int) -> None:
    scratch = block.local(count, np.int64)
    for i in range(count):
        scratch[i] = block.index + i
    total = 0
    for i in range(count):
        total += scratch[i] - i
    y[2 * block.index], y[2 * block.index + 1] = total, block.local_bytes


@check
def local_memory_is_each_blocks_own(trial: Trial) -> None:
    trial.need_kernels()
    info = trial.dev.info
    blocks, nbytes = min(16, info.max_block_dim), min(8192, info.local_memory_bytes) // 64 * 64
    for asked, given in [(0, info.local_memory_bytes), (nbytes, nbytes)]:
        y = trial.dev.tensor([0] * 2 * blocks)
        trial.dev.launch(
            use_local, y, nbytes // 8, block_dim=blocks, config=LaunchConfig(local_memory_size=asked)
        )
        expect_equal(
            y.numpy()[::2], np.arange(blocks) * (nbytes // 8), "the sum of what each block kept locally"
        )
        expect_equal(y.numpy()[1::2], [given] * blocks, "block.local_bytes")


@kernel(atomic_clean={"total": 5})
def count_up(block: Block, total: Out, turns: int) -> None:
    for _ in range(turns):
        total.atomic_add(0, 1)


@check
def atomics_lose_nothing_and_start_clean(trial: Trial) -> None:
    trial.need_kernels()
    blocks = min(8, trial.dev.info.max_block_dim)
    for dtype in (np.int64, np.float32):
        total = trial.dev.tensor([99], dtype)
        for _ in range(2):
            trial.dev.launch(count_up, total, 2000, block_dim=blocks)
        expect_equal(total.numpy(), [5 + 2000 * blocks], "an atomic count that starts from 5")


@kernel
def meet(block: Block, arrived: InOut) -> None:
    arrived.atomic_add(0, 1)
    while arrived.atomic_add(0, 0) < block.count:
        pass


@check
def batch_blocks_run_at_once(trial: Trial) -> None:
    trial.need_kernels()
    blocks = min(trial.dev.info.cores, trial.dev.info.max_block_dim, 4)
    if blocks == 1:
        raise NotProvidedError("it has one core")
    trial.announce(f"{blocks} blocks that wait for each other")
    arrived = trial.dev.tensor([0])
    trial.dev.launch(meet, arrived, block_dim=blocks, config=LaunchConfig(schedule_mode=ScheduleMode.BATCH))
    expect_equal(arrived.numpy(), [blocks], "the number of blocks that met")


@kernel
def compute(block: Block, x: In, y: Out, n: int) -> None:
    y[0] = n // 7 + n % 7 + (n >> 3) + lang.wrapping_mul(n, n) % 1000
    y[1] = math.floor(x[0]) + max(x[0], 0.5)
    vector = x.load(0, 1)
    y[2] = lang.sum_lanes(lang.where(vector > 0.0, lang.fma(vector, 2.0, 0.0), vector))


@check
def arithmetic_keeps_to_the_numeric_rule(trial: Trial) -> None:
    trial.need_kernels()

    def run(case: tuple[Array, int]) -> None:
        x, n = case
        y, value = trial.dev.tensor([0.0] * 3), float(x[0])
        trial.dev.launch(compute, trial.dev.tensor(x), y, n)
        whole = n // 7 + n % 7 + (n >> 3) + lang.wrapping_mul(n, n) % 1000
        wanted = [whole, math.floor(value) + max(value, 0.5), 2 * value if value > 0 else value]
        expect_equal(y.numpy(), wanted, "integer, float and vector arithmetic")

    trial.for_all(st.tuples(arrays(1), st.integers(-(2**40), 2**40)), run)
