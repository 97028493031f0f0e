"""Check the shapes of buffers, and indices with several axes."""

import math
from typing import Any

import numpy as np

from opdock.conformance.checks.language.rows import ROW, UNWRITTEN
from opdock.conformance.checks.language.verdicts import check_of, expect_failure
from opdock.conformance.trials import Trial, expect_equal
from opdock.kernels import Block, In, InOut, Out, kernel
from opdock.plugin import LanguagePart

check = check_of(LanguagePart.SHAPES)


@kernel
def describe_shape(block: Block, x: In, y: Out) -> None:
    product = 1
    for extent in x.shape:
        product *= extent
    y[0], y[1], y[2] = x.ndim, product, x.shape[-1] if x.ndim else 0
    for axis in range(x.ndim):
        y[3 + axis] = x.shape[axis]


@check
def shapes_are_those_of_the_arguments(trial: Trial) -> None:
    dev = trial.dev
    # Several have one size, which finds a backend that remembers a launch by the sizes of its buffers.
    shapes = [(2, 6), (6, 2), (12,), (3, 1, 4), (), (4, 0, 3), (1, 2, 3, 2, 1)]
    arguments: list[tuple[Any, tuple[int, ...]]] = [
        (dev.tensor(np.zeros(shape, np.int64)), shape) for shape in shapes
    ]
    view = dev.tensor(np.zeros((5, 3), np.int64))[1:3]
    for x, shape in [*arguments, (view, (2, 3)), ((7, 8, 9), (3,))]:
        y = dev.tensor([-1] * (3 + len(shape)))
        dev.launch(describe_shape, x, y)
        wanted = [len(shape), math.prod(shape), shape[-1] if shape else 0, *shape]
        expect_equal(y.numpy(), wanted, f"[x.ndim, the product of x.shape, x.shape[-1], *x.shape] of {shape}")


@kernel
def rotate_axes(block: Block, x: In, y: Out, flat: Out, sums: InOut) -> None:
    planes, rows, columns = x.shape
    for i in block.range(planes):
        for j in range(rows):
            for k in range(columns):
                y[k, i, j] = x[i, j, k]
                flat[(i * rows + j) * columns + k] = x[(i * rows + j) * columns + k]
                sums.atomic_add((j, k), x[i, j, k])


@check
def shapes_give_an_index_to_each_axis(trial: Trial) -> None:
    dev = trial.dev
    for shape in [(2, 3, 4), (4, 2, 3)]:
        x = np.arange(1, 25, dtype=np.int32).reshape(shape)
        rotated = x.transpose(2, 0, 1)
        y, flat, sums = (dev.tensor(np.zeros(each.shape, np.int32)) for each in (rotated, x, x[0]))
        dev.launch(rotate_axes, dev.tensor(x), y, flat, sums, block_dim=min(2, dev.info.max_block_dim))
        expect_equal(y.numpy(), rotated, f"y[k, i, j] = x[i, j, k], for an x of shape {shape},")
        expect_equal(flat.numpy(), x, f"a copy by single indices, of shape {shape},")
        expect_equal(sums.numpy(), x.sum(axis=0), f"atomic_add((j, k), x[i, j, k]), for shape {shape},")


@kernel
def move_vectors_by_axes(block: Block, x: In, y: Out, column: int) -> None:
    x.prefetch((1000, -1000))
    y.store((0, column), x.load((2, column)))
    y.stream((1, column), x.load((1, column), 3, -2.0))
    y.store((2, column), x.load_strided((0, 5), x.shape[1], 3), 3)


@check
def shapes_place_vectors(trial: Trial) -> None:
    dev, width, column = trial.dev, trial.dev.info.vector_width, 64
    x = np.arange(3 * ROW, dtype=np.float32).reshape(3, ROW)
    y = dev.tensor(wanted := np.full((3, 2 * ROW), UNWRITTEN, np.float32))
    dev.launch(move_vectors_by_axes, dev.tensor(x), y, column)
    whole, first_three = slice(column, column + width), slice(column, column + 3)
    wanted[0, whole], wanted[1, whole] = x[2, whole], -2
    wanted[1, first_three], wanted[2, first_three] = x[1, first_three], x[:, 5]
    expect_equal(y.numpy(), wanted, "the rows of load and store, stream, and load_strided at (row, column)")


@kernel
def use_local_axes(block: Block, y: Out, description: Out, rows: int, columns: int) -> None:
    tile = block.local((rows, 2, columns), np.int16)
    for i in range(rows):
        for j in range(2):
            for k in range(columns):
                tile[i, j, k] = 100 * i + 10 * j + k
    for i in range(y.size):
        y[i] = tile[i]
    description[0], description[1], description[2] = tile.shape
    description[3], description[4] = tile.ndim, tile.size


@check
def shapes_are_given_to_local_buffers(trial: Trial) -> None:
    y, description = trial.dev.tensor([-1] * 24), trial.dev.tensor([-1] * 5)
    trial.dev.launch(use_local_axes, y, description, 3, 4)
    wanted = [100 * i + 10 * j + k for i, j, k in np.ndindex(3, 2, 4)]
    expect_equal(y.numpy(), wanted, "a local buffer of shape (3, 2, 4), read in C order,")
    expect_equal(description.numpy(), [3, 2, 4, 3, 24], "[*shape, ndim, size] of a local buffer")
    # The product of these sizes is positive.
    expect_failure(trial, "block.local((-1, 2, -1), ...)", use_local_axes, y[:0], description, -1, -1)


@kernel
def use_two_indices(block: Block, x: In, y: Out) -> None:
    y[0, 0] = x[0, 0]


@check
def shapes_refuse_a_wrong_number_of_indices(trial: Trial) -> None:
    x, y = (trial.dev.tensor([[value, value]]) for value in (7, 0))
    trial.dev.launch(use_two_indices, x, y)
    expect_equal(y.numpy(), [[7, 0]], "y[0, 0] = x[0, 0]")
    for shape in [(4,), (2, 2, 2)]:
        wrong = trial.dev.tensor(np.zeros(shape, np.int64))
        expect_failure(trial, f"a read of x[0, 0], of shape {shape},", use_two_indices, wrong, y)
        expect_failure(trial, f"a write of y[0, 0], of shape {shape},", use_two_indices, x, wrong)
