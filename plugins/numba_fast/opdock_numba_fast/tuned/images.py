"""Image kernels vectorise over channels, so they read and write NHWC. This converts around them."""

from collections.abc import Sequence

import opdock as od
from opdock.plugin import Operand
from opdock_numba_fast.tuned import copies


class ChannelsLast:
    """Gives a call's images as NHWC, and collects the copies that this takes."""

    def __init__(self, call: od.OpCall) -> None:
        self._call = call
        self._is_nhwc = call.attrs["layout"] == "NHWC"
        self._to_nhwc = (0, 1, 2, 3) if self._is_nhwc else (0, 2, 3, 1)
        self._before: list[od.Tiling] = []

        (y,) = call.outputs
        self.output = y if self._is_nhwc else call.workspace(self._nhwc_shape(y), y.dtype)

    def input(self, x: Operand, pads: Sequence[int] = (0, 0, 0, 0)) -> Operand:
        if self._is_nhwc and not any(pads):
            return x
        top, left, bottom, right = pads
        batch, height, width, channels = shape = self._nhwc_shape(x)
        image = self._call.workspace((batch, top + height + bottom, left + width + right, channels), x.dtype)
        source = copies.permuted(x, self._to_nhwc)
        self._before += copies.padded(self._call.device, source, shape, image, (0, top, left, 0))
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

    def _nhwc_shape(self, x: Operand) -> list[int]:
        return [x.shape[axis] for axis in self._to_nhwc]
