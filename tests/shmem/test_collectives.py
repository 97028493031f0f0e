"""Collectives and teams, against NumPy in one process."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opdock import shmem

UFUNCS = {
    "sum": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
DTYPES = st.sampled_from(["u1", "i2", "i4", "u8", "f2", "f4", "f8", "g", "c8", "c16"])
COUNTS = st.integers(0, 70) | st.sampled_from([4099, 70_001])
UNWRITTEN = 99


def collective(me, n_pes, team_range, name, sources, room, skip, place, options):
    """`place` says where the source lies: in private memory, in the heap, or in the target itself."""
    team = shmem.TEAM_WORLD.split_strided(team_range.start, team_range.step, len(team_range))
    memory = shmem.full(2 * (skip + room + max(map(len, sources))) + 1, 99, sources[0].dtype)
    target = memory[skip : skip + room]
    if team:
        values = sources[team.my_pe()]
        source = {"private": values, "heap": memory[skip + room + 1 :], "target": memory[skip:]}[place][
            : len(values)
        ]
        source[:] = values
        getattr(shmem, name)(target, source, team=team, **options)
    result = memory[: skip + room + (place != "target")].copy()
    team.destroy()
    shmem.free(memory)
    return result


def check(job, data, name, sources, wanted, places=("private", "heap", "target"), **options):
    team, skip = data["team"], data["skip"]
    place = data["draw"](st.sampled_from(places))
    results = job.run(collective, team, name, sources, len(wanted[0]), skip, place, options)
    for pe, result in enumerate(results):
        assert isinstance(result, np.ndarray), result
        expected = np.full_like(result, UNWRITTEN)
        if pe in team:
            expected[skip:][: len(wanted[0])] = wanted[team.index(pe)]
        np.testing.assert_array_equal(result, expected, strict=True)


def setting(job, draw):
    start, step = draw(st.integers(0, job.n_pes - 1)), draw(st.integers(1, 3))
    team = draw(st.sampled_from([range(job.n_pes), range(start, job.n_pes, step)]))
    return {"team": team, "skip": draw(st.integers(0, 9)), "draw": draw}


def values(counts, dtype):
    random = np.random.default_rng(sum(counts))
    return [(random.random(count) * 4).astype(dtype) for count in counts]


@settings(max_examples=50)
@given(st.data(), st.sampled_from(["sum", "sum", *UFUNCS]), DTYPES, COUNTS)
def test_reductions_combine_in_the_order_of_the_pes(job, data, op, dtype, count):
    dtype = dtype if op in ("sum", "prod") or (op in ("max", "min") and dtype[0] != "c") else "i4"
    data = setting(job, data.draw)
    sources = values([count] * len(data["team"]), dtype)
    check(job, data, f"{op}_reduce", sources, [functools.reduce(UFUNCS[op], sources)] * len(sources))


@settings(max_examples=40)
@given(
    st.data(), st.sampled_from(["broadcast", "collect", "fcollect", "alltoall", "alltoalls"]), DTYPES, COUNTS
)
def test_data_collectives(job, data, name, dtype, count):
    data = setting(job, draw := data.draw)
    size = len(data["team"])
    if name == "broadcast":
        sources, root = values([count] * size, dtype), draw(st.integers(0, size - 1))
        check(job, data, name, sources, [sources[root]] * size, root=root)
    elif "collect" in name:
        sources = values([draw(COUNTS) if name == "collect" else count for _ in range(size)], dtype)
        check(job, data, name, sources, [np.concatenate(sources)] * size)
    elif name == "alltoall":
        sources = values([count * size] * size, dtype)
        check(
            job,
            data,
            name,
            sources,
            np.reshape(sources, (size, size, count)).swapaxes(0, 1).reshape(size, -1),
        )
    else:
        tst, sst, count = draw(st.integers(1, 3)), draw(st.integers(1, 3)), count % 100
        sources = values([count * size * sst] * size, dtype)
        wanted = np.full((size, size * count * tst), UNWRITTEN, dtype)
        wanted[:, ::tst] = (
            np.array(sources)[:, ::sst].reshape(size, size, count).swapaxes(0, 1).reshape(size, -1)
        )
        check(job, data, name, sources, wanted, ("private", "heap"), tst=tst, sst=sst)


def test_a_large_sum_and_a_nan_in_a_maximum(job):
    def reduce(me, n_pes):
        large, small = shmem.array(np.arange(2**21 + 5, dtype=np.int32) + me), shmem.zeros(1)
        shmem.sum_reduce(large, large)
        shmem.max_reduce(small, np.array([np.nan if me == n_pes // 2 else me], float))
        result = large.copy(), small[0]
        shmem.free(large)
        return result

    for large, small in job.run(reduce):
        np.testing.assert_array_equal(large, np.arange(2**21 + 5) * job.n_pes + sum(range(job.n_pes)))
        assert np.isnan(small)


@pytest.mark.parametrize("x_range", [1, 2, 3, 9])
def test_a_2d_split_and_a_split_of_its_rows(job, x_range):
    def split(me, n_pes, x_range):
        row, column = shmem.TEAM_WORLD.split_2d(x_range)
        with row, column, row.split_strided(row.n_pes() - 1) as last:
            members = [
                [team.translate_pe(pe) for pe in range(team.n_pes())] for team in (row, column, last) if team
            ]
            return members, shmem.TEAM_WORLD.translate_pe(0, column)

    for pe, (members, first) in enumerate(job.run(split, x_range)):
        row = [other for other in range(job.n_pes) if other // x_range == pe // x_range]
        column = [other for other in range(job.n_pes) if other % x_range == pe % x_range]
        assert members == [row, column, *[[pe]] * (pe == row[-1])]
        assert first == (0 if 0 in column else -1)


def test_many_teams_live_at_once_and_their_slots_are_reused(job):
    def churn(me, n_pes):
        total, sums = shmem.zeros(1, int), []
        for _ in range(2):
            teams = [shmem.TEAM_WORLD.split_strided(number % n_pes) for number in range(70)]
            for team in filter(None, teams):
                shmem.sum_reduce(total, np.array([me]), team=team)
                sums.append(int(total[0]))
                team.destroy()
        return sums

    for pe, sums in enumerate(job.run(churn)):
        starts = [number % job.n_pes for number in range(70)]
        assert sums == [sum(range(start, job.n_pes)) for start in starts if start <= pe] * 2


@pytest.mark.parametrize(
    ("first", "others", "names"),
    [
        ("shmem.zeros(10)", "shmem.zeros(11)", ["an allocation of 80 bytes", "an allocation of 88 bytes"]),
        ("shmem.full(1, 0)", "shmem.full(1, 0.5)", ["8 bytes of int64", "8 bytes of float64"]),
        ("shmem.zeros(2**40)", "shmem.zeros(1)", ["8,796,093,022,208 bytes", "an allocation of 8 bytes"]),
        ("shmem.barrier_all()", "shmem.sum_reduce(a, a)", ["barrier_all", "sum_reduce of float64[2]"]),
        ("shmem.broadcast(a, a, 0)", "shmem.broadcast(a, a, 1)", ["from PE 0", "from PE 1"]),
        ("shmem.free(a)", "shmem.free(b)", ["free of the 16 bytes", "free of the 24 bytes"]),
    ],
)
def test_a_mismatch_is_named_on_every_pe_and_leaves_them_in_step(job, first, others, names):
    def differ(me, n_pes, first, others):
        a, b = shmem.zeros(2), shmem.zeros(3)
        try:
            eval(others if me else first, {"shmem": shmem, "a": a, "b": b})
        except shmem.JobError as error:
            shmem.sum_reduce(after := shmem.zeros(1), np.ones(1))
            return str(error), after[0]

    if job.n_pes == 1:
        pytest.skip("one PE cannot disagree")
    for message, total in job.run(differ, first, others):
        _, ours, theirs = message.splitlines()
        assert ours.startswith("  PE 0 called")
        assert (names[0] in ours, names[1] in theirs, total) == (True, True, job.n_pes)
