"""Stream order, events and graphs, with work that is slow enough to be overtaken."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from hypothesis import strategies as st

from opdock.conformance.chains import Chain
from opdock.conformance.trials import Trial, check
from opdock.plugin import QUEUE_DEPTH
from opdock.runtime.streams.events import Notify

STEPS = 12


@check
def a_stream_runs_in_order(trial: Trial) -> None:
    chain = Chain(trial)
    chain.advance(trial.dev.stream(), 3 * STEPS)
    chain.expect_result("a chain of dependent launches on one stream")


@check
def a_wait_returns_only_when_the_work_is_done(trial: Trial) -> None:
    chain, stream = Chain(trial), trial.dev.stream()
    waits: dict[str, Callable[[], None]] = {
        "a stream's": stream.synchronize,
        "an event's": lambda: stream.record().synchronize(),
        "the device's": trial.dev.synchronize,
    }
    for name, wait in waits.items():
        chain.advance(stream, STEPS)
        wait()
        chain.expect_result(f"the result after {name} synchronize")


@check
def copies_and_callbacks_keep_their_place(trial: Trial) -> None:
    chain, stream = Chain(trial), trial.dev.stream()
    for _ in range(3):
        chain.advance(stream, STEPS // 2)
        stream.call(int)
        chain.advance(stream, 1)
        chain.swap_by_copies(stream)
    chain.expect_result("launches with copies and callbacks between them")


@check
def events_order_streams(trial: Trial) -> None:
    def relay(order: list[int]) -> None:
        chain, streams = Chain(trial), [trial.dev.stream() for _ in range(3)]
        done = streams[order[0]].record()
        for number in order:
            streams[number].wait(done)
            chain.advance(streams[number], 3)
            done = streams[number].record()
        done.synchronize()
        chain.expect_result("a chain that passes from stream to stream by events")

    trial.for_all(
        st.lists(st.integers(0, 2), min_size=2, max_size=6),
        relay,
        8,
        lambda order: f"streams {order} in turn",
    )


@check
def notifies_order_streams(trial: Trial) -> None:
    chain, first, second, ready = Chain(trial), trial.dev.stream(), trial.dev.stream(), Notify()
    second.wait(ready)
    chain.advance(first, STEPS)
    chain.advance(second, STEPS)
    first.signal(ready)
    second.synchronize()
    chain.expect_result("a chain that passes to another stream by a notify")


@check
def a_graph_replays_on_any_stream(trial: Trial) -> None:
    chain, origin, other = Chain(trial), trial.dev.stream(), trial.dev.stream()
    with origin.capture() as graph:
        chain.queue(origin, 4)
    chain.expect_result("a tensor that only captured work writes")
    for stream in (origin, origin, other, origin):
        graph.run(stream)
        graph.run(stream)
        stream.synchronize()
        chain.count(8)
        chain.expect_result("the result of replays")


@check
def a_queue_takes_more_than_its_depth(trial: Trial) -> None:
    chain, stream = Chain(trial, size=8), trial.dev.stream()
    chain.add_ones(stream, QUEUE_DEPTH + 100)
    chain.expect_result(f"the result of {QUEUE_DEPTH + 100} launches")


@check
def threads_use_streams_at_once(trial: Trial) -> None:
    def work(chain: Chain) -> None:
        stream = trial.dev.stream()
        for _ in range(3):
            chain.advance(stream, 4)
            chain.expect_result("the result of one of several threads")

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(work, [Chain(trial) for _ in range(3)]))
