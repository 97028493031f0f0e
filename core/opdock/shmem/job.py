"""Join this process to a job, and leave the job at exit or after a failure."""

import atexit
import importlib.util
import io
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from functools import cached_property
from types import TracebackType
from typing import NoReturn

from opdock.plugin import Error, Shortcuts, Status, UnsupportedError
from opdock.runtime import device as devices
from opdock.runtime.context import Context
from opdock.shmem import segments, settings
from opdock.shmem.delayed_puts import LateDelivery
from opdock.shmem.errors import JobError
from opdock.shmem.groups import Groups, collective_call
from opdock.shmem.heap import Heap
from opdock.shmem.segments import State
from opdock.shmem.transports.base import Delivery, Transport
from opdock.shmem.transports.shared_memory import SharedMemory
from opdock.shmem.waiting import Waiter, WaitReason

GRACE_SECONDS = 1.0
"""The time that the other PEs get to raise and end by themselves, once one has failed."""


class Job:
    """This PE's share of a job: its device, transport, heap and teams."""

    def __init__(self) -> None:
        timeout = settings.timeout()
        self.device = devices.open()
        self._abort_mpi: Callable[[int], None] | None = None
        self.transport = transport = self._connect(timeout)
        self.me, self.n_pes = transport.me, transport.n_pes
        self.heap = Heap(transport.segment, transport.address)
        self.waiter = Waiter(transport, timeout)
        self.late = LateDelivery(transport, self.waiter) if self.device._context.observer else None
        self.delivery: Delivery = self.late or transport
        self.waiter.delivery = self.delivery
        self.shortcuts = Shortcuts()
        if isinstance(transport, SharedMemory) and not self.late:
            self.shortcuts = transport.shortcuts(self.heap.blocks)
        self.groups = Groups(transport, self.waiter)
        self.world = self.groups.world
        self.streaming_devices: weakref.WeakSet[Context] = weakref.WeakSet([self.device._context])
        self.lock_tickets: dict[int, int] = {}
        """The tickets that this PE keeps after a wait for a lock has failed, by the lock's offset."""
        self._has_failed = False

    def _connect(self, timeout: float | None) -> Transport:
        """Choose the transport by how this process was started, and connect to the other PEs."""
        forces_mpi = settings.forces_mpi() and settings.JOINED_VARIABLE not in os.environ
        if place := settings.spawn_arguments():
            descriptor, me, n_pes = place
            os.set_inheritable(descriptor, False)
        elif settings.is_under_launcher() or forces_mpi:
            if not importlib.util.find_spec("mpi4py"):
                raise UnsupportedError(
                    "a job under mpiexec or srun needs mpi4py; install opdock with its `mpi` extra",
                    code=Status.SHMEM_BOOTSTRAP_FAILED,
                )
            from opdock.shmem.transports import mpi  # importing it starts MPI

            if stated := settings.launcher_size():
                mpi.require_all_ranks(stated)
            self._abort_mpi = mpi.abort
            if forces_mpi or not (memory := mpi.memory_on_one_host(settings.heap_bytes())):
                return mpi.MpiWindow(settings.heap_bytes())
            descriptor, me, n_pes = memory
        else:
            descriptor, me, n_pes = segments.create_memory(1, settings.heap_bytes()), 0, 1
        return SharedMemory(descriptor, me, n_pes, self.device, timeout)

    def begin(self) -> None:
        """Wait for all PEs, and check that they have the same backend and heap size."""
        if self.n_pes > 1 or self._abort_mpi:
            os.environ[settings.JOINED_VARIABLE] = "1"
        if self.n_pes > 1 and isinstance(sys.stdout, io.TextIOWrapper):
            # So that lines stay whole, and a kill loses none.
            sys.stdout.reconfigure(line_buffering=True, write_through=False)
        self.world.barrier(
            collective_call(f"init on {self.device.backend}, with a heap of {self.heap.nbytes:,} bytes")
        )

    def quiet_all(self) -> None:
        for ctx_id in self.delivery.active_ctx_ids:
            self.delivery.quiet(ctx_id)

    def fail(self, error: BaseException) -> None:
        """Tell the other PEs that this one has failed, so that their waits raise."""
        if not self._has_failed:
            self._has_failed = True
            first_line = str(error).partition("\n")[0]
            self.waiter.publish_exit(
                State.FAILED, f"raised {type(error).__name__}{': ' * bool(first_line)}{first_line}"
            )
            if self._abort_mpi:  # other threads may keep this process from its exit
                threading.Thread(target=self.exit_all, args=[1, GRACE_SECONDS], daemon=True).start()

    def end(self, how: str, waits_for_others: bool) -> None:
        """Finish this PE's work and leave the job. `how` follows "PE 2" in the others' messages."""
        for context in list(self.streaming_devices):
            if not context.closed_because:
                context.drain()
                context.report_failures()
        self.quiet_all()
        self.waiter.publish_exit(State.ENDED, how)
        if waits_for_others:
            running = list(range(self.n_pes))

            def all_have_ended() -> bool:
                while running and self.waiter.status_of(running[-1])["state"] == State.ENDED:
                    running.pop()
                return not running

            self.waiter.until(all_have_ended, lambda: WaitReason("for the others to end", is_timed=False))
        if self.late:
            self.late.close()
        self.transport.close()

    def end_at_exit(self) -> None:
        """End as the process exits. Only under MPI does it wait for the others, as a window dies with it."""
        if not self._has_failed:
            try:
                self.end("has exited", waits_for_others=bool(self._abort_mpi))
            except (Error, KeyboardInterrupt) as error:
                sys.excepthook(type(error), error, error.__traceback__)
                self.fail(error)
                self.exit_all(1, GRACE_SECONDS)  # nothing else can change the exit status now
        elif self._abort_mpi:
            self.exit_all(1, GRACE_SECONDS)

    def exit_all(self, status: int, grace: float = 0.0) -> NoReturn:
        sys.stdout.flush()
        sys.stderr.flush()
        if self._abort_mpi:
            time.sleep(grace)
            self._abort_mpi(status)
        os._exit(status)


class JobHolder:
    """The holder of the process's job, which starts when it is first asked for."""

    def __init__(self) -> None:
        self._unusable_because: str | None = None
        self._starting = threading.RLock()
        self._excepthook = sys.excepthook

    @cached_property
    def job(self) -> Job:
        with self._starting:
            if self._unusable_because:
                raise JobError(
                    f"SHMEM cannot be used {self._unusable_because}", code=Status.SHMEM_NOT_INITIALISED
                )
            if job := self.running:
                return job
            self.job = job = Job()
            self._excepthook, sys.excepthook = sys.excepthook, self._on_uncaught_exception
            atexit.register(self._at_exit)
            os.register_at_fork(after_in_child=self._forget_in_child)
            job.begin()
            return job

    @property
    def running(self) -> Job | None:
        """The job if it has started, and otherwise None."""
        return vars(self).get("job")

    def finalize(self) -> None:
        if job := self.running:
            job.end("has called finalize", waits_for_others=True)
            self._forget("after finalize(); call that last")

    def _forget(self, because: str) -> None:
        self._unusable_because = because
        vars(self).pop("job", None)

    def _forget_in_child(self) -> None:
        self._forget("in a forked child of a PE; make the call in the PE itself")

    def _on_uncaught_exception(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        self._excepthook(kind, error, trace)
        if (job := self.running) and not hasattr(sys, "ps1"):  # at a prompt, the program goes on
            job.fail(error)

    def _at_exit(self) -> None:
        if job := self.running:
            if (
                (error := getattr(sys, "last_value", None))
                and sys.excepthook != self._on_uncaught_exception
                and job.n_pes > 1
            ):
                job.fail(error)
            job.end_at_exit()


current = JobHolder()
