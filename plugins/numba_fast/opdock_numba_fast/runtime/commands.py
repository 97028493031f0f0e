"""Native binding, and the functions that a queue runs for copies, fills and waits for other queues.

The first four are builtins of Python's. Each takes its `self`, which is an array of words, and its
argument vector. The others have the signature of a kernel.
"""

from opdock_numba_fast import abi
from opdock_numba_fast.runtime import system, threads, words
from opdock_numba_fast.runtime.functions import native
from opdock_numba_fast.runtime.system import load, store
from opdock_numba_fast.runtime.words import peek

NANOSECONDS_BETWEEN_LOOKS = 5_000_000
"""How long a waiting queue sleeps before it looks whether it has been closed itself."""


@native
def bind(owner: int, arguments: int) -> int:
    """Return a copy of a template's image as a new bytearray, with each relocation applied."""
    template, bindings, scalars = peek(owner + abi.ARRAY_DATA), peek(arguments), peek(arguments + abi.WORD)
    batch: int = words.new_bytearray(peek(template + abi.TEMPLATE_IMAGE), peek(template + abi.TEMPLATE_BYTES))
    if batch == 0:
        return 0  # Python has set a MemoryError
    start = words.bytearray_data(batch)
    for number in range(peek(template + abi.TEMPLATE_COUNT)):
        relocation = template + abi.TEMPLATE_RELOCATIONS + number * abi.RELOCATION_BYTES
        source, word = peek(relocation + abi.RELOCATION_SOURCE), peek(relocation + abi.RELOCATION_ADDEND)
        if source == abi.FROM_BATCH:
            word += start
        elif source == abi.FROM_SCALARS:
            word = peek(words.bytes_data(scalars) + word)
        else:
            binding = words.list_item(bindings, source)
            word += peek(words.tuple_item(binding, 0) + abi.ARRAY_DATA) + words.as_offset(
                words.tuple_item(binding, 1)
            )
        store(start + peek(relocation + abi.RELOCATION_AT), word)
    return batch


@native
def submit_batch(owner: int, arguments: int) -> int:
    threads.submit(peek(peek(owner + abi.ARRAY_DATA)), words.bytearray_data(peek(arguments)))
    return int(words.new_signed(0))


@native
def run_batch_if_idle(owner: int, arguments: int) -> int:
    queue, local = peek(peek(owner + abi.ARRAY_DATA)), peek(peek(owner + abi.ARRAY_DATA) + abi.WORD)
    return int(words.new_signed(threads.run_if_idle(queue, local, words.bytearray_data(peek(arguments)))))


@native
def run_batch_if_brief(owner: int, arguments: int) -> int:
    memories = peek(owner + abi.ARRAY_DATA)
    queue, pool, local = peek(memories), peek(memories + abi.WORD), peek(memories + 2 * abi.WORD)
    batch = words.bytearray_data(peek(arguments))
    return int(words.new_signed(threads.run_if_brief(queue, pool, local, batch)))


@native
def share_start(nbytes: int, block: int, blocks: int) -> int:
    """Return the first byte of a block's share. Shares are whole cache lines, but for the last."""
    return nbytes if block == blocks else nbytes // blocks // abi.VECTOR_LINE * abi.VECTOR_LINE * block


@native
def copy_bytes(arguments: int, block: int, blocks: int, local: int, local_bytes: int) -> int:
    source, nbytes, target = peek(arguments), peek(arguments + abi.WORD), peek(arguments + 2 * abi.WORD)
    start = share_start(nbytes, block, blocks)
    words.memmove(target + start, source + start, share_start(nbytes, block + 1, blocks) - start)
    return 0


@native
def fill_bytes(arguments: int, block: int, blocks: int, local: int, local_bytes: int) -> int:
    target, nbytes, byte = peek(arguments), peek(arguments + abi.WORD), peek(arguments + 2 * abi.WORD)
    start = share_start(nbytes, block, blocks)
    words.memset(target + start, byte, share_start(nbytes, block + 1, blocks) - start)
    return 0


@native
def await_queue(arguments: int, block: int, blocks: int, local: int, local_bytes: int) -> int:
    """Wait until another queue has finished some batches. Fail with the given message if it ends first."""
    queue, other, count = peek(arguments), peek(arguments + abi.WORD), peek(arguments + 2 * abi.WORD)
    rounds = threads.HOST_ROUNDS
    while not threads.is_halted(queue):
        seen, has_ended = load(other + abi.QUEUE_PROGRESS), load(other + abi.QUEUE_ENDED)
        if load(other + abi.QUEUE_FINISHED) >= count:
            break
        if has_ended:
            return int(peek(arguments + 3 * abi.WORD))
        deadline = system.wall_clock_now() + NANOSECONDS_BETWEEN_LOOKS
        store(local, deadline // 10**9)  # a timespec
        store(local + abi.WORD, deadline % 10**9)
        threads.await_change(other + abi.QUEUE_PROGRESS, seen, rounds, local)
        rounds = 0
    return 0
