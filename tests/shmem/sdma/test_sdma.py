"""The SDMA query, its loader and the rings."""

import struct
import threading
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import opdock as od
from opdock import plugin, shmem
from support import backends, jobs

MIB = 2**20


def code_of(action):
    with pytest.raises(od.Error) as raised:
        action()
    return raised.value.code


def ready(dev, **options):
    library, channels = shmem.SdmaLibrary(dev), shmem.SdmaChannels(dev, **options)
    library.load()
    library.run(library.plan(channels))
    dev.synchronize()
    return channels


def test_the_loader_is_idempotent_and_its_entry_points_need_it(real):
    library = shmem.SdmaLibrary(real)
    with shmem.SdmaChannels(real) as channels:
        assert code_of(lambda: library.plan(channels)) == -11
        threads = [threading.Thread(target=library.load) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        plan = library.plan(channels)
        library.unload()
        assert (code_of(lambda: library.run(plan)), library.is_loaded) == (-11, False)
        assert code_of(lambda: channels.quiet()) == -5
        library.load()
        stream, gate = real.stream(), threading.Event()
        stream.call(gate.wait)
        library.run(plan, stream)
        library.unload()
        assert not channels.table["sq_depth"].any()
        gate.set()
        stream.synchronize()
        assert channels.table["sq_depth"].tolist() == [2048] * 48
        assert code_of(lambda: channels.quiet(48)) == -1
    assert code_of(lambda: channels.quiet()) == -5


@pytest.mark.parametrize("has_first_hook", [False, True])
def test_without_both_hooks_neither_is_published(monkeypatch, has_first_hook):
    if has_first_hook:
        hook = plugin.HostSdma.opdock_sdma_query_size
        monkeypatch.setattr(backends.Bare, "opdock_sdma_query_size", hook, raising=False)
    with od.open("bare") as dev:
        library = shmem.SdmaLibrary(dev)
        assert [code_of(library.load), code_of(lambda: shmem.SdmaChannels(dev))] == [-9, -9]
        assert code_of(lambda: library.plan(None)) == -11


def test_the_table_and_the_descriptors_have_the_documented_bytes(real):
    source, target = np.ones(MIB + 5, np.uint8), np.zeros(MIB + 5, np.uint8)
    with ready(real) as channels:
        channels.copy(target, source, 7)
        channels.quiet(7)
        workspace = channels.workspace
        head, tail, ring, registers, depth, stream_id = struct.unpack_from(
            "<IIQQI24xI", workspace, 64 + 64 * 7
        )
        assert (len(workspace), struct.unpack_from("<II", workspace)) == (16384, (1, 48))
        assert (head, tail, depth, stream_id) == (3, 3, 2048, 7)
        assert [workspace[at] for at in (3136, 3200 + 64 * 7, 6272 + 64 * 7, 14336 + 4 * 7)] == [1, 1, 1, 7]
        assert plugin.sdma.records_at(registers + 8, np.dtype("<u4"), 1)[0] == 3
        entries = plugin.sdma.records_at(ring, np.dtype("u1"), 3 * 64).tobytes()
    first, second, flag = struct.iter_unpack("<B3xH8xBxI8xIQQB15x", entries)
    assert first == (11, 7, 240, 0xDE00, MIB, source.ctypes.data, target.ctypes.data, 255)
    assert second[4:7] == (5, source.ctypes.data + MIB, target.ctypes.data + MIB)
    assert flag[4] == 8


@pytest.mark.parametrize("backend", ["cpu_ref", "numba_fast"])
@given(
    depth=st.integers(2, 6),
    steps=st.lists(
        st.tuples(
            st.integers(0, 1), st.permutations(range(3)), st.sampled_from([None, 0, 8, 99, MIB, 2 * MIB + 1])
        ),
        max_size=12,
    ),
)
def test_a_ring_of_any_depth_is_a_queue(monkeypatch, backend, depth, steps):
    """Each channel copies among its own three rows, or with no size, is quieted."""
    monkeypatch.setattr(plugin.sdma.Rings.__init__, "__defaults__", (depth,))
    rows = np.repeat(np.arange(6, dtype=np.uint8).reshape(2, 3, 1), 2 * MIB + 1, 2)
    wanted = rows.copy()
    with od.open(backend) as dev, ready(dev) as channels:
        for channel, (target, source, _), nbytes in steps:
            if nbytes is None:
                channels.quiet(channel)
                assert np.array_equal(rows[channel], wanted[channel])
            else:
                channels.copy(rows[channel, target, :nbytes], rows[channel, source, :nbytes], channel)
                wanted[channel, target, :nbytes] = wanted[channel, source, :nbytes]
    assert np.array_equal(rows, wanted)


def test_a_copy_lands_by_itself_only_on_numba_fast(real):
    target = np.zeros(3)
    with ready(real) as channels:
        channels.copy(target, np.ones(3))
        deadline = time.monotonic() + (30 if real.backend == "numba_fast" else 0.05)
        while not target.all() and time.monotonic() < deadline:
            time.sleep(0.001)
        assert target.all() == (real.backend == "numba_fast")
    assert target.all()


def test_a_quiet_that_timed_out_does_not_end_the_next_too_early(monkeypatch):
    target = np.zeros(2)
    with od.open("cpu_ref") as dev, ready(dev, timeout=0.01) as channels:
        wait = type(channels._engine).wait
        monkeypatch.setattr(type(channels._engine), "wait", lambda *arguments: None)
        channels.copy(target[:1], np.ones(1))
        assert code_of(channels.quiet) == -10
        channels.copy(target[1:], np.ones(1))
        monkeypatch.setattr(
            type(channels._engine), "wait", lambda engine, channel, *_: wait(engine, channel, 2, 0)
        )
        assert code_of(channels.quiet) == -10
        monkeypatch.undo()
    assert target.all()


@pytest.mark.parametrize("backend", ["cpu_ref", "numba_fast", "bare"])
def test_non_blocking_transfers_use_the_channels_or_say_that_they_do_not(tmp_path, backend):
    source = """
        from opdock.shmem.job import current
        a = shmem.zeros(3 * 2**20, "u1")
        for _ in range(2):
            shmem.put_nbi(a, np.ones_like(a), 0)
            shmem.quiet()
        channels = current.job.transport._channels
        print(a.all(), channels and channels.table["sq_head"][0], shmem.device().fallbacks)
    """
    done = jobs.finish(jobs.start("python", 1, backend, jobs.program(tmp_path, source)))
    assert done.stdout == ("True None {'SdmaCopy': 2}\n" if backend == "bare" else "True 8 {}\n")
    assert done.stderr.count("FallbackWarning: non-blocking transfers are host copies") == (backend == "bare")
