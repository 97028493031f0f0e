"""Image kernels vectorise over channels, so they read and write NHWC. This converts around them."""

from collections.abc import Sequence

import opdock as od
from opdock.plugin import Operand
from opdock_numba_fast.tuned import copies
from opdock_numba_fast.tuned.strides import as_integers, block_count, contiguous

FRAME = 110
"""The tiling key of `clear_frame`."""


@od.kernel(flat=True)
def clear_frame(
    block: od.Block, image: od.Out, height: int, length: int, top: int, bottom: int, before: int, after: int
) -> None:
    """The lines outside `top` to `bottom`, and both ends of the others."""
    for line in block.range(image.size // length):
        at, is_inside = line * length, top <= line % height < bottom
        for i in range(at, at + (before if is_inside else length)):
            image[i] = 0
        for i in range(at + length - after, at + length):
            image[i] = 0


class ChannelsLast:
    """Gives a call's images as NHWC, and collects the copies that this takes."""

    def __init__(self, call: od.OpCall) -> None:
        self._call = call
        self._is_nhwc = call.attrs["layout"] == "NHWC"
        self._to_nhwc = (0, 1, 2, 3) if self._is_nhwc else (0, 2, 3, 1)
        self._before: list[od.Tiling] = []

        (y,) = call.outputs
        self.output = y if self._is_nhwc else call.workspace(nhwc_shape(call, y), y.dtype)

    def input(self, x: Operand, pads: Sequence[int] = (0, 0, 0, 0)) -> Operand:
        if self._is_nhwc and not any(pads):
            return x
        top, left, bottom, right = pads
        batch, height, width, channels = shape = nhwc_shape(self._call, x)
        image = self._call.workspace((batch, top + height + bottom, left + width + right, channels), x.dtype)
        source = copies.permuted(x, self._to_nhwc)
        strides, device = contiguous(image.shape), self._call.device
        inside = copies.Strided(image, strides, top * strides[1] + left * channels)
        if any(pads) and image.size:
            args = (
                as_integers(image),
                image.shape[1],
                strides[1],
                top,
                top + height,
                left * channels,
                right * channels,
            )
            self._before.append(
                od.Tiling(key=FRAME, block_dim=block_count(device, image.size - x.size), args=args)
            )
        self._before += copies.copy(device, shape, source, inside)
        return image

    def around(self, launches: Sequence[od.Tiling]) -> list[od.Tiling]:
        """The launches, with the conversions before and after them."""
        if self._is_nhwc:
            return [*self._before, *launches]
        (y,) = self._call.outputs
        back = copies.copy(
            self._call.device, y.shape, copies.permuted(self.output, (0, 3, 1, 2)), copies.whole(y)
        )
        return [*self._before, *launches, *back]


def nhwc_shape(call: od.OpCall, x: Operand) -> tuple[int, ...]:
    return tuple(x.shape[call.attrs["layout"].index(axis)] for axis in "NHWC")
