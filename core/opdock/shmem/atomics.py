"""Apply atomic operations to one symmetric element of 4 or 8 bytes. Integers wrap around.

Every operation takes integers. Those that fetch, set, swap or add also take floats.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from opdock.plugin import AtomicOp
from opdock.runtime.memory.conversion import checked_array
from opdock.shmem import checks
from opdock.shmem.checks import Array
from opdock.shmem.constants import AMO
from opdock.shmem.errors import BadArgumentError
from opdock.shmem.job import Job, current
from opdock.shmem.teams import Ctx, route

Number = Any
FETCH, SWAP, COMPARE_SWAP, ADD, AND, OR, XOR = map(int, AtomicOp)
_OPS = {AMO.SET: SWAP, AMO.INC: ADD, AMO.ADD: ADD, AMO.AND: AND, AMO.OR: OR, AMO.XOR: XOR}
_INTEGERS = {np.dtype(name): (np.iinfo(name).min, np.iinfo(name).max) for name in ("i4", "i8", "u4", "u8")}


def _apply(op: int, target: Array, value: Number, pe: int, ctx: Ctx | None, cond: Number = 0) -> Number:
    """Apply an operation, by the backend's shortcut if that takes it, and return the old value."""
    job = current.job
    if (
        ctx is None
        and op != COMPARE_SWAP
        and (old := job.shortcuts.update(op, target, value, pe)) is not None
    ):
        return old
    return _apply_checked(job, op, target, value, cond, *route(job, pe, ctx))


def _apply_checked(
    job: Job, op: int, target: Array, value: Number, cond: Number, pe: int, ctx_id: int
) -> Number:
    offset = job.heap.offset_of("target", target)
    if target.size != 1 or offset % target.itemsize:
        raise BadArgumentError(
            f"the target has {target.size} element(s), at byte {offset % target.itemsize} of a word; "
            "give one aligned element, as in a[i : i + 1]"
        )

    def on_bits(op: int, new: int, expected: int) -> int:
        return job.delivery.atomic(pe, offset, op, target.itemsize, new, expected, ctx_id)

    if target.dtype in _INTEGERS:
        least, most = _INTEGERS[target.dtype]
        value = checks.integer("value", value, -most if op == ADD and not least else least, most)
        old = on_bits(op, value, checks.integer("cond", cond, least, most))
        return old if old <= most else old + 2 * least
    if target.dtype in (np.float32, np.float64) and op in (FETCH, SWAP, ADD):
        return _apply_to_float(op, target.dtype, value, on_bits)
    raise BadArgumentError(
        f"the target is {target.dtype}; atomics take integers of 32 or 64 bits, "
        "and to fetch, set, swap or add, also such floats"
    )


def _apply_to_float(
    op: int, dtype: np.dtype[Any], value: Number, on_bits: Callable[[int, int, int], int]
) -> float:
    """Apply an operation to a float's bits. An addition is a loop of compare-and-swap."""
    if (
        not isinstance(value, int | float | np.number | np.ndarray)
        or np.iscomplexobj(value)
        or np.size(value) != 1
    ):
        raise BadArgumentError(f"value is {value!r}; give a real number")
    numbers = np.zeros(3, dtype)
    numbers[0] = checked_array(value, dtype, role="value").item()
    bits = numbers.view(f"u{dtype.itemsize}")
    bits[1] = on_bits(FETCH if op == ADD else op, int(bits[0]), 0)
    while op == ADD:
        numbers[2] = numbers[1] + numbers[0]
        if (found := on_bits(COMPARE_SWAP, int(bits[2]), int(bits[1]))) == bits[1]:
            break
        bits[1] = found
    return float(numbers[1])


def _apply_nbi(
    op: int, fetch: Array, target: Array, value: Number, pe: int, ctx: Ctx | None, cond: Number = 0
) -> None:
    """Apply an operation, and store the old value in `fetch`. Under late delivery that waits for a quiet."""
    job = current.job
    job.heap.offset_of("target", target)
    result = checks.local_array("array for the result", fetch, target.dtype, is_written=True)
    if result.size != 1:
        raise BadArgumentError(f"the array for the result has {result.size} elements; give it one")
    old = _apply(op, target, value, pe, ctx, cond)
    if job.late:
        job.late.at_quiet(route(job, pe, ctx)[1], lambda: result.fill(old))
    else:
        result.fill(old)


def _opcode_and_operand(op: AMO, value: Number) -> tuple[int, Number]:
    op = checks.choice("op", op, AMO)
    return _OPS[op], 1 if op is AMO.INC else value


def atomic_op(target: Array, value: Number, op: AMO, pe: int, ctx: Ctx | None = None) -> None:
    """Apply an atomic operation to an element on a PE.

    Args:
        target: One symmetric element.
        value: The operand.
        op: An `AMO`. `AMO_INC` ignores the operand.
        pe: The other PE's number in the context's team.
        ctx: The context, or None for the default.

    Raises:
        ArgumentError: If an argument is wrong.
    """
    atomic_fetch_op(target, value, op, pe, ctx)


def atomic_fetch_op(target: Array, value: Number, op: AMO, pe: int, ctx: Ctx | None = None) -> Number:
    """Apply an atomic operation to an element on a PE, and fetch its old value.

    Args:
        target: One symmetric element.
        value: The operand.
        op: An `AMO`. `AMO_INC` ignores the operand.
        pe: The other PE's number in the context's team.
        ctx: The context, or None for the default.

    Returns:
        The old value.

    Raises:
        ArgumentError: If an argument is wrong.
    """
    code, value = _opcode_and_operand(op, value)
    return _apply(code, target, value, pe, ctx)


def atomic_fetch_op_nbi(
    fetch: Array, target: Array, value: Number, op: AMO, pe: int, ctx: Ctx | None = None
) -> None:
    """Start an `atomic_fetch_op`, without blocking.

    Args:
        fetch: One local element, which has the old value after a quiet.
        target: One symmetric element.
        value: The operand.
        op: An `AMO`. `AMO_INC` ignores the operand.
        pe: The other PE's number in the context's team.
        ctx: The context, or None for the default.

    Raises:
        ArgumentError: If an argument is wrong.
    """
    code, value = _opcode_and_operand(op, value)
    _apply_nbi(code, fetch, target, value, pe, ctx)


# With no result


def atomic_set(target: Array, value: Number, pe: int, ctx: Ctx | None = None) -> None:
    """Atomically set an element on a PE.

    Args:
        target: One symmetric element.
        value: The operand.
        pe: The other PE's number in the context's team.
        ctx: The context, or None for the default.

    Raises:
        ArgumentError: If an argument is wrong.
    """
    _apply(SWAP, target, value, pe, ctx)


def atomic_inc(target: Array, pe: int, ctx: Ctx | None = None) -> None:
    """Atomically add 1 to an element on a PE.

    Args:
        target: One symmetric element.
        pe: The other PE's number in the context's team.
        ctx: The context, or None for the default.

    Raises:
        ArgumentError: If an argument is wrong.
    """
    _apply(ADD, target, 1, pe, ctx)


def atomic_add(target: Array, value: Number, pe: int, ctx: Ctx | None = None) -> None:
    """Atomically add to an element on a PE.

    Args:
        target: One symmetric element.
        value: The operand.
        pe: The other PE's number in the context's team.
        ctx: The context, or None for the default.

    Raises:
        ArgumentError: If an argument is wrong.
    """
    _apply(ADD, target, value, pe, ctx)


def atomic_and(target: Array, value: Number, pe: int, ctx: Ctx | None = None) -> None:
    """Atomically apply a bitwise and to an integer on a PE.

    Args:
        target: One symmetric element.
        value: The operand.
        pe: The other PE's number in the context's team.
        ctx: The context, or None for the default.

    Raises:
        ArgumentError: If an argument is wrong.
    """
    _apply(AND, target, value, pe, ctx)


def atomic_or(target: Array, value: Number, pe: int, ctx: Ctx | None = None) -> None:
    """Atomically apply a bitwise or to an integer on a PE.

    Args:
        target: One symmetric element.
        value: The operand.
        pe: The other PE's number in the context's team.
        ctx: The context, or None for the default.

    Raises:
        ArgumentError: If an argument is wrong.
    """
    _apply(OR, target, value, pe, ctx)


def atomic_xor(target: Array, value: Number, pe: int, ctx: Ctx | None = None) -> None:
    """Atomically apply a bitwise exclusive or to an integer on a PE.

    Args:
        target: One symmetric element.
        value: The operand.
        pe: The other PE's number in the context's team.
        ctx: The context, or None for the default.

    Raises:
        ArgumentError: If an argument is wrong.
    """
    _apply(XOR, target, value, pe, ctx)


# With the old value as the result


def atomic_fetch(source: Array, pe: int, ctx: Ctx | None = None) -> Number:
    """Atomically read an element on a PE.

    Args:
        source: One symmetric element.
        pe: The other PE's number in the context's team.
        ctx: The context, or None for the default.

    Returns:
        Its value.

    Raises:
        ArgumentError: If an argument is wrong.
    """
    return _apply(FETCH, source, 0, pe, ctx)


def atomic_swap(target: Array, value: Number, pe: int, ctx: Ctx | None = None) -> Number:
    """Atomically set an element on a PE, and fetch its old value.

    Args:
        target: One symmetric element.
        value: The operand.
        pe: The other PE's number in the context's team.
        ctx: The context, or None for the default.

    Returns:
        The old value.

    Raises:
        ArgumentError: If an argument is wrong.
    """
    return _apply(SWAP, target, value, pe, ctx)


def atomic_compare_swap(
    target: Array, cond: Number, value: Number, pe: int, ctx: Ctx | None = None
) -> Number:
    """Atomically set an integer on a PE if it equals `cond`, and fetch its old value.

    Args:
        target: One symmetric element.
        cond: The value that the element must have.
        value: The operand.
        pe: The other PE's number in the context's team.
        ctx: The context, or None for the default.

    Returns:
        The old value, whether or not it was replaced.

    Raises:
        ArgumentError: If an argument is wrong.
    """
    return _apply(COMPARE_SWAP, target, value, pe, ctx, cond)


def atomic_fetch_inc(target: Array, pe: int, ctx: Ctx | None = None) -> Number:
    """Atomically add 1 to an element on a PE, and fetch its old value.

    Args:
        target: One symmetric element.
        pe: The other PE's number in the context's team.
        ctx: The context, or None for the default.

    Returns:
        The old value.

    Raises:
        ArgumentError: If an argument is wrong.
    """
    return _apply(ADD, target, 1, pe, ctx)


def atomic_fetch_add(target: Array, value: Number, pe: int, ctx: Ctx | None = None) -> Number:
    """Atomically add to an element on a PE, and fetch its old value.

    Args:
        target: One symmetric element.
        value: The operand.
        pe: The other PE's number in the context's team.
        ctx: The context, or None for the default.

    Returns:
        The old value.

    Raises:
        ArgumentError: If an argument is wrong.
    """
    return _apply(ADD, target, value, pe, ctx)


def atomic_fetch_and(target: Array, value: Number, pe: int, ctx: Ctx | None = None) -> Number:
    """Atomically apply a bitwise and to an integer on a PE, and fetch its old value.

    Args:
        target: One symmetric element.
        value: The operand.
        pe: The other PE's number in the context's team.
        ctx: The context, or None for the default.

    Returns:
        The old value.

    Raises:
        ArgumentError: If an argument is wrong.
    """
    return _apply(AND, target, value, pe, ctx)


def atomic_fetch_or(target: Array, value: Number, pe: int, ctx: Ctx | None = None) -> Number:
    """Atomically apply a bitwise or to an integer on a PE, and fetch its old value.

    Args:
        target: One symmetric element.
        value: The operand.
        pe: The other PE's number in the context's team.
        ctx: The context, or None for the default.

    Returns:
        The old value.

    Raises:
        ArgumentError: If an argument is wrong.
    """
    return _apply(OR, target, value, pe, ctx)


def atomic_fetch_xor(target: Array, value: Number, pe: int, ctx: Ctx | None = None) -> Number:
    """Atomically apply a bitwise exclusive or to an integer on a PE, and fetch its old value.

    Args:
        target: One symmetric element.
        value: The operand.
        pe: The other PE's number in the context's team.
        ctx: The context, or None for the default.

    Returns:
        The old value.

    Raises:
        ArgumentError: If an argument is wrong.
    """
    return _apply(XOR, target, value, pe, ctx)


# With the old value in `fetch` after a quiet


def atomic_fetch_nbi(fetch: Array, source: Array, pe: int, ctx: Ctx | None = None) -> None:
    """Start an `atomic_fetch`, without blocking.

    Args:
        fetch: One local element, which has the old value after a quiet.
        source: One symmetric element.
        pe: The other PE's number in the context's team.
        ctx: The context, or None for the default.

    Raises:
        ArgumentError: If an argument is wrong.
    """
    _apply_nbi(FETCH, fetch, source, 0, pe, ctx)


def atomic_swap_nbi(fetch: Array, target: Array, value: Number, pe: int, ctx: Ctx | None = None) -> None:
    """Start an `atomic_swap`, without blocking.

    Args:
        fetch: One local element, which has the old value after a quiet.
        target: One symmetric element.
        value: The operand.
        pe: The other PE's number in the context's team.
        ctx: The context, or None for the default.

    Raises:
        ArgumentError: If an argument is wrong.
    """
    _apply_nbi(SWAP, fetch, target, value, pe, ctx)


def atomic_compare_swap_nbi(
    fetch: Array, target: Array, cond: Number, value: Number, pe: int, ctx: Ctx | None = None
) -> None:
    """Start an `atomic_compare_swap`, without blocking.

    Args:
        fetch: One local element, which has the old value after a quiet.
        target: One symmetric element.
        cond: The value that the element must have.
        value: The operand.
        pe: The other PE's number in the context's team.
        ctx: The context, or None for the default.

    Raises:
        ArgumentError: If an argument is wrong.
    """
    _apply_nbi(COMPARE_SWAP, fetch, target, value, pe, ctx, cond)


def atomic_fetch_inc_nbi(fetch: Array, target: Array, pe: int, ctx: Ctx | None = None) -> None:
    """Start an `atomic_fetch_inc`, without blocking.

    Args:
        fetch: One local element, which has the old value after a quiet.
        target: One symmetric element.
        pe: The other PE's number in the context's team.
        ctx: The context, or None for the default.

    Raises:
        ArgumentError: If an argument is wrong.
    """
    _apply_nbi(ADD, fetch, target, 1, pe, ctx)


def atomic_fetch_add_nbi(fetch: Array, target: Array, value: Number, pe: int, ctx: Ctx | None = None) -> None:
    """Start an `atomic_fetch_add`, without blocking.

    Args:
        fetch: One local element, which has the old value after a quiet.
        target: One symmetric element.
        value: The operand.
        pe: The other PE's number in the context's team.
        ctx: The context, or None for the default.

    Raises:
        ArgumentError: If an argument is wrong.
    """
    _apply_nbi(ADD, fetch, target, value, pe, ctx)


def atomic_fetch_and_nbi(fetch: Array, target: Array, value: Number, pe: int, ctx: Ctx | None = None) -> None:
    """Start an `atomic_fetch_and`, without blocking.

    Args:
        fetch: One local element, which has the old value after a quiet.
        target: One symmetric element.
        value: The operand.
        pe: The other PE's number in the context's team.
        ctx: The context, or None for the default.

    Raises:
        ArgumentError: If an argument is wrong.
    """
    _apply_nbi(AND, fetch, target, value, pe, ctx)


def atomic_fetch_or_nbi(fetch: Array, target: Array, value: Number, pe: int, ctx: Ctx | None = None) -> None:
    """Start an `atomic_fetch_or`, without blocking.

    Args:
        fetch: One local element, which has the old value after a quiet.
        target: One symmetric element.
        value: The operand.
        pe: The other PE's number in the context's team.
        ctx: The context, or None for the default.

    Raises:
        ArgumentError: If an argument is wrong.
    """
    _apply_nbi(OR, fetch, target, value, pe, ctx)


def atomic_fetch_xor_nbi(fetch: Array, target: Array, value: Number, pe: int, ctx: Ctx | None = None) -> None:
    """Start an `atomic_fetch_xor`, without blocking.

    Args:
        fetch: One local element, which has the old value after a quiet.
        target: One symmetric element.
        value: The operand.
        pe: The other PE's number in the context's team.
        ctx: The context, or None for the default.

    Raises:
        ArgumentError: If an argument is wrong.
    """
    _apply_nbi(XOR, fetch, target, value, pe, ctx)
