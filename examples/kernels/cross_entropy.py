"""Compute each row's cross-entropy loss and its gradient in one kernel.

    python examples/kernels/cross_entropy.py

A row comes from main memory once, and stays in the cache for its later passes. The softmax is never a
tensor of its own: its exponentials wait in the gradient until their sum is known.
"""

import math

import numpy as np

import opdock as od
from opdock import lang


def row_max(block: od.Block, logits: od.In, row: int) -> float:
    """Return the largest logit of a row."""
    classes = logits.shape[1]
    whole = classes - classes % block.width
    largest = block.splat(-math.inf)
    for i in range(0, whole, block.width):
        largest = lang.maximum(largest, logits.load((row, i)))
    if whole < classes:
        largest = lang.maximum(largest, logits.load((row, whole), classes - whole, -math.inf))
    return lang.max_lanes(largest)


def sum_of_exps(block: od.Block, logits: od.In, exps: od.Out, row: int, shift: float, keep: bool) -> float:
    """Return the sum of a row's `exp(logit - shift)`. With `keep`, also store each term in `exps`."""
    classes = logits.shape[1]
    whole = classes - classes % block.width
    sums = block.splat(0.0)
    for i in range(0, whole, block.width):
        terms = lang.exp(logits.load((row, i)) - shift)
        sums += terms
        logits.prefetch((row + 1, i))  # memory is idle during this pass, so fetch the next row
        if keep:
            exps.store((row, i), terms)
    if whole < classes:
        terms = lang.exp(logits.load((row, whole), classes - whole, -math.inf) - shift)
        sums += terms
        if keep:
            exps.store((row, whole), terms, classes - whole)
    return lang.sum_lanes(sums)


def scale_row(block: od.Block, y: od.Out, row: int, factor: float) -> None:
    """Multiply a row by a factor, in place."""
    classes = y.shape[1]
    whole = classes - classes % block.width
    for i in range(0, whole, block.width):
        y.store((row, i), y.load((row, i)) * factor)
    if whole < classes:
        y.store((row, whole), y.load((row, whole), classes - whole) * factor, classes - whole)


@od.kernel
def cross_entropy_rows(
    block: od.Block, logits: od.In, labels: od.In, losses: od.Out, gradient: od.Out, with_gradient: bool
) -> None:
    rows, classes = logits.shape
    for row in block.range(rows):
        if not 0 <= (label := labels[row]) < classes:
            block.fail("row {} has the label {}; give one from 0 to {}", row, label, classes - 1)
        shift = row_max(block, logits, row)  # with this subtracted, no exponential overflows
        total = sum_of_exps(block, logits, gradient, row, shift, with_gradient)
        losses[row] = shift - logits[row, label] + math.log(total)
        if with_gradient:  # it is softmax(logits) - one_hot(label)
            scale_row(block, gradient, row, 1 / total)
            gradient[row, label] -= 1.0


def cross_entropy(
    dev: od.Device, logits: od.Tensor, labels: od.Tensor, gradient: od.Tensor | None = None
) -> od.Tensor:
    """Return the loss of each row.

    Args:
        dev: The tensors' device.
        logits: Float32 scores, of shape `[rows, classes]`.
        labels: Each row's class, as an integer.
        gradient: If given, it receives the gradient of each row's loss with respect to that row's logits.

    Raises:
        ValueError: If the shapes do not match.
    """
    if labels.shape != logits.shape[:1] or (gradient is not None and gradient.shape != logits.shape):
        raise ValueError(f"logits of shape {logits.shape} need a label per row, and a gradient of that shape")
    losses, with_gradient = dev.empty(labels.shape), gradient is not None
    target = dev.empty((0, 0)) if gradient is None else gradient
    blocks = 8 * dev.info.cores  # with blocks to spare, a core that starts late delays no other
    dev.launch(cross_entropy_rows, logits, labels, losses, target, with_gradient, block_dim=blocks)
    return losses


def main() -> None:
    with od.open() as dev:
        logits, gradient = dev.tensor(np.log([[1, 1, 2], [1, 3, 6]]), np.float32), dev.empty((2, 3))
        losses = cross_entropy(dev, logits, dev.tensor([2, 0]), gradient)
        print("losses", losses.numpy().round(3))  # log(2) and log(10)
        print("gradient", *gradient.numpy().round(3))


if __name__ == "__main__":
    main()
