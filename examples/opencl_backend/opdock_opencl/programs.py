"""Kernels in OpenCL C. A body sees each parameter by name, and a buffer's length as NAME_size."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
from pyopencl.tools import dtype_to_ctype

from opdock import plugin

FORM = "opencl_c"
GROUP = 64
"""The work-items of a block."""

_PRELUDE = f"""
#define GROUP {GROUP}
#define ITEM ((long)get_local_id(0))
#define BLOCK (first_block + (long)get_group_id(0))
#define FOR_BLOCKS_SHARE(i, n) for (long i = BLOCK; i < (n); i += blocks)
#define FOR_ITEMS_SHARE(i, n) for (long i = BLOCK * GROUP + ITEM; i < (n); i += blocks * GROUP)

// Where element i lies, given a table of (extent, stride) pairs.
#define PLACE(table, i) place(table, table##_size, i)
long place(__global const long *table, long entries, long i) {{
    long at = 0;
    for (long axis = entries - 2; axis >= 0; axis -= 2) {{
        at += i % table[axis] * table[axis + 1];
        i /= table[axis];
    }}
    return at;
}}

// The sum or the maximum of every work-item's value. All of them must call it.
float across_group(__local float *shared, float value, bool is_maximum) {{
    shared[ITEM] = value;
    barrier(CLK_LOCAL_MEM_FENCE);
    float result = shared[0];
    for (int i = 1; i < GROUP; i++)
        result = is_maximum ? fmax(result, shared[i]) : result + shared[i];
    barrier(CLK_LOCAL_MEM_FENCE);
    return result;
}}

float relu(float x) {{ return x < 0 ? 0 : x; }}
float gelu(float x) {{ return 0.5f * x * erfc(-x * M_SQRT1_2_F); }}
"""


class Function:
    def __init__(
        self, context: cl.Context, kernel: plugin.KernelCode, dtypes: Sequence[np.dtype[Any]]
    ) -> None:
        self._context = context
        self._signature = kernel.signature(dtypes)
        try:
            self._kernel = cl.Program(context, _source(kernel, dtypes)).build().entry
        except cl.RuntimeError as error:
            raise plugin.CompileError(f"kernel {kernel.name} is not valid OpenCL C: {error}") from None
        self._lock = threading.Lock()  # an OpenCL kernel holds its arguments until it is enqueued

    def bind(self, launch: plugin.Launch) -> "Command":
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
        tiling_data = (
            cl.Buffer(self._context, flags, hostbuf=launch.arguments) if launch.placeholders else None
        )
        arguments: list[object] = [np.int64(launch.config.block_offset), np.int64(launch.config.total_blocks)]
        for value in self._signature.unpack(launch):
            if isinstance(value, plugin.Buffer):
                memory = tiling_data if value.position is None else value.memory
                arguments += memory, np.int64(value.offset), np.int64(value.size)
            else:
                arguments.append(np.float32(value) if isinstance(value, float) else np.int64(value))
        return Command(self, launch.block_dim, arguments, launch.config)

    def enqueue(self, queue: cl.CommandQueue, block_dim: int, arguments: Sequence[object]) -> cl.Event:
        with self._lock:
            return self._kernel(queue, (block_dim * GROUP,), (GROUP,), *arguments)


class Command(NamedTuple):
    function: Function
    block_dim: int
    arguments: Sequence[object]
    config: plugin.LaunchConfig


def _source(kernel: plugin.KernelCode, dtypes: Sequence[np.dtype[Any]]) -> str:
    """A view may start at any element, and a sub-buffer may not, so each buffer comes with an offset."""
    parameters, pointers = ["long first_block", "long blocks"], []
    for (name, kind), dtype in zip(kernel.parameters, dtypes, strict=True):
        if kind.is_buffer:
            pointer = f"__global {dtype_to_ctype(dtype)} *"
            parameters += f"__global char *{name}_memory", f"long {name}_offset", f"long {name}_size"
            pointers.append(f"{pointer}{name} = ({pointer})({name}_memory + {name}_offset);")
        else:
            parameters.append(f"{'long' if kind is plugin.ParameterKind.INT else 'float'} {name}")
    return "\n".join(
        [_PRELUDE, f"__kernel void entry({', '.join(parameters)}) {{", *pointers, kernel.body, "}"]
    )
