"""Opening and closing."""

import numpy as np

from opdock.conformance.trials import Trial, check, expect, expect_equal


@check
def opens_with_usable_limits(trial: Trial) -> None:
    info = trial.dev.info
    expect(
        info.memory_bytes >= 2**26, f"the device has {info.memory_bytes:,} bytes, and the kit needs 64 MiB"
    )
    expect(
        info.vector_width.bit_count() == 1, f"vector_width is {info.vector_width}, which is no power of two"
    )


@check
def opens_twice_and_closes_apart(trial: Trial) -> None:
    kept = trial.dev.tensor(np.arange(100))
    for _ in range(3):
        with trial.open() as other:
            expect_equal(
                other.tensor(np.arange(100) + 1).numpy(), np.arange(100) + 1, "a tensor of the second device"
            )
        expect_equal(
            kept.numpy(), np.arange(100), "a tensor, after another od.open() of its device was closed,"
        )


@check
def last_device_works(trial: Trial) -> None:
    with trial.open(len(trial.dev._context.backend.load().devices) - 1) as last:
        copied = last.empty(10, np.int64)
        last.copy(copied, trial.dev.tensor(np.arange(10)))
        expect_equal(copied.numpy(), np.arange(10), "a copy to the last device")
