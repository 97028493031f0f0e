"""Start and end the job, and answer questions about it."""

from typing import Any, NoReturn

from opdock.runtime.device import Device
from opdock.shmem import checks, settings
from opdock.shmem.constants import MAJOR_VERSION, MINOR_VERSION, THREAD, THREAD_MULTIPLE, VENDOR_STRING
from opdock.shmem.job import current
from opdock.shmem.segments import State


def init() -> None:
    """Join the job. This is optional: under a launcher the import does it, and otherwise the first call.

    Raises:
        ArgumentError: If one of SHMEM's environment variables is wrong.
        UnsupportedError: If the system or the installed packages cannot run this job.
        JobError: If the PEs cannot connect or disagree, or after `finalize`.
    """
    _ = current.job


def init_if_launched() -> None:
    if settings.spawn_arguments() or settings.is_under_launcher():
        init()


def init_thread(requested: THREAD = THREAD_MULTIPLE) -> THREAD:
    """Join the job, as `init` does.

    Args:
        requested: The level of thread support that the program needs.

    Returns:
        `THREAD_MULTIPLE`, whatever was requested.

    Raises:
        ArgumentError: If `requested` is no such level.
    """
    checks.choice("requested", requested, THREAD)
    init()
    return THREAD_MULTIPLE


def query_thread() -> THREAD:
    """Return the level of thread support, which is always `THREAD_MULTIPLE`."""
    return THREAD_MULTIPLE


def finalize() -> None:
    """Complete this PE's work, and wait until all PEs have ended. Arrays stay readable.

    Raises:
        JobError: If another PE fails, or can never end.
    """
    current.finalize()


def global_exit(status: int = 0) -> NoReturn:
    """End every PE at once.

    Args:
        status: The job's exit status, from -255 to 255. It is taken modulo 256.

    Raises:
        ArgumentError: If the status is out of range.
    """
    job, status = current.job, checks.integer("status", status, -255, 255) % 256
    job.waiter.status["exit_status"] = status
    job.waiter.publish_exit(State.GLOBAL_EXIT, f"called global_exit({status})")
    job.exit_all(status)


def my_pe() -> int:
    """Return this PE's number in the job, from 0."""
    return current.job.me


def n_pes() -> int:
    """Return the number of PEs in the job."""
    return current.job.n_pes


def pe_accessible(pe: Any) -> bool:
    """Tell whether a PE can be reached.

    Args:
        pe: The PE's number.

    Returns:
        True for every PE of the job, and False for anything else.
    """
    return pe in range(current.job.n_pes)


def device() -> Device:
    """Return the job's own device, of the backend that `OPDOCK_BACKEND` names."""
    return current.job.device


def info_get_name() -> str:
    """Return the name of this implementation of OpenSHMEM."""
    return VENDOR_STRING


def info_get_version() -> tuple[int, int]:
    """Return the major and the minor version of the OpenSHMEM specification that is implemented."""
    return MAJOR_VERSION, MINOR_VERSION


def pcontrol(level: int = 1) -> None:
    """Do nothing, as OpenSHMEM specifies unless a profiling library replaces this call.

    Args:
        level: The level of profiling, which is ignored.
    """
