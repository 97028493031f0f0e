"""A failure of queued work, kept until a wait reports it."""

import traceback

from opdock.plugin import Error, LaunchError
from opdock.runtime.sites import Site


class Failure:
    """Until it is reported, its stream skips all later work."""

    def __init__(self, name: str, cause: BaseException, site: Site, captured_at: Site | None = None) -> None:
        self.reported = False
        self.cause = cause
        _release_frames(cause)
        reason = str(cause) if isinstance(cause, Error) else f"{type(cause).__name__}: {cause}"
        self.message = f"{name} failed: {reason}\n  launched at {site[0]}:{site[1]}"
        if captured_at:
            self.message += f", captured at {captured_at[0]}:{captured_at[1]}"

    def report(self) -> Error:
        """The error to raise. From now on the stream works again."""
        self.reported = True
        cause = self.cause
        if isinstance(cause, Error):
            error = type(cause).__new__(type(cause))
            Error.__init__(error, self.message, code=cause.code)
        else:
            error = LaunchError(self.message)
        error.__cause__ = cause
        return error

    def passed_on(self) -> Error:
        """The error for a stream that waited for the failed work."""
        return LaunchError(f"on the event's stream, {self.message}")

    def report_damage(self) -> Error:
        """The error for reading what the failed or skipped work should have written."""
        if not self.reported:
            return self.report()
        error = self.report()
        error.args = (f"the tensor holds no result, and must be written again first: {self.message}",)
        return error


def _release_frames(error: BaseException | None) -> None:
    """A traceback's frames hold the failed work's memory, so keep only its text."""
    while error and error.__traceback__:
        if not isinstance(error, Error):
            error.add_note("".join(traceback.format_tb(error.__traceback__)).rstrip())
        error.__traceback__ = None
        _release_frames(error.__context__)
        error = error.__cause__
