"""The contract of `TransferScheduler.copy_function` and `fill_function`."""

import itertools
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from opdock.conformance.checks.memory import pattern
from opdock.conformance.tallies import BUSY_SECONDS, LARGE, DrivenQueue, Tally
from opdock.conformance.trials import NotProvidedError, Trial, check, expect, expect_equal
from opdock.operators.definition import Array
from opdock.plugin import (
    BufferArgument,
    CheckError,
    Error,
    Launch,
    LaunchConfig,
    ParameterKind,
    UnboundLaunch,
)
from opdock.runtime.tensors.tensor import Tensor

COPY, FILL = "copy_function", "fill_function"
LENGTHS = 1, 2, 3, 7, 8, 63, 64, 65, 255, 1000, 4099, 70_001
OFFSETS = (0, 0), (64, 1), (3, 64), (13, 70)
"""The bytes before the source and before the target, in their allocations."""
LONGEST = 2**22 + 5
MARGIN = 200
"""The bytes after a target, which must not change."""


class Case(NamedTuple):
    """One transfer. A fill has no source."""

    nbytes: int
    source_offset: int
    target_offset: int
    blocks: int

    @property
    def target(self) -> slice:
        return slice(self.target_offset, self.target_offset + self.nbytes)


class Transfers:
    """Launches of a backend's copy or fill, and a queue to run them on."""

    def __init__(self, trial: Trial, tally: Tally, queue: DrivenQueue, method: str) -> None:
        self._info = trial.dev.info
        self._function = tally.scheduler.transfer_function(method)
        if self._function is None:
            raise NotProvidedError(f"it has no {method}")
        self.tally, self.queue = tally, queue

    def launch(self, source: Tensor | int, target: Tensor, blocks: int = 1) -> Launch:
        """Return the copy of a tensor, or the fill with a byte."""
        if isinstance(source, int):
            operands, scalars = [(target, ParameterKind.OUT)], [source]
        else:
            operands, scalars = [(source, ParameterKind.IN), (target, ParameterKind.OUT)], []
        words = [*[0, target.nbytes] * len(operands), *scalars]
        buffers = tuple(
            BufferArgument(16 * number, *tensor._binding(access)[:2], target.nbytes, access)
            for number, (tensor, access) in enumerate(operands)
        )
        config = LaunchConfig(local_memory_size=self._info.local_memory_bytes, total_blocks=blocks)
        return Launch(self._function, blocks, struct.pack(f"<{len(words)}q", *words), buffers, (), config)

    def run(self, launches: list[Launch]) -> None:
        """Run launches as one batch from `prepare`, and wait for it."""
        self.queue.submit(self.tally.scheduler.prepare(launches))
        self.queue.finish_all()

    def run_bound(self, launch: Launch) -> None:
        """Run a launch as the core does, which is through a binder if the backend has one."""
        bindings = [(buffer.memory, buffer.offset, None) for buffer in launch.buffers]
        buffers = tuple(x._replace(memory=number, offset=0) for number, x in enumerate(launch.buffers))
        unbound = UnboundLaunch(launch._replace(buffers=buffers), len(launch.arguments))
        binder = self.tally.scheduler.binder([unbound])
        self.queue.submit(binder(bindings, b""))
        self.queue.finish_all()


@contextmanager
def _transfers(trial: Trial, method: str) -> Iterator[Transfers]:
    tally = Tally(trial, LARGE)
    with tally.queue() as queue:
        yield Transfers(trial, tally, queue, method)


def _try_cases(
    trial: Trial, method: str, blocks: list[int], attempt: Callable[[Trial, Transfers, Case], None]
) -> None:
    """Try the short cases first, so that the one that is reported is small."""
    cases = [Case(n, *offsets, count) for n in LENGTHS for offsets in OFFSETS for count in blocks]
    with _transfers(trial, method) as transfers:
        for case in [*cases, Case(LONGEST, *OFFSETS[-1], blocks[-1])]:
            trial.announce(repr(case))
            try:
                attempt(trial, transfers, case)
            except Error as error:
                raise CheckError(f"the launch of {method}() went wrong: {error}\n  case: {case}") from error


def _several_blocks(trial: Trial) -> list[int]:
    most = trial.dev.info.max_block_dim
    if most == 1:
        raise NotProvidedError("it runs only one block")
    return sorted({2, min(7, most)})


def _expect_written(whole: Tensor, before: Array, case: Case, wanted: Array) -> None:
    got = whole.numpy()
    advice = (
        "write every byte, at any length and alignment"
        if case.blocks == 1
        else "the blocks' shares must add up to all the bytes, also if there are fewer bytes than blocks"
    )
    _expect_bytes(got[case.target], wanted, "the target", advice)
    got[case.target] = before[case.target]
    _expect_bytes(got, before, "the memory around the target", "write the target's bytes and no others")


def _expect_bytes(got: Array, wanted: Array, what: str, advice: str) -> None:
    try:
        expect_equal(got, wanted, what)
    except CheckError as error:
        raise CheckError(f"{error}; {advice}") from None


def _copy(trial: Trial, transfers: Transfers, case: Case) -> None:
    data = pattern(case.source_offset + case.nbytes + MARGIN, 1)
    before = pattern(case.target.stop + MARGIN, 2)
    part = slice(case.source_offset, case.source_offset + case.nbytes)
    before[case.target] = ~data[part]
    source, target = trial.dev.tensor(data), trial.dev.tensor(before)
    transfers.run_bound(transfers.launch(source[part], target[case.target], case.blocks))
    _expect_written(target, before, case, data[part])
    _expect_bytes(source.numpy(), data, "the source", "only read it")


def _fill(trial: Trial, transfers: Transfers, case: Case) -> None:
    before = pattern(case.target.stop + MARGIN, 1)  # which has no byte 0
    target = trial.dev.tensor(before)
    transfers.run_bound(transfers.launch(0, target[case.target], case.blocks))
    _expect_written(target, before, case, np.zeros(case.nbytes, np.uint8))


@check
def a_copy_takes_any_length_and_alignment(trial: Trial) -> None:
    _try_cases(trial, COPY, [1], _copy)


@check
def a_copy_takes_several_blocks(trial: Trial) -> None:
    _try_cases(trial, COPY, _several_blocks(trial), _copy)


@check
def a_copy_may_stay_within_one_allocation(trial: Trial) -> None:
    with _transfers(trial, COPY) as transfers:
        for source, target in itertools.permutations([slice(1, 100), slice(100, 199)]):
            whole = trial.dev.tensor(wanted := pattern(200, 1))
            transfers.run([transfers.launch(whole[source], whole[target])])
            wanted[target] = wanted[source]
            _expect_bytes(
                whole.numpy(),
                wanted,
                "an allocation, after a copy between two of its parts,",
                "the source and the target may be the same memory, at other offsets",
            )


@check
def a_copy_keeps_its_place_in_a_batch(trial: Trial) -> None:
    with _transfers(trial, COPY) as transfers:
        tally = transfers.tally
        seen = trial.dev.tensor(np.zeros(1, tally.counter.dtype))
        for amount in tally.growing_amounts(BUSY_SECONDS / 5):
            wanted = tally.value + amount
            transfers.run(
                [*tally.launches(amount), transfers.launch(tally.counter[:1], seen), *tally.launches(1)]
            )
            expect(
                (got := int(seen.numpy()[0])) == wanted,
                f"a copy between two launches of a batch read {got}, not {wanted}; "
                "start it after the launch before it has ended, and end it before the next starts",
            )


@check
def a_fill_takes_any_length_and_alignment(trial: Trial) -> None:
    _try_cases(trial, FILL, [1], _fill)


@check
def a_fill_takes_several_blocks(trial: Trial) -> None:
    _try_cases(trial, FILL, _several_blocks(trial), _fill)


@check
def a_fill_takes_any_byte(trial: Trial) -> None:
    with _transfers(trial, FILL) as transfers:
        wanted = np.arange(256, dtype=np.uint8).repeat(75).reshape(256, 75)
        rows = trial.dev.tensor(~wanted)
        transfers.run([transfers.launch(byte, rows[byte : byte + 1]) for byte in range(256)])
        _expect_bytes(
            rows.numpy(),
            wanted,
            "a table whose rows were filled with their numbers",
            "set every byte to the launch's third word, which is from 0 to 255",
        )


@check
def a_fill_keeps_its_place_in_a_batch(trial: Trial) -> None:
    with _transfers(trial, FILL) as transfers:
        tally = transfers.tally
        for amount in tally.growing_amounts(BUSY_SECONDS / 5):
            transfers.run([*tally.launches(amount), transfers.launch(0, tally.counter), *tally.launches(1)])
            expect(
                (got := tally.value) == 1,
                f"a batch that adds {amount}, fills with 0 and adds 1 left {got}; "
                "start a fill after the launch before it has ended, and end it before the next starts",
            )
