"""The usual put, get and atomic, from Python's objects to the result with no Python between.

Each takes the builtin's `self`, which is an array of `abi`'s SHORTCUT words, and its argument vector.
"""

from opdock_numba_fast import abi
from opdock_numba_fast.runtime import words
from opdock_numba_fast.runtime.functions import native
from opdock_numba_fast.runtime.shmem import atomic, copy
from opdock_numba_fast.runtime.words import peek

CONTIGUOUS, WRITEABLE = 0x1, 0x400


@native
def address(owner: int, arguments: int) -> int:
    result: int = words.new_unsigned(peek(peek(arguments) + abi.ARRAY_DATA))
    return result


@native
def nbytes_of(job: int, array: int) -> int:
    """Of a plain array in C order, or else -1."""
    if peek(array + abi.OBJECT_TYPE) != peek(job + abi.SHORTCUT_ARRAY_TYPE):
        return -1
    if words.load_half(array + abi.ARRAY_FLAGS) & CONTIGUOUS == 0:
        return -1
    nbytes: int = peek(peek(array + abi.ARRAY_DTYPE) + abi.DTYPE_ITEMSIZE)
    for axis in range(words.load_half(array + abi.ARRAY_RANK)):
        nbytes *= peek(peek(array + abi.ARRAY_SHAPE) + axis * abi.WORD)
    return nbytes


@native
def small_integer(job: int, value: int) -> int:
    """An int that fits in 64 bits, or else `abi.NO_INTEGER`."""
    if peek(value + abi.OBJECT_TYPE) != peek(job + abi.SHORTCUT_INT_TYPE):
        return abi.NO_INTEGER
    overflow = words.scratch_line()
    number: int = words.as_integer(value, overflow)
    return abi.NO_INTEGER if words.load_half(overflow) else number


@native
def remote_address(job: int, array: int, pe_object: int) -> int:
    """That of a live symmetric array on that PE, or else 0."""
    pe = small_integer(job, pe_object)
    if not 0 <= pe < peek(job + abi.SHORTCUT_PES):
        return 0
    key = words.new_unsigned(peek(array + abi.ARRAY_BASE))
    is_live = words.dict_item(peek(job + abi.SHORTCUT_LIVE), key) != 0
    words.drop_reference(key)
    shift: int = peek(job + abi.SHORTCUT_SHIFTS + pe * abi.WORD)
    return int(peek(array + abi.ARRAY_DATA) + shift) if is_live else 0


@native
def declined(job: int) -> int:
    none: int = peek(job + abi.SHORTCUT_NONE)
    words.add_reference(none)
    return none


@native
def transfer(owner: int, arguments: int, is_get: bool) -> int:
    job, target, source = peek(owner + abi.ARRAY_DATA), peek(arguments), peek(arguments + abi.WORD)
    nbytes = min(nbytes_of(job, target), nbytes_of(job, source))
    if nbytes < 0 or peek(target + abi.ARRAY_DTYPE) != peek(source + abi.ARRAY_DTYPE):
        return declined(job)
    remote = remote_address(job, source if is_get else target, peek(arguments + 2 * abi.WORD))
    if remote == 0 or (is_get and words.load_half(target + abi.ARRAY_FLAGS) & WRITEABLE == 0):
        return declined(job)
    if is_get:
        copy(peek(target + abi.ARRAY_DATA), remote, nbytes)
    else:
        copy(remote, peek(source + abi.ARRAY_DATA), nbytes)
    return int(words.new_signed(1))


@native
def put(owner: int, arguments: int) -> int:
    return transfer(owner, arguments, False)


@native
def get(owner: int, arguments: int) -> int:
    return transfer(owner, arguments, True)


@native
def update(owner: int, arguments: int) -> int:
    job, target = peek(owner + abi.ARRAY_DATA), peek(arguments + abi.WORD)
    nbytes, value = nbytes_of(job, target), small_integer(job, peek(arguments + 2 * abi.WORD))
    if nbytes <= 0 or value == abi.NO_INTEGER:
        return declined(job)
    dtype = peek(target + abi.ARRAY_DTYPE)
    is_signed = dtype in (peek(job + abi.SHORTCUT_INT32), peek(job + abi.SHORTCUT_INT64))
    is_unsigned = dtype in (peek(job + abi.SHORTCUT_UINT32), peek(job + abi.SHORTCUT_UINT64))
    if is_signed:
        fits = nbytes == 8 or -(1 << 31) <= value < 1 << 31
    else:
        fits = is_unsigned and value >= 0 and (nbytes == 8 or value < 1 << 32)
    word = remote_address(job, target, peek(arguments + 3 * abi.WORD))
    if not fits or nbytes != peek(dtype + abi.DTYPE_ITEMSIZE) or word == 0 or word & (nbytes - 1):
        return declined(job)
    old = atomic(small_integer(job, peek(arguments)), word, nbytes, value, 0)
    if is_signed:
        return int(words.new_signed(old if nbytes == 8 else old << 32 >> 32))
    return int(words.new_unsigned(old))
