"""Define the queues, and the pool that runs their blocks. `abi` gives the memory layout.

Each queue has a thread that runs its launches. For a launch of several blocks that thread takes the
pool, deals the blocks out in one contiguous share per thread, and works on them too. Threads that
finish their share take from the others, so progress never depends on a sleeping worker.

Handing a batch to that thread and hearing back takes 10 us or more. So a batch that is known to be brief
runs on the caller's thread, which then takes the pool in the same way.
"""

from opdock.plugin import QUEUE_DEPTH
from opdock_numba_fast import abi
from opdock_numba_fast.machine import IS_LINUX
from opdock_numba_fast.runtime import system
from opdock_numba_fast.runtime.float_modes import has_default_float_mode, set_default_float_mode
from opdock_numba_fast.runtime.functions import native
from opdock_numba_fast.runtime.system import add, load, store, swap_if

PAUSES_PER_ROUND = 32
BUSY_ROUNDS = 200  # about 0.2 ms: the next launch of a model comes sooner than a sleeper wakes
HOST_ROUNDS = 10  # a waiting host must not take a core from the work that it waits for
NO_DEADLINE = 0
BRIEF_NANOSECONDS = 300_000  # the caller holds the GIL meanwhile, and cannot be interrupted
NANOSECONDS_BETWEEN_MOVES = 4_000_000  # with more threads than cores, some must share
MASK_BYTES = 128  # of an affinity mask


# Signals


@native
def open_signal(signal: int) -> None:
    system.mutex_init(signal + abi.MUTEX, 0)
    system.cond_init(signal + abi.CONDITION, 0)


@native
def advance(signal: int, amount: int) -> None:
    add(signal + abi.COUNTER, amount)
    if load(signal + abi.SLEEPERS) > 0:
        system.mutex_lock(signal + abi.MUTEX)
        system.mutex_unlock(signal + abi.MUTEX)
        system.cond_broadcast(signal + abi.CONDITION)


@native
def changes_soon(signal: int, seen: int) -> bool:
    """One round of spinning."""
    for _ in range(PAUSES_PER_ROUND):
        if load(signal + abi.COUNTER) != seen:
            return True
        system.pause()
    system.sched_yield()
    return False


@native
def await_change(signal: int, seen: int, rounds: int, deadline: int) -> bool:
    """Spin, then sleep, while the counter is `seen`. False means that the deadline passed."""
    for _ in range(rounds):
        if changes_soon(signal, seen):
            return True
    status = 0
    system.mutex_lock(signal + abi.MUTEX)
    add(signal + abi.SLEEPERS, 1)
    if load(signal + abi.COUNTER) == seen:
        if deadline == NO_DEADLINE:
            system.cond_wait(signal + abi.CONDITION, signal + abi.MUTEX)
        else:
            status = system.cond_timedwait(signal + abi.CONDITION, signal + abi.MUTEX, deadline)
    add(signal + abi.SLEEPERS, -1)
    system.mutex_unlock(signal + abi.MUTEX)
    return status == 0


# Blocks


@native
def is_halted(queue: int) -> bool:
    return bool(load(queue + abi.QUEUE_STOP) | load(queue + abi.FAULT_MESSAGE))


@native
def call_block(launch: int, block: int, local: int) -> int:
    index, arguments = load(launch + abi.LAUNCH_FIRST_BLOCK) + block, load(launch + abi.LAUNCH_ARGUMENTS)
    total, local_bytes = load(launch + abi.LAUNCH_TOTAL_BLOCKS), load(launch + abi.LAUNCH_LOCAL_BYTES)
    function = load(launch + abi.LAUNCH_FUNCTION)
    message: int = system.call_kernel(function, arguments, index, total, local, local_bytes)
    return message


@native
def run_block(queue: int, launch: int, block: int, local: int) -> None:
    message = call_block(launch, block, local)
    if (
        message == 0
        and load(launch + abi.LAUNCH_NANOSECONDS)
        and system.now() > load(queue + abi.QUEUE_DEADLINE)
    ):
        message = abi.OVERRUN
        store(local, load(launch + abi.LAUNCH_NANOSECONDS))  # the value that the error shows
    if message != 0 and swap_if(queue + abi.FAULT_MESSAGE, 0, message):
        store(queue + abi.FAULT_BLOCK, load(launch + abi.LAUNCH_FIRST_BLOCK) + block)
        for at in range(0, abi.MAX_FAULT_VALUES * abi.WORD, abi.WORD):
            store(queue + abi.FAULT_VALUES + at, load(local + at))


@native
def take_blocks(pool: int, thread: int, local: int) -> None:
    """Run what is left of this thread's share, then of the others'."""
    threads = load(pool + abi.POOL_THREADS)
    done = 0
    for distance in range(threads):
        share = pool + abi.POOL_SHARES + (thread + distance) % threads * abi.LINE
        left = load(share + abi.SHARE_LEFT)
        while left > 0:
            # The launch cannot end while a claimed block is unreported, so read it only after the claim.
            if swap_if(share + abi.SHARE_LEFT, left, left - 1):
                block = load(share + abi.SHARE_END) - left
                queue, launch = load(pool + abi.POOL_OWNER), load(pool + abi.POOL_LAUNCH)
                # Blocks that have a thread each may wait for one another, so none of them is dropped.
                together = load(launch + abi.LAUNCH_IS_BATCH) and load(launch + abi.LAUNCH_BLOCKS) <= threads
                if together or not is_halted(queue):
                    run_block(queue, launch, block, local)
                done += 1
            left = load(share + abi.SHARE_LEFT)
    if done > 0:
        advance(pool + abi.POOL_DONE, done)


@native
def run_with_pool(pool: int, launch: int, first: int, blocks: int, local: int) -> None:
    threads = load(pool + abi.POOL_THREADS)
    target = load(pool + abi.POOL_DONE) + blocks
    store(pool + abi.POOL_LAUNCH, launch)
    if IS_LINUX:
        store(pool + abi.POOL_OWNERS_CORE, system.sched_getcpu())
    for thread in range(threads):
        share = pool + abi.POOL_SHARES + thread * abi.LINE
        end = blocks * (thread + 1) // threads
        store(share + abi.SHARE_END, first + end)
        store(share + abi.SHARE_LEFT, end - blocks * thread // threads)
    advance(pool + abi.POOL_WORK, 1)
    take_blocks(pool, 0, local)
    done = load(pool + abi.POOL_DONE)
    while done != target:
        await_change(pool + abi.POOL_DONE, done, BUSY_ROUNDS, NO_DEADLINE)
        done = load(pool + abi.POOL_DONE)


@native
def await_pool(queue: int, pool: int) -> bool:
    """Take the pool once it is free, ahead of normal launches. False means that the queue stopped."""
    add(pool + abi.POOL_WANTED, 1)
    seen = load(pool + abi.POOL_RELEASED)
    while not is_halted(queue) and not swap_if(pool + abi.POOL_OWNER, 0, queue):
        await_change(pool + abi.POOL_RELEASED, seen, BUSY_ROUNDS, NO_DEADLINE)
        seen = load(pool + abi.POOL_RELEASED)
    add(pool + abi.POOL_WANTED, -1)
    return bool(load(pool + abi.POOL_OWNER) == queue)


@native
def run_launch(queue: int, pool: int, launch: int, local: int) -> None:
    """While another queue has the pool, a normal launch runs its blocks alone."""
    blocks = load(launch + abi.LAUNCH_BLOCKS)
    has_pool = blocks > 1 and load(launch + abi.LAUNCH_IS_BATCH) != 0 and await_pool(queue, pool)
    if load(launch + abi.LAUNCH_NANOSECONDS):
        store(queue + abi.QUEUE_DEADLINE, system.now() + load(launch + abi.LAUNCH_NANOSECONDS))
    for block in range(blocks):
        if not has_pool and is_halted(queue):
            return
        may_take_pool = blocks - block > 1 and load(pool + abi.POOL_WANTED) == 0
        if has_pool or (may_take_pool and swap_if(pool + abi.POOL_OWNER, 0, queue)):
            run_with_pool(pool, launch, block, blocks - block, local)
            store(pool + abi.POOL_OWNER, 0)
            advance(pool + abi.POOL_RELEASED, 1)
            return
        run_block(queue, launch, block, local)


# The pool's threads


@native
def leave_core(core: int, mask: int) -> None:
    """Move this thread to another of its cores, if it has one. `mask` is scratch memory."""
    if 0 <= core < 8 * MASK_BYTES and system.sched_getaffinity(0, MASK_BYTES, mask) == 0:
        word = mask + core // 64 * abi.WORD
        allowed = load(word)
        store(word, allowed & ~(1 << core % 64))
        system.sched_setaffinity(0, MASK_BYTES, mask)
        store(word, allowed)
        system.sched_setaffinity(0, MASK_BYTES, mask)


@native
def serve_pool(pool: int, thread: int, local: int) -> None:
    set_default_float_mode()
    seen, next_move = load(pool + abi.POOL_WORK), 0
    while load(pool + abi.POOL_STOP) == 0:
        # Linux sees the waiting host as load, and can leave it a core while two workers share another.
        core = load(pool + abi.POOL_OWNERS_CORE)
        if IS_LINUX and system.sched_getcpu() == core and system.now() >= next_move:
            leave_core(core, local)
            next_move = system.now() + NANOSECONDS_BETWEEN_MOVES
        take_blocks(pool, thread, local)
        await_change(pool + abi.POOL_WORK, seen, BUSY_ROUNDS, NO_DEADLINE)
        seen = load(pool + abi.POOL_WORK)


@native
def stop_pool(pool: int) -> None:
    store(pool + abi.POOL_STOP, 1)
    advance(pool + abi.POOL_WORK, 1)


# Queues


@native
def duration_of(batch: int) -> int:
    """Return the address of the word that says how long the batch, or one just like it, last took."""
    address: int = load(
        batch + abi.BATCH_LAUNCHES + load(batch + abi.BATCH_COUNT) * abi.LAUNCH_WORDS * abi.WORD
    )
    return address


@native
def run_batch(queue: int, pool: int, batch: int, local: int) -> bool:
    times, start = load(batch + abi.BATCH_TIMES), system.exact_now()
    for number in range(load(batch + abi.BATCH_COUNT)):
        if times:
            store(times + 2 * number * abi.WORD, system.exact_now())
        run_launch(queue, pool, batch + abi.BATCH_LAUNCHES + number * abi.LAUNCH_WORDS * abi.WORD, local)
        if is_halted(queue):
            store(queue + abi.FAULT_LAUNCH, number)
            return False
        if times:
            store(times + (2 * number + 1) * abi.WORD, system.exact_now())
    store(duration_of(batch), system.exact_now() - start + 1)
    return True


@native
def serve_queue(queue: int, pool: int, local: int) -> None:
    set_default_float_mode()
    finished = 0
    while True:
        seen = load(queue + abi.QUEUE_DOORBELL)
        # A batch that failed on the caller's thread is reported only once it has been submitted.
        if load(queue + abi.QUEUE_STOP) or (finished != seen and is_halted(queue)):
            break
        if finished == seen:
            await_change(queue + abi.QUEUE_DOORBELL, seen, BUSY_ROUNDS, NO_DEADLINE)
        elif run_batch(queue, pool, load(queue + abi.QUEUE_RING + finished % QUEUE_DEPTH * abi.WORD), local):
            finished += 1
            store(queue + abi.QUEUE_FINISHED, finished)
            advance(queue + abi.QUEUE_PROGRESS, 1)
    store(queue + abi.QUEUE_ENDED, 1)
    advance(queue + abi.QUEUE_PROGRESS, 1)


@native
def submit(queue: int, batch: int) -> None:
    submitted = load(queue + abi.QUEUE_DOORBELL)
    store(queue + abi.QUEUE_RING + submitted % QUEUE_DEPTH * abi.WORD, batch)
    advance(queue + abi.QUEUE_DOORBELL, 1)


@native
def caller_may_run(queue: int) -> bool:
    is_idle = load(queue + abi.QUEUE_FINISHED) == load(queue + abi.QUEUE_DOORBELL)
    return bool(is_idle and not is_halted(queue) and has_default_float_mode())


@native
def run_if_idle(queue: int, local: int, batch: int) -> int:
    return int(caller_may_run(queue) and call_block(batch + abi.BATCH_LAUNCHES, 0, local) == 0)


@native
def run_if_brief(queue: int, pool: int, local: int, batch: int) -> int:
    is_brief = 0 < load(duration_of(batch)) <= BRIEF_NANOSECONDS
    return int(is_brief and caller_may_run(queue) and run_batch(queue, pool, batch, local))


@native
def wait(queue: int, pool: int, count: int, deadline: int) -> int:
    """The number of finished batches, or -1 after a fault."""
    seen = load(queue + abi.QUEUE_PROGRESS)
    if load(queue + abi.QUEUE_ENDED) == 0 and load(queue + abi.QUEUE_FINISHED) < count:
        # While the pool is idle, a core is free to spin on.
        for _ in range(BUSY_ROUNDS if load(pool + abi.POOL_THREADS) > 1 else 0):
            if load(pool + abi.POOL_OWNER) or changes_soon(queue + abi.QUEUE_PROGRESS, seen):
                break
        await_change(queue + abi.QUEUE_PROGRESS, seen, HOST_ROUNDS, deadline)
    if load(queue + abi.QUEUE_ENDED) != 0 and load(queue + abi.FAULT_MESSAGE) != 0:
        return -1
    finished: int = load(queue + abi.QUEUE_FINISHED)
    return finished


@native
def stop_queue(queue: int, pool: int) -> None:
    store(queue + abi.QUEUE_STOP, 1)
    advance(queue + abi.QUEUE_DOORBELL, 1)
    advance(pool + abi.POOL_RELEASED, 1)  # it may be waiting for the pool
