"""Run a kernel's blocks in Python."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np

from opdock import plugin
from opdock_cpu_ref.accesses import Memory
from opdock_cpu_ref.adapting import with_checked_integers
from opdock_cpu_ref.blocks import CheckedBlock
from opdock_cpu_ref.buffers import CheckedBuffer
from opdock_cpu_ref.cells import Cells
from opdock_cpu_ref.findings import Place, located
from opdock_cpu_ref.grids import Course, Grid, is_kernel_frame
from opdock_cpu_ref.integers import checked, progress
from opdock_cpu_ref.order import world
from opdock_cpu_ref.rota import Rota
from opdock_cpu_ref.runs import Runs
from opdock_cpu_ref.shadows import Shadow
from opdock_cpu_ref.states import Argument, OrderedStates, SerialStates, States
from opdock_cpu_ref.turns import CheckedTurn, current

Unpacked = list[tuple[Any, int | None]]


class Run(Protocol):
    """One launch."""

    def block(self, index: int) -> None: ...

    def finish(self) -> None:
        """Called once all of its blocks have run."""


class Function:
    """A loaded kernel. It must not hold the `KernelCode`: the core drops it when that goes."""

    def __init__(
        self,
        kernel: plugin.KernelCode,
        dtypes: Sequence[np.dtype[Any]],
        device: plugin.DeviceInfo,
        watches_nan: bool,
    ) -> None:
        self.parameters = kernel.parameters
        self.cleaned = frozenset(kernel.atomic_clean)
        self.device = device
        self.watches_nan = watches_nan
        self._is_formula = kernel.form == plugin.FORMULA_FORM
        self.may_wait = (
            not self._is_formula and kernel.body.summary(dtypes, device.vector_width).uses_atomic_results
        )
        """Whether its blocks have a means to wait for each other."""
        self.body = kernel.body if self._is_formula else kernel.body.build(with_checked_integers)
        self.filenames = set() if self._is_formula else kernel.body.filenames
        self._signature = kernel.signature(dtypes)

    def start(self, launch: plugin.Launch) -> Run:
        """For blocks that run one by one."""
        return _FormulaRun(self, launch) if self._is_formula else KernelRun(self, launch)

    def unpack(self, launch: plugin.Launch) -> Unpacked:
        """For each parameter a scalar or a flat array, with its number among the launch's buffers."""
        return [
            (np.frombuffer(value.memory, value.dtype, value.size, value.offset), value.position)
            if isinstance(value, plugin.Buffer)
            else (value, None)
            for value in self._signature.unpack(launch)
        ]


class _FormulaRun:
    """A formula is checked by whole buffers."""

    def __init__(self, function: Function, launch: plugin.Launch) -> None:
        self._function = function
        self._arrays = [array for array, _ in function.unpack(launch)]
        self._turn = current.turn

    def block(self, index: int) -> None:
        parameters = self._function.parameters
        if self._turn:
            self._turn.use_whole(zip((name for name, _ in parameters), self._turn.spans, strict=True))
        is_watched = self._function.watches_nan and not self._first_nan(plugin.ParameterKind.IN)
        self._function.body(*self._arrays)
        if is_watched and (element := self._first_nan(plugin.ParameterKind.OUT)):
            raise plugin.CheckError(
                f"it makes the first NaN, in {element}, from inputs that have none; look at their range"
            )

    def finish(self) -> None:
        pass

    def _first_nan(self, wanted: plugin.ParameterKind) -> str | None:
        for (name, kind), array in zip(self._function.parameters, self._arrays, strict=True):
            if kind in (wanted, plugin.ParameterKind.INOUT) and (found := np.isnan(array)).any():
                return f"element {found.argmax()} of {name}"
        return None


class KernelRun:
    """A rehearsal works on copies of the buffers, and prints nothing."""

    def __init__(
        self, function: Function, launch: plugin.Launch, rota: Rota | None = None, is_rehearsal: bool = False
    ) -> None:
        self._function = function
        self._is_rehearsal = is_rehearsal
        self._blocks = blocks_of(launch)
        self._config = launch.config
        self._turn = turn = current.turn
        # A backend that borrows this interpreter without the observer has no shadows.
        shadows: list[Shadow | None] = (
            [span.record for span in turn.spans] if turn else [None] * len(launch.buffers)
        )
        self.host_may_write = any(shadow is None or shadow.exports for shadow in shadows)
        self.grid = Grid(launch, rota, self.host_may_write, function.watches_nan)
        unpacked = function.unpack(launch)
        if is_rehearsal:
            unpacked = _on_copies(launch, unpacked)
        # Arguments that lie in one allocation share their cells, so that aliases are seen.
        sizes: defaultdict[int, int] = defaultdict(int)
        for value, number in unpacked:
            if number is not None:
                buffer = launch.buffers[number]
                sizes[id(buffer.memory)] = math.gcd(sizes[id(buffer.memory)], value.itemsize, buffer.offset)
        self._cells: dict[int, tuple[Cells, Shadow | None]] = {}
        self._arguments: list[Any] = []
        given = [*zip(function.parameters, unpacked, strict=True)]
        shapes = {each.shape_of: tuple(value.tolist()) for each, (value, _) in given if each.shape_of}
        for (name, kind), (value, number) in given[: len(given) - len(shapes)]:
            if number is not None:
                buffer = launch.buffers[number]
                cells = self._cells_of(id(buffer.memory), sizes[id(buffer.memory)], shadows[number])
                is_uncleaned_output = kind is plugin.ParameterKind.OUT and name not in function.cleaned
                value = Memory(
                    Argument(name, buffer.offset, value.itemsize, is_input=kind is plugin.ParameterKind.IN),
                    value,
                    cells,
                    partial(_why_undefined, turn, shadows[number]),
                    # An operator's outputs start uninitialised, so what they hold is its own launches' work.
                    discards_contents=is_uncleaned_output and turn is not None and not turn.is_in_operator,
                    shape=shapes.get(name),
                )
            elif kind.is_buffer:
                value = Memory(
                    Argument(name, 0, value.itemsize, is_input=True),
                    value,
                    Cells(value.itemsize, lambda runs: [], SerialStates(self._blocks)),
                    str,
                    shape=shapes.get(name),
                )
            elif kind is plugin.ParameterKind.BOOL:
                value = bool(value)
            self._arguments.append(value)

    def block(self, index: int) -> None:
        course, device = Course(self.grid, index), self._function.device
        course.has_read_nan = any(isinstance(value, float) and value != value for value in self._arguments)
        arguments = [
            CheckedBuffer(value, course, device) if isinstance(value, Memory) else checked(value)
            for value in self._arguments
        ]
        progress.is_muted = self._is_rehearsal
        try:
            with np.errstate(all="ignore"):
                self._function.body(CheckedBlock(course, self._config, device), *arguments)
        except Exception as error:
            raise _located(error, index, self._function.filenames) from None
        self.grid.end_block(index)

    def finish(self) -> None:
        if self._turn:
            self._turn.commit(
                [(shadow, *use) for cells, shadow in self._cells.values() if shadow for use in cells.uses()]
            )

    def _cells_of(self, key: int, cell_bytes: int, shadow: Shadow | None) -> Cells:
        def gaps(runs: Runs) -> list[tuple[int, int]]:
            with world.lock:
                return [(start, stop) for start, stop, _ in shadow.undefined.under(runs)] if shadow else []

        if key not in self._cells:
            states: States = OrderedStates() if self.grid.rota else SerialStates(self._blocks)
            self._cells[key] = Cells(cell_bytes, gaps, states), shadow
        return self._cells[key][0]


def blocks_of(launch: plugin.Launch) -> range:
    return range(launch.config.block_offset, launch.config.block_offset + launch.block_dim)


def _on_copies(launch: plugin.Launch, unpacked: Unpacked) -> Unpacked:
    """Arguments that share an allocation share its copy, of which only their own pages are touched."""
    copies = {
        id(buffer.memory): np.empty(len(buffer.memory), np.uint8)
        for buffer in launch.buffers
        if buffer.access is not plugin.ParameterKind.IN
    }
    arguments: Unpacked = []
    for value, number in unpacked:
        if number is not None and id((buffer := launch.buffers[number]).memory) in copies:
            copy = np.frombuffer(copies[id(buffer.memory)], value.dtype, value.size, buffer.offset)
            copy[:], value = value, copy
        arguments.append((value, number))
    return arguments


def _why_undefined(turn: CheckedTurn | None, shadow: Shadow | None, byte: int) -> str:
    gap = turn.undefined(shadow, (byte, byte + 8)) if turn and shadow else None
    return gap[1] if gap else "another stream has written it since, in a race with this one"


def _located(error: Exception, block: int, filenames: set[str]) -> plugin.Error:
    """The error again, with the block and the lines of the kernel that it came from."""
    places, trace = [], error.__traceback__
    while trace:
        if is_kernel_frame(trace.tb_frame) and trace.tb_frame.f_code.co_filename in filenames:
            places.append(Place(trace.tb_frame.f_code, trace.tb_lasti))
        trace = trace.tb_next
    where = located(block, places[::-1])
    if isinstance(error, plugin.Error):
        return type(error)(f"{error}\n{where}")
    if isinstance(error, UnboundLocalError):
        return plugin.CheckError(f"undefined value: {error}; assign it on every path\n{where}")
    return plugin.LaunchError(f"{type(error).__name__}: {error}\n{where}")
