"""Generated programs, against oracles that compare every access with every other."""

import contextlib
import itertools
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st

import opdock as od

READ, WRITE, ATOMIC = range(3)
NBYTES = 32


@od.kernel
def obey(block: od.Block, script: od.In, a: od.InOut, b: od.InOut) -> None:
    """The script is rows of (block, buffer, kind, index)."""
    for row in range(0, script.size, 4):
        if script[row] == block.index:
            if script[row + 1]:
                act(b, script[row + 2], script[row + 3])
            else:
                act(a, script[row + 2], script[row + 3])


@od.kernel
def read_each(block: od.Block, x: od.In, indices: od.In) -> None:
    for i in range(indices.size):
        x[indices[i]]


def act(buffer, kind, index):
    if kind == READ:
        buffer[index]
    elif kind == WRITE:
        buffer[index] = 1
    else:
        buffer.atomic_add(index, 1)


class Access(NamedTuple):
    actor: object
    kind: int
    places: frozenset


def conflict(one, other):
    return bool(one.places & other.places) and (one.kind != other.kind or one.kind == WRITE)


@pytest.fixture
def dev():
    """All the examples of a test share it, and its streams. Each has tensors of its own."""
    with od.open("cpu_ref") as device:
        yield device


@pytest.fixture
def spare_streams(dev):
    return [dev.stream() for _ in range(3)]


def finding_of(dev, program):
    try:
        program()
        dev.synchronize()
    except od.CheckError as finding:
        with contextlib.suppress(od.CheckError):
            dev.synchronize()
        return str(finding)
    return None


@settings(max_examples=400)
@given(
    st.lists(
        st.tuples(st.integers(0, 2), st.integers(0, 1), st.integers(0, 2), st.integers(0, 5)),
        min_size=1,
        max_size=6,
    ),
    st.lists(st.tuples(st.sampled_from(["i4", "i8"]), st.integers(0, 1)), min_size=2, max_size=2),
    st.sampled_from(["normal", "normal", "batch"]),
)
def test_races_between_blocks(dev, rows, views, schedule_mode):
    """Two arguments view one allocation, at different offsets and with different dtypes."""
    sizes = [np.dtype(dtype).itemsize for dtype, _ in views]
    rows = [(block, which, kind, index % (NBYTES // sizes[which] - 1)) for block, which, kind, index in rows]
    accesses = [
        Access(
            block,
            kind,
            frozenset(range(start := (index + views[which][1]) * sizes[which], start + sizes[which])),
        )
        for block, which, kind, index in rows
    ]
    is_racy = any(a.actor != b.actor and conflict(a, b) for a, b in itertools.combinations(accesses, 2))
    op = od.operator("Obey", shape=lambda x: x, in_place=True)(lambda x: x)

    @op.implement({0: obey})
    def tile(call):
        parts = [
            replace(
                view := call.outputs[0].view(dtype),
                offset=skip * view.dtype.itemsize,
                nbytes=NBYTES - view.dtype.itemsize,
            )
            for dtype, skip in views
        ]
        return [od.Tiling(block_dim=3, args=(sum(rows, ()), *parts))]

    def program():
        x = dev.tensor(np.zeros(NBYTES, np.uint8))
        op(x, out=x, config=od.LaunchConfig(schedule_mode=schedule_mode))

    event(f"racy: {is_racy}")
    finding = finding_of(dev, program)
    assert (finding is not None) == is_racy, finding
    assert not is_racy or "race between blocks" in finding


STREAMS = st.integers(0, 2)
SPANS = st.tuples(st.integers(0, 5), st.integers(1, 2))
ACTIONS = st.one_of(
    st.tuples(
        st.just("launch"),
        STREAMS,
        st.lists(st.tuples(st.integers(0, 2), st.integers(0, 6)), min_size=1, max_size=2),
    ),
    st.tuples(
        st.just("launch"),
        STREAMS,
        st.lists(st.tuples(st.integers(0, 2), st.integers(0, 6)), min_size=1, max_size=2),
    ).map(tuple),
    st.tuples(st.just("memset"), STREAMS, SPANS),
    st.tuples(st.just("record"), STREAMS),
    st.tuples(st.just("wait"), STREAMS, st.integers(0, 9)),
    st.tuples(st.just("notify"), STREAMS, STREAMS, st.booleans()),
    st.tuples(st.just("synchronize"), STREAMS),
    st.tuples(st.just("synchronize event"), STREAMS, st.integers(0, 9)),
    st.tuples(st.just("numpy"), STREAMS, SPANS),
)


class Order:
    """Every step, with the whole set of those that come before it."""

    def __init__(self):
        self.before, self.accesses, self.events = [], [], []
        self.streams, self.host = [set(), set(), set()], set()
        self.given_to_write = []

    def step(self, stream, accesses=(), also=(), given=()):
        number = len(self.before)
        self.before.append({*self.streams[stream], *self.host, *also})
        self.streams[stream] = self.before[number] | {number}
        self.accesses += [Access(number, kind, frozenset(places)) for kind, places in accesses]
        self.given_to_write.append(set(given))

    def do(self, name, stream, *details):
        if name == "launch":
            self.step(stream, [(kind, [index]) for kind, index in details[0]], given=range(8))
        elif name == "memset":
            self.step(stream, [(WRITE, places(details[0]))], given=places(details[0]))
        elif name == "record":
            self.events.append(self.streams[stream])
        elif name == "wait" and self.events:
            self.step(stream, also=self.events[details[0] % len(self.events)])
        elif name == "notify" and stream != details[0]:
            self.step(stream)
            self.step(details[0], also=self.streams[stream])
        elif name == "synchronize":
            self.host |= self.streams[stream]
        elif name == "synchronize event" and self.events:
            self.host |= self.events[details[0] % len(self.events)]
        elif name == "numpy":
            for number, writable in enumerate(self.given_to_write):
                if writable & set(places(details[0])):
                    self.host |= self.before[number] | {number}

    @property
    def is_racy(self):
        pairs = itertools.combinations(self.accesses, 2)
        return any(
            a.actor != b.actor and a.actor not in self.before[b.actor] and conflict(a, b) for a, b in pairs
        )


def places(span):
    return range(span[0], sum(span))


def perform(dev, x, streams, events, name, number, *details):
    stream = streams[number]
    if name == "launch":
        dev.launch(obey, sum(((0, 0, *access) for access in details[0]), ()), x, x, stream=stream)
    elif name == "memset":
        stream.memset(x[details[0][0] : sum(details[0])], 0)
    elif name == "record":
        events.append(stream.record())
    elif name == "wait" and events:
        stream.wait(events[details[0] % len(events)])
    elif name == "notify" and number != details[0]:
        notify = od.Notify()
        for queue in [stream.signal, streams[details[0]].wait][:: -1 if details[1] else 1]:
            queue(notify)
    elif name == "synchronize":
        stream.synchronize()
    elif name == "synchronize event" and events:
        events[details[0] % len(events)].synchronize()
    elif name == "numpy":
        x[details[0][0] : sum(details[0])].numpy()


def assert_agrees(dev, order, program):
    event(f"racy: {order.is_racy}")
    finding = finding_of(dev, program)
    assert (finding is not None) == order.is_racy, finding
    assert not order.is_racy or "which nothing orders" in finding


@settings(max_examples=600)
@given(st.lists(ACTIONS, min_size=4, max_size=14))
def test_races_between_streams(dev, spare_streams, actions):
    order = Order()
    for action in actions:
        order.do(*action)

    def program():
        x, streams, events = dev.tensor([0] * 8), [dev.default_stream, *spare_streams[:2]], []
        for action in actions:
            perform(dev, x, streams, events, *action)

    assert_agrees(dev, order, program)


@settings(max_examples=300)
@given(
    st.lists(
        ACTIONS.filter(lambda action: action[0] in ("launch", "memset", "record", "wait")),
        min_size=3,
        max_size=10,
    ),
    st.booleans(),
)
def test_races_between_the_branches_of_a_graph(dev, spare_streams, actions, is_nested):
    order = Order()
    for action in actions:
        order.do(*action)

    def program():
        x, (main, *others) = dev.tensor([0] * 8), (streams := spare_streams)
        with main.capture() as graph:
            for stream in others:
                stream.wait(main.record())
            events = []
            for action in actions:
                perform(dev, x, streams, events, *action)
            for stream in others:
                main.wait(stream.record())
        if is_nested:
            inner = graph
            with main.capture() as graph:
                inner.run(main)
                others[0].wait(main.record())
                inner.run(others[0])
                main.wait(others[0].record())
        graph.run()
        graph.run()
        dev.default_stream.memset(x, 0)

    assert_agrees(dev, order, program)


@settings(max_examples=300)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["kernel", "host", "copy", "queued copy"]),
            st.integers(0, 9),
            st.integers(0, 9),
            st.integers(1, 4),
        ),
        max_size=8,
    ),
    st.sampled_from([1, 700]),
)
def test_which_elements_hold_a_value(dev, actions, scale):
    """With the larger scale, the elements lie on different pages of the shadow."""
    defined = np.zeros(14 * scale, bool)
    x = dev.empty(defined.size, np.int32)
    for name, to, source, length in actions:
        target, origin = (slice(at * scale, (at + length) * scale) for at in (to, source))
        if name == "kernel":
            indices = range(to * scale, 14 * scale, length * scale)
            dev.launch(obey, sum(((0, 0, WRITE, i) for i in indices), ()), x, x)
            defined[indices] = True
        elif name == "host":
            dev.memset(x[target], 0)
            defined[target] = True
        else:
            (dev if name == "copy" else dev.default_stream).copy(x[target], x[origin])
            defined[target] = defined[origin].copy()

    probes = sorted({*range(0, defined.size, scale), *range(scale - 1, defined.size, scale)})
    assert [not finding_of(dev, x[i : i + 1].numpy) for i in probes] == defined[probes].tolist()
    # One launch reads all that have a value. A finding ends a launch, so each of the others takes its own.
    assert not finding_of(dev, partial(dev.launch, read_each, x, tuple(i for i in probes if defined[i])))
    assert all(finding_of(dev, partial(dev.launch, read_each, x, (i,))) for i in probes if not defined[i])


@od.kernel
def stride(block: od.Block, x: od.InOut, kind: int, start: int, stop: int, step: int) -> None:
    for i in range(start, stop, step):
        act(x, kind, i)


STRIDES = st.tuples(
    st.sampled_from([0, 1, 2, 3, 1000, 1021]),
    st.sampled_from([60, 1030, 1100]),
    st.sampled_from([1, 2, 4, 6]),
)


@settings(max_examples=150)
@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 2), STRIDES), min_size=2, max_size=4))
def test_strided_accesses_of_two_streams(dev, spare_streams, launches):
    order = Order()
    for stream, kind, bounds in launches:
        order.step(stream, [(kind, range(*bounds))])

    def program():
        x = dev.tensor(np.zeros(1100, np.int32))
        for stream, kind, bounds in launches:
            dev.launch(stride, x, kind, *bounds, stream=spare_streams[stream])

    assert_agrees(dev, order, program)


@given(st.lists(STRIDES, max_size=4), st.integers(0, 1099))
def test_strided_writes_define_just_their_elements(dev, writes, start):
    missing = sorted(set(range(start, 1100)).difference(*(range(*bounds) for bounds in writes)))

    def program():
        x = dev.empty(1100, np.int32)
        for bounds in writes:
            dev.launch(stride, x, WRITE, *bounds)
        x[start:].numpy()

    finding = finding_of(dev, program)
    assert f"element {missing[0] - start} of" in finding if missing else finding is None
