"""On cpu_ref, a missing quiet or fence shows on every run."""

import time

import numpy as np
import pytest

from opdock import shmem
from support.jobs import Job


@pytest.fixture(scope="module", params=["spawn", pytest.param("hosts", marks=pytest.mark.slow)])
def pair(request, tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("job"), request.param, 2, "cpu_ref")
    yield job
    job.close()


def message(me, n_pes, send, receive, delays):
    """What PE 1 reads on each run, whichever PE is slower."""
    seen = []
    for delay in delays:
        names = {
            "shmem": shmem,
            "time": time,
            "data": shmem.zeros(1, int),
            "flag": shmem.zeros(1, int),
            "one": np.ones(1, int),
        }
        time.sleep(delay[me])
        exec(receive if me else send, names)
        seen.append(int(names["data"][0]))
        shmem.barrier_all()
    return seen


WAIT, POLL = "shmem.wait_until(flag, '==', 1)", "while not shmem.test(flag, '==', 1): pass"
FETCH = "while not shmem.atomic_fetch(flag, 1): pass"


@pytest.mark.parametrize("put", ["put", "put_nbi", "iput"])
@pytest.mark.parametrize(
    ("mend", "notice", "receive"),
    [
        ("fence", "shmem.put(flag, one, 1)", WAIT),
        ("fence", "shmem.put(flag, one, 1); shmem.quiet()", POLL),
        ("fence", "shmem.atomic_set(flag, 1, 1)", WAIT),
        ("fence", "shmem.atomic_inc(flag, 1)", FETCH),
        (
            "quiet",
            "shmem.sync_all(); shmem.sync_all()",
            "shmem.sync_all(); data = data.copy(); shmem.sync_all()",
        ),
        # The sender goes straight on to a quiet, while the receiver has yet to read.
        ("quiet", "shmem.sync_all()", "shmem.sync_all(); time.sleep(0.02)"),
        ("quiet", "shmem.broadcast(flag, one, 0)", "shmem.broadcast(flag, one, 0); time.sleep(0.02)"),
    ],
)
def test_data_is_stale_without_its_fence_or_quiet(pair, put, mend, notice, receive):
    delays = [(0, 0), (0.02, 0), (0, 0.02), (0, 0)]
    for between, wanted in [("pass", 0), (f"shmem.{mend}()", 1)]:
        send = f"shmem.{put}(data, one, 1); {between}; {notice}"
        assert pair.run(message, send, receive, delays)[1] == [wanted] * len(delays)


@pytest.mark.parametrize(
    "looks",
    [
        "shmem.test(words[:1], '==', 1); shmem.test(words[2:], '==', 1)",
        "shmem.atomic_fetch(words[:1], 1); shmem.atomic_fetch(words[2:], 1)",
        "shmem.test(words[1:2], '==', 1); shmem.sync_all()",
    ],
    ids=["tests beside it", "fetches beside it", "a test before the last collective"],
)
def test_a_put_does_not_land_for_a_look_at_other_bytes_or_an_earlier_one(pair, looks):
    def look(me, n_pes, looks):
        words = shmem.zeros(3, int)
        if me:
            time.sleep(0.05)  # the last to reach a barrier does not wait there
            exec(looks, {"shmem": shmem, "words": words})
            time.sleep(0.2)
        else:
            if "sync_all" in looks:
                shmem.sync_all()
            shmem.put_nbi(words[1:2], np.ones(1, int), 1)
        seen = words.tolist()
        shmem.sync_all()
        shmem.barrier_all()
        return seen, words.tolist()

    assert pair.run(look, looks)[1] == ([0, 0, 0], [0, 1, 0])


def test_a_put_lands_for_a_loop_that_tests_many_flags_in_turn(pair):
    def poll(me, n_pes):
        flags = shmem.zeros(100, int)
        if me:
            while not sum(shmem.test(flags[i : i + 1], "==", 1) for i in range(0, 100, 2)):
                time.sleep(0.01)
        else:
            shmem.put_nbi(flags[10:11], np.ones(1, int), 1)
        shmem.sync_all()
        shmem.barrier_all()
        return flags.nonzero()[0].tolist()

    assert pair.run(poll) == [[], [10]]


def test_a_non_blocking_call_reads_and_writes_only_at_its_contexts_quiet(pair):
    def hurry(me, n_pes):
        ours, source, got, old = shmem.array([7, 0]), np.array([1]), np.array([0]), np.array([0])
        with shmem.Ctx.create() as ctx:
            shmem.put_nbi(ours[1:], source, 1 - me, ctx=ctx)
            shmem.get_nbi(got, ours[:1], 1 - me, ctx=ctx)
            shmem.atomic_fetch_nbi(old, ours[:1], 1 - me, ctx=ctx)
            source[0] = 2
            shmem.barrier_all()
            early = ours[1], got[0], old[0]
            shmem.barrier_all()
        shmem.barrier_all()
        return early, (ours[1], got[0], old[0])

    assert pair.run(hurry) == [((0, 0, 0), (2, 7, 7))] * 2


def test_a_blocking_put_lands_in_the_end_and_keeps_its_order_on_the_same_bytes(pair):
    def spin(me, n_pes):
        flag = shmem.zeros(2, int)
        shmem.put(flag, np.array([1, 1]), 1 - me)
        shmem.put(flag[1:], np.array([2]), 1 - me)
        while flag[1] != 2:
            time.sleep(0.01)
        shmem.barrier_all()
        return flag.tolist()

    assert pair.run(spin) == [[1, 2]] * 2
