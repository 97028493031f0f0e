"""Puts, gets, atomics, waits, locks and streams, on every launcher."""

import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opdock as od
from opdock import shmem


def transfer(me, n_pes, name, dtype, count, skips, options):
    symmetric = shmem.array((np.arange(count + 9) % 50 + me).astype(dtype))
    local = (np.arange(count + 9) % 7 + 100 + me).astype(dtype)
    sides = symmetric[skips[0] :], local[skips[1] :]
    getattr(shmem, name)(*(sides if "put" in name else sides[::-1]), (me + 1) % n_pes, **options)
    shmem.barrier_all()
    result = (symmetric if "put" in name else local).copy()
    shmem.free(symmetric)
    return result


@given(
    st.data(),
    st.sampled_from(["put", "get", "put_nbi", "get_nbi", "iput", "iget"]),
    st.sampled_from(["i1", "f2", "i4", "f8", "g", "c16", ">u4", "S3"]),
    st.integers(0, 20) | st.sampled_from([2**18 + 3]),
    st.tuples(st.integers(0, 9), st.integers(0, 9)),
)
def test_a_transfer_moves_just_its_elements(job, data, name, dtype, count, skips):
    tst, sst = (data.draw(st.integers(1, 4)) if name[0] == "i" else 1 for _ in range(2))
    options = {"tst": tst, "sst": sst} if name[0] == "i" else {}
    wanted = []
    for pe in range(job.n_pes):
        owner, caller = (pe, (pe - 1) % job.n_pes) if "put" in name else ((pe + 1) % job.n_pes, pe)
        arrays = (
            (np.arange(count + 9) % 50 + owner).astype(dtype),
            (np.arange(count + 9) % 7 + 100 + caller).astype(dtype),
        )
        written = int("get" in name)
        target, source = (
            arrays[written][skips[written] :: tst],
            arrays[1 - written][skips[1 - written] :: sst],
        )
        if pe == 0:
            sizes = st.integers(0, min(target.size, source.size))
            would_be_cut = name.startswith("put") and source.size > target.size
            options["size"] = data.draw(sizes if would_be_cut else st.none() | sizes)
        moved = min(target.size, source.size) if options["size"] is None else options["size"]
        target[:moved] = source[:moved]
        wanted.append(arrays[written])
    for got, expected in zip(job.run(transfer, name, dtype, count, skips, options), wanted, strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)


def apply_atomics(me, n_pes, dtype, steps):
    words, olds = shmem.zeros(3, dtype), []
    for name, operands, is_nbi in steps:
        if is_nbi:
            getattr(shmem, f"atomic_{name}_nbi")(
                old := np.zeros(1, dtype), words[1:2], *operands, (me + 1) % n_pes
            )
            shmem.quiet()
        else:
            old = [getattr(shmem, f"atomic_{name}")(words[1:2], *operands, (me + 1) % n_pes)]
        olds.append(old[0])
    shmem.barrier_all()
    result = olds, words.tolist()
    shmem.free(words)
    return result


UPDATES = {
    "fetch": lambda old: old,
    "fetch_inc": lambda old: old + 1,
    "swap": lambda old, value: value,
    "fetch_add": lambda old, value: old + value,
    "fetch_and": lambda old, value: old & value,
    "fetch_or": lambda old, value: old | value,
    "fetch_xor": lambda old, value: old ^ value,
    "compare_swap": lambda old, cond, value: value if old == cond else old,
}


@settings(max_examples=40)
@given(st.data(), st.sampled_from("ilqILQ"), st.lists(st.sampled_from(list(UPDATES)), max_size=8))
def test_atomics_are_pythons_arithmetic_wrapped_around(job, data, dtype, names):
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    numbers = st.integers(0, 2) | st.sampled_from([least, most]) | st.integers(least, most)
    steps, olds = [], [0]
    for name in names:
        operands = [data.draw(numbers) for _ in range(UPDATES[name].__code__.co_argcount - 1)]
        steps.append((name, operands, data.draw(st.booleans())))
        olds.append((UPDATES[name](olds[-1], *operands) - least) % (most - least + 1) + least)
    assert job.run(apply_atomics, dtype, steps) == [(olds[:-1], [0, olds[-1], 0])] * job.n_pes


def test_atomics_and_locks_hold_across_processes(job):
    def contend(me, n_pes):
        tickets, real, guarded, lock = (
            shmem.zeros(1, int),
            shmem.zeros(1, "f4"),
            shmem.zeros(1, int),
            shmem.Lock(),
        )
        rounds = 20_000 if shmem.TEAM_SHARED.n_pes() == n_pes else 200
        taken = [shmem.atomic_fetch_inc(tickets, 0) for _ in range(rounds)]
        for number in range(50):
            shmem.atomic_add(real, 0.5, 0)
            while not lock.acquire(blocking=number % 2):
                pass
            shmem.get(seen := np.zeros(1, int), guarded, 0)
            shmem.put(guarded, seen + 1, 0)
            lock.release()
        lock.destroy()
        return taken, real[0], guarded[0]

    results = job.run(contend)
    taken = sorted(ticket for each, _, _ in results for ticket in each)
    assert taken == list(range(len(taken)))
    assert results[0][1:] == (25 * job.n_pes, 50 * job.n_pes)


@pytest.mark.parametrize("how", ["put_signal", "put_signal_nbi", "fence and put", "fence and atomic"])
def test_a_message_goes_round_the_ring_with_no_quiet(job, how):
    def relay(me, n_pes, how):
        data, flag, following, seen = shmem.zeros(2**15, int), shmem.new_signal(), (me + 1) % n_pes, []
        for lap in range(1, 6):
            if me:
                shmem.wait_until(flag, ">=", lap)
            message = data + 1
            if "signal" in how:
                getattr(shmem, how)(data, message, following, flag, 1, shmem.SIGNAL_ADD)
            else:
                shmem.put_nbi(data, message, following)
                shmem.fence()
                shmem.put(flag, np.uint64([lap]), following) if "put" in how else shmem.atomic_inc(
                    flag, following
                )
            if not me:
                seen.append((shmem.signal_wait_until(flag, "eq", lap), *np.unique(data)))
        shmem.free(data)
        return seen

    assert job.run(relay, how)[0] == [(lap, lap * job.n_pes) for lap in range(1, 6)]


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.integers(-1, 1), st.integers(-1, 1), st.booleans()), max_size=4),
    st.sampled_from(["==", "!=", "<", "<=", ">", ">="]),
)
def test_the_forms_of_test_and_wait(job, rows, cmp):
    def look(me, n_pes, ivars, values, status, cmp, met):
        ivars = shmem.array(ivars, np.int32)
        found = [
            getattr(shmem, f"test_{form}_vector")(ivars, cmp, values, status) for form in ("all", "some")
        ]
        found.append({shmem.test_any_vector(ivars, cmp, values, status) for _ in range(100)})
        if met or all(status):
            found.append(shmem.wait_until_some_vector(ivars, cmp, values, status))
        found.append(shmem.test_some(ivars, cmp, 0))
        shmem.free(ivars)
        return found

    ivars, values, status = ([row[column] for row in rows] for column in range(3))
    met = [i for i, (a, b, is_out) in enumerate(rows) if not is_out and eval(f"{a} {cmp} {b}")]
    wanted = [len(met) == status.count(False), met, set(met) or {None}, *[met] * bool(met or all(status))]
    wanted.append([i for i, a in enumerate(ivars) if eval(f"{a} {cmp} 0")])
    assert job.run(look, ivars, values, status, cmp, met) == [wanted] * job.n_pes


def test_the_last_signal_stays_and_a_float_is_compared_at_its_own_precision(job):
    def signal_thrice(me, n_pes):
        data, flag = shmem.zeros(3, "f4"), shmem.new_signal()
        for i in range(3):
            shmem.put_signal(data[i : i + 1], np.float32([0.1]), (me + 1) % n_pes, flag, i, shmem.SIGNAL_SET)
        shmem.barrier_all()
        return flag[0], shmem.test(data[:1], "==", 0.1)

    assert job.run(signal_thrice) == [(2, True)] * job.n_pes


def test_a_fence_or_quiet_on_the_invalid_context_does_nothing(job):
    def order(me, n_pes):
        invalid = shmem.CTX_INVALID
        return [shmem.fence(invalid), shmem.quiet(invalid), invalid.fence(), invalid.quiet()]

    assert job.run(order) == [[None] * 4] * job.n_pes


def test_a_context_numbers_pes_as_its_team_does(job):
    def put_to_the_last(me, n_pes):
        word, team = shmem.zeros(1, int), shmem.TEAM_WORLD.split_strided(n_pes - 1)
        if team:
            with team, team.create_ctx() as ctx:
                shmem.put_nbi(word, np.array([5]), 0, ctx=ctx)
        shmem.sync_all()
        return word[0]

    assert job.run(put_to_the_last) == [0] * (job.n_pes - 1) + [5]


def test_transfers_in_a_streams_order_and_in_a_graph(job):
    def pass_on(me, n_pes):
        dev, inbox, flag = shmem.device(), shmem.zeros(3, "f4"), shmem.new_signal()
        sender, receiver, x = dev.stream(), dev.stream(), dev.tensor(np.full(3, me, "f4"))
        shmem.signal_wait_until_on_stream(flag, "==", 1, receiver)
        shmem.get_on_stream(arrived := dev.empty(3), inbox, me, receiver)
        sender.call(time.sleep, 0.05)
        shmem.put_signal_on_stream(
            inbox, od.ops.add(x, x, stream=sender), (me + 1) % n_pes, flag, 1, 1, sender
        )
        first = arrived.numpy().tolist()
        dev.synchronize()
        shmem.barrier_all()
        with sender.capture() as graph:
            shmem.put_on_stream(inbox, x, (me + 1) % n_pes, sender, size=2)
        dev.copy(x, np.full(3, 7, "f4"))
        sender.call(time.sleep, 0.05)
        graph.run(stream=sender)
        shmem.free(inbox)
        return first, inbox.tolist()

    doubled = [2 * ((pe - 1) % job.n_pes) for pe in range(job.n_pes)]
    assert job.run(pass_on) == [([each] * 3, [7, 7, each]) for each in doubled]


def test_a_tensor_shares_its_arrays_memory_until_that_is_freed(job):
    def square(me, n_pes):
        array = shmem.array([[1, 2], [3, 4]], "f4")
        row = shmem.tensor(array[1])
        array[1, 0] = 5
        od.ops.mul(row, row, out=shmem.tensor(array)[0])
        shmem.free(array)
        try:
            row.numpy()
        except od.CheckError as error:
            return array.tolist(), "use after free" in str(error)

    for result in job.run(square):
        if job.backend == "opaque":
            assert isinstance(result, od.UnsupportedError)
        else:
            assert result == ([[25, 16], [5, 4]], True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("shmem.put(a, a, n_pes)", "pe is .*; give an integer from 0"),
        ("shmem.get(a, a, -1)", "pe is -1"),
        ("shmem.atomic_add(a[:1], 1, 2**70)", "pe is"),
        ("shmem.atomic_add(a[:1], 1, 0.0)", "pe is 0.0"),
        ("shmem.put(a.copy(), a, 0)", "target is not symmetric"),
        ("shmem.get_nbi(a, a.copy(), 0)", "source is not symmetric"),
        ("shmem.sum_reduce(a.copy(), a)", "target is not symmetric"),
        ("shmem.put(np.lib.stride_tricks.as_strided(a, [99]), np.zeros(99, 'i'), 0)", "not symmetric"),
        ("shmem.put(freed, a, 0)", "has been freed"),
        ("shmem.atomic_inc(freed[:1], 0)", "has been freed"),
        ("shmem.free(freed)", "has been freed"),
        ("shmem.put(a[2:], a, 0, size=3)", "size is 3, which runs past the end"),
        *(
            (f"shmem.{call}", "source has 60 elements, but the target has room for 4")
            for call in [
                "put(a, long, 0)",
                "put_nbi(a, long, 0)",
                "put_signal(a, long, 0, shmem.new_signal(), 1, 0)",
                "put_signal_nbi(a, long, 0, shmem.new_signal(), 1, 0)",
                "put_on_stream(a, shmem.device().tensor(long), 0)",
                "put_signal_on_stream(a, shmem.array(long), 0, shmem.new_signal(), 1, 0)",
                "broadcast(a, long, 0)",
                "sum_reduce(a, long)",
                "alltoall(a, long)",
            ]
        ),
        ("shmem.put_on_stream(a.reshape(2, 2).T, shmem.device().tensor(a), 0)", "in Fortran order"),
        ("shmem.get_on_stream(a.reshape(2, 2).T, a.reshape(2, 2), 0)", "in Fortran order"),
        ("shmem.array(np.array([300]), 'u1')", "holds 300 .* does not fit uint8"),
        ("shmem.array([1.5], 'i')", "holds 1.5 .* does not fit int32"),
        ("shmem.array(np.ma.masked_equal(a, 2))", "masked elements"),
        ("shmem.array([b'long'], 'S3')", "too long"),
        ("shmem.full(2, 300, 'u1')", "fill_value is 300"),
        ("shmem.full(2, np.int64(-1), 'u4')", "fill_value is -1"),
        ("shmem.atomic_set(a[:1].view('f'), 1e300, 0)", "does not fit float32"),
        ("shmem.iput(a, a, 0, tst=2, size=3)", "past the end"),
        ("shmem.iput(a, a, 0, tst=0)", "tst is 0"),
        ("shmem.fcollect(a, np.zeros(5, 'i'))", "the target has 4"),
        ("shmem.collect(a, np.zeros(5, 'i'))", "the target has 4"),
        ("shmem.put(a[::2], a, 0)", "give a contiguous array"),
        ("shmem.put(a.reshape(2, 2), np.eye(2, dtype='i', order='F'), 0)", "in Fortran order"),
        ("shmem.sum_reduce(a.reshape(2, 2), np.eye(2, dtype='i', order='F'))", "in Fortran order"),
        ("shmem.put(a, np.zeros(4), 0)", "give both one dtype"),
        ("shmem.put(a, [1], 0)", "of type list"),
        ("shmem.get(np.frombuffer(bytes(16), 'i'), a, 0)", "read-only"),
        ("shmem.atomic_add(a[0], 1, 0)", r"a\[i : i \+ 1\]"),
        ("shmem.atomic_add(a, 1, 0)", "4 element"),
        ("shmem.atomic_add(a.view('u1')[1:5].view('i'), 1, 0)", "aligned"),
        ("shmem.atomic_add(a.view('i2')[:1], 1, 0)", "32 or 64 bits"),
        ("shmem.atomic_set(a[:1], 2**31, 0)", "value is 2147483648"),
        ("shmem.atomic_set(a[:1].view('u4'), -1, 0)", "value is -1"),
        ("shmem.wait_until(a[:1], '=', 0)", "choose from: CMP_EQ"),
        ("shmem.put_signal(a, a + 1, 0, a[:1], 1, 0)", "give one aligned uint64"),
        ("shmem.zeros(2**28, 'u2')", "no room for 536,870,912 bytes"),
        ("shmem.zeros(1, object)", "no Python objects"),
        ("shmem.zeros(1, align=48)", "power of two"),
        ("shmem.full(3, [1, 2])", "cannot fill"),
        ("shmem.broadcast(a, a, n_pes)", "root is"),
        ("shmem.TEAM_WORLD.split_strided(size=n_pes + 1)", "size is"),
        ("shmem.sync(shmem.TEAM_INVALID)", "team is invalid"),
        ("shmem.clear_lock(shmem.new_lock())", "that no PE holds"),
    ],
)
def test_a_bad_call_raises_at_once_and_changes_nothing(job, call, message):
    def attempt(me, n_pes, call):
        a, freed, error = shmem.array([1, 2, 3, 4], "i"), shmem.zeros(4, "i"), None
        shmem.free(freed)
        reused = shmem.zeros(4, "i")
        try:
            long = np.ones(60, "i")
            eval(call, {"shmem": shmem, "np": np, "a": a, "long": long, "freed": freed, "n_pes": n_pes})
        except od.Error as raised:
            error = raised
        shmem.barrier_all()
        return error, [*a, *reused]

    for error, contents in job.run(attempt, call):
        with pytest.raises(od.OutOfMemoryError if "no room" in message else od.ArgumentError, match=message):
            raise error
        assert contents == [1, 2, 3, 4, 0, 0, 0, 0]
