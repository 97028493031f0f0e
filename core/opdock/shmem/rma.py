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


def _checked_transfer(
    job: Job, remote: Array, local: Array, pe: int, size: int | None, ctx: Ctx | None, is_get: bool
) -> tuple[int, int, int, int]:
    """Check a contiguous transfer, and return its PE, offset, bytes and context id."""
    pe, offset, ctx_id = _checked_sides(job, remote, local, pe, ctx, is_get)
    if is_get:  # a part of a remote array is often all that is wanted
        count = checks.count(size, local.size, remote.size)
    else:
        count = checks.whole_count(size, remote.size, local.size)
    return pe, offset, count * local.itemsize, ctx_id


def _checked_sides(
    job: Job, remote: Array, local: Array, pe: int, ctx: Ctx | None, is_get: bool
) -> tuple[int, int, int]:
    """Check the two sides of a transfer, and return the remote one's PE and offset, and the context id."""
    offset = job.heap.offset_of("source" if is_get else "target", remote)
    checks.local_array("target" if is_get else "source", local, remote.dtype, is_get)
    checks.require_one_order(remote, local)
    pe, ctx_id = route(job, pe, ctx)
    return pe, offset, ctx_id


def put(target: Array, source: Array, pe: int, size: int | None = None, ctx: Ctx | None = None) -> None:
    """Copy a local array to a PE. The source is free on return; the data has surely landed after a quiet.

    Args:
        target: The symmetric array to write on that PE.
        source: The local array to send.
        pe: The other PE's number in the context's team.
        size: How many elements. By default the whole source, which must fit.
        ctx: The context, or None for the default.

    Raises:
        ArgumentError: If an argument is wrong.
    """
    job = current.job
    try:
        sends_all = size is None and source.size <= target.size
    except AttributeError:  # one of them is no array, which the full check explains
        sends_all = False
    if sends_all and ctx is None and job.shortcuts.put(target, source, pe):
        return
    pe, offset, nbytes, ctx_id = _checked_transfer(job, target, source, pe, size, ctx, is_get=False)
    job.delivery.put(pe, offset, source, nbytes, ctx_id)


def get(target: Array, source: Array, pe: int, size: int | None = None, ctx: Ctx | None = None) -> None:
    """Copy a PE's array into a local one, and wait until the data is here.

    Args:
        target: The local array to fill.
        source: The symmetric array to read on that PE.
        pe: The other PE's number in the context's team.
        size: How many elements. By default as many as the smaller side has.
        ctx: The context, or None for the default.

    Raises:
        ArgumentError: If an argument is wrong.
    """
    job = current.job
    if size is None and ctx is None and job.shortcuts.get(target, source, pe):
        return
    pe, offset, nbytes, _ = _checked_transfer(job, source, target, pe, size, ctx, is_get=True)
    job.delivery.get(pe, offset, target, nbytes)


def put_nbi(target: Array, source: Array, pe: int, size: int | None = None, ctx: Ctx | None = None) -> None:
    """Start a `put`, without blocking. The source must stay as it is until a quiet.

    Args:
        target: The symmetric array to write on that PE.
        source: The local array to send.
        pe: The other PE's number in the context's team.
        size: How many elements. By default the whole source, which must fit.
        ctx: The context, or None for the default.

    Raises:
        ArgumentError: If an argument is wrong.
    """
    job = current.job
    pe, offset, nbytes, ctx_id = _checked_transfer(job, target, source, pe, size, ctx, is_get=False)
    job.delivery.start_put(pe, offset, _source_without_overlap(job, pe, source, target), nbytes, None, ctx_id)


def get_nbi(target: Array, source: Array, pe: int, size: int | None = None, ctx: Ctx | None = None) -> None:
    """Start a `get`, without blocking. The target holds the data after a quiet.

    Args:
        target: The local array to fill.
        source: The symmetric array to read on that PE.
        pe: The other PE's number in the context's team.
        size: How many elements. By default as many as the smaller side has.
        ctx: The context, or None for the default.

    Raises:
        ArgumentError: If an argument is wrong.
    """
    job = current.job
    pe, offset, nbytes, ctx_id = _checked_transfer(job, source, target, pe, size, ctx, is_get=True)
    if pe == job.me and np.may_share_memory(target, source):
        job.delivery.get(pe, offset, target, nbytes)
    else:
        job.delivery.start_get(pe, offset, target, nbytes, ctx_id)


def _source_without_overlap(job: Job, pe: int, source: Array, target: Array) -> Array:
    """Copy a source that overlaps its target, as a copy in chunks would read what it has overwritten."""
    return source.copy("K") if pe == job.me and np.may_share_memory(source, target) else source


def _checked_strides(
    target: Array, source: Array, tst: int, sst: int, size: int | None
) -> tuple[int, int, int]:
    """Return both strides, and how many elements to move."""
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
    """Copy evenly spaced elements to a PE, as `put` does.

    Args:
        target: The symmetric array to write on that PE.
        source: The local array to send.
        pe: The other PE's number in the context's team.
        tst: The target's stride, in elements.
        sst: The source's stride, in elements.
        size: How many elements. By default as many as the smaller side has.
        ctx: The context, or None for the default.

    Raises:
        ArgumentError: If an argument is wrong.
    """
    job = current.job
    pe, offset, ctx_id = _checked_sides(job, target, source, pe, ctx, is_get=False)
    tst, sst, count = _checked_strides(target, source, tst, sst, size)
    if count:
        values = checks.local_array("source", source, target.dtype)[::sst][:count]
        job.delivery.put_strided(pe, offset, tst * target.itemsize, values, ctx_id)


def iget(
    target: Array,
    source: Array,
    pe: int,
    tst: int = 1,
    sst: int = 1,
    size: int | None = None,
    ctx: Ctx | None = None,
) -> None:
    """Copy evenly spaced elements from a PE, as `get` does.

    Args:
        target: The local array to fill.
        source: The symmetric array to read on that PE.
        pe: The other PE's number in the context's team.
        tst: The target's stride, in elements.
        sst: The source's stride, in elements.
        size: How many elements. By default as many as the smaller side has.
        ctx: The context, or None for the default.

    Raises:
        ArgumentError: If an argument is wrong.
    """
    job = current.job
    pe, offset, _ = _checked_sides(job, source, target, pe, ctx, is_get=True)
    tst, sst, count = _checked_strides(target, source, tst, sst, size)
    if count:
        values = checks.local_array("target", target, source.dtype)[::tst][:count]
        job.delivery.get_strided(pe, offset, sst * source.itemsize, values)


# With a signal


def new_signal() -> Array:
    """Allocate a signal. This call is collective.

    Returns:
        A symmetric array of one uint64, which is 0. One element of a larger such array is a signal too.
    """
    return arrays.zeros(1, np.uint64)


def del_signal(signal: Array) -> None:
    """Free a signal. This call is collective.

    Args:
        signal: A signal from `new_signal`.

    Raises:
        ArgumentError: If it is not symmetric, or was freed.
    """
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
    """Read this PE's own copy of a signal atomically.

    Args:
        signal: One symmetric uint64.

    Returns:
        Its value.

    Raises:
        ArgumentError: If it is no signal.
    """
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
    """Do a `put`, and update a signal on the same PE once the data has landed.

    Args:
        target: The symmetric array to write on that PE.
        source: The local array to send.
        pe: The other PE's number in the context's team.
        signal: The signal to update on that PE.
        value: The operand of the update.
        sigop: `SIGNAL_SET` or `SIGNAL_ADD`.
        size: How many elements. By default the whole source, which must fit.
        ctx: The context, or None for the default.

    Raises:
        ArgumentError: If an argument is wrong.
    """
    job = current.job
    pe, offset, nbytes, ctx_id = _checked_transfer(job, target, source, pe, size, ctx, is_get=False)
    job.delivery.put_signal(pe, offset, source, nbytes, checked_signal(job, signal, value, sigop), ctx_id)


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
    """Start a `put_signal`, without blocking. The source must stay as it is until a quiet.

    Args:
        target: The symmetric array to write on that PE.
        source: The local array to send.
        pe: The other PE's number in the context's team.
        signal: The signal to update on that PE.
        value: The operand of the update.
        sigop: `SIGNAL_SET` or `SIGNAL_ADD`.
        size: How many elements. By default the whole source, which must fit.
        ctx: The context, or None for the default.

    Raises:
        ArgumentError: If an argument is wrong.
    """
    job = current.job
    pe, offset, nbytes, ctx_id = _checked_transfer(job, target, source, pe, size, ctx, is_get=False)
    update = checked_signal(job, signal, value, sigop)
    job.delivery.start_put(
        pe, offset, _source_without_overlap(job, pe, source, target), nbytes, update, ctx_id
    )
