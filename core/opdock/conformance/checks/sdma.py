"""The SDMA query, and the channels that it reports."""

import numpy as np
from hypothesis import strategies as st

from opdock.conformance.trials import NotProvidedError, Trial, check, expect, expect_equal
from opdock.plugin import sdma
from opdock.shmem.sdma.channels import NOTIFY_IDS, SEND_FLAG, SdmaChannels
from opdock.shmem.sdma.query import SdmaLibrary, ready_channels

HOOKS = "opdock_sdma_open", "opdock_sdma_query_size", "opdock_sdma_query"
TIMEOUT = 10.0
LONGEST_RING = 2**16
_SIZES = st.integers(0, 300) | st.builds(
    lambda chunks, more: chunks * sdma.CHUNK_BYTES + more, st.integers(1, 2), st.integers(-1, 1)
)


def _need_hooks(trial: Trial) -> None:
    if not any(map(trial.dev._context.backend.has, HOOKS)):
        raise NotProvidedError("it has no SDMA hooks")


def channels_of(trial: Trial) -> SdmaChannels:
    _need_hooks(trial)
    return ready_channels(trial.dev, TIMEOUT)


@check
def has_all_three_hooks(trial: Trial) -> None:
    _need_hooks(trial)
    missing = [hook for hook in HOOKS if not trial.dev._context.backend.has(hook)]
    expect(not missing, f"it has some SDMA hooks, but lacks {', '.join(missing)}")


@check
def only_the_second_phase_writes(trial: Trial) -> None:
    _need_hooks(trial)
    library = SdmaLibrary(trial.dev)
    library.load()
    with SdmaChannels(trial.dev, TIMEOUT) as channels:
        before = channels.workspace
        plan = library.plan(channels)
        expect(channels.workspace == before, "opdock_sdma_query_size wrote to the workspace")
        library.run(plan)
        trial.dev.synchronize()
        expect(channels.workspace != before, "opdock_sdma_query left the workspace as it was")
        expect(
            channels.workspace[SEND_FLAG:] == before[SEND_FLAG:],
            f"the query wrote past the table, where the flags and, from byte {NOTIFY_IDS}, "
            "the notify ids lie",
        )


@check
def the_table_describes_every_channel(trial: Trial) -> None:
    with channels_of(trial) as channels:
        header, table = np.frombuffer(channels.workspace, sdma.TABLE_HEADER, 1)[0], channels.table
        expect(
            header["flag"] and header["total_queues"] == sdma.CHANNELS, f"the header is {header}, not (1, 48)"
        )
        for name in ("stream_id", "sq_id", "cq_id", "logic_cq_id", "dev_id"):
            expect_equal(table[name], channels._streams[name].astype(np.uint32), f"the table's {name}")
        expect(
            2 <= table["sq_depth"].min() <= table["sq_depth"].max() <= LONGEST_RING,
            f"a ring's depth must be from 2 to {LONGEST_RING:,}",
        )
        expect_equal(table["sq_head"], table["sq_tail"], "the head of a new ring")
        rings = np.sort(table, order="sq_base")
        ends = rings["sq_base"] + rings["sq_depth"].astype(np.uint64) * sdma.DESCRIPTOR.itemsize
        expect(
            rings["sq_base"].all() and (ends[:-1] <= rings["sq_base"][1:]).all(), "rings overlap, or are null"
        )
        registers = table["sq_reg_base"]
        expect(registers.all() and len(set(registers)) == sdma.CHANNELS, "doorbells are shared, or null")


@check
def copies_land_whole_and_no_further(trial: Trial) -> None:
    noise = np.random.default_rng(trial.options.seed).integers(1, 256, 3 * sdma.CHUNK_BYTES, np.uint8)
    with channels_of(trial) as channels:

        def attempt(case: tuple[int, int, int, int]) -> None:
            channel, nbytes, target_start, source_start = case
            target, source = np.zeros(nbytes + 128, np.uint8), noise[source_start:][:nbytes]
            channels.copy(target[target_start:][:nbytes], source, channel)
            channels.quiet(channel)
            expect_equal(target, np.pad(source, (target_start, 128 - target_start)), "the target")

        starts = st.integers(0, 64)
        trial.for_all(st.tuples(st.integers(0, sdma.CHANNELS - 1), _SIZES, starts, starts), attempt)


@check
def a_ring_runs_in_order_and_wraps_around(trial: Trial) -> None:
    with channels_of(trial) as channels:
        # Each copy passes on what the one before it wrote.
        chain = np.zeros(2 * int(channels.table["sq_depth"][0]) + 3, np.int64)
        chain[0] = 7
        for at in range(1, chain.size):
            channels.copy(chain[at : at + 1], chain[at - 1 : at])
        channels.quiet()
        expect_equal(chain, np.full(chain.size, 7), "a chain of copies")
        record = channels.table[0]
        doorbell = sdma.records_at(record["sq_reg_base"] + sdma.DOORBELL_OFFSET, np.dtype(np.uint32), 1)
        expect(doorbell[0] == record["sq_tail"], f"the doorbell holds {doorbell[0]}, not the tail")


@check
def all_channels_work_at_once(trial: Trial) -> None:
    sources = np.arange(sdma.CHANNELS * 1000).reshape(sdma.CHANNELS, -1)
    targets = np.zeros_like(sources)
    with channels_of(trial) as channels:
        for channel in range(sdma.CHANNELS):
            channels.copy(targets[channel], sources[channel], channel)
        for channel in reversed(range(sdma.CHANNELS)):
            channels.quiet(channel)
            expect_equal(targets[channel], sources[channel], f"the target of channel {channel}")
