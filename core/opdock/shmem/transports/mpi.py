"""Join a job that mpiexec starts, and reach other hosts by MPI's one-sided calls on one window."""

import mmap
import os
import threading
from collections.abc import Callable, Sequence

import numpy as np
from mpi4py import MPI

from opdock.plugin import Arrival, AtomicOp, Status, UnsupportedError
from opdock.shmem import segments
from opdock.shmem.checks import Array
from opdock.shmem.errors import JobError
from opdock.shmem.settings import LauncherSize
from opdock.shmem.transports.base import Barrier, Signal, bytes_of

PROGRESS_SECONDS = 0.001
MAX_MESSAGE_BYTES = 2**30
"""A transfer is cut into pieces of this size, since before MPI 4 a count is a C int."""
_OPS = {
    AtomicOp.FETCH: MPI.NO_OP,
    AtomicOp.SWAP: MPI.REPLACE,
    AtomicOp.ADD: MPI.SUM,
    AtomicOp.AND: MPI.BAND,
    AtomicOp.OR: MPI.BOR,
    AtomicOp.XOR: MPI.BXOR,
}


def abort(status: int) -> None:
    MPI.COMM_WORLD.Abort(status)


def require_all_ranks(stated: LauncherSize) -> None:
    """Raise unless MPI joined the ranks. Under a launcher that it cannot talk to, each would run alone."""
    if MPI.COMM_WORLD.size == 1 < stated.ranks:
        raise JobError(
            f"{stated.variable} is {stated.ranks}, but MPI sees this process alone; start the job with the "
            "mpiexec of the MPI that mpi4py uses, or with srun --mpi=pmi2 or --mpi=pmix; "
            f"to run the processes as separate jobs, unset {stated.variable}",
            code=Status.SHMEM_BOOTSTRAP_FAILED,
        )


def memory_on_one_host(heap_bytes: int) -> tuple[int, int, int] | None:
    """Return a descriptor of new shared memory, this rank and the rank count, or None across hosts."""
    world = MPI.COMM_WORLD
    host = world.Split_type(MPI.COMM_TYPE_SHARED)
    is_one_host = host.Get_size() == world.size
    host.Free()
    if not is_one_host:
        return None
    descriptor = segments.create_memory(world.size, heap_bytes) if world.rank == 0 else -1
    path, inode = world.bcast(
        (f"/proc/{os.getpid()}/fd/{descriptor}", os.fstat(descriptor).st_ino) if world.rank == 0 else None
    )
    is_visible = os.path.exists(path) and os.stat(path).st_ino == inode  # noqa: PTH116
    descriptor = os.open(path, os.O_RDWR) if world.rank and is_visible else descriptor
    if not all(world.allgather(is_visible)):
        raise JobError(
            "the ranks share a host, but cannot open each other's memory; set OPDOCK_SHMEM_TRANSPORT=mpi",
            code=Status.SHMEM_BOOTSTRAP_FAILED,
        )
    return descriptor, world.rank, world.size


class MpiWindow:
    """The transport over MPI. It serves ranks of one host too, as only MPI's atomics exclude MPI's."""

    def __init__(self, heap_bytes: int) -> None:
        if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
            raise UnsupportedError(
                "SHMEM needs MPI_THREAD_MULTIPLE; leave mpi4py.rc.thread_level at its default",
                code=Status.SHMEM_BOOTSTRAP_FAILED,
            )
        self._world = MPI.COMM_WORLD.Dup()
        self.me, self.n_pes = self._world.rank, self._world.size
        self.mapped = [self.me]
        # The memory is ours and not MPI's, so that arrays outlive the window.
        self.segment = np.frombuffer(
            mmap.mmap(-1, segments.segment_bytes(heap_bytes), mmap.MAP_PRIVATE), np.uint8
        )
        self._window = MPI.Win.Create(self.segment, 1, comm=self._world)
        self._window.Lock_all(MPI.MODE_NOCHECK)
        self._in_flight: dict[int, list[Array]] = {}
        self._flushing = threading.Lock()
        self._is_closing = threading.Event()
        self._progress = threading.Thread(target=self._make_progress, name="opdock-mpi", daemon=True)
        self._progress.start()

    @staticmethod
    def address(array: Array) -> int:
        return array.ctypes.data

    def prepare_channels(self) -> None:
        """Do nothing, since MPI has non-blocking transfers of its own."""

    def segment_of(self, pe: int) -> Array:
        return self.segment

    def put(self, pe: int, offset: int, source: Array, nbytes: int, ctx_id: int = 0) -> None:
        self._issue(self._window.Put, pe, offset, source, nbytes)
        self._window.Flush(pe)

    def get(self, pe: int, offset: int, target: Array, nbytes: int) -> None:
        self._issue(self._window.Get, pe, offset, target, nbytes)
        self._window.Flush(pe)

    def put_strided(self, pe: int, offset: int, stride: int, source: Array, ctx_id: int = 0) -> None:
        self._strided(self._window.Put, pe, offset, stride, np.ascontiguousarray(source))

    def get_strided(self, pe: int, offset: int, stride: int, target: Array) -> None:
        packed = np.empty(target.shape, target.dtype)
        self._strided(self._window.Get, pe, offset, stride, packed)
        target[:] = packed

    def put_signal(
        self, pe: int, offset: int, source: Array, nbytes: int, signal: Signal, ctx_id: int = 0
    ) -> None:
        self.put(pe, offset, source, nbytes)
        self.atomic(pe, signal.offset, signal.op, 8, signal.value)

    def start_put(
        self, pe: int, offset: int, source: Array, nbytes: int, signal: Signal | None, ctx_id: int
    ) -> None:
        if signal:  # MPI orders nothing after a put but by completing it
            self.put_signal(pe, offset, source, nbytes, signal)
        else:
            self._issue(self._window.Put, pe, offset, source, nbytes)
            self._in_flight.setdefault(ctx_id, []).append(source)

    def start_get(self, pe: int, offset: int, target: Array, nbytes: int, ctx_id: int) -> None:
        self._issue(self._window.Get, pe, offset, target, nbytes)
        self._in_flight.setdefault(ctx_id, []).append(target)

    def atomic(
        self, pe: int, offset: int, op: int, nbytes: int, value: int, expected: int = 0, ctx_id: int = 0
    ) -> int:
        words = np.array([value % 256**nbytes, expected % 256**nbytes, 0], f"u{nbytes}")
        operand, compared, old = words[:1], words[1:2], words[2:]
        if op == AtomicOp.COMPARE_SWAP:
            self._window.Compare_and_swap(operand, compared, old, pe, offset)
        else:
            self._window.Fetch_and_op(operand, old, pe, offset, _OPS[AtomicOp(op)])
        self._window.Flush(pe)
        return int(old[0])

    def quiet(self, ctx_id: int) -> None:
        with self._flushing:
            if held := self._in_flight.get(ctx_id):
                count = len(held)
                self._window.Flush_all()
                del held[:count]

    fence = quiet

    @property
    def active_ctx_ids(self) -> list[int]:
        return list(self._in_flight)

    @property
    def is_busy(self) -> bool:
        return False

    def refresh(self) -> None:
        self._world.Iprobe()
        self._window.Sync()

    def barrier(self, members: Sequence[int], slot: int) -> Barrier:
        everyone = self._world.Get_group()
        group = everyone.Incl(list(members))
        team = self._world.Create_group(group, slot)
        group.Free()
        everyone.Free()
        counts = self.segment[segments.TEAMS + slot * segments.TEAM_BYTES :][:8].view(np.int64)
        extremes = np.zeros(2, np.int64)
        requests: dict[int, MPI.Request] = {}

        def arrive(count: int, call: int) -> int:
            if count not in requests:
                self._window.Sync()
                counts[0], extremes[:] = count, (call, -call)
                requests[count] = team.Iallreduce(MPI.IN_PLACE, extremes, MPI.MAX)
            if not requests[count].Test():
                return Arrival.WAITING
            del requests[count]
            self._window.Sync()
            return Arrival.AGREED if extremes[0] == -extremes[1] else Arrival.MISMATCH

        return Barrier(arrive, team.Free)

    def reduce(
        self,
        op: str,
        dtype: np.dtype[np.generic],
        members: Sequence[int],
        target: int,
        source: int,
        count: int,
    ) -> bool:
        return False

    def close(self) -> None:
        self._is_closing.set()
        self._progress.join()
        self._window.Unlock_all()
        self._window.Free()

    def _make_progress(self) -> None:
        """Keep calling MPI: without RDMA, it serves a remote access only while its target is in a call."""
        while not self._is_closing.wait(PROGRESS_SECONDS):
            self._world.Iprobe()

    def _issue(self, call: Callable[..., None], pe: int, offset: int, local: Array, nbytes: int) -> None:
        data = bytes_of(local, nbytes)
        if pe == self.me:  # MPI aborts if the two sides overlap
            own = self.segment[offset : offset + nbytes]
            np.copyto(*((own, data) if call == self._window.Put else (data, own)))
            return
        for start in range(0, nbytes, MAX_MESSAGE_BYTES):
            call([data[start : start + MAX_MESSAGE_BYTES], MPI.BYTE], pe, offset + start)

    def _strided(self, call: Callable[..., None], pe: int, offset: int, stride: int, packed: Array) -> None:
        layout = MPI.BYTE.Create_hvector(packed.size, packed.itemsize, stride).Commit()
        call([packed.view(np.uint8), MPI.BYTE], pe, (offset, 1, layout))
        self._window.Flush(pe)
        layout.Free()
