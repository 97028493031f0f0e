"""Rules for LSTM and GRU. One product serves the inputs of all steps, and our operator does the rest."""

from typing import Any

import numpy as np

from opdock import ops
from opdock.graph.ir.building import apply, call, cast, reshape, transposed, widen
from opdock.graph.ir.nodes import Value
from opdock.opset.attributes.recurrent import GATES, USUAL_ACTIVATIONS, Recurrence, recurrence_of
from opdock.opset.lowering.shapes import padded
from opdock.opset.nodes import Node, Rule
from opdock.plugin import UnsupportedError


def _checked(node: Node, *inputs: Any) -> Recurrence:
    layer = recurrence_of(node, inputs)
    usual = USUAL_ACTIVATIONS[node.op_type] * layer.directions
    if [name.title() for name in node.attrs.get("activations") or usual] != usual:
        raise UnsupportedError(f"its activations are not {', '.join(usual)}")
    if inputs[0].dtype == np.float64:
        raise UnsupportedError("its input is float64")
    return layer


def _part(x: Value, start: int, stop: int) -> Value:
    return apply(ops.slice, x, starts=[start], stops=[stop], axes=[1])


def _projected(node: Node, layer: Recurrence, x: Value, w: Value, bias: Value | None) -> Value:
    """Return the input of every step times its weights, plus a bias that has a row for each direction."""
    per_direction = GATES[node.op_type] * layer.size
    columns = layer.directions * per_direction
    weights = transposed(reshape(widen(w), (columns, w.shape[2])), (1, 0))
    product = apply(ops.matmul, _steps_first(layer, x), weights, bias and reshape(bias, [columns]))
    return reshape(product, (layer.steps, layer.batch, layer.directions, per_direction))


def _steps_first(layer: Recurrence, x: Value | None) -> Any:
    """Return an input as float32, and with its batch second."""
    return x and widen(transposed(x, (1, 0, 2)) if layer.is_batch_first else x)


def _as_in_onnx(layer: Recurrence, outputs: list[Value], x: Value) -> list[Value]:
    sequence, *states = outputs
    sequence = transposed(sequence, (1, 0, 2, 3) if layer.is_batch_first else (0, 2, 1, 3))
    return [cast(each, x.dtype) for each in (sequence, *(_steps_first(layer, state) for state in states))]


def _lstm(
    node: Node,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    cell: Value | None = None,
    peepholes: Value | None = None,
) -> list[Value]:
    layer = _checked(node, x, w, r, bias, lengths, hidden, cell, peepholes)
    half = 4 * layer.size
    bias = bias and apply(ops.add, _part(widen(bias), 0, half), _part(widen(bias), half, 2 * half))
    outputs = call(
        ops.lstm,
        _projected(node, layer, x, w, bias),
        transposed(widen(r), (0, 2, 1)),
        lengths,
        _steps_first(layer, hidden),
        _steps_first(layer, cell),
        peepholes and widen(peepholes),
        direction=layer.direction,
        clip=layer.clip,
        input_forget=bool(node.attrs.get("input_forget")),
    )
    return _as_in_onnx(layer, outputs, x)


def _gru(
    node: Node,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
) -> list[Value]:
    layer = _checked(node, x, w, r, bias, lengths, hidden)
    size, reset_bias = layer.size, None
    if bias := bias and widen(bias):
        reset_bias, of_gates = _part(bias, 5 * size, 6 * size), _part(bias, 3 * size, 5 * size)
        bias = apply(ops.add, _part(bias, 0, 3 * size), padded(of_gates, [0, 0], [0, size]))
    outputs = call(
        ops.gru,
        _projected(node, layer, x, w, bias),
        transposed(widen(r), (0, 2, 1)),
        lengths,
        _steps_first(layer, hidden),
        reset_bias,
        direction=layer.direction,
        clip=layer.clip,
        linear_before_reset=bool(node.attrs.get("linear_before_reset")),
    )
    return _as_in_onnx(layer, outputs, x)


RULES: dict[str, Rule] = {"GRU": _gru, "LSTM": _lstm}
