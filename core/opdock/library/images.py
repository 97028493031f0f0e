"""Convert images to and from padded NHWC, for the kernels whose vectors run along the channels."""

from collections.abc import Sequence

from opdock.kernels import Block, Out, kernel
from opdock.library.copies import Copier, Strided, permuted, whole
from opdock.library.launches import as_integers, block_count
from opdock.library.strides import contiguous
from opdock.plugin import OpCall, Operand, Tiling

FRAME = 110
"""The tiling key of `clear_frame`."""


@kernel(flat=True)
def clear_frame(
    block: Block, image: Out, height: int, length: int, top: int, bottom: int, before: int, after: int
) -> None:
    """Write zeros to the lines outside `top` to `bottom`, and to both ends of the others."""
    for line in block.range(image.size // length):
        at, is_inside = line * length, top <= line % height < bottom
        for i in block.parallel(range(at, at + (before if is_inside else length))):
            image[i] = 0
        for i in block.parallel(range(at + length - after, at + length)):
            image[i] = 0


class ChannelsLast:
    """Gives a call's images as NHWC, and collects the copies that this takes."""

    def __init__(self, call: OpCall, copier: Copier) -> None:
        self._call = call
        self._copier = copier
        self._is_nhwc = call.attrs["layout"] == "NHWC"
        self._to_nhwc = (0, 1, 2, 3) if self._is_nhwc else (0, 2, 3, 1)
        self._before: list[Tiling] = []

        (y,) = call.outputs
        self.output = y if self._is_nhwc else call.workspace(nhwc_shape(call, y), y.dtype)

    def input(self, x: Operand, pads: Sequence[int] = (0, 0, 0, 0)) -> Operand:
        """Return an input image as NHWC, with zeros on its top, left, bottom and right."""
        if self._is_nhwc and not any(pads):
            return x
        top, left, bottom, right = pads
        batch, height, width, channels = shape = nhwc_shape(self._call, x)
        image = self._call.workspace((batch, top + height + bottom, left + width + right, channels), x.dtype)
        source = permuted(x, self._to_nhwc)
        strides, device = contiguous(image.shape), self._call.device
        inside = Strided(image, strides, top * strides[1] + left * channels)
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
                Tiling(key=FRAME, block_dim=block_count(device, image.size - x.size), args=args)
            )
        self._before += self._copier.copy(device, shape, source, inside)
        return image

    def around(self, launches: Sequence[Tiling]) -> list[Tiling]:
        """Return the launches, with the conversions before and after them."""
        if self._is_nhwc:
            return [*self._before, *launches]
        (y,) = self._call.outputs
        back = self._copier.copy(self._call.device, y.shape, permuted(self.output, (0, 3, 1, 2)), whole(y))
        return [*self._before, *launches, *back]


def nhwc_shape(call: OpCall, x: Operand) -> tuple[int, ...]:
    """Return the batch, height, width and channels of an image in the call's layout."""
    return tuple(x.shape[call.attrs["layout"].index(axis)] for axis in "NHWC")
