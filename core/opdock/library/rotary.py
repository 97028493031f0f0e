"""Turn pairs of elements by their angles, as the rotary embedding does."""

from collections.abc import Iterator

from opdock.kernels import Block, In, Kernel, Out, kernel
from opdock.library.dtypes import (
    FLOATS,
)
from opdock.library.launches import block_count
from opdock.library.strides import broadcast, offset_of, walk
from opdock.plugin import Implementation, OpCall, Tiling


def _rotary_kernel(step: int) -> Kernel:
    @kernel(flat=True)
    def rotate(
        block: Block,
        x: In,
        cos: In,
        sin: In,
        y: Out,
        angle_rows: In,
        length: int,
        pairs: int,
    ) -> None:
        apart = pairs if step == 1 else 1
        for row in block.range(y.size // length):
            at, angle = row * length, offset_of(row, angle_rows)
            for i in block.parallel(range(pairs)):
                a, b = x[at + i * step], x[at + i * step + apart]
                y[at + i * step] = a * cos[angle + i] - b * sin[angle + i]
                y[at + i * step + apart] = a * sin[angle + i] + b * cos[angle + i]
            for i in block.parallel(range(at + 2 * pairs, at + length)):
                y[i] = x[i]

    return rotate


def _tile_rotary(call: OpCall) -> list[Tiling]:
    (x, cos, sin), (y,) = call.inputs, call.outputs
    args = (
        x,
        cos,
        sin,
        y,
        walk(x.shape[:-1], broadcast(cos.shape, len(x.shape))[:-1]),
        x.shape[-1],
        cos.shape[-1],
    )
    blocks = block_count(call.device, y.size, y.size // x.shape[-1])
    return [Tiling(key=int(call.attrs["interleaved"]), block_dim=blocks, args=args)]


def implementations() -> Iterator[Implementation]:
    kernels = {key: _rotary_kernel(1 + key) for key in (0, 1)}
    yield Implementation(op_type="RotaryEmbedding", dtypes=FLOATS, kernels=kernels, tiling=_tile_rotary)
