"""Say where the elements of a product's right-hand factor lie, for the kernels that pack it into panels."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from opdock.library.products import filter_shape
from opdock.library.strides import walk
from opdock.plugin import Operand, TensorSpec, UnpackStep


class Matrices(NamedTuple):
    """Some matrices, which follow one another."""

    batches: int
    depth: int
    columns: int
    rows: tuple[int, ...]
    """The walk over the first element of each row in a matrix."""
    column_step: int

    @property
    def starts(self) -> tuple[int, int]:
        """The walk over the first element of each matrix."""
        return self.batches, self.depth * self.columns


def right_factor(shape: Sequence[int]) -> Matrices:
    """Return the right-hand factor of a matrix product."""
    *batch, depth, columns = shape if len(shape) > 1 else (math.prod(shape), 1)
    return Matrices(math.prod(batch), depth, columns, (depth, columns), 1)


def filters(shape: Sequence[int], groups: int = 1) -> Matrices:
    """Return convolution weights as a matrix for each group, whose rows go by height, width and channel."""
    count, channels, height, width = filter_shape(shape)
    depth = height * width * channels
    return Matrices(
        groups, depth, count // groups, walk((height * width, channels), (1, height * width)), depth
    )


def from_panels(matrices: Matrices, panel_width: int, spec: TensorSpec) -> list[UnpackStep]:
    """Return the steps that turn the bytes of float panels back into matrices."""
    batches, depth, columns, _, _ = matrices
    panels = -(-columns // panel_width)
    return [
        ("view", "bfloat16" if spec.format.holds_bfloat16 else spec.dtype.name),
        ("slice", 0, 0, batches * panels * depth * panel_width),
        ("reshape", batches, panels, depth, panel_width),
        ("transpose", 0, 2, 1, 3),
        ("reshape", batches, depth, panels * panel_width),
        ("slice", 2, 0, columns),
        *([("cast", spec.dtype.name)] if spec.format.holds_bfloat16 else []),
    ]


def as_stored(packed: Operand) -> Operand:
    """Return packed weights in the dtype of their bytes. A kernel's loads widen that to float32."""
    return packed.view("bfloat16") if packed.format.holds_bfloat16 else packed
