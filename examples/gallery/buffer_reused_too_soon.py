"""A producer refills a buffer while the consumer may still be reading it."""

import opdock as od


@od.kernel
def fill(block: od.Block, y: od.Out, value: int) -> None:
    for i in block.range(y.size):
        y[i] = value


def run(dev: od.Device, waits_for_consumer: bool) -> od.Tensor:
    producer, consumer, emptied = dev.stream(), dev.stream(), od.Notify()
    buffer, results = dev.tensor([0]), dev.tensor([0, 0])
    for turn in range(2):
        if turn and waits_for_consumer:
            producer.wait(emptied)
        dev.launch(fill, buffer, turn + 1, stream=producer)
        consumer.wait(producer.record())
        consumer.copy(results[turn : turn + 1], buffer)
        consumer.signal(emptied)
    return results


def faulty(dev: od.Device) -> od.Tensor:
    return run(dev, waits_for_consumer=False)


def mended(dev: od.Device) -> od.Tensor:
    return run(dev, waits_for_consumer=True)
