"""Reduce axes to their sums, means, products and extremes.

The terms of an output may be split into parts, so that few outputs still give work to all cores. A kernel
then writes part `p` of output `o` to `y[p * outputs + o]`, and a second launch combines the parts. An atomic
kernel adds each part to `y[o]` instead, which needs neither a workspace nor that launch.
"""

import enum
import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from opdock.kernels import Block, In, Kernel, Out, lang
from opdock.library.dtypes import (
    BOOL,
    FLOATS,
    INTEGERS,
    ORDERED_INTEGERS,
    UINT64,
    Dtypes,
    Function,
    is_less_unsigned,
    larger,
    smaller,
)
from opdock.library.launches import BLOCKS_PER_CORE, block_count
from opdock.library.strides import ceil_div, contiguous, offset_of, walk
from opdock.library.sums import HEADROOM, MAX, MIN, SUM
from opdock.plugin import Implementation, OpCall, Tiling, kind_of


class Key(enum.IntEnum):
    """The lower keys are left to a backend's kernels on vectors, which use these beside their own."""

    SCALARS = 2
    ATOMIC = 3


class Reduction(NamedTuple):
    """The arguments of a kernel that say which terms make each output."""

    kept: tuple[int, ...]
    """The walk over the first term of each output."""
    summed: tuple[int, ...]
    """The walk over the terms of one output."""
    terms: int
    is_mean: bool

    @property
    def scale(self) -> float:
        """What each total is multiplied by."""
        return 1.0 if not self.is_mean else 1 / self.terms if self.terms else math.nan


def over_terms(identity: Any, combine: Function) -> Function:
    """Return a kernel function that combines some terms of one output, a scalar at a time."""

    def total_of(x: In, first: int, summed: In, terms: range) -> Any:
        total = identity
        for term in range(terms.start, terms.stop):  # so that the compiler knows the step
            total = combine(total, x[first + offset_of(term, summed)])
        return total

    return total_of


_shrunk_sum = over_terms(0.0, lambda total, term: total + term / HEADROOM)


def reduction_kernel(name: str, function: Function, is_atomic: bool) -> Kernel:
    """Return a function as a kernel with this name. An atomic one has its `y` cleaned before each launch."""
    function.__name__ = f"{name}_atomically" if is_atomic else name
    return Kernel(function, atomic_clean={"y": 0} if is_atomic else {}, flat=True)


def scalar_kernel(name: str, identity: Any, combine: Function, is_atomic: bool = False) -> Kernel:
    """Return the kernel that combines terms in int64 or float64, starting from `identity`."""
    total_of, is_float = over_terms(identity, combine), isinstance(identity, float)
    is_float_sum = combine is SUM.on_scalars

    def scalars(
        block: Block, x: In, y: Out, kept: In, summed: In, terms: int, parts: int, scale: float
    ) -> None:
        outputs = y.size if is_atomic else y.size // parts
        for unit in block.parallel(block.range(parts * outputs)):
            output, share = unit, range(terms)
            if parts > 1:  # otherwise these divisions would take longer than a short sum does
                part, output = divmod(unit, outputs)
                share = range(terms * part // parts, terms * (part + 1) // parts)
            first = offset_of(output, kept)
            total = total_of(x, first, summed, share)
            if is_atomic:
                y.atomic_add(output, total)
            elif is_float_sum and not math.isfinite(total):  # a sum can overflow on the way to its result
                y[unit] = _shrunk_sum(x, first, summed, share) * scale * HEADROOM
            else:
                y[unit] = total * scale if is_float else total

    return reduction_kernel(f"{name}_scalars", scalars, is_atomic)


def reduction_of(call: OpCall, is_mean: bool) -> Reduction:
    """Return which terms make each output of a call."""
    (x,), (y,), rank = call.inputs, call.outputs, len(call.inputs[0].shape)
    reduced = range(rank) if call.attrs["axes"] is None else [axis % rank for axis in call.attrs["axes"]]
    strides = contiguous(x.shape)

    def walk_over(axes: list[int]) -> tuple[int, ...]:
        return walk([x.shape[axis] for axis in axes], [strides[axis] for axis in axes])

    kept = walk_over([axis for axis in range(rank) if axis not in reduced])
    return Reduction(kept, walk_over(sorted(reduced)), x.size // y.size, is_mean)


def in_parts(
    call: OpCall,
    reduction: Reduction,
    key: int,
    blocks: int,
    units: int,
    *more: int,
    has_atomic_twin: bool = False,
) -> list[Tiling]:
    """Return the launches of a reduction, whose terms are split if there is too little work for all cores.

    Args:
        call: The operator's call.
        reduction: Its terms.
        key: That of the kernel which reads the input. The implementation must have `Key.SCALARS` too.
        blocks: How many blocks the work deserves.
        units: Into how many pieces of work that kernel splits the outputs.
        more: The kernel's arguments after those of `scalar_kernel`.
        has_atomic_twin: Whether the kernel of `Key.ATOMIC` does the same with atomics.
    """
    (x,), (y,), (kept, summed, terms, is_mean), scale = call.inputs, call.outputs, reduction, reduction.scale
    parts = 1 if units >= call.device.cores * BLOCKS_PER_CORE else ceil_div(blocks, units)
    if parts == 1:
        return [
            Tiling(key=key, block_dim=min(blocks, units), args=(x, y, kept, summed, terms, 1, scale, *more))
        ]
    if has_atomic_twin:
        return [
            Tiling(key=Key.ATOMIC, block_dim=blocks, args=(x, y, kept, summed, terms, parts, scale, *more))
        ]
    subtotals = call.workspace((parts, y.size), np.float64 if kind_of(x.dtype) == "f" else np.int64)
    # The parts of a float64 mean must not overflow. A power of two shrinks them, and changes no digit.
    shrink = 2.0 ** -terms.bit_length() if is_mean else 1.0
    return [
        Tiling(key=key, block_dim=blocks, args=(x, subtotals, kept, summed, terms, parts, shrink, *more)),
        Tiling(
            key=Key.SCALARS,
            block_dim=block_count(call.device, subtotals.size, y.size),
            args=(subtotals, y, (y.size, 1), (parts, y.size), parts, 1, scale / shrink),
        ),
    ]


def _tile(call: OpCall, is_mean: bool = False, has_atomic_twin: bool = False) -> list[Tiling]:
    reduction, outputs = reduction_of(call, is_mean), call.outputs[0].size
    blocks = block_count(call.device, call.inputs[0].size)
    return in_parts(call, reduction, Key.SCALARS, blocks, outputs, has_atomic_twin=has_atomic_twin)


def _reducing(op_type: str, dtypes: Dtypes, identity: Any, combine: Function) -> Implementation:
    is_mean = op_type == "ReduceMean"
    name = "sum" if is_mean else op_type.removeprefix("Reduce").lower()
    kernels: dict[int, Kernel] = {Key.SCALARS: scalar_kernel(name, identity, combine)}
    return Implementation(
        op_type=op_type, dtypes=dtypes, kernels=kernels, tiling=partial(_tile, is_mean=is_mean)
    )


def implementations() -> Iterator[Implementation]:
    sum_integers = partial(scalar_kernel, "sum", 0, lang.wrapping_add)
    wide = tuple(dtype for dtype in INTEGERS if np.dtype(dtype).itemsize >= 4)
    yield Implementation(
        op_type="ReduceSum",
        dtypes=wide,
        kernels={Key.SCALARS: sum_integers(), Key.ATOMIC: sum_integers(is_atomic=True)},
        tiling=partial(_tile, has_atomic_twin=True),
        deterministic=True,  # integers add up alike in any order
    )
    yield _reducing(
        "ReduceSum", tuple(dtype for dtype in INTEGERS if dtype not in wide), 0, lang.wrapping_add
    )
    yield _reducing("ReduceSum", FLOATS, 0.0, SUM.on_scalars)
    yield _reducing("ReduceMean", FLOATS, 0.0, SUM.on_scalars)
    yield _reducing("ReduceProd", FLOATS, 1.0, lambda a, b: a * b)
    yield _reducing("ReduceProd", INTEGERS, 1, lang.wrapping_mul)
    for op_type, fold, choose, end in [("ReduceMax", MAX, larger, 0), ("ReduceMin", MIN, smaller, 1)]:
        yield _reducing(op_type, FLOATS, fold.identity, fold.on_scalars)
        yield _reducing(op_type, BOOL, end, fold.on_scalars)
        yield _reducing(op_type, UINT64, -end, choose(is_less_unsigned))
        for dtype in ORDERED_INTEGERS:
            yield _reducing(
                op_type, (dtype,), (np.iinfo(dtype).min, np.iinfo(dtype).max)[end], fold.on_scalars
            )
