"""SHMEM's native operations, and the thread that drains the copy channels."""

from opdock import plugin
from opdock_numba_fast import abi
from opdock_numba_fast.runtime import system, words
from opdock_numba_fast.runtime.functions import native
from opdock_numba_fast.runtime.system import load, store
from opdock_numba_fast.runtime.threads import HOST_ROUNDS, NO_DEADLINE, advance, await_change

GIL_FREE_BYTES = 2**16
STREAMING_BYTES = 2**22
"""From here on a target would push more out of the cache than it gains, so stores go past it."""
PREFETCH_BYTES = 2048  # the processor's own prefetcher stops at the end of a page
BARRIER_ROUNDS = 20
PAUSES_PER_YIELD = 40

FETCH, SWAP, COMPARE_SWAP, ADD, AND, OR, XOR = map(int, plugin.AtomicOp)
AGREED, WAITING, MISMATCH = map(int, plugin.Arrival)
CHANNELS, DOORBELL, ADD_OPCODE = plugin.sdma.CHANNELS, plugin.sdma.DOORBELL_OFFSET, plugin.sdma.ADD_OPCODE
RECORD = plugin.sdma.CHANNEL_INFO.itemsize
HEAD, RING, REGISTERS, DEPTH = words.offsets(
    plugin.sdma.CHANNEL_INFO, "sq_head", "sq_base", "sq_reg_base", "sq_depth"
)
OPERATION, LENGTH, SOURCE, TARGET = words.offsets(
    plugin.sdma.DESCRIPTOR, "operation", "length", "source", "target"
)


# Copies


@native
def move(target: int, source: int, nbytes: int) -> None:
    if nbytes == 8 and (target | source) & 7 == 0:
        store(target, load(source))
    elif nbytes == 4 and (target | source) & 3 == 0:
        words.store_half(target, words.load_half(source))
    elif nbytes < STREAMING_BYTES or abs(target - source) < nbytes:
        words.memmove(target, source, nbytes)
    else:
        first = -target % words.LINE
        end = nbytes - (nbytes - first) % words.LINE
        words.memmove(target, source, first)
        for at in range(first, end, words.LINE):
            words.prefetch(source + at + PREFETCH_BYTES)
            words.stream_line(target + at, source + at)
        words.memmove(target + end, source + end, nbytes - end)
        words.end_streaming()


@native
def copy(target: int, source: int, nbytes: int) -> None:
    if nbytes < GIL_FREE_BYTES:
        move(target, source, nbytes)
    else:
        thread = words.release_gil()
        move(target, source, nbytes)
        words.take_gil(thread)
    words.fence()


@native
def add_up(kind: int, targets: int, sources: int, members: int, nbytes: int) -> None:
    """Whole lines. `targets` and `sources` are tables of addresses."""
    total, is_streamed = words.scratch_line(), nbytes * members >= STREAMING_BYTES
    for member in range(members):
        is_streamed &= words.peek(targets + member * abi.WORD) % words.LINE == 0
    for at in range(0, nbytes, words.LINE):
        for member in range(members):
            words.prefetch(words.peek(sources + member * abi.WORD) + at + PREFETCH_BYTES)
        words.copy_line(total, words.peek(sources) + at)
        for member in range(1, members):
            line = words.peek(sources + member * abi.WORD) + at
            if kind == 0:
                words.add_float32(total, line)
            elif kind == 1:
                words.add_float64(total, line)
            elif kind == 2:
                words.add_int32(total, line)
            else:
                words.add_int64(total, line)
        for member in range(members):
            line = words.peek(targets + member * abi.WORD) + at
            if is_streamed:
                words.stream_line(line, total)
            else:
                words.copy_line(line, total)
    words.end_streaming()
    words.fence()


# Atomics and the barrier


@native
def atomic(op: int, address: int, nbytes: int, value: int, expected: int) -> int:
    if op == ADD:
        old = words.fetch_add(address, nbytes, value)
    elif op == FETCH:
        words.fence()
        old = load(address) if nbytes == 8 else words.load_half(address)
    elif op == SWAP:
        old = words.swap(address, nbytes, value)
    elif op == COMPARE_SWAP:
        old = words.compare_swap(address, nbytes, value, expected)
    elif op == AND:
        old = words.fetch_and(address, nbytes, value)
    elif op == OR:
        old = words.fetch_or(address, nbytes, value)
    else:
        old = words.fetch_xor(address, nbytes, value)
    return int(old)


@native
def barrier(table: int, members: int, me: int, count: int, call: int) -> int:
    ours, call_at = words.peek(table + me * abi.WORD), (1 + count % 2) * abi.WORD
    store(ours + call_at, call)
    store(ours, count)
    outcome, spins = AGREED, 0
    for member in range(members):
        theirs = words.peek(table + member * abi.WORD)
        while load(theirs) < count:
            spins += 1
            if spins > BARRIER_ROUNDS * PAUSES_PER_YIELD:
                return WAITING
            if spins % PAUSES_PER_YIELD == 0:  # the member may need this very core
                system.sched_yield()
            system.pause()
        if load(theirs + call_at) != call and load(theirs) < count + 2:
            outcome = MISMATCH
    return outcome


# The copy engine


@native
def pending(record: int) -> int:
    tail = words.load_half(words.peek(record + REGISTERS) + DOORBELL)
    left: int = (tail - words.load_half(record + HEAD)) % words.load_half(record + DEPTH)
    return left


@native
def run_descriptor(record: int) -> None:
    head = words.load_half(record + HEAD)
    descriptor = words.peek(record + RING) + head * RECORD
    target, source = words.peek(descriptor + TARGET), words.peek(descriptor + SOURCE)
    if words.load_half(descriptor + OPERATION) & 0xFF == ADD_OPCODE:
        system.add(target, load(source))
    else:
        move(target, source, words.load_half(descriptor + LENGTH))
    words.fence()
    words.store_half(record + HEAD, (head + 1) % words.load_half(record + DEPTH))


@native
def serve_engine(engine: int, table: int) -> None:
    """The channels take turns, a descriptor at a time."""
    while True:
        seen, is_idle = load(engine + abi.ENGINE_DOORBELL), True
        if load(engine + abi.ENGINE_STOP):
            return
        for record in range(table, table + CHANNELS * RECORD, RECORD):
            if pending(record):
                run_descriptor(record)
                advance(engine + abi.ENGINE_PROGRESS, 1)
                is_idle = False
        if is_idle:
            await_change(engine + abi.ENGINE_DOORBELL, seen, HOST_ROUNDS, NO_DEADLINE)


@native
def ring(engine: int, record: int, tail: int) -> None:
    words.store_half(words.peek(record + REGISTERS) + DOORBELL, tail)
    advance(engine + abi.ENGINE_DOORBELL, 1)


@native
def await_channel(engine: int, record: int, left: int, deadline: int) -> None:
    while True:
        seen = load(engine + abi.ENGINE_PROGRESS)
        if pending(record) <= left or not await_change(
            engine + abi.ENGINE_PROGRESS, seen, HOST_ROUNDS, deadline
        ):
            return


@native
def stop_engine(engine: int) -> None:
    store(engine + abi.ENGINE_STOP, 1)
    advance(engine + abi.ENGINE_DOORBELL, 1)
