"""Atomics and C calls for the native runtime. Every address is an int64."""

import time
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.typing import templates

from opdock_numba_fast import machine
from opdock_numba_fast.runtime.extension import I32, I64, POINTER, Emitter, Resolved, function_type

# The clock is read for every block. Linux has a coarse one, good to a few milliseconds, that is much faster.
_CLOCK = 6 if machine.IS_LINUX else time.CLOCK_MONOTONIC


def primitive(result: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make a function that emits code, given its arguments as int64 values, callable in compiled code."""

    def define(emitter: Callable[..., Any]) -> Callable[..., Any]:
        resolved = Resolved(result, lambda emit: emitter(emit, *emit.integers()))
        templates.infer_global(emitter, function_type(emitter, lambda *kinds: resolved))
        return emitter

    return define


def _word(emit: Emitter, address: Any) -> Any:
    return emit.builder.inttoptr(address, I64.as_pointer())


@primitive(types.int64)
def load(emit: Emitter, address: Any) -> Any:
    return emit.builder.load_atomic(_word(emit, address), "seq_cst", 8)


@primitive(types.none)
def store(emit: Emitter, address: Any, value: Any) -> None:
    """Whoever loads this value also sees all that was written before it."""
    emit.builder.store_atomic(value, _word(emit, address), "release", 8)


@primitive(types.int64)
def add(emit: Emitter, address: Any, value: Any) -> Any:
    """Returns the old value."""
    return emit.builder.atomic_rmw("add", _word(emit, address), value, "seq_cst")


@primitive(types.boolean)
def swap_if(emit: Emitter, address: Any, expected: Any, value: Any) -> Any:
    return emit.builder.extract_value(
        emit.builder.cmpxchg(_word(emit, address), expected, value, "seq_cst"), 1
    )


@primitive(types.int64)
def call_kernel(emit: Emitter, address: Any, *arguments: Any) -> Any:
    prototype = ir.FunctionType(I64, [I64] * len(arguments))
    return emit.builder.call(emit.builder.inttoptr(address, prototype.as_pointer()), arguments)


@primitive(types.none)
def pause(emit: Emitter) -> None:
    """Tell the processor that this is a spin loop."""
    if machine.IS_X86:
        emit.call("llvm.x86.sse2.pause", ir.VoidType())


@primitive(types.int64)
def now(emit: Emitter) -> Any:
    return _nanoseconds(emit, _CLOCK)


@primitive(types.int64)
def exact_now(emit: Emitter) -> Any:
    return _nanoseconds(emit, time.CLOCK_MONOTONIC)


@primitive(types.int64)
def wall_clock_now(emit: Emitter) -> Any:
    return _nanoseconds(emit, time.CLOCK_REALTIME)


def _nanoseconds(emit: Emitter, clock: int) -> Any:
    builder, moment = emit.builder, cgutils.alloca_once(emit.builder, I64, 2)
    emit.call("clock_gettime", I32, I32(clock), moment)
    seconds, nanoseconds = (builder.load(builder.gep(moment, [I64(field)])) for field in (0, 1))
    return builder.add(builder.mul(seconds, I64(10**9)), nanoseconds)


def _c_function(name: str) -> Callable[..., Any]:
    @primitive(types.int64)
    def call(emit: Emitter, *addresses: Any) -> Any:
        pointers = [emit.builder.inttoptr(address, POINTER) for address in addresses]
        return emit.builder.sext(emit.call(name, I32, *pointers), I64)

    return call


sched_yield = _c_function("sched_yield")
sched_getcpu = _c_function("sched_getcpu")
sched_getaffinity = _c_function("sched_getaffinity")
sched_setaffinity = _c_function("sched_setaffinity")
mutex_init = _c_function("pthread_mutex_init")
mutex_lock = _c_function("pthread_mutex_lock")
mutex_unlock = _c_function("pthread_mutex_unlock")
cond_init = _c_function("pthread_cond_init")
cond_wait = _c_function("pthread_cond_wait")
cond_timedwait = _c_function("pthread_cond_timedwait")
cond_broadcast = _c_function("pthread_cond_broadcast")
