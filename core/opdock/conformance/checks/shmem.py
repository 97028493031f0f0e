"""What a backend may hand back for SHMEM."""

import operator
from typing import Any

import numpy as np
from hypothesis import strategies as st

from opdock.conformance.checks.sdma import channels_of
from opdock.conformance.trials import NotProvidedError, Trial, check, expect, expect_equal
from opdock.plugin import Arrival, AtomicOp, Primitives

_UPDATES: dict[AtomicOp, Any] = {
    AtomicOp.FETCH: lambda old, value: old,
    AtomicOp.SWAP: lambda old, value: value,
    AtomicOp.ADD: operator.add,
    AtomicOp.AND: operator.and_,
    AtomicOp.OR: operator.or_,
    AtomicOp.XOR: operator.xor,
}
_UFUNCS: dict[str, Any] = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def _primitives(trial: Trial) -> Primitives:
    context = trial.dev._context
    primitives: Primitives | None = context.backend.call("opdock_shmem_primitives", device=context.handle)
    if primitives is None:
        raise NotProvidedError("it has no native primitives")
    return primitives


@check
def wrapped_memory_is_the_hosts_own(trial: Trial) -> None:
    context, array, seen = trial.dev._context, np.zeros(64, np.uint8), np.zeros(64, np.uint8)
    if (memory := context.backend.call("opdock_wrap", device=context.handle, data=array.data)) is None:
        raise NotProvidedError("it cannot wrap the host's memory")
    array[:] = range(64)
    context.backend.call(
        "opdock_write", device=context.handle, memory=memory, offset=3, data=memoryview(b"\xff")
    )
    context.backend.call("opdock_read", device=context.handle, memory=memory, offset=0, out=seen.data)
    for name, got in [("the array", array), ("the wrapped memory", seen)]:
        expect_equal(got, [0, 1, 2, 255, *range(4, 64)], name)


@check
def atomics_change_one_word(trial: Trial) -> None:
    primitives, numbers = _primitives(trial), st.integers(0, 3) | st.integers(0, 2**64 - 1)

    def attempt(case: tuple[AtomicOp, int, int, int, int]) -> None:
        op, nbytes, *operands = case
        old, value, expected = (each % 256**nbytes for each in operands)
        words = np.array([5, old, 6], f"u{nbytes}")
        got = primitives.atomic(op, primitives.address(words[1:]), nbytes, value, expected)
        new = _UPDATES[op](old, value) if op in _UPDATES else value if old == expected else old
        expect([got, *words.tolist()] == [old, 5, new % 256**nbytes, 6], f"it gave {got} and left {words}")

    cases = st.tuples(st.sampled_from(AtomicOp), st.sampled_from([4, 8]), numbers, numbers, numbers)
    trial.for_all(cases, attempt, 5 * trial.options.examples)


@check
def copies_may_overlap(trial: Trial) -> None:
    primitives = _primitives(trial)
    noise = np.random.default_rng(trial.options.seed).integers(0, 256, 2**24, np.uint8)

    def attempt(case: tuple[int, int, int]) -> None:
        nbytes, target, source = case
        memory = noise[: max(target, source) + nbytes + 64]
        got, wanted = memory.copy(), memory.copy()
        wanted[target:][:nbytes] = memory[source:][:nbytes]
        primitives.copy(got.ctypes.data + target, got.ctypes.data + source, nbytes)
        expect_equal(got, wanted, "the memory")

    starts = st.integers(0, 70) | st.integers(2**23, 2**23 + 70)
    trial.for_all(st.tuples(st.integers(0, 70) | st.integers(2**22, 2**22 + 70), starts, starts), attempt)


@check
def a_barrier_waits_for_all_and_compares_their_calls(trial: Trial) -> None:
    primitives, slots = _primitives(trial), np.zeros((3, 16), np.int64)
    table = np.array([slot.ctypes.data for slot in slots])
    for count, calls, last in [(1, [7, 7, 7], Arrival.AGREED), (2, [8, 9, 8], Arrival.MISMATCH)]:
        got = [primitives.barrier(table.ctypes.data, 3, me, count, calls[me]) for me in (0, 1, 2, 0)]
        expect_equal(got, [Arrival.WAITING, Arrival.WAITING, last, last], f"what barrier {count} gives")


@check
def reductions_match_numpy(trial: Trial) -> None:
    primitives, random = _primitives(trial), np.random.default_rng(trial.options.seed)

    def attempt(case: tuple[str, str, int, int, bool]) -> None:
        op, dtype, members, count, in_place = case
        sources = random.integers(1, 5, (members, count + 1)).astype(dtype)
        targets = sources if in_place else np.zeros_like(sources)
        wanted = targets.copy()
        total = _UFUNCS[op].reduce(sources[:, :count], dtype=dtype)
        addresses = ([row.ctypes.data for row in rows] for rows in (targets, sources))
        if primitives.reduce(op, np.dtype(dtype), next(addresses), next(addresses), count):
            wanted[:, :count] = total
        expect_equal(targets, wanted, "the targets")

    cases = st.tuples(
        st.sampled_from(["sum", *_UFUNCS]),
        st.sampled_from(["f4", "f8", "i4", "u8", "i2", "c8"]),
        st.integers(1, 5),
        st.integers(1, 40) | st.sampled_from([16, 48, 1024]),
        st.booleans(),
    )
    trial.for_all(cases, attempt, 5 * trial.options.examples)


@check
def shortcuts_take_only_live_arrays(trial: Trial) -> None:
    memory = np.zeros((2, 4), np.int64)
    root = np.frombuffer(memory[0].data, np.uint8)
    word, live = root.view(np.int64)[1:2], {id(root): None}
    put, get, update = _primitives(trial).shortcuts([0, memory[0].nbytes], live)
    wanted, seen = memory.copy(), np.zeros(1, np.int64)
    wanted[1, 1] += 5 * bool(put(word, np.array([5]), 1))
    wanted[1, 1] += 2 * (update(AtomicOp.ADD, word, 2, 1) is not None)
    expect(not get(seen, word, 1) or seen[0] == wanted[1, 1], f"a get gave {seen}")
    taken = [put(word, seen, 2), put(word, seen.astype(float), 1), put(seen, seen, 1)]
    live.clear()
    expect(
        not any([*taken, put(word, seen, 1)]),
        "a put took a bad PE, another dtype, or an array that is not live",
    )
    expect_equal(memory, wanted, "the memory")


@check
def the_engine_adds(trial: Trial) -> None:
    _primitives(trial)
    signal = np.array([40], np.uint64)
    with channels_of(trial) as channels:
        channels._channel(0).post_word(signal.ctypes.data, 2, adds=True)
    expect_equal(signal, [42], "40 after a descriptor that adds 2")
