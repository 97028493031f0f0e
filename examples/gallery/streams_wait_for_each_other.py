"""Each stream waits for a signal that the other gives only after its own wait."""

import opdock as od


@od.kernel
def fill(block: od.Block, y: od.Out, value: int) -> None:
    for i in block.range(y.size):
        y[i] = value


def run(dev: od.Device, signals_first: bool) -> od.Tensor:
    y, first, second = dev.tensor([0]), dev.stream(), dev.stream()
    first_is_ready, second_is_ready = od.Notify(), od.Notify()
    for stream, own, other in [
        (first, first_is_ready, second_is_ready),
        (second, second_is_ready, first_is_ready),
    ]:
        if signals_first:
            stream.signal(own)
        stream.wait(other)
        if not signals_first:
            stream.signal(own)
    dev.launch(fill, y, 1, stream=first)
    return y


def faulty(dev: od.Device) -> od.Tensor:
    return run(dev, signals_first=False)


def mended(dev: od.Device) -> od.Tensor:
    return run(dev, signals_first=True)
