"""Write the inputs and outputs of marked launches to .npz files."""

import itertools
import json
import math
import os
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np

from opdock.plugin import ND, ArgumentError, ParameterKind, StepKind, TensorSpec
from opdock.runtime.driver.connection import Connection
from opdock.runtime.execution.commands import BufferRef, Command, HostCall
from opdock.runtime.execution.executable import Executable
from opdock.runtime.memory import transfers
from opdock.runtime.memory.leases import Region
from opdock.runtime.memory.transfers import Array
from opdock.runtime.scheduling.tasks import Task, TaskList
from opdock.runtime.support.text import file_stem

FORMAT_VERSION = 1
DumpMode = Literal["input", "output", "all"]
DumpData = Literal["tensor", "stats"]
Arrays = dict[str, tuple[Array, TensorSpec]]
Operands = Mapping[str, tuple[int, TensorSpec]]
"""The number of each tensor's binding and its spec, by its name in the dump."""


class Dumper:
    """Writes the files of one block of `Device.dump`."""

    def __init__(
        self, connection: Connection, folder: str | os.PathLike[str], mode: DumpMode, data: DumpData
    ) -> None:
        for name, value, choices in (("mode", mode, DumpMode), ("data", data, DumpData)):
            if value not in get_args(choices):
                raise ArgumentError(f"{name} is {value!r}; choose one of {get_args(choices)}")
        try:
            Path(folder).mkdir(parents=True, exist_ok=True)
        except (OSError, TypeError, ValueError) as error:
            raise ArgumentError(f"cannot dump to {str(folder)!r}: {error}; give a writable folder") from error
        self.mode = mode
        self._connection = connection
        self.files: list[Path] = []
        self.inputs: weakref.WeakKeyDictionary[TaskList, Arrays] = weakref.WeakKeyDictionary()
        self._folder = Path(folder).resolve()
        self._data = data
        self._numbers = itertools.count()

    def traced(self, executable: Executable, stream: str) -> Executable:
        """Return the same commands, for one run in which the marked launches are dumped here."""
        commands = [
            replace(x, action=replace(x.action, dumper=self))
            if isinstance(x, HostCall) and isinstance(x.action, _DumpAction)
            else x
            for x in executable.commands
        ]
        return executable if commands == [*executable.commands] else Executable(self._connection, commands)

    def write(self, name: str, task: Task, arrays: Arrays) -> None:
        header = {
            "format_version": FORMAT_VERSION,
            "name": name,
            "launched_at": "{}:{}".format(*task.site),
            "time": time.time(),
            "tensors": {key: _statistics(*entry) for key, entry in arrays.items()},
        }
        entries: dict[str, Any] = {
            key: array.astype(np.float32) if array.dtype.name == "bfloat16" else array  # which .npy lacks
            for key, (array, _) in arrays.items()
            if self._data == "tensor"
        }
        stem = file_stem(name)
        for number in self._numbers:  # past the files of earlier dumps, which stay as they are
            path = self._folder / f"{number:06}.{stem}.npz"
            try:
                with path.open("xb") as file:
                    np.savez(file, header=json.dumps(header), **entries)
            except FileExistsError:
                continue
            except OSError:
                path.unlink(missing_ok=True)
                raise
            self.files.append(path)
            return


@dataclass(frozen=True)
class _DumpAction:
    """The action of a command of a dump. It does nothing unless it was queued inside `Device.dump`."""

    function: Callable[[Dumper, Task, Sequence[Region]], None]
    dumper: Dumper | None = None

    def __call__(self, task: Task, *regions: Region) -> None:
        if self.dumper:
            self.function(self.dumper, task, regions)


def _statistics(array: Array, spec: TensorSpec) -> dict[str, Any]:
    finite = array[np.isfinite(array)]
    summary = dict.fromkeys(("min", "max", "mean"))
    if finite.size:
        mean = float(np.sum(np.divide(finite, finite.size, dtype=np.float64)))
        summary = {
            "min": finite.min(keepdims=True).item(),
            "max": finite.max(keepdims=True).item(),
            "mean": mean,
        }
    counts = {"nan": np.isnan(array), "neg_inf": array == -math.inf, "pos_inf": array == math.inf}
    described = {
        "dtype": spec.dtype.name,
        "shape": spec.shape,
        "format": spec.format.name,
        "nbytes": spec.nbytes,
    }
    return (
        described | {"count": array.size} | summary | {key: int(hits.sum()) for key, hits in counts.items()}
    )


def with_dump(
    connection: Connection,
    name: str,
    commands: Sequence[Command],
    inputs: Operands,
    outputs: Operands,
    results: Callable[[Sequence[Region]], Arrays] | None = None,
) -> list[Command]:
    """Return a marked launch's commands, between one that reads its inputs and one that writes the file.

    `results` reads the outputs in place of the dump, if their shapes depend on the data.
    """

    def read(role: str, operands: Operands, regions: Sequence[Region]) -> Arrays:
        return {
            f"{role}_{key}": (transfers.read(connection, region, _as_stored(spec)), spec)
            for (key, (_, spec)), region in zip(operands.items(), regions, strict=True)
        }

    def before(dumper: Dumper, task: Task, regions: Sequence[Region]) -> None:
        dumper.inputs[task.timeline] = read("input", inputs, regions) if dumper.mode != "output" else {}

    def after(dumper: Dumper, task: Task, regions: Sequence[Region]) -> None:
        arrays = dumper.inputs.pop(task.timeline)
        if dumper.mode != "input":
            arrays |= results(regions) if results else read("output", outputs, regions)
        dumper.write(name, task, arrays)

    first, last = (
        HostCall(
            name=f"the dump of {name}",
            action=_DumpAction(function),
            buffers=tuple(
                BufferRef(i, 0, x.nbytes, ParameterKind.IN, x.dtype.itemsize) for i, x in operands.values()
            ),
            kind=StepKind.DUMP,
        )
        for function, operands in ((before, inputs), (after, outputs))
    )
    return [first, *commands, last]


def numbered(inputs: Sequence[TensorSpec | None], outputs: Sequence[TensorSpec]) -> tuple[Operands, Operands]:
    """Return an operator's inputs and outputs by position. The inputs that are present are bound first."""
    numbers = itertools.count()
    before, after = (
        {str(i): (next(numbers), x) for i, x in enumerate(specs) if x} for specs in (inputs, outputs)
    )
    return before, after


def with_updated(inputs: Operands, outputs: Operands, updates: Sequence[int]) -> Operands:
    """Return an operator's outputs, followed by the inputs at these positions, which it changes."""
    updated = [inputs[str(position)] for position in updates if str(position) in inputs]
    return {str(number): operand for number, operand in enumerate([*outputs.values(), *updated])}


def _as_stored(spec: TensorSpec) -> TensorSpec:
    return spec if spec.format is ND else TensorSpec((spec.format.stored_size(spec.shape),), spec.dtype)
