"""What compiled code and Python agree on. Offsets count bytes, and every field is an int64.

A kernel is
`const char *kernel(int64 *arguments, int64 block, int64 blocks, int64 *local, int64 local_bytes)`.
It returns null, or a message whose `VALUE_MARK`s stand for the first words of `local`.
"""

from opdock.plugin import QUEUE_DEPTH

KERNEL_ABI = 1
"""Stored binaries rely on that signature and on the next three values. The rest goes with the runtime."""

LOCAL_MEMORY_BYTES = 2**20
VALUE_MARK = "\x01"
MAX_FAULT_VALUES = 4
NAME_MARK = "\x02"
"""In a message, this stands for a word that is the address of a C string."""
CHECK_MARK = "\x03"
"""A message that starts with this is a finding of `OPDOCK_CHECK=bounds`."""
MARKS = VALUE_MARK, NAME_MARK, CHECK_MARK
OVERRUN = 1  # in place of a message: the launch passed its deadline

RUNTIME_ABI = 1
"""A stored runtime relies on the signals, batches, pool, queue and entry points below, and on `QUEUE_DEPTH`.

Any change to them needs a new number, and makes the packages of earlier releases need Numba.
"""

WORD = 8
LINE = 128  # fields that different threads write lie this far apart

# A signal: a counter that threads can sleep on.
COUNTER = 0
SLEEPERS = WORD
MUTEX = LINE
CONDITION = 2 * LINE
SIGNAL_BYTES = 3 * LINE

# A batch has a header, and then words for each launch.
BATCH_COUNT, BATCH_TIMES, BATCH_LAUNCHES = range(0, 3 * WORD, WORD)  # the times' address is 0 with no profile
LAUNCH_FUNCTION, LAUNCH_ARGUMENTS, LAUNCH_BLOCKS, LAUNCH_FIRST_BLOCK = range(0, 4 * WORD, WORD)
LAUNCH_TOTAL_BLOCKS, LAUNCH_LOCAL_BYTES, LAUNCH_NANOSECONDS, LAUNCH_IS_BATCH = range(4 * WORD, 8 * WORD, WORD)
LAUNCH_WORDS = 8
# The launches are followed by the address of a word that has the nanoseconds of the batch's last run, or 0,
# and by room for that word. The runtime of release 0.1.0 reads neither.
DURATION_BYTES = 2 * WORD

# The pool, which runs one launch at a time.
POOL_WORK = 0  # a signal: a launch was published, or the pool stops
POOL_DONE = POOL_WORK + SIGNAL_BYTES  # a signal: counts the launch's finished blocks
POOL_RELEASED = POOL_DONE + SIGNAL_BYTES  # a signal: its owner let go of it
POOL_OWNER = POOL_RELEASED + SIGNAL_BYTES  # the queue whose launch it runs, or 0
POOL_LAUNCH = POOL_OWNER + WORD
POOL_THREADS = POOL_LAUNCH + WORD
POOL_STOP = POOL_THREADS + WORD
POOL_WANTED = POOL_STOP + WORD  # how many batch launches wait for it
POOL_OWNERS_CORE = POOL_WANTED + WORD
POOL_SHARES = POOL_OWNER + LINE  # a line for each thread
SHARE_LEFT = 0
SHARE_END = WORD

# A queue.
QUEUE_DOORBELL = 0  # a signal: counts the submitted batches, and one more once the queue stops
QUEUE_PROGRESS = QUEUE_DOORBELL + SIGNAL_BYTES  # a signal: a batch finished, or the queue ended
QUEUE_FINISHED = QUEUE_PROGRESS + SIGNAL_BYTES
QUEUE_ENDED = QUEUE_FINISHED + WORD
QUEUE_STOP = QUEUE_FINISHED + LINE
FAULT_MESSAGE = QUEUE_STOP + WORD
FAULT_LAUNCH = FAULT_MESSAGE + WORD
FAULT_BLOCK = FAULT_LAUNCH + WORD
FAULT_VALUES = FAULT_BLOCK + WORD
QUEUE_DEADLINE = QUEUE_STOP + LINE  # of the running launch
QUEUE_RING = QUEUE_DEADLINE + LINE
QUEUE_BYTES = QUEUE_RING + QUEUE_DEPTH * WORD

RUNTIME_FUNCTIONS = {
    "open_signal": 1,
    "serve_pool": 3,
    "stop_pool": 1,
    "serve_queue": 3,
    "wait": 4,
    "stop_queue": 2,
}
"""The entry points of the native runtime, with the number of int64 arguments of each."""
RUNTIME_BUILTINS = {"submit": 2, "run_if_idle": 3}
"""Those that Python calls as `METH_FASTCALL` functions of integers."""

RUNTIME_EXTENSIONS = {
    "bind": 2,
    "submit_batch": 2,
    "run_batch_if_idle": 2,
    "run_batch_if_brief": 2,
    "copy_bytes": 5,
    "fill_bytes": 5,
    "await_queue": 5,
}
"""The entry points that the runtime of release 0.1.0 lacks. Without them, the core does their jobs."""

# A template, from which `bind` makes a batch: a header, and then the words of each relocation.
TEMPLATE_IMAGE, TEMPLATE_BYTES, TEMPLATE_COUNT, TEMPLATE_RELOCATIONS = range(0, 4 * WORD, WORD)
RELOCATION_AT, RELOCATION_SOURCE, RELOCATION_ADDEND, RELOCATION_BYTES = range(0, 4 * WORD, WORD)
FROM_BATCH, FROM_SCALARS = -1, -2  # sources, beside the numbers of bindings

# The copy engine.
ENGINE_DOORBELL = 0  # a signal: a channel's doorbell rang, or the engine stops
ENGINE_PROGRESS = ENGINE_DOORBELL + SIGNAL_BYTES  # a signal: a descriptor finished
ENGINE_STOP = ENGINE_PROGRESS + SIGNAL_BYTES
ENGINE_BYTES = ENGINE_STOP + WORD

VECTOR_LINE = 64
SUMMED_DTYPES = ("f4", "c8"), ("f8", "c16"), ("i4", "u4"), ("i8", "u8")
"""By the `kind` of `add_up`."""
SHMEM_FUNCTIONS = {"open_signal": 1, "add_up": 5, "serve_engine": 2, "await_channel": 4, "stop_engine": 1}
SHMEM_BUILTINS = {"copy": 3, "atomic": 5, "barrier": 5, "ring": 3}
SHMEM_SHORTCUTS = "address", "put", "get", "update"
"""Those that take Python's objects as they are."""

# The fields of an object, an array and a dtype, in NumPy 2's C ABI.
_HEADER = object.__basicsize__
OBJECT_TYPE = _HEADER - WORD
ARRAY_DATA, ARRAY_RANK, ARRAY_SHAPE, _, ARRAY_BASE, ARRAY_DTYPE, ARRAY_FLAGS = range(
    _HEADER, _HEADER + 56, WORD
)
DTYPE_ITEMSIZE = _HEADER + 3 * WORD
NO_INTEGER = -(2**63)

# What a shortcut knows of its job: addresses of objects, and then the distance to each PE's segment.
SHORTCUT_ARRAY_TYPE, SHORTCUT_INT_TYPE, SHORTCUT_NONE, SHORTCUT_LIVE = range(0, 4 * WORD, WORD)
SHORTCUT_INT32, SHORTCUT_INT64, SHORTCUT_UINT32, SHORTCUT_UINT64 = range(4 * WORD, 8 * WORD, WORD)
SHORTCUT_PES, SHORTCUT_SHIFTS = 8 * WORD, 9 * WORD
