"""Two branches of a graph use one tensor, and join only afterwards."""

import opdock as od


@od.kernel
def fill(block: od.Block, y: od.Out, value: int) -> None:
    for i in block.range(y.size):
        y[i] = value


def run(dev: od.Device, joins_first: bool) -> od.Tensor:
    x, main, side = dev.tensor([0, 0]), dev.stream(), dev.stream()
    with main.capture() as graph:
        side.wait(main.record())
        dev.launch(fill, x, 1, stream=side)
        if joins_first:
            main.wait(side.record())
        od.ops.add(x, x, out=x, stream=main)
        main.wait(side.record())
    graph.run()
    return x


def faulty(dev: od.Device) -> od.Tensor:
    return run(dev, joins_first=False)


def mended(dev: od.Device) -> od.Tensor:
    return run(dev, joins_first=True)
