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
from opdock.runtime.context import Context
from opdock.runtime.execution.commands import Step, Work
from opdock.runtime.memory import transfers
from opdock.runtime.memory.transfers import Array
from opdock.runtime.scheduling.tasks import Task
from opdock.runtime.scheduling.timeline import Timeline
from opdock.runtime.support.text import file_stem
from opdock.runtime.tensors.tensor import Tensor

FORMAT_VERSION = 1
DumpMode = Literal["input", "output", "all"]
DumpData = Literal["tensor", "stats"]
Arrays = dict[str, tuple[Array, TensorSpec]]


class Dumper:
    def __init__(self, folder: str | os.PathLike[str], mode: DumpMode, data: DumpData) -> None:
        for name, value, choices in (("mode", mode, DumpMode), ("data", data, DumpData)):
            if value not in get_args(choices):
                raise ArgumentError(f"{name} is {value!r}; choose one of {get_args(choices)}")
        try:
            Path(folder).mkdir(parents=True, exist_ok=True)
        except (OSError, TypeError, ValueError) as error:
            raise ArgumentError(f"cannot dump to {str(folder)!r}: {error}; give a writable folder") from error
        self.mode = mode
        self.files: list[Path] = []
        self.inputs: weakref.WeakKeyDictionary[Timeline, Arrays] = weakref.WeakKeyDictionary()
        self._folder = Path(folder).resolve()
        self._data = data
        self._numbers = itertools.count()

    def attached_to(self, work: Work, context: Context) -> Work:
        """Return the same work, for one run in which its marked launches are dumped here."""
        if not any(isinstance(step.action, _DumpAction) for step in work.steps):
            return work
        return context.work(map(self._attached_step, work.steps))

    def _attached_step(self, step: Step) -> Step:
        if isinstance(step.action, _DumpAction):
            return step._replace(action=replace(step.action, dumper=self))
        return step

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
    """The action of a step of a dump. It does nothing unless it was queued inside `Device.dump`."""

    function: Callable[[Dumper, Task], None]
    dumper: Dumper | None = None

    def __call__(self, task: Task) -> None:
        if self.dumper:
            self.function(self.dumper, task)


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


def around(
    context: Context,
    name: str,
    steps: Sequence[Step],
    inputs: Mapping[str, Tensor],
    outputs: Mapping[str, Tensor] | Callable[[], Arrays],
) -> list[Step]:
    """The steps of a marked launch, between one that reads its inputs and one that writes the file."""
    read_inputs = _reader(context, "input", inputs)
    read_outputs = outputs if callable(outputs) else _reader(context, "output", outputs)

    def before(dumper: Dumper, task: Task) -> None:
        dumper.inputs[task.timeline] = read_inputs() if dumper.mode != "output" else {}

    def after(dumper: Dumper, task: Task) -> None:
        arrays = dumper.inputs.pop(task.timeline) | (read_outputs() if dumper.mode != "input" else {})
        dumper.write(name, task, arrays)

    # Declaring what they read makes the host wait for them before it overwrites that.
    read_last = tuple(
        tensor._region(ParameterKind.IN) for tensor in (() if callable(outputs) else outputs.values())
    )
    return [
        Step(f"the dump of {name}", _DumpAction(before)),
        *steps,
        Step(f"the dump of {name}", _DumpAction(after), read_last, kind=StepKind.DUMP),
    ]


def _reader(context: Context, role: str, tensors: Mapping[str, Tensor]) -> Callable[[], Arrays]:
    places = {
        f"{role}_{key}": (tensor._region(ParameterKind.IN), tensor._spec) for key, tensor in tensors.items()
    }

    def stored(spec: TensorSpec) -> TensorSpec:
        return spec if spec.format is ND else TensorSpec((spec.format.stored_size(spec.shape),), spec.dtype)

    return lambda: {
        key: (transfers.read(context, region, stored(spec)), spec) for key, (region, spec) in places.items()
    }


def numbered(tensors: Sequence[Tensor | None]) -> dict[str, Tensor]:
    return {str(position): tensor for position, tensor in enumerate(tensors) if tensor is not None}
