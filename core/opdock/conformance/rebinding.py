"""Launches that are recorded once, and then given other memory by a backend's binder or by `prepare`."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from opdock.conformance.tallies import DrivenQueue, Tally
from opdock.conformance.trials import NotProvidedError, Trial, expect_equal
from opdock.operators.definition import Array
from opdock.plugin import Binder, Binding, CheckError, Error, ParameterKind
from opdock.runtime.streams.stream import Stream
from opdock.runtime.tensors.tensor import Tensor

Scenario = Callable[[Binder, DrivenQueue], Sequence[Tensor]]
"""A function that binds and submits batches on new tensors, and returns those tensors."""


class Rebindable:
    """The unbound launches of some work on whole allocations, in whose place other tensors can be bound."""

    def __init__(self, trial: Trial, queue_work: Callable[[Stream], object], *tensors: Tensor) -> None:
        self._trial = trial
        self.tally = Tally(trial)
        recorded = self.tally.recorded(queue_work)
        self.launches = recorded.executable.unbound_launches()
        self._defaults = recorded.bindings
        leases = [lease for _, _, lease in recorded.bindings]
        self._numbers = [leases.index(tensor._lease()) for tensor in tensors]
        self._tables: list[list[Binding]] = []  # the core keeps them, and so their memory, while they run

    def table(self, *tensors: Tensor) -> list[Binding]:
        """Return the binding table that has these tensors in the place of the recorded ones."""
        self._tables.append(table := list(self._defaults))
        for number, tensor in zip(self._numbers, tensors, strict=True):
            table[number] = tensor._binding(ParameterKind.INOUT)
        return table

    def own_binder(self) -> Binder:
        """Return the backend's binder for the launches, or raise `NotProvidedError`."""
        # The backend gets the only reference to these argument bytes, so it must keep what it needs.
        launches = [
            each._replace(launch=each.launch._replace(arguments=bytes(bytearray(each.launch.arguments))))
            for each in self.launches
        ]
        if (binder := self.tally.scheduler.own_binder(launches)) is None:
            raise NotProvidedError("it has no prepare_unbound")
        return partial(self._trial.dev._context.backend.guarded, "scheduler", binder)

    def expect_same_as_prepare(self, scenario: Scenario, advice: str) -> None:
        """Require a scenario to leave the same values with the backend's binder as with its `prepare`."""
        binder = self.own_binder()
        wanted = self._results(scenario, self._bind_and_prepare)
        try:
            for got, values in zip(self._results(scenario, binder), wanted, strict=True):
                expect_equal(got, values, "a tensor")
        except Error as error:
            raise CheckError(
                f"a binder's batches do not do what prepare's do: {error}\n  {advice}"
            ) from error

    def _bind_and_prepare(self, bindings: list[Binding], scalars: bytes) -> object:
        return self.tally.scheduler.prepare([each.bound(bindings, scalars) for each in self.launches])

    def _results(self, scenario: Scenario, binder: Binder) -> list[Array]:
        with self.tally.queue() as queue:
            tensors = scenario(binder, queue)
            queue.finish_all()
        return [tensor.numpy() for tensor in tensors]


def numbered(trial: Trial, size: int, first: int = 1) -> Tensor:
    """Return a new float32 tensor whose elements count up from `first`."""
    return trial.dev.tensor(np.arange(first, first + size, dtype=np.float32))
