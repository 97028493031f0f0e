"""Read the environment variables that configure a job."""

import math
import os
import re
from typing import NamedTuple

from opdock.plugin import ArgumentError, HostMemory, Status

HEAP_VARIABLE = "SHMEM_SYMMETRIC_SIZE"
SPAWN_VARIABLE = "OPDOCK_SPAWNED_AS"
"""`opdock spawn` sets this to its process id, the memory's descriptor, the PE's number and the PE count."""
JOINED_VARIABLE = "OPDOCK_SHMEM_JOINED"
"""A PE sets this, so that its child processes do not take themselves for ranks of the job."""
DEFAULT_HEAP_BYTES = 256 * 2**20
DEFAULT_TIMEOUT = 600.0
_MPIEXEC_SIZE_VARIABLES = "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE"


def heap_bytes(given: str | None = None) -> int:
    """Return the size of each PE's heap: `given`, else `SHMEM_SYMMETRIC_SIZE`, else the default."""
    text = (given or os.environ.get(HEAP_VARIABLE, "")).strip()
    if not text:
        return DEFAULT_HEAP_BYTES
    most = HostMemory.memory_bytes()
    match = re.fullmatch(r"([0-9]+\.?[0-9]*|\.[0-9]+) *(?:([kmgt])i?)?b?", text.lower())
    nbytes = float(match[1]) * 1024 ** " kmgt".index(match[2] or " ") if match else 0
    if not 1 <= nbytes <= most:
        raise ArgumentError(
            f"{'--heap' if given else HEAP_VARIABLE} is {text!r}; give a size such as 512M or 1.5G, "
            f"up to this host's {most // 2**20:,}M",
            code=Status.SHMEM_INVALID_VALUE,
        )
    return math.ceil(nbytes)


def timeout() -> float | None:
    """Return the seconds after which a wait fails, or None if it never does."""
    text = os.environ.get("OPDOCK_SHMEM_TIMEOUT", "").strip()
    if text and not re.fullmatch(r"[0-9]{1,9}\.?[0-9]*|\.[0-9]+", text):
        raise ArgumentError(
            f"OPDOCK_SHMEM_TIMEOUT is {text!r}; give seconds, or 0 to wait for ever",
            code=Status.SHMEM_INVALID_VALUE,
        )
    return float(text or DEFAULT_TIMEOUT) or None


def forces_mpi() -> bool:
    text = os.environ.get("OPDOCK_SHMEM_TRANSPORT", "").strip()
    if text.lower() not in ("", "mpi"):
        raise ArgumentError(
            f"OPDOCK_SHMEM_TRANSPORT is {text!r}; set it to mpi, or unset it", code=Status.SHMEM_INVALID_VALUE
        )
    return bool(text)


def spawn_arguments() -> list[int]:
    """Return the memory's descriptor, this PE's number and the PE count, as `opdock spawn` gave them.

    The list is empty if `opdock spawn` did not start this very process.
    """
    parent, *place = map(int, os.environ.get(SPAWN_VARIABLE, "-1").split())
    return place if parent == os.getppid() else []


def is_under_launcher() -> bool:
    """Return whether mpiexec, srun or the like started this process as a rank among others."""
    if JOINED_VARIABLE in os.environ:  # a child of a PE inherits the variables, but is no rank
        return False
    if stated := launcher_size():
        return stated.ranks > 1
    return "PMI_PORT" in os.environ or "PMIX_RANK" in os.environ


class LauncherSize(NamedTuple):
    """The number of ranks that a launcher started, and the variable that says so."""

    variable: str
    ranks: int


def launcher_size() -> LauncherSize | None:
    """Return the size of the job as its launcher states it, or None if only MPI can tell."""
    variables = list(_MPIEXEC_SIZE_VARIABLES)
    # Inside a Slurm job, mpiexec runs its own helpers as the step's tasks, so those are not its ranks.
    if "PMI_PORT" not in os.environ:
        variables.append("SLURM_STEP_NUM_TASKS")
    for variable in variables:
        if (value := os.environ.get(variable, "")).isdecimal():
            return LauncherSize(variable, int(value))
    return None
