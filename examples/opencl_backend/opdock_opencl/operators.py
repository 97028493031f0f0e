"""Float32 kernels, and their tilings."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from opdock import plugin
from opdock_opencl.programs import FORM, GROUP

BLOCKS_PER_CORE = 16
ACTIVATIONS = {"none": "", "relu": "relu", "gelu": "gelu"}
Arguments = Callable[[plugin.OpCall], tuple[int, Sequence[Any]]]
"""Gives the number of blocks that would have work, and the kernel's arguments."""


def _implementation(
    op_type: str, inputs: str, integers: str, body: str, arguments: Arguments, **attrs: object
) -> plugin.Implementation:
    """The kernel's parameters are the inputs, then the integers, then the output y."""
    kinds = plugin.ParameterKind
    groups = [(inputs, kinds.IN), (integers, kinds.INT), ("y", kinds.OUT)]
    parameters = tuple(plugin.Parameter(name, kind) for names, kind in groups for name in names.split())

    def tiling(call: plugin.OpCall) -> list[plugin.Tiling]:
        blocks, args = arguments(call)
        block_dim = min(blocks, BLOCKS_PER_CORE * call.device.cores)
        return [plugin.Tiling(block_dim=block_dim, args=(*args, *call.outputs))]

    kernel = plugin.KernelCode(FORM, op_type, parameters, body)
    return plugin.Implementation(
        op_type=op_type, dtypes=[np.float32], attrs=attrs, kernels={0: kernel}, tiling=tiling
    )


def _item_for_each_output(call: plugin.OpCall) -> int:
    return -(-call.outputs[0].size // GROUP)


def _table(shape: Sequence[int], whole: Sequence[int], axes: Iterable[int]) -> tuple[int, ...]:
    """For PLACE: the extent and stride of these axes, once `shape` is broadcast to `whole`."""
    padded = (1,) * (len(whole) - len(shape)) + tuple(shape)
    strides = [math.prod(padded[axis + 1 :]) * (padded[axis] != 1) for axis in range(len(whole))]
    return tuple(entry for axis in axes for entry in (whole[axis], strides[axis]))


def _unary(op_type: str, function: str) -> plugin.Implementation:
    body = f"FOR_ITEMS_SHARE(i, y_size) y[i] = {function}(x[i]);"
    return _implementation(op_type, "x", "", body, lambda call: (_item_for_each_output(call), call.inputs))


def _binary(op_type: str, expression: str) -> plugin.Implementation:
    def arguments(call: plugin.OpCall) -> tuple[int, Sequence[Any]]:
        whole = call.outputs[0].shape
        tables = (_table(x.shape, whole, range(len(whole))) for x in call.inputs)
        return _item_for_each_output(call), (*call.inputs, *tables)

    value = expression.format("a[PLACE(a_axes, i)]", "b[PLACE(b_axes, i)]")
    body = f"FOR_ITEMS_SHARE(i, y_size) y[i] = {value};"
    return _implementation(op_type, "a b a_axes b_axes", "", body, arguments)


def _reduction(op_type: str, result: str) -> plugin.Implementation:
    def arguments(call: plugin.OpCall) -> tuple[int, Sequence[Any]]:
        (x,), axes = call.inputs, call.attrs["axes"]
        every = range(len(x.shape))
        summed = every if axes is None else sorted(every[axis] for axis in axes)
        tables = map(partial(_table, x.shape, x.shape), [[a for a in every if a not in summed], summed])
        return call.outputs[0].size, (x, *tables, math.prod(x.shape[axis] for axis in summed))

    body = f"""
    __local float shared[GROUP];
    FOR_BLOCKS_SHARE(i, y_size) {{
        float sum = 0;
        for (long j = ITEM; j < count; j += GROUP) sum += x[PLACE(kept, i) + PLACE(summed, j)];
        sum = across_group(shared, sum, false);
        if (ITEM == 0) y[i] = {result};
    }}"""
    return _implementation(op_type, "x kept summed", "count", body, arguments)


def _softmax() -> plugin.Implementation:
    def arguments(call: plugin.OpCall) -> tuple[int, Sequence[Any]]:
        (x,) = call.inputs
        length, *inner = (x.shape or (1,))[call.attrs["axis"] :]
        return x.size // length, (x, length, math.prod(inner))

    body = """
    __local float shared[GROUP];
    FOR_BLOCKS_SHARE(row, y_size / count) {
        long start = row / stride * stride * count + row % stride, stop = start + count * stride;
        long first = start + ITEM * stride, hop = GROUP * stride;
        float top = -INFINITY, sum = 0;
        for (long i = first; i < stop; i += hop) top = fmax(top, x[i]);
        top = across_group(shared, top, true);
        for (long i = first; i < stop; i += hop) sum += exp(x[i] - top);
        sum = across_group(shared, sum, false);
        for (long i = first; i < stop; i += hop) y[i] = exp(x[i] - top) / sum;
    }"""
    return _implementation("Softmax", "x", "count stride", body, arguments)


def _matmul(activation: str) -> plugin.Implementation:
    def arguments(call: plugin.OpCall) -> tuple[int, Sequence[Any]]:
        a, b, bias, residual = call.inputs
        rows, depth = (1, *a.shape)[-2:]
        columns = b.shape[-1] if len(b.shape) > 1 else 1
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        tables = (_table(x.shape[:-2], batch, range(len(batch))) for x in (a, b))
        return _item_for_each_output(call), (a, b, bias or (), residual or (), *tables, rows, depth, columns)

    body = f"""
    FOR_ITEMS_SHARE(i, y_size) {{
        long column = i % columns, row = i / columns % rows, batch = i / columns / rows;
        long left = (PLACE(a_axes, batch) * rows + row) * depth;
        long right = PLACE(b_axes, batch) * depth * columns + column;
        float sum = 0;
        for (long start = 0; start < depth; start += 256) {{
            float run = 0;  // short runs keep a long sum accurate
            for (long k = start; k < min(start + 256, depth); k++)
                run += a[left + k] * b[right + k * columns];
            sum += run;
        }}
        if (bias_size) sum += bias[column];
        if (residual_size) sum += residual[i];
        y[i] = {ACTIVATIONS[activation]}(sum);
    }}"""
    inputs = "a b bias residual a_axes b_axes"
    return _implementation("MatMul", inputs, "rows depth columns", body, arguments, activation=activation)


IMPLEMENTATIONS = [
    _binary("Add", "{} + {}"),
    _binary("Sub", "{} - {}"),
    _binary("Mul", "{} * {}"),
    _binary("Div", "{} / {}"),
    _binary("Pow", "pow({}, {})"),
    *(_unary(op_type, op_type.lower()) for op_type in ("Sqrt", "Exp", "Erf", "Gelu", "Relu")),
    _reduction("ReduceSum", "sum"),
    _reduction("ReduceMean", "sum / count"),
    _softmax(),
    *map(_matmul, ACTIVATIONS),
]
