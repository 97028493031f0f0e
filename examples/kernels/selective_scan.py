"""Run Mamba's recurrence, the selective scan, in one kernel: python examples/kernels/selective_scan.py

Each channel has a few states, which start from zero. With `step = softplus(delta)`, each token does:

    state = exp(step * a) * state + step * x * b
    y = sum(state * c) + d * x

Time is serial, so the lanes of a vector are channels. A tile of channels keeps its states in local memory
for the whole sequence, and the `[length, channels, states]` history is never stored.
"""

from typing import Any

import numpy as np

import opdock as od
from opdock import lang

Array = np.ndarray[Any, Any]
TILE = 64
"""So many channels advance together, so that each token uses whole cache lines of x, delta and y."""


def scan_shape(
    x: od.TensorSpec,
    delta: od.TensorSpec,
    a: od.TensorSpec,
    b: od.TensorSpec,
    c: od.TensorSpec,
    d: od.TensorSpec,
) -> od.TensorSpec:
    (batch, length, channels), (_, states) = x.shape, a.shape
    wanted = [x.shape, (channels, states), (batch, length, states), (batch, length, states), (channels,)]
    if [each.shape for each in (delta, a, b, c, d)] != wanted:
        raise ValueError(f"delta, a, b, c and d must have the shapes {wanted}")
    return x


@od.operator("SelectiveScan", shape=scan_shape)
def selective_scan(x: Array, delta: Array, a: Array, b: Array, c: Array, d: Array) -> Array:
    """Scan `x`, of shape `[batch, length, channels]`, along its length."""
    step = np.logaddexp(0, delta.astype(np.float64))[..., None]
    state, y = np.zeros((len(x), *a.shape)), x * d.astype(np.float64)
    for t in range(x.shape[1]):
        state = np.exp(step[:, t] * a) * state + step[:, t] * x[:, t, :, None] * b[:, t, None]
        y[:, t] += (state * c[:, t, None]).sum(axis=-1)
    return np.asarray(y)


def softplus(x: lang.Vector) -> lang.Vector:
    """Return `log(1 + exp(x))`, with no overflow."""
    small = lang.exp(-abs(x))
    rounded = 1.0 + small
    # Mamba's steps are tiny, so the last term gives back the digits that adding 1 has rounded away.
    return lang.maximum(x, 0.0) + lang.log(rounded) + (small - (rounded - 1.0)) / rounded


@od.kernel
def scan_tiles(
    block: od.Block, x: od.In, delta: od.In, a: od.In, b: od.In, c: od.In, d: od.In, y: od.Out
) -> None:
    (batch, length, channels), states = x.shape, a.shape[1]
    tile = max(TILE, block.width)
    state, rates = block.local((states, tile), np.float32), block.local((states, tile), np.float32)
    for job in block.range(batch * -(-channels // tile)):
        number, sequence = divmod(job, batch)
        first = number * tile
        size = min(tile, channels - first)
        for i in range(0, size, block.width):
            for n in range(states):  # a's channels lie `states` apart, so gather them once
                rates.store((n, i), a.gather((first + i, n), block.lane_numbers() * states, size - i))
                state.store((n, i), block.splat(0.0))
        for t in range(length):
            for i in range(0, size, block.width):
                here, count = (sequence, t, first + i), size - i
                x.prefetch(
                    (sequence, t + 2, first + i)
                )  # tokens lie too far apart for the processor to guess
                delta.prefetch((sequence, t + 2, first + i))
                inputs, step = x.load(here, count), softplus(delta.load(here, count))
                total = inputs * d.load(first + i, count)
                for n in range(states):
                    decay = lang.exp(step * rates.load((n, i)))
                    new_state = lang.fma(decay, state.load((n, i)), step * inputs * b[sequence, t, n])
                    state.store((n, i), new_state)
                    total = lang.fma(new_state, c[sequence, t, n], total)
                y.store(here, total, count)


@selective_scan.implement({0: scan_tiles}, dtypes=[np.float32])
def tile_scan(call: od.OpCall) -> list[od.Tiling]:
    return [od.Tiling(block_dim=call.device.cores, args=(*call.inputs, *call.outputs))]


def main() -> None:
    random = np.random.default_rng(0)
    x, delta = random.standard_normal((2, 2, 10, 19), np.float32)
    b, c = random.standard_normal((2, 2, 10, 4), np.float32)
    inputs = x, delta, -random.random((19, 4), np.float32), b, c, np.ones(19, np.float32)
    with od.open(fallback="error") as dev:
        y = selective_scan(*map(dev.tensor, inputs)).numpy()
    print(f"error {np.abs(y - selective_scan.formula(*inputs)).max():.1e}")


if __name__ == "__main__":
    main()
