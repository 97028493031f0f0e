"""The rotary embedding."""

from collections.abc import Iterator

import opdock as od
from opdock.plugin import Implementation
from opdock_numba_fast.tuned.dtypes import FLOATS
from opdock_numba_fast.tuned.strides import block_count, broadcast, offset_of, walk


def _rotary_kernel(step: int) -> od.Kernel:
    @od.kernel(flat=True)
    def rotate(
        block: od.Block,
        x: od.In,
        cos: od.In,
        sin: od.In,
        y: od.Out,
        angle_rows: od.In,
        length: int,
        pairs: int,
    ) -> None:
        apart = pairs if step == 1 else 1
        for row in block.range(y.size // length):
            at, angle = row * length, offset_of(row, angle_rows)
            for i in range(pairs):
                a, b = x[at + i * step], x[at + i * step + apart]
                y[at + i * step] = a * cos[angle + i] - b * sin[angle + i]
                y[at + i * step + apart] = a * sin[angle + i] + b * cos[angle + i]
            for i in range(at + 2 * pairs, at + length):
                y[i] = x[i]

    return rotate


def _tile_rotary(call: od.OpCall) -> list[od.Tiling]:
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
    return [od.Tiling(key=int(call.attrs["interleaved"]), block_dim=blocks, args=args)]


def implementations() -> Iterator[Implementation]:
    kernels = {key: _rotary_kernel(1 + key) for key in (0, 1)}
    yield Implementation(op_type="RotaryEmbedding", dtypes=FLOATS, kernels=kernels, tiling=_tile_rotary)
