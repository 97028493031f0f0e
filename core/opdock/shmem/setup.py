"""Starting, ending, and questions about the job."""

from typing import Any, NoReturn

from opdock.runtime.device import Device
from opdock.shmem import checks, settings
from opdock.shmem.constants import MAJOR_VERSION, MINOR_VERSION, THREAD, THREAD_MULTIPLE, VENDOR_STRING
from opdock.shmem.job import current
from opdock.shmem.segments import State


def init() -> None:
    """Join the job. Under a launcher the import does that, and otherwise the first call."""
    _ = current.job


def init_if_launched() -> None:
    if settings.spawned_as() or settings.is_under_launcher():
        init()


def init_thread(requested: THREAD = THREAD_MULTIPLE) -> THREAD:
    checks.choice("requested", requested, THREAD)
    init()
    return THREAD_MULTIPLE


def query_thread() -> THREAD:
    return THREAD_MULTIPLE


def finalize() -> None:
    """Complete this PE's work, and wait until all PEs have ended. Arrays stay readable."""
    current.finalize()


def global_exit(status: int = 0) -> NoReturn:
    """End every PE at once, with this as the job's exit status."""
    job, status = current.job, checks.integer("status", status, -255, 255) % 256
    job.waiter.status["exit_status"] = status
    job.waiter.leave(State.ENDED_THE_JOB, f"called global_exit({status})")
    job.exit_all(status)


def my_pe() -> int:
    return current.job.me


def n_pes() -> int:
    return current.job.n_pes


def pe_accessible(pe: Any) -> bool:
    return pe in range(current.job.n_pes)


def device() -> Device:
    """The job's own device, of the backend that `OPDOCK_BACKEND` names."""
    return current.job.device


def info_get_name() -> str:
    return VENDOR_STRING


def info_get_version() -> tuple[int, int]:
    return MAJOR_VERSION, MINOR_VERSION


def pcontrol(level: int = 1) -> None:
    """OpenSHMEM defines it to do nothing, unless a profiling library replaces it."""
