"""An event stands only for the work that was queued before it."""

import opdock as od


@od.kernel
def fill(block: od.Block, y: od.Out, value: int) -> None:
    for i in block.range(y.size):
        y[i] = value


def faulty(dev: od.Device) -> od.Tensor:
    x, side = dev.tensor([0, 0]), dev.stream()
    done = side.record()
    dev.launch(fill, x, 1, stream=side)
    dev.default_stream.wait(done)
    dev.launch(fill, x, 2)
    return x


def mended(dev: od.Device) -> od.Tensor:
    x, side = dev.tensor([0, 0]), dev.stream()
    dev.launch(fill, x, 1, stream=side)
    done = side.record()
    dev.default_stream.wait(done)
    dev.launch(fill, x, 2)
    return x
