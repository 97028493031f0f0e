"""Failures that are raised later than they happen."""

import math
import time
import traceback
from collections.abc import Mapping

from opdock.plugin import CheckError, Error, LaunchError, OutOfMemoryError, Site
from opdock.runtime.support.interrupts import ThreadIdentity, this_thread


class Failure:
    """A failure of queued work. Until a wait reports it, its stream skips all later work."""

    def __init__(self, name: str, cause: BaseException, site: Site, captured_at: Site | None = None) -> None:
        self.reported_at = math.inf
        """When its stream went back to work, by `time.monotonic_ns`."""
        self.untold: set[ThreadIdentity] = set()
        """The threads whose submissions it has cost, and in which it has yet to be raised."""
        self._cause = cause
        self._passed_on_from: Failure | None = getattr(cause, "_passed_on_from", None)
        """The first failure, if this one is that of a stream which waited for it."""
        self._was_raised = False
        """Whether this failure, or one that it was passed on to, has been raised."""
        self._has_skipped_later_work = False
        self._last_tasks: Mapping[str, object] = {}
        self._traceback = _detached_traceback(cause)
        described = "".join(traceback.format_exception_only(cause)).strip()
        reason = described.partition(": ")[2] if isinstance(cause, Error) else described
        self.message = f"{name} failed: {reason}\n  launched at {site[0]}:{site[1]}"
        if captured_at:
            self.message += f", captured at {captured_at[0]}:{captured_at[1]}"

    @property
    def reported(self) -> bool:
        return self.reported_at < math.inf

    def mark_reported(self) -> None:
        """Let its stream work again."""
        self.reported_at = min(self.reported_at, time.monotonic_ns())

    @property
    def _origin(self) -> "Failure":
        """The first failure, which may be this one."""
        return self._passed_on_from or self

    @property
    def is_unseen(self) -> bool:
        """Whether the user has had no error that tells of all the work that this failure has cost."""
        return self._has_skipped_later_work or not self._origin._was_raised

    def note_skipped_work(self) -> None:
        """Note that new work was skipped, which no error that was raised before can have told of."""
        self._has_skipped_later_work |= self._origin._was_raised

    def note_discovery(self, stream: str, last_tasks: Mapping[str, object]) -> None:
        """Note a reference to each stream's last task, as the host finds this failure in a stream's queue.

        A queue that waited for the failed one goes on accepting work until the host looks at it too.
        """
        self._last_tasks = last_tasks
        if self._origin._last_tasks.get(stream) != last_tasks.get(stream):
            self.note_skipped_work()

    def report(self) -> Error:
        """Return the error to raise. From now on the stream works again."""
        cause = self._cause
        if isinstance(cause, Error):
            error = type(cause).__new__(type(cause))
            Error.__init__(error, self.message, code=cause.code)
        elif isinstance(cause, MemoryError):
            error = OutOfMemoryError(self.message)
        else:
            error = LaunchError(self.message)
        error.__cause__ = cause.__cause__ if isinstance(cause, Error) else cause  # ours is in the message
        if self._traceback:
            error.add_note(self._traceback)
        self.untold.discard(this_thread.identity)
        self._origin._was_raised = True
        self.mark_reported()
        return error

    def passed_on(self) -> Error:
        """Return the error for a stream that waited for the failed work."""
        kind = CheckError if isinstance(self._cause, CheckError) else LaunchError
        error = kind(f"on the stream that it waited for, {self.message}")
        vars(error)["_passed_on_from"] = self._origin
        return error

    def report_damage(self) -> Error:
        """Return the error for reading what the failed or skipped work should have written."""
        if not self.reported:
            return self.report()
        error = self.report()
        error.args = (f"the tensor holds no result, and must be written again first: {self.message}",)
        return error


class OwedFailures:
    """For each thread, the first failure of its own submissions that it has yet to be told of."""

    def __init__(self) -> None:
        self._by_thread: dict[ThreadIdentity, Failure] = {}

    def add(self, failure: Failure, threads: set[ThreadIdentity]) -> None:
        """Note that these threads must each be told of the failure, by a wait of their own."""
        failure.untold |= threads
        self._by_thread = dict.fromkeys(threads, failure) | self._unpaid()

    def take_over(self, other: "OwedFailures") -> None:
        self._by_thread = other._unpaid() | self._unpaid()

    def to_this_thread(self) -> Failure | None:
        """Return a failure of this thread's own work that it has not seen, even if another thread has."""
        failure = self._by_thread.get(this_thread.identity) if self._by_thread else None
        return failure if failure and this_thread.identity in failure.untold else None

    def _unpaid(self) -> dict[ThreadIdentity, Failure]:
        return {thread: x for thread, x in self._by_thread.items() if thread in x.untold and thread()}


class OnlyCaptured(Failure):
    """The failure that stands for a command whose new output holds nothing, since it is only captured."""

    def __init__(self, name: str, site: Site) -> None:
        super().__init__(name, CheckError("it has not run"), site)
        self.mark_reported()
        self.message = (
            f"the tensor is an output of {name}, which is only captured and has not run; "
            f"run the graph first, or call it again if its capture failed\n  captured at {site[0]}:{site[1]}"
        )

    def report_damage(self) -> Error:
        return self.report()


def _detached_traceback(error: BaseException | None) -> str:
    """Remove a traceback, whose frames hold the failed work's memory. Return its text unless it is ours."""
    if error is None or error.__traceback__ is None:
        return ""
    text = "" if isinstance(error, Error) else "".join(traceback.format_tb(error.__traceback__))
    BaseException.with_traceback(error, None)
    cause, context = _detached_traceback(error.__cause__), _detached_traceback(error.__context__)
    return (cause + ("" if error.__suppress_context__ else context) + text).rstrip()
