"""A barrier between blocks, which a device need not run at once."""

import opdock as od


@od.kernel
def barrier(block: od.Block, arrived: od.InOut) -> None:
    arrived.atomic_add(0, 1)
    while arrived.atomic_add(0, 0) < block.count:
        pass


def run(dev: od.Device, mode: od.ScheduleMode) -> od.Tensor:
    arrived = dev.tensor([0])
    dev.launch(barrier, arrived, block_dim=2, config=od.LaunchConfig(schedule_mode=mode))
    return arrived


def faulty(dev: od.Device) -> od.Tensor:
    return run(dev, od.ScheduleMode.NORMAL)


def mended(dev: od.Device) -> od.Tensor:
    return run(dev, od.ScheduleMode.BATCH)
