"""The scalars and the statements of the kernel language."""

import math
from typing import Any

import numpy as np

from opdock.conformance.trials import Trial, check_in, expect_equal, expect_near
from opdock.kernels import Block, In, InOut, Out, kernel
from opdock.kernels.language import lang
from opdock.plugin import TensorSpec

check = check_in("launch")
INT64_MAX = 2**63 - 1
WEIGHTS = (1, 0.5, 0.25)


@kernel
def compute_integers(block: Block, y: Out, a: int, b: int) -> None:
    position = 0
    for value in (
        a + b,
        a - b,
        a * b,
        a // b,
        a % b,
        a << 3,
        a >> 3,
        a & b,
        a | b,
        a ^ b,
        ~a,
        -a,
        abs(a),
        min(a, b),
        max(a, b, 0),
        (a < b) + 2 * (a <= b) + 4 * (a > b) + 8 * (a >= b) + 16 * (a == b) + 32 * (a != b),
        bool(a) + 2 * (not b),
        lang.wrapping_add(INT64_MAX, a),
        lang.wrapping_sub(-INT64_MAX, a),
        lang.wrapping_mul(INT64_MAX, a),
    ):
        y[position] = value
        position += 1  # noqa: SIM113 - kernels have no enumerate


def _wrapped(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


@check
def integers_compute_as_pythons_do(trial: Trial) -> None:
    trial.need_kernels()
    for a, b in [(2**40 + 29, 7), (-29, 7), (29, -7), (-7, -7), (0, 2**35)]:
        wanted = {
            "a + b": a + b,
            "a - b": a - b,
            "a * b": a * b,
            "a // b": a // b,
            "a % b": a % b,
            "a << 3": a << 3,
            "a >> 3": a >> 3,
            "a & b": a & b,
            "a | b": a | b,
            "a ^ b": a ^ b,
            "~a": ~a,
            "-a": -a,
            "abs(a)": abs(a),
            "min(a, b)": min(a, b),
            "max(a, b, 0)": max(a, b, 0),
            "the bits of <, <=, >, >=, == and !=": sum(
                holds << bit for bit, holds in enumerate((a < b, a <= b, a > b, a >= b, a == b, a != b))
            ),
            "bool(a) + 2 * (not b)": bool(a) + 2 * (not b),
            "lang.wrapping_add(2**63 - 1, a)": _wrapped(INT64_MAX + a),
            "lang.wrapping_sub(1 - 2**63, a)": _wrapped(-INT64_MAX - a),
            "lang.wrapping_mul(2**63 - 1, a)": _wrapped(INT64_MAX * a),
        }
        y = trial.dev.tensor([0] * len(wanted))
        trial.dev.launch(compute_integers, y, a, b)
        for got, (name, value) in zip(y.numpy(), wanted.items(), strict=True):
            expect_equal(got, value, f"{name}, for a = {a} and b = {b},")


@kernel
def compute_floats(block: Block, y: Out, whole: Out, a: float, b: float) -> None:
    position = 0
    for value in (
        a + b,
        a - b,
        a * b,
        a / b,
        a // b,
        a % b,
        abs(a),
        math.fabs(a),
        math.fmod(a, b),
        math.copysign(b, a),
        math.sqrt(a),
        math.exp(a),
        math.expm1(a),
        math.log(a),
        math.log1p(a),
        math.pow(b, a),
        math.sin(a),
        math.cos(a),
        math.tanh(a),
        math.erf(a),
    ):
        y[position] = value
        position += 1  # noqa: SIM113 - kernels have no enumerate
    whole[0], whole[1], whole[2], whole[3] = int(a), round(a), math.floor(a), math.ceil(a)
    whole[4], whole[5] = int(a * 1e300), int(float("nan"))
    whole[6] = math.isnan(math.sqrt(a)) + 2 * math.isinf(a * math.inf) + 4 * math.isfinite(a)


@check
def floats_compute_in_float64_and_never_raise(trial: Trial) -> None:
    trial.need_kernels()
    for a, b in [(2.5, 0.7), (-3.7, 1.1)]:
        with np.errstate(invalid="ignore"):
            wanted: dict[str, Any] = {
                "a + b": a + b,
                "a - b": a - b,
                "a * b": a * b,
                "a / b": a / b,
                "a // b": a // b,
                "a % b": a % b,
                "abs(a)": abs(a),
                "math.fabs(a)": abs(a),
                "math.fmod(a, b)": math.fmod(a, b),
                "math.copysign(b, a)": math.copysign(b, a),
                **{
                    f"math.{name}(a)": getattr(np, name)(a)
                    for name in ("sqrt", "exp", "expm1", "log", "log1p")
                },
                "math.pow(b, a)": b**a,
                **{f"math.{name}(a)": getattr(math, name)(a) for name in ("sin", "cos", "tanh", "erf")},
            }
        wanted_whole = {
            "int(a)": int(a),
            "round(a)": round(a),
            "math.floor(a)": math.floor(a),
            "math.ceil(a)": math.ceil(a),
            "int(a * 1e300), which saturates,": INT64_MAX if a > 0 else -INT64_MAX - 1,
            'int(float("nan"))': 0,
            "the bits of math.isnan, isinf and isfinite": (a < 0) + 2 + 4,
        }
        y, whole = trial.dev.tensor([0.0] * len(wanted)), trial.dev.tensor([7] * len(wanted_whole))
        trial.dev.launch(compute_floats, y, whole, a, b)
        for got, (name, value) in zip(y.numpy(), wanted.items(), strict=True):
            expect_near(got, value, trial.allowed_ulps(2), f"{name}, for a = {a} and b = {b},")
        for got, (name, value) in zip(whole.numpy(), wanted_whole.items(), strict=True):
            expect_equal(got, value, f"{name}, for a = {a},")


@kernel
def convert(block: Block, flags: In, small: InOut, halves: Out, y: Out) -> None:
    y[0], y[1], y[2] = flags[0], flags[1], small[0]
    small[0] = 300
    halves[0] = 1.0 + 3 / 4096
    scratch = block.local(1, np.uint8)
    scratch[0] = -1
    y[3] = scratch[0]


@check
def loads_widen_and_stores_round_or_wrap(trial: Trial) -> None:
    trial.need_kernels()
    dev = trial.dev
    small, halves, y = dev.tensor([-5], np.int8), dev.tensor([0], np.float16), dev.tensor([7] * 4)
    # A copy from the host would turn the 255 into 1, but exported memory or a view can hold any byte.
    flags = dev.tensor([0, 255], np.uint8)._view(0, TensorSpec((2,), np.dtype(np.bool_)))
    dev.launch(convert, flags, small, halves, y)
    expect_equal(y.numpy()[:2], [0, 1], "the load of bools whose bytes are 0 and 255")
    expect_equal(
        y.numpy()[2:], [-5, 255], "the load of an int8 of -5, and of a local uint8 that was given -1,"
    )
    expect_equal(small.numpy(), [44], "300, stored as an int8,")
    expect_equal(halves.numpy(), [1 + 1 / 1024], "1 + 3 / 4096, stored as a float16,")


@kernel
def take_tickets(block: Block, counter: InOut, tickets: Out) -> None:
    tickets[block.index] = counter.atomic_add(0, 2)


@check
def an_atomic_returns_the_old_value(trial: Trial) -> None:
    trial.need_kernels()
    blocks = min(8, trial.dev.info.max_block_dim)
    for dtype in (np.int32, np.float64):
        counter, tickets = trial.dev.tensor([5], dtype), trial.dev.tensor([0] * blocks, dtype)
        trial.dev.launch(take_tickets, counter, tickets, block_dim=blocks)
        expect_equal(np.sort(tickets.numpy()), 5 + 2 * np.arange(blocks), "the sorted results of atomic_add")


@kernel
def describe_share(block: Block, y: Out, size: int, step: int) -> None:
    share = block.range(size, step)
    total = 0
    for i in share:
        total += i
    y[3 * block.index], y[3 * block.index + 1], y[3 * block.index + 2] = share.start, share.stop, total


@check
def blocks_share_a_range_evenly(trial: Trial) -> None:
    trial.need_kernels()
    blocks = min(4, trial.dev.info.max_block_dim)
    for size, step in [(10, 1), (23, 4), (2, 1), (0, 3)]:
        shares = np.array_split(np.arange(0, size, step), blocks)
        edges = np.minimum(step * np.cumsum([0, *map(len, shares)]), size)
        wanted = np.column_stack([edges[:-1], edges[1:], [share.sum() for share in shares]])
        y = trial.dev.tensor(np.full_like(wanted, -1))
        trial.dev.launch(describe_share, y, size, step, block_dim=blocks)
        expect_equal(y.numpy(), wanted, f"the start, stop and sum of each block.range({size}, {step})")


def _weighted(value: float, position: int = 1, *, offset: float = 0.0) -> tuple[float, int]:
    if position < 0:
        return 0.0, position
    return value * WEIGHTS[position] + offset, position


@kernel
def use_statements(block: Block, y: Out, n: int) -> None:
    odd_total = i = 0
    while (i := i + 1) < 100:
        if i > n:
            break
        if i % 2 == 0:
            continue
        odd_total += i
    digits = 0
    for digit in range(n, 0, -3):
        digits = 10 * digits + digit
    value, position = _weighted(8.0, position=2, offset=0.5)
    y[0], y[1], y[2] = odd_total, digits, value + position + _weighted(8.0)[0] + _weighted(8.0, -1)[0]
    total: Any = 0.0
    for weight in WEIGHTS:
        total = total + block.splat(weight)
    y[3] = lang.max_lanes(total)
    if (n > 0 and n < 100) or y[y.size] > 0:
        return
    y[0] = -1


@check
def statements_and_calls_act_as_pythons_do(trial: Trial) -> None:
    trial.need_kernels()
    wanted = {
        "a sum by while, :=, break and continue, before an early return,": 1 + 3 + 5 + 7,
        "a loop over a falling range": 741,
        "calls with keywords, defaults and a tuple for a result": 2.5 + 2 + 4,
        "a variable that starts as a scalar and becomes a vector, in a loop over a tuple,": sum(WEIGHTS),
    }
    y = trial.dev.tensor([0.0] * len(wanted))
    trial.dev.launch(use_statements, y, 7)
    for got, (name, value) in zip(y.numpy(), wanted.items(), strict=True):
        expect_equal(got, value, name)
