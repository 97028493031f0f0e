"""Turn the exact sums of an int8 product into its output, as the formula of `matmul_int8` says."""

import enum
from typing import NamedTuple

import numpy as np

from opdock.kernels import Block, In, Out, lang
from opdock.library.access import Access
from opdock.library.dtypes import Function
from opdock.library.elementwise.casts import nearest_integers
from opdock.library.epilogues import ACTIVATIONS, RELU, epilogue_function
from opdock.library.launches import nothing
from opdock.plugin import OpCall, Operand

# These are the positions in an epilogue's settings. Those from LOW on hold the bits of a float32.
ACTIVATION, ZERO_POINT, RESIDUAL_ZERO, LOW, HIGH, PRODUCT_LOW, PRODUCT_HIGH, GAIN, RESIDUAL_GAIN = range(9)


class Output(enum.IntEnum):
    """What the sums become. Each has a kernel of its own, with this as its tiling key."""

    SUMS = 0
    FLOATS = 1
    BYTES = 2


class Epilogue(NamedTuple):
    """A kernel's buffers that decide what becomes of a sum. An absent input is empty."""

    scale: In
    int_bias: In
    float_bias: In
    residual: In
    c: Out
    settings: In


class Strip(NamedTuple):
    """Some rows of sums, one vector wide, and their place in the output."""

    sums: In
    sums_at: int
    sums_step: int
    rows: int
    column: int
    """The number of its first column, among those that the scale and the bias have."""
    c_at: int
    c_step: int


def output_of(call: OpCall) -> Output:
    """Return what the sums of a call become."""
    return {"int32": Output.SUMS, "float32": Output.FLOATS}.get(call.outputs[0].dtype.name, Output.BYTES)


def epilogue_arguments(
    call: OpCall, residual: Operand | None, c: Operand
) -> tuple[Operand | tuple[int, ...], ...]:
    """Return the arguments from which a kernel makes its `Epilogue`."""
    *_, scale, bias, _ = call.inputs
    no_floats, no_integers = nothing(c).view(np.float32), nothing(c).view(np.int32)
    biases = (bias, no_floats) if bias and bias.dtype == np.int32 else (no_integers, bias or no_floats)
    return scale or no_floats, *biases, residual or nothing(c), c, _settings(call)


def _settings(call: OpCall) -> tuple[int, ...]:
    attrs, activation = call.attrs, ACTIVATIONS.index(call.attrs["activation"])
    if output_of(call) is not Output.BYTES:
        return (activation,)
    limits, zero = np.iinfo(call.outputs[0].dtype.name), attrs["zero_point"]
    product_zero, residual_zero = attrs["addend_zero_points"]
    steps = 0 if activation == RELU else limits.min - zero, limits.max - zero
    with np.errstate(over="ignore"):
        floats = np.array(
            [*steps, limits.min - product_zero, limits.max - product_zero, *attrs["addend_gains"]], np.float32
        )
    return activation, zero, residual_zero, *floats.view(np.int32).tolist()


def clamped(x: lang.Vector, low: lang.Vector, high: lang.Vector) -> lang.Vector:
    """Return each lane within its bounds. NaN gives the lower one."""
    raised = lang.where(x > low, x, low)
    return lang.where(raised < high, raised, high)


def _setting(block: Block, settings: In, position: int) -> lang.Vector:
    return lang.from_bits(block.splat_int(settings[position]))


def zero_points_function(access: Access) -> Function:
    """Return a kernel function that gives some columns' zero points, from none, one, or one for each."""
    load_int = access.load_int

    def zero_points(block: Block, zero: In, column: int, count: int) -> lang.IntVector:
        if zero.size > 1:
            return load_int(block, zero, column, count)
        return block.splat_int(zero[0] if zero.size else 0)

    return zero_points


def finish_function(access: Access, output: Output) -> Function:
    """Return a kernel function `(block, epilogue, strip, offset, count)` that stores a strip's outputs.

    `offset` is added to the sums of each row, and the output has `count` columns from the strip on.
    """
    load, store, load_int = access.load, access.store, access.load_int
    finish_floats = epilogue_function(access)

    def scale_of(block: Block, epilogue: Epilogue, column: int, count: int) -> lang.Vector:
        scale = epilogue.scale
        return load(scale, column, count) if scale.size > 1 else block.splat(scale[0])

    def store_sums(
        block: Block, epilogue: Epilogue, strip: Strip, offset: lang.IntVector, count: int
    ) -> None:
        for i in range(strip.rows):
            sums = strip.sums.load_int(strip.sums_at + i * strip.sums_step) + offset
            store(block, epilogue.c, strip.c_at + i * strip.c_step, sums, count)

    def store_floats(
        block: Block, epilogue: Epilogue, strip: Strip, offset: lang.IntVector, count: int
    ) -> None:
        scale = scale_of(block, epilogue, strip.column, count)
        rest = epilogue.float_bias, epilogue.residual, epilogue.c, epilogue.settings[ACTIVATION]
        for i in range(strip.rows):
            sums, at = strip.sums.load_int(strip.sums_at + i * strip.sums_step), strip.c_at + i * strip.c_step
            finish_floats(block, lang.to_floats(sums + offset) * scale, rest, strip.column, at, count)

    def store_bytes(
        block: Block, epilogue: Epilogue, strip: Strip, offset: lang.IntVector, count: int
    ) -> None:
        scale, settings = scale_of(block, epilogue, strip.column, count), epilogue.settings
        biases = epilogue.float_bias
        bias = load(biases, strip.column, count) if biases.size else block.splat(0.0)
        low, high = _setting(block, settings, LOW), _setting(block, settings, HIGH)
        product_low, product_high = (
            _setting(block, settings, PRODUCT_LOW),
            _setting(block, settings, PRODUCT_HIGH),
        )
        gain, residual_gain = _setting(block, settings, GAIN), _setting(block, settings, RESIDUAL_GAIN)
        zero_point, residual_zero = (
            block.splat_int(settings[ZERO_POINT]),
            block.splat_int(settings[RESIDUAL_ZERO]),
        )
        for i in range(strip.rows):
            sums, at = strip.sums.load_int(strip.sums_at + i * strip.sums_step), strip.c_at + i * strip.c_step
            steps = lang.to_floats(sums + offset) * scale + bias
            if epilogue.residual.size:
                addend = lang.to_floats(load_int(block, epilogue.residual, at, count) - residual_zero)
                steps = lang.round(clamped(steps, product_low, product_high)) * gain + addend * residual_gain
            store(block, epilogue.c, at, nearest_integers(clamped(steps, low, high)) + zero_point, count)

    store_rows = (store_sums, store_floats, store_bytes)[output]

    def finish(block: Block, epilogue: Epilogue, strip: Strip, offset: lang.IntVector, count: int) -> None:
        if epilogue.int_bias.size:
            offset += load_int(block, epilogue.int_bias, strip.column, count)
        if count >= block.width:  # with a constant count, the stores need no masks
            store_rows(block, epilogue, strip, offset, block.width)
        else:
            store_rows(block, epilogue, strip, offset, count)

    return finish
