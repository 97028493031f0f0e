"""Wait for, or test, conditions on this PE's own symmetric elements, which other PEs write."""

import operator
import os
import random
import reprlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opdock.runtime.scheduling.tasks import Task
from opdock.shmem import checks
from opdock.shmem.checks import Array
from opdock.shmem.constants import CMP
from opdock.shmem.errors import BadArgumentError
from opdock.shmem.job import current
from opdock.shmem.rma import signal_offset
from opdock.shmem.segments import HEAP
from opdock.shmem.waiting import WaitReason

Number = Any
SkipFlags = Sequence[int] | None
_COMPARE = dict(
    zip(CMP, (operator.eq, operator.ne, operator.gt, operator.ge, operator.lt, operator.le), strict=True)
)
_choose = random.Random(0).choice


class _Condition:
    """A comparison of symmetric memory, which can be waited for or tested."""

    def __init__(self, ivars: Array, cmp: CMP | str) -> None:
        self._job = current.job
        offset = self._job.heap.offset_of("variable", ivars)
        if ivars.dtype.kind not in "biuf":
            raise BadArgumentError(f"the variable is {ivars.dtype}; give integers or real numbers")
        self._ivars = ivars
        self._watched = range(offset, offset + ivars.nbytes)
        self._cmp = checks.choice("cmp", cmp, CMP)
        self._compare = _COMPARE[self._cmp]

    def _wait(self, holds: Callable[[], bool], value: object, task: Task | None = None) -> None:
        def is_over() -> bool:
            self._job.transport.refresh()
            return holds()

        def describe() -> WaitReason:
            place = f"{self._ivars.dtype}{list(self._ivars.shape)} at byte {self._watched.start - HEAP:,}"
            now = reprlib.repr(self._ivars.ravel("K")[:8].tolist())
            text = f"until its {place}, which held {now}, is {self._cmp.symbol} {reprlib.repr(value)}"
            return WaitReason(text, self._watched, task=task)

        self._job.waiter.until(is_over, describe)
        self._job.transport.refresh()

    def _test(self, holds: Callable[[], bool]) -> bool:
        job = self._job
        is_met = holds()
        job.transport.refresh()
        if not is_met:
            job.waiter.require_healthy_job()
            if job.late:
                job.waiter.note_test(self._watched)
            os.sched_yield()  # a loop of tests must not keep the core from the PE that it waits for
        return is_met


class One(_Condition):
    """A condition on one element."""

    def __init__(self, ivar: Array, cmp: CMP | str, value: Number) -> None:
        super().__init__(ivar, cmp)
        if ivar.size != 1:
            raise BadArgumentError(
                f"the variable has {ivar.size} elements; give one, or use an _all, _any or _some form"
            )
        self._value = value if type(value) is int else _numbers("value", value, 1).item()
        if ivar.dtype.kind == "f":
            self._value = ivar.dtype.type(self._value).item()
        self._seen: Number = None

    def _holds(self) -> bool:
        self._seen = self._ivars.item()
        return bool(self._compare(self._seen, self._value))

    def wait(self, task: Task | None = None) -> Number:
        """Wait until the condition holds, and return the value that met it."""
        self._wait(self._holds, self._value, task)
        return self._seen

    def test(self) -> bool:
        return self._test(self._holds)


class _ArrayCondition(_Condition):
    """A condition on each element of an array, except those whose `status` is not zero."""

    def __init__(self, ivars: Array, cmp: CMP | str, values: Any, status: SkipFlags, is_vector: bool) -> None:
        super().__init__(ivars, cmp)
        self._flat = np.asarray(ivars).ravel("K")
        self._values = (
            _numbers("values", values, ivars.size) if is_vector else _numbers("value", values, 1).item()
        )
        self._is_included = (
            np.ones(ivars.size, bool) if status is None else _numbers("status", status, ivars.size) == 0
        )
        self._included_count = int(np.count_nonzero(self._is_included))
        self._met: list[int] = []

    def _is_met_by(self, least: int) -> bool:
        """Return whether at least this many elements meet the condition, or all that are included."""
        self._met = np.flatnonzero(self._compare(self._flat, self._values) & self._is_included).tolist()
        return len(self._met) >= min(least, self._included_count)

    def wait_all(self) -> None:
        self._wait(lambda: self._is_met_by(self._included_count), self._values)

    def wait_some(self) -> list[int]:
        self._wait(lambda: self._is_met_by(1), self._values)
        return self._met

    def wait_any(self) -> int | None:
        return _pick_any(self.wait_some())

    def test_all(self) -> bool:
        return self._test(lambda: self._is_met_by(self._included_count))

    def test_some(self) -> list[int]:
        self._test(lambda: self._is_met_by(1))
        return self._met

    def test_any(self) -> int | None:
        return _pick_any(self.test_some())


def _pick_any(indices: list[int]) -> int | None:
    """Pick an index at random, since OpenSHMEM wants repeated calls to return each one in the end."""
    return _choose(indices) if indices else None


def _numbers(name: str, given: Any, count: int) -> Array:
    try:
        numbers = np.asarray(given).ravel("K")
    except ValueError:
        numbers = None
    if numbers is None or numbers.size != count or numbers.dtype.kind not in "biuf":
        raise BadArgumentError(f"{name} is {reprlib.repr(given)}; give {count} real number(s)")
    return numbers


def wait_until(ivar: Array, cmp: CMP | str, value: Number) -> None:
    """Wait until an element of this PE meets a condition.

    Args:
        ivar: One symmetric element.
        cmp: A `CMP`, or text such as "==".
        value: The value to compare with.

    Raises:
        ArgumentError: If an argument is wrong.
        JobError: If a PE has failed, or none is left that could act.
    """
    One(ivar, cmp, value).wait()


def test(ivar: Array, cmp: CMP | str, value: Number) -> bool:
    """Test whether an element of this PE meets a condition, without waiting.

    Args:
        ivar: One symmetric element.
        cmp: A `CMP`, or text such as "==".
        value: The value to compare with.

    Returns:
        Whether it does.

    Raises:
        ArgumentError: If an argument is wrong.
        JobError: If the test fails, and a PE has failed.
    """
    return One(ivar, cmp, value).test()


def signal_wait_until(signal: Array, cmp: CMP | str, value: Number) -> int:
    """Wait until a signal of this PE meets a condition.

    Args:
        signal: One symmetric uint64.
        cmp: A `CMP`, or text such as "==".
        value: The value to compare with.

    Returns:
        The value that met the condition.

    Raises:
        ArgumentError: If an argument is wrong.
        JobError: If a PE has failed, or none is left that could act.
    """
    signal_offset(current.job, signal)
    return int(One(signal, cmp, value).wait())


def wait_until_all(ivars: Array, cmp: CMP | str, value: Number, status: SkipFlags = None) -> None:
    """Wait until all elements meet a condition.

    Args:
        ivars: A symmetric array.
        cmp: A `CMP`, or text such as "==".
        value: The value to compare with.
        status: A flag for each element. A non-zero flag leaves it out.

    Raises:
        ArgumentError: If an argument is wrong.
        JobError: If a PE has failed, or none is left that could act.
    """
    _ArrayCondition(ivars, cmp, value, status, is_vector=False).wait_all()


def wait_until_any(ivars: Array, cmp: CMP | str, value: Number, status: SkipFlags = None) -> int | None:
    """Wait until any element meets a condition.

    Args:
        ivars: A symmetric array.
        cmp: A `CMP`, or text such as "==".
        value: The value to compare with.
        status: A flag for each element. A non-zero flag leaves it out.

    Returns:
        The index of one that does, or None if all are left out.

    Raises:
        ArgumentError: If an argument is wrong.
        JobError: If a PE has failed, or none is left that could act.
    """
    return _ArrayCondition(ivars, cmp, value, status, is_vector=False).wait_any()


def wait_until_some(ivars: Array, cmp: CMP | str, value: Number, status: SkipFlags = None) -> list[int]:
    """Wait until at least one element meets a condition.

    Args:
        ivars: A symmetric array.
        cmp: A `CMP`, or text such as "==".
        value: The value to compare with.
        status: A flag for each element. A non-zero flag leaves it out.

    Returns:
        The indices of all that do. The list is empty if all are left out.

    Raises:
        ArgumentError: If an argument is wrong.
        JobError: If a PE has failed, or none is left that could act.
    """
    return _ArrayCondition(ivars, cmp, value, status, is_vector=False).wait_some()


def wait_until_all_vector(
    ivars: Array, cmp: CMP | str, values: Sequence[Number], status: SkipFlags = None
) -> None:
    """Wait until all elements meet a condition, each with its own value.

    Args:
        ivars: A symmetric array.
        cmp: A `CMP`, or text such as "==".
        values: A value for each element.
        status: A flag for each element. A non-zero flag leaves it out.

    Raises:
        ArgumentError: If an argument is wrong.
        JobError: If a PE has failed, or none is left that could act.
    """
    _ArrayCondition(ivars, cmp, values, status, is_vector=True).wait_all()


def wait_until_any_vector(
    ivars: Array, cmp: CMP | str, values: Sequence[Number], status: SkipFlags = None
) -> int | None:
    """Wait until any element meets a condition, with its own value.

    Args:
        ivars: A symmetric array.
        cmp: A `CMP`, or text such as "==".
        values: A value for each element.
        status: A flag for each element. A non-zero flag leaves it out.

    Returns:
        The index of one that does, or None if all are left out.

    Raises:
        ArgumentError: If an argument is wrong.
        JobError: If a PE has failed, or none is left that could act.
    """
    return _ArrayCondition(ivars, cmp, values, status, is_vector=True).wait_any()


def wait_until_some_vector(
    ivars: Array, cmp: CMP | str, values: Sequence[Number], status: SkipFlags = None
) -> list[int]:
    """Wait until at least one element meets a condition, with its own value.

    Args:
        ivars: A symmetric array.
        cmp: A `CMP`, or text such as "==".
        values: A value for each element.
        status: A flag for each element. A non-zero flag leaves it out.

    Returns:
        The indices of all that do. The list is empty if all are left out.

    Raises:
        ArgumentError: If an argument is wrong.
        JobError: If a PE has failed, or none is left that could act.
    """
    return _ArrayCondition(ivars, cmp, values, status, is_vector=True).wait_some()


def test_all(ivars: Array, cmp: CMP | str, value: Number, status: SkipFlags = None) -> bool:
    """Test whether all elements meet a condition.

    Args:
        ivars: A symmetric array.
        cmp: A `CMP`, or text such as "==".
        value: The value to compare with.
        status: A flag for each element. A non-zero flag leaves it out.

    Returns:
        Whether all that are not left out do.

    Raises:
        ArgumentError: If an argument is wrong.
        JobError: If the test fails, and a PE has failed.
    """
    return _ArrayCondition(ivars, cmp, value, status, is_vector=False).test_all()


def test_any(ivars: Array, cmp: CMP | str, value: Number, status: SkipFlags = None) -> int | None:
    """Test whether any element meets a condition.

    Args:
        ivars: A symmetric array.
        cmp: A `CMP`, or text such as "==".
        value: The value to compare with.
        status: A flag for each element. A non-zero flag leaves it out.

    Returns:
        The index of one that does, or None.

    Raises:
        ArgumentError: If an argument is wrong.
        JobError: If the test fails, and a PE has failed.
    """
    return _ArrayCondition(ivars, cmp, value, status, is_vector=False).test_any()


def test_some(ivars: Array, cmp: CMP | str, value: Number, status: SkipFlags = None) -> list[int]:
    """Test which elements meet a condition.

    Args:
        ivars: A symmetric array.
        cmp: A `CMP`, or text such as "==".
        value: The value to compare with.
        status: A flag for each element. A non-zero flag leaves it out.

    Returns:
        The indices of all that do.

    Raises:
        ArgumentError: If an argument is wrong.
        JobError: If the test fails, and a PE has failed.
    """
    return _ArrayCondition(ivars, cmp, value, status, is_vector=False).test_some()


def test_all_vector(ivars: Array, cmp: CMP | str, values: Sequence[Number], status: SkipFlags = None) -> bool:
    """Test whether all elements meet a condition, each with its own value.

    Args:
        ivars: A symmetric array.
        cmp: A `CMP`, or text such as "==".
        values: A value for each element.
        status: A flag for each element. A non-zero flag leaves it out.

    Returns:
        Whether all that are not left out do.

    Raises:
        ArgumentError: If an argument is wrong.
        JobError: If the test fails, and a PE has failed.
    """
    return _ArrayCondition(ivars, cmp, values, status, is_vector=True).test_all()


def test_any_vector(
    ivars: Array, cmp: CMP | str, values: Sequence[Number], status: SkipFlags = None
) -> int | None:
    """Test whether any element meets a condition, with its own value.

    Args:
        ivars: A symmetric array.
        cmp: A `CMP`, or text such as "==".
        values: A value for each element.
        status: A flag for each element. A non-zero flag leaves it out.

    Returns:
        The index of one that does, or None.

    Raises:
        ArgumentError: If an argument is wrong.
        JobError: If the test fails, and a PE has failed.
    """
    return _ArrayCondition(ivars, cmp, values, status, is_vector=True).test_any()


def test_some_vector(
    ivars: Array, cmp: CMP | str, values: Sequence[Number], status: SkipFlags = None
) -> list[int]:
    """Test which elements meet a condition, each with its own value.

    Args:
        ivars: A symmetric array.
        cmp: A `CMP`, or text such as "==".
        values: A value for each element.
        status: A flag for each element. A non-zero flag leaves it out.

    Returns:
        The indices of all that do.

    Raises:
        ArgumentError: If an argument is wrong.
        JobError: If the test fails, and a PE has failed.
    """
    return _ArrayCondition(ivars, cmp, values, status, is_vector=True).test_some()
