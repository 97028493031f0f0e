"""A model's or a plan's counted hold on its binaries."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from opdock.kernels.binaries.values import KernelBinary, KernelTask
from opdock.plugin import ArgumentError, EntryPoint, Magic, Status
from opdock.runtime.loading.binary_store import BinaryKey, BinaryStore, LoadedBinary, Registration

ATOMIC_PREFIX = "_atomic"
SLICE_PREFIX = "_thread_"
_PREFIXES = {"": None, "_mix_aic": Magic.ELF_AICUBE, "_mix_aiv": Magic.ELF_AIVEC, "_mix_enhanced": Magic.ELF}
"""The prefixes that a task may have, each with the magic that it imposes."""

_model_ids = itertools.count(1)


class KernelHandle:
    """Keeps binaries loaded until it is cleaned or dropped. It does not keep the device open."""

    def __init__(self, device: Any) -> None:
        if not hasattr(device, "_context"):
            raise ArgumentError(f"device is {device!r}; give one from od.open()")
        self.model_id = next(_model_ids)
        self._store: BinaryStore = device._context.binaries
        self._connection = self._store.connection
        self._counts = self._store.new_counts()
        self._held: dict[BinaryKey, LoadedBinary] = {}

    @property
    def binaries(self) -> list[Registration]:
        """The binaries that it holds, with its own references to each."""
        with self._store.lock:
            held = {} if self._connection.closed_because else self._held
            return [Registration(key, loaded.binary, self._counts[key]) for key, loaded in held.items()]

    def register(self, *tasks: KernelTask) -> None:
        """Take one reference to each of the tasks' binaries, and load those that are new. All, or none.

        Raises:
            ArgumentError: If a task is malformed.
            PackageError: If a binary cannot be loaded here, or differs from one that has the same key.
        """
        self._register(tasks)

    def _register(self, tasks: Sequence[KernelTask]) -> list[list[LoadedBinary]]:
        """Register the tasks. Return for each its loaded `binaries`, and then its `atomic_cleans`."""
        self._connection.check_open()
        wanted = [list(self._keyed(task)) for task in tasks]
        acquired: dict[BinaryKey, LoadedBinary] = {}
        try:
            for key, binary in itertools.chain(*wanted):
                acquired[key] = self._store.acquire(key, binary)
        except Exception:
            acquired.clear()
            self._store.unload_dropped()
            raise
        added = Counter(key for key, _ in itertools.chain(*wanted))
        with self._store.lock:
            counts = {key: self._counts[key] + count for key, count in added.items()}
            self._held |= acquired
            dict.update(self._counts, counts)  # unlike the Counter's own, this cannot be interrupted
        return [[acquired[key] for key, _ in entries] for entries in wanted]

    def entry_points(self, task: KernelTask, name_or_key: str | int) -> list[EntryPoint]:
        """Return the (address, prefetch count) pairs of a function of a task that is registered here.

        Raises:
            ArgumentError: If the task is not registered, or has no function of this name or tiling key.
        """
        self._connection.check_open()
        for key, binary in self._keyed(task):
            for function in binary.functions:
                names = function.symbol, function.name
                if name_or_key in names or (name_or_key == function.tiling_key and not key.is_atomic):
                    return list(self._loaded(task, key, binary).functions[function.symbol].entry_points)
        raise ArgumentError(
            f"the task {task.op_name} has no function {name_or_key!r}; "
            "give a name or tiling key from its binaries",
            code=Status.ENGINE_INTERNAL_ERROR,
        )

    def clean(self) -> None:
        """Give back all of its references. Safe to repeat, and while work is queued."""
        with self._store.lock:
            self._held = {}
            self._counts.clear()
        if not self._connection.closed_because:
            self._store.poll()

    def _loaded(self, task: KernelTask, key: BinaryKey, binary: KernelBinary) -> LoadedBinary:
        if (loaded := self._held.get(key)) is None or not loaded.is_of(binary):
            raise ArgumentError(
                f"the task {task.op_name} is not registered with this handle; register it first",
                code=Status.ENGINE_INTERNAL_ERROR,
            )
        return loaded

    def _keyed(self, task: KernelTask) -> Iterator[tuple[BinaryKey, KernelBinary]]:
        _check(task)
        if not task.is_device_task:
            return
        prefix, magic = (SLICE_PREFIX, None) if task.is_sliced else (task.prefix, _PREFIXES[task.prefix])
        for position, binary in enumerate((*task.binaries, *task.atomic_cleans)):
            name = binary.id or (self._connection.session_id, self.model_id, task.op_name, position)
            if position >= len(task.binaries):
                yield BinaryKey(name, ATOMIC_PREFIX, True), binary
            else:
                yield BinaryKey(name, prefix, False), replace(binary, magic=magic) if magic else binary


def _check(task: KernelTask) -> None:
    if not isinstance(task, KernelTask):
        raise ArgumentError(
            f"{task!r} is not a KernelTask; take one from a plan's tasks",
            code=Status.ENGINE_INVALID_PARAMETER,
        )
    code = Status.ENGINE_INVALID_PARAMETER
    binaries = [
        binary
        for group in (task.binaries, task.atomic_cleans)
        for binary in (group if isinstance(group, tuple | list) else [None])
    ]
    if not all(isinstance(binary, KernelBinary) and isinstance(binary.image, bytes) for binary in binaries):
        problem = "has what is not a KernelBinary of bytes; give tuples of those, from a plan's tasks"
    elif strange := [binary.magic for binary in binaries if not isinstance(binary.magic, Magic)]:
        problem = f"has a binary with the magic {strange[0]!r}; give an opdock.plugin.Magic"
    elif task.prefix not in _PREFIXES:
        problem = f"has the prefix {task.prefix!r}; choose one of {list(_PREFIXES)}"
    elif len(task.binaries) not in ((2,) if task.is_sliced else (0, 1)):
        problem, code = (
            f"has {len(task.binaries)} binaries; give it one, or a sliced one its body and its tail",
            Status.ENGINE_INTERNAL_ERROR,
        )
    else:
        return
    raise ArgumentError(f"the task {task.op_name} {problem}", code=code)
