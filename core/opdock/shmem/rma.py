"""Put and get. The remote side is symmetric, and the local side is any contiguous array of its dtype."""

from typing import Any

import numpy as np

from opdock.plugin import AtomicOp
from opdock.shmem import arrays, checks
from opdock.shmem.atomics import atomic_fetch
from opdock.shmem.checks import Array
from opdock.shmem.constants import SIGNAL
from opdock.shmem.errors import BadArgumentError
from opdock.shmem.job import Job, current
from opdock.shmem.teams import Ctx, route
from opdock.shmem.transports.base import Signal


def _checked(
    job: Job, remote: Array, local: Array, pe: int, size: int | None, ctx: Ctx | None, is_get: bool
) -> tuple[int, int, int, int]:
    """Check a contiguous transfer, and return its PE, offset, bytes and lane."""
    pe, offset, lane = _place(job, remote, local, pe, ctx, is_get)
    if is_get:  # a part of a remote array is often all that is wanted
        count = checks.count(size, local.size, remote.size)
    else:
        count = checks.whole_count(size, remote.size, local.size)
    return pe, offset, count * local.itemsize, lane


def _place(
    job: Job, remote: Array, local: Array, pe: int, ctx: Ctx | None, is_get: bool
) -> tuple[int, int, int]:
    """Check the two sides of a transfer, and return the remote one's PE and offset, and the lane."""
    offset = job.heap.offset_of("source" if is_get else "target", remote)
    checks.local_array("target" if is_get else "source", local, remote.dtype, is_get)
    checks.require_one_order(remote, local)
    pe, lane = route(job, pe, ctx)
    return pe, offset, lane


def put(target: Array, source: Array, pe: int, size: int | None = None, ctx: Ctx | None = None) -> None:
    """Returns once the source may be changed. The data has surely landed only after a quiet."""
    job = current.job
    try:
        sends_all = size is None and source.size <= target.size
    except AttributeError:  # one of them is no array, which the full check explains
        sends_all = False
    if sends_all and ctx is None and job.shortcuts.put(target, source, pe):
        return
    pe, offset, nbytes, lane = _checked(job, target, source, pe, size, ctx, is_get=False)
    job.delivery.put(pe, offset, source, nbytes, lane)


def get(target: Array, source: Array, pe: int, size: int | None = None, ctx: Ctx | None = None) -> None:
    job = current.job
    if size is None and ctx is None and job.shortcuts.get(target, source, pe):
        return
    pe, offset, nbytes, _ = _checked(job, source, target, pe, size, ctx, is_get=True)
    job.delivery.get(pe, offset, target, nbytes)


def put_nbi(target: Array, source: Array, pe: int, size: int | None = None, ctx: Ctx | None = None) -> None:
    """The source must stay as it is until a quiet."""
    job = current.job
    pe, offset, nbytes, lane = _checked(job, target, source, pe, size, ctx, is_get=False)
    job.delivery.start_put(pe, offset, _apart(job, pe, source, target), nbytes, None, lane)


def get_nbi(target: Array, source: Array, pe: int, size: int | None = None, ctx: Ctx | None = None) -> None:
    """The target holds the data after a quiet."""
    job = current.job
    pe, offset, nbytes, lane = _checked(job, source, target, pe, size, ctx, is_get=True)
    if pe == job.me and np.may_share_memory(target, source):
        job.delivery.get(pe, offset, target, nbytes)
    else:
        job.delivery.start_get(pe, offset, target, nbytes, lane)


def _apart(job: Job, pe: int, source: Array, target: Array) -> Array:
    """A copy in chunks would read what it has already overwritten."""
    return source.copy("K") if pe == job.me and np.may_share_memory(source, target) else source


def _strides(target: Array, source: Array, tst: int, sst: int, size: int | None) -> tuple[int, int, int]:
    tst, sst = checks.integer("tst", tst, 1, 2**40), checks.integer("sst", sst, 1, 2**40)
    return tst, sst, checks.count(size, -(-target.size // tst), -(-source.size // sst))


def iput(
    target: Array,
    source: Array,
    pe: int,
    tst: int = 1,
    sst: int = 1,
    size: int | None = None,
    ctx: Ctx | None = None,
) -> None:
    """`tst` and `sst` are the strides of the target and the source, in elements."""
    job = current.job
    pe, offset, lane = _place(job, target, source, pe, ctx, is_get=False)
    tst, sst, count = _strides(target, source, tst, sst, size)
    if count:
        values = checks.local_array("source", source, target.dtype)[::sst][:count]
        job.delivery.put_strided(pe, offset, tst * target.itemsize, values, lane)


def iget(
    target: Array,
    source: Array,
    pe: int,
    tst: int = 1,
    sst: int = 1,
    size: int | None = None,
    ctx: Ctx | None = None,
) -> None:
    job = current.job
    pe, offset, _ = _place(job, source, target, pe, ctx, is_get=True)
    tst, sst, count = _strides(target, source, tst, sst, size)
    if count:
        values = checks.local_array("target", target, source.dtype)[::tst][:count]
        job.delivery.get_strided(pe, offset, sst * source.itemsize, values)


# With a signal


def new_signal() -> Array:
    """Collective. Any one symmetric uint64 is a signal, so an element of a larger array serves too."""
    return arrays.zeros(1, np.uint64)


def del_signal(signal: Array) -> None:
    arrays.free(signal)


def signal_offset(job: Job, signal: Array) -> int:
    offset = job.heap.offset_of("signal", signal)
    if signal.dtype != np.uint64 or signal.size != 1 or offset % 8:
        raise BadArgumentError(
            f"the signal is {signal.dtype}{list(signal.shape)}; give one aligned uint64, as from new_signal()"
        )
    return offset


def checked_signal(job: Job, signal: Array, value: Any, sigop: SIGNAL) -> Signal:
    op = AtomicOp.ADD if checks.choice("sigop", sigop, SIGNAL) is SIGNAL.ADD else AtomicOp.SWAP
    return Signal(signal_offset(job, signal), op, checks.integer("value", value, 0, 2**64 - 1))


def signal_fetch(signal: Array) -> int:
    signal_offset(job := current.job, signal)
    return int(atomic_fetch(signal, job.me))


def put_signal(
    target: Array,
    source: Array,
    pe: int,
    signal: Array,
    value: int,
    sigop: SIGNAL,
    size: int | None = None,
    ctx: Ctx | None = None,
) -> None:
    """The data lands, and then the signal is set or added to."""
    job = current.job
    pe, offset, nbytes, lane = _checked(job, target, source, pe, size, ctx, is_get=False)
    job.delivery.put_signal(pe, offset, source, nbytes, checked_signal(job, signal, value, sigop), lane)


def put_signal_nbi(
    target: Array,
    source: Array,
    pe: int,
    signal: Array,
    value: int,
    sigop: SIGNAL,
    size: int | None = None,
    ctx: Ctx | None = None,
) -> None:
    job = current.job
    pe, offset, nbytes, lane = _checked(job, target, source, pe, size, ctx, is_get=False)
    update = checked_signal(job, signal, value, sigop)
    job.delivery.start_put(pe, offset, _apart(job, pe, source, target), nbytes, update, lane)
