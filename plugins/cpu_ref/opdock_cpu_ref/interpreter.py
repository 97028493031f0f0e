"""Run a kernel's blocks in Python."""

import traceback
from collections.abc import Callable
from typing import Any

import numpy as np

from opdock import plugin
from opdock_cpu_ref.blocks import CheckedBlock
from opdock_cpu_ref.buffers import CheckedBuffer


def load(
    kernel: plugin.KernelCode, dtypes: tuple[np.dtype[Any], ...], width: int
) -> Callable[[plugin.Launch], Callable[[int], None]]:
    """A function that takes a launch, and gives one that runs a block of it."""
    # The function must not hold `kernel`: the core drops it when the kernel goes.
    layout, parameters, body = kernel.layout, kernel.parameters, kernel.body

    def unpack(launch: plugin.Launch) -> list[Any]:
        """A scalar or a flat array for each parameter."""
        words = iter(enumerate(layout.unpack_from(launch.arguments)))
        sources = {buffer.slot: (buffer.memory, buffer.offset) for buffer in launch.buffers}
        sources |= {inline.slot: (launch.arguments, inline.offset) for inline in launch.placeholders}
        values = []
        for parameter, dtype in zip(parameters, dtypes, strict=True):
            position, value = next(words)
            if parameter.kind.is_buffer:
                memory, offset = sources[position * 8]
                value = np.frombuffer(memory, dtype, next(words)[1], offset)
            values.append(value)
        return values

    if kernel.form == plugin.FORMULA_FORM:
        return lambda launch: lambda index: body(*unpack(launch))
    function, filenames = body.build(), body.filenames

    def start(launch: plugin.Launch) -> Callable[[int], None]:
        arguments = [
            CheckedBuffer(name, value, width, kind is not plugin.ParameterKind.IN)
            if kind.is_buffer
            else value
            for (name, kind), value in zip(parameters, unpack(launch), strict=True)
        ]

        def run_block(index: int) -> None:
            try:
                with np.errstate(all="ignore"):
                    function(CheckedBlock(index, launch.config, width), *arguments)
            except Exception as error:
                raise _located(error, index, filenames) from error

        return run_block

    return start


def _located(error: Exception, block: int, filenames: set[str]) -> plugin.Error:
    """The error again, with the block and the line of the kernel that it came from."""
    frame = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in filenames][-1]
    place = f"in block {block}, at {frame.filename}:{frame.lineno}"
    if isinstance(error, plugin.Error):
        return type(error)(f"{error}\n  {place}")
    return plugin.LaunchError(f"{type(error).__name__}: {error}\n  {place}")
