"""A thread's rounding mode, and its flags that flush subnormal numbers to zero.

A program may change these for its own thread, as `torch.set_flush_denormal` does, and a new thread
inherits them. A kernel must give the same result on whichever thread it runs. Only x86's register is
read and set here.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from opdock_numba_fast.machine import IS_X86
from opdock_numba_fast.runtime.extension import I32, Emitter
from opdock_numba_fast.runtime.system import primitive

_MXCSR_DEFAULT = 0x1F80  # round to nearest, keep subnormals, and mask every exception
_MXCSR_CONTROLS = 0xFFC0  # the bits below these only record exceptions


@primitive(types.boolean)
def has_default_float_mode(emit: Emitter) -> Any:
    """Return whether this thread rounds to nearest and keeps subnormal numbers."""
    builder = emit.builder
    if IS_X86:
        register = cgutils.alloca_once(builder, I32)
        emit.call("llvm.x86.sse.stmxcsr", ir.VoidType(), register)
        controls = builder.and_(builder.load(register), I32(_MXCSR_CONTROLS))
        return builder.icmp_unsigned("==", controls, I32(_MXCSR_DEFAULT))
    return cgutils.true_bit


@primitive(types.none)
def set_default_float_mode(emit: Emitter) -> None:
    """Make this thread round to nearest and keep subnormal numbers."""
    if IS_X86:
        register = cgutils.alloca_once_value(emit.builder, I32(_MXCSR_DEFAULT))
        emit.call("llvm.x86.sse.ldmxcsr", ir.VoidType(), register)
