"""Random programs on three streams, against a model in which every call happens at once.

Streams are ordered only where the program asks for it: before a step, its stream waits for the event
of each conflicting step that was queued elsewhere.
"""

import contextlib
from dataclasses import dataclass, field

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    Bundle,
    RuleBasedStateMachine,
    consumes,
    initialize,
    multiple,
    precondition,
    rule,
    run_state_machine_as_test,
)

import opdock as od
from support import kernels

SIZE = 5
STREAMS = st.integers(0, 2)


@dataclass(eq=False)
class Buffer:
    tensor: od.Tensor
    values: list | None
    """None once a failure has damaged it."""
    is_freed: bool = False
    written: od.Event | None = None
    reads: list = field(default_factory=list)


@dataclass
class Step:
    kind: str
    source: Buffer
    target: Buffer
    number: int

    def queue(self, stream):
        source, target, dev = self.source.tensor, self.target.tensor, stream.device
        match self.kind:
            case "kernel":
                dev.launch(
                    kernels.fold_in, source, target, self.number, block_dim=self.number % 4 + 1, stream=stream
                )
            case "operator":
                od.ops.add(source, target, out=target, stream=stream)
            case "copy":
                stream.copy(target, source)
            case "through the host":
                host = dev.empty(SIZE, np.int64, on_host=True)
                stream.copy(host, source)
                stream.copy(target, host)
            case "upload":
                stream.copy(target, [self.number] * SIZE)
            case "memset":
                stream.memset(target, 0)

    @property
    def inputs(self):
        reads_source, reads_target = (
            self.kind not in ("upload", "memset"),
            self.kind in ("kernel", "operator"),
        )
        return [self.source] * reads_source + [self.target] * reads_target

    def apply(self):
        pairs = list(zip(*(buffer.values for buffer in self.inputs), strict=True))
        self.target.values = {
            "kernel": lambda: [(y * 31 + x + self.number) % 1000003 for x, y in pairs],
            "operator": lambda: [(x + y + 2**63) % 2**64 - 2**63 for x, y in pairs],
            "upload": lambda: [self.number] * SIZE,
            "memset": lambda: [0] * SIZE,
        }.get(self.kind, lambda: list(self.source.values))()


class Runtime:
    """One device, beside the model of it."""

    def __init__(self, streams):
        self.dev, self.streams = streams[0].device, streams
        self.live = []

    def allocate(self, value):
        self.live.append(Buffer(self.dev.tensor(np.arange(SIZE) + value), list(range(value, value + SIZE))))
        return self.live[-1]

    def free(self, buffer):
        buffer.tensor.free()
        buffer.is_freed = True
        self.live.remove(buffer)

    def queue(self, step, stream):
        self.submit([step], self.streams[stream], step.queue)

    def capture(self, steps):
        origin = previous = self.streams[1]
        with origin.capture() as graph:
            for step, stream in steps:
                self.streams[stream].wait(previous.record())
                step.queue(previous := self.streams[stream])
            origin.wait(previous.record())
        return graph, [step for step, _ in steps]

    def replay(self, captured, stream):
        graph, steps = captured
        self.submit(steps, self.streams[stream], graph.run)

    def submit(self, steps, stream, queue):
        used = [buffer for step in steps for buffer in (*step.inputs, step.target)]
        if any(buffer.is_freed for buffer in used):
            with pytest.raises(od.CheckError, match="free"):
                queue(stream)
            return
        if any(
            b.values is None and b not in [s.target for s in steps[:i]]
            for i, step in enumerate(steps)
            for b in step.inputs
        ):
            with pytest.raises(od.LaunchError, match="holds no result"):
                queue(stream)
            return
        self.order(stream, used, [step.target for step in steps])
        queue(stream)
        event = stream.record()
        for step in steps:
            step.apply()
            step.target.written, step.target.reads = event, []
        for buffer in used:
            buffer.reads.append(event)

    def order(self, stream, read, written):
        for event in [buffer.written for buffer in read] + [
            event for buffer in written for event in buffer.reads
        ]:
            if event:
                stream.wait(event)

    def fail(self, buffer, stream):
        self.order(self.streams[stream], [buffer], [buffer])
        self.dev.launch(
            kernels.positive_copy, self.dev.tensor([0] * SIZE), buffer.tensor, stream=self.streams[stream]
        )
        with pytest.raises(od.LaunchError, match="not positive"):
            self.streams[stream].synchronize()
        buffer.values = None

    def write_from_the_host(self, buffer, value):
        buffer.values = [value] * SIZE
        self.dev.copy(buffer.tensor, buffer.values)

    def read(self, buffer):
        if buffer.values is None:
            with pytest.raises(od.LaunchError, match="holds no result"):
                buffer.tensor.numpy()
        else:
            assert buffer.tensor.numpy().tolist() == buffer.values

    def wait_for_an_event(self, buffer):
        if buffer.written:
            buffer.written.synchronize()
            assert buffer.written.query()

    def teardown(self):
        for buffer in self.live:
            self.read(buffer)
        self.dev.synchronize()


class Program(RuleBasedStateMachine):
    """Makes each drawn call on several backends, since drawing costs more than running.

    A buffer or a graph in a bundle is a list, with one item for each backend.
    """

    buffers, graphs = Bundle("buffers"), Bundle("graphs")
    kinds = st.sampled_from(["kernel", "kernel", "operator", "copy", "through the host", "upload", "memset"])
    steps = st.tuples(kinds, buffers, buffers, st.integers(0, 99))

    def __init__(self, streams_of_each):
        super().__init__()
        self.runtimes = [Runtime(streams) for streams in streams_of_each]

    def on_each(self, method, items, *arguments):
        return [method(runtime, item, *arguments) for runtime, item in zip(self.runtimes, items, strict=True)]

    @staticmethod
    def for_each(step):
        kind, sources, targets, number = step
        return [Step(kind, *pair, number) for pair in zip(sources, targets, strict=True)]

    @initialize(target=buffers)
    def allocate_some(self):
        return multiple(*map(self.allocate, (1, 20, 300)))

    @rule(target=buffers, value=st.integers(0, 99))
    def allocate(self, value):
        return [runtime.allocate(value) for runtime in self.runtimes]

    @precondition(lambda self: len(self.runtimes[0].live) > 2)
    @rule(buffer=consumes(buffers))
    def free(self, buffer):
        self.on_each(Runtime.free, buffer)

    @rule(step=steps, stream=STREAMS)
    def queue(self, step, stream):
        self.on_each(Runtime.queue, self.for_each(step), stream)

    @rule(target=graphs, steps=st.lists(st.tuples(steps, st.integers(1, 2)), min_size=1, max_size=4))
    def capture(self, steps):
        placed = [[(each, stream) for each in self.for_each(step)] for step, stream in steps]
        return self.on_each(Runtime.capture, zip(*placed, strict=True))

    @rule(captured=graphs, stream=STREAMS)
    def replay(self, captured, stream):
        self.on_each(Runtime.replay, captured, stream)

    @rule(buffer=buffers, stream=STREAMS)
    def fail(self, buffer, stream):
        self.on_each(Runtime.fail, buffer, stream)

    @rule(buffer=buffers, value=st.integers(0, 99))
    def write_from_the_host(self, buffer, value):
        self.on_each(Runtime.write_from_the_host, buffer, value)

    @rule(buffer=buffers)
    def read(self, buffer):
        self.on_each(Runtime.read, buffer)

    @rule(buffer=buffers)
    def wait_for_an_event(self, buffer):
        self.on_each(Runtime.wait_for_an_event, buffer)

    def teardown(self):
        for runtime in self.runtimes:
            runtime.teardown()


@pytest.mark.parametrize(
    ("backends", "programs"),
    [("cpu_ref numba_fast", 30), pytest.param("cpu_ref numba_fast opaque", 200, marks=pytest.mark.slow)],
)
def test_the_runtime_agrees_with_a_sequential_model(backends, programs):
    with contextlib.ExitStack() as stack:
        devices = [stack.enter_context(od.open(name, fallback="allow")) for name in backends.split()]
        streams = [[dev.default_stream, dev.stream(), dev.stream()] for dev in devices]
        run_state_machine_as_test(
            lambda: Program(streams), settings=settings(max_examples=programs, stateful_step_count=60)
        )
