"""Every failure that opdock raises. `code` is the CANN status that fits."""

import builtins
import signal
import traceback

from opdock.plugin.status import Status


class Error(Exception):
    """The base of all of opdock's failures."""

    code: int = Status.INTERNAL_ERROR

    def __init__(self, message: str, *, code: int | None = None) -> None:
        super().__init__(message)
        if code is not None:
            self.code = code


class ArgumentError(Error, ValueError):
    """A call was given something that breaks its rules. Nothing was queued."""

    code = Status.INVALID_ARGUMENT


class BackendError(Error):
    """A backend is unknown, cannot load, or broke the contract."""

    code = Status.NO_DEVICE


class CheckError(Error):
    """A fault that would corrupt results silently on a device."""

    code = Status.KERNEL_FAILED


class CompileError(Error):
    """A kernel is outside the kernel language."""

    code = Status.OPERATOR_ERROR


class LaunchError(Error):
    """Queued work failed, or was skipped after a failure."""

    code = Status.KERNEL_FAILED


class ModelError(Error):
    """A model cannot be read, or is not well formed."""

    code = Status.INVALID_MODEL


class OutOfMemoryError(Error, MemoryError):
    """The device has no room for an allocation."""

    code = Status.OUT_OF_MEMORY


class PackageError(Error):
    """An operator package, a kernel store or a binary is damaged, or is not for this device."""

    code = Status.PACKAGE_UNREADABLE


class TimeoutError(Error, builtins.TimeoutError):
    """A launch overran its limit, or a wait did. A wait's work goes on."""

    code = Status.KERNEL_TIMEOUT


class UnsupportedError(Error):
    """The request is valid, but opdock or this backend does not provide it."""

    code = Status.UNSUPPORTED


class FallbackWarning(UserWarning):
    """A formula runs in place of a kernel, or a package or kernel store lacks what it was given for."""


def is_interrupt(error: BaseException) -> bool:
    """Return whether an exception is like Ctrl-C, or was raised by a signal handler, as for an alarm."""
    if not isinstance(error, Exception):
        return True
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    # A handler may be a `partial`, which keeps its function in `func`.
    codes = {getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


def thread_limit_error(error: BaseException | None) -> UnsupportedError | None:
    """Return our error in place of Python's for a thread that cannot start, or None for any other error."""
    if not isinstance(error, RuntimeError) or " new thread" not in str(error):
        return None
    return UnsupportedError(
        f"opdock needs another thread, but the process {error}; use fewer streams or a lower "
        "OPDOCK_THREADS, raise the limit on processes or memory, and finish before the main thread does",
        code=Status.NO_STREAM_RESOURCE,
    )
