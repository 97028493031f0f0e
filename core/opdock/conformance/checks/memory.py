"""The memory hooks."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

from opdock.conformance.trials import NotProvidedError, Trial, check, expect, expect_equal
from opdock.operators.definition import Array
from opdock.plugin import ALIGNMENT
from opdock.testing import sizes


class Part(NamedTuple):
    before: int
    nbytes: int
    after: int

    @property
    def place(self) -> slice:
        return slice(self.before, self.before + self.nbytes)


PARTS = st.builds(Part, sizes(0, 200), sizes(1, 70_000), sizes(0, 200))


def pattern(nbytes: int, salt: int) -> Array:
    """No byte is 0, and the period fits no power of two."""
    return ((np.arange(nbytes) + 97 * salt) % 251 + 1).astype(np.uint8)


@check
def gives_back_what_was_written(trial: Trial) -> None:
    def round_trip(nbytes: int) -> None:
        data = pattern(nbytes, nbytes)
        expect_equal(trial.dev.tensor(data).numpy(), data, "what is read back")

    trial.for_all(sizes(1, 2**22), round_trip, shown=lambda nbytes: f"{nbytes} bytes")


@check
def reads_at_an_offset(trial: Trial) -> None:
    def read(part: Part) -> None:
        data = pattern(sum(part), 1)
        expect_equal(trial.dev.tensor(data)[part.place].numpy(), data[part.place], "the part that is read")

    trial.for_all(PARTS, read)


@check
def writes_at_an_offset_and_no_further(trial: Trial) -> None:
    def write(part: Part) -> None:
        whole = trial.dev.tensor(wanted := pattern(sum(part), 1))
        wanted[part.place] = pattern(part.nbytes, 2) // 2
        trial.dev.copy(whole[part.place], wanted[part.place])
        expect_equal(whole.numpy(), wanted, "the allocation, after a write to a part of it,")

    trial.for_all(PARTS, write)


@check
def allocations_do_not_overlap(trial: Trial) -> None:
    def fill_all(lengths: list[int]) -> None:
        with trial.open() as dev:
            # Whole multiples leave no slack in the pool's chunks, which could hide an overlap.
            tensors = [dev.tensor(pattern(ALIGNMENT * length, i)) for i, length in enumerate(lengths)]
            for i, tensor in enumerate(tensors):
                expect_equal(
                    tensor.numpy(),
                    pattern(tensor.size, i),
                    f"allocation {i}, after the later ones were written,",
                )

    trial.for_all(
        st.lists(st.sampled_from([1, 2, 3, 64, 4096]), min_size=2, max_size=12), fill_all, shown=_in_bytes
    )


def _in_bytes(lengths: list[int]) -> str:
    return f"allocations of {[ALIGNMENT * length for length in lengths]} bytes"


@check
def a_free_spares_the_others(trial: Trial) -> None:
    def free_some(freed: list[bool]) -> None:
        with trial.open() as dev:
            tensors = {i: dev.tensor(pattern(256, i)) for i in range(len(freed))}
            tensors = {i: tensor for i, tensor in tensors.items() if not freed[i]}
            dev.set_memory_limit(None)  # which hands the idle memory to opdock_free
            tensors |= {i: dev.tensor(pattern(256, i)) for i in range(len(freed), 2 * len(freed))}
            for i, tensor in tensors.items():
                expect_equal(tensor.numpy(), pattern(256, i), f"allocation {i}, after others were freed,")

    trial.for_all(
        st.lists(st.booleans(), min_size=2, max_size=6), free_some, shown=lambda freed: f"freed: {freed}"
    )


@check
def threads_copy_at_once(trial: Trial) -> None:
    def round_trips(salt: int) -> None:
        for turn in range(20):
            data = pattern(100_000 + salt, salt + turn)
            expect_equal(trial.dev.tensor(data).numpy(), data, "what a thread reads back")

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(round_trips, range(4)))


@check
def a_map_is_the_memory_itself(trial: Trial) -> None:
    tensor = trial.dev.tensor(wanted := pattern(1000, 1))
    try:
        shared = np.from_dlpack(tensor, copy=False)
    except BufferError:
        raise NotProvidedError("it has no opdock_map") from None
    expect_equal(shared, wanted, "the map")
    shared[:10] = wanted[:10] = 0
    expect_equal(tensor.numpy(), wanted, "the memory, after a write through its map,")
    trial.dev.close()
    expect_equal(shared, wanted, "the map, after opdock_close,")
    expect(
        shared.ctypes.data % ALIGNMENT == 0,
        f"mapped memory starts at {shared.ctypes.data:#x}, which is no multiple of {ALIGNMENT}",
    )
