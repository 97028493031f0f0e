"""RNN, GRU and LSTM."""

import numpy as np
import pytest
from hypothesis import strategies as st

import opdock as od
import opdock.onnx
from support import graphs
from support.nodes import node_test, tensors

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
ALPHA, BETA = 0.375, 0.25
FUNCTIONS = {
    "Sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "Tanh": np.tanh,
    "Relu": lambda x: x * (x > 0),
    "Softsign": lambda x: x / (1 + abs(x)),
    "Softplus": lambda x: np.log1p(np.exp(x)),
    "LeakyRelu": lambda x: np.maximum(x, ALPHA * x),
    "ThresholdedRelu": lambda x: x * (x >= ALPHA),
    "Elu": lambda x: np.maximum(x, 0) + ALPHA * (np.exp(np.minimum(x, 0)) - 1),
    "Affine": lambda x: ALPHA * x + BETA,
    "ScaledTanh": lambda x: ALPHA * np.tanh(BETA * x),
    "HardSigmoid": lambda x: np.minimum(np.maximum(ALPHA * x + BETA, 0), 1),
}


def specified_step(op_type, attrs, names, x, h, c, w, r, b, p):
    """The specification's equations for one row at one time. Each weight is a list by gate."""
    limit, (wb, rb) = attrs["clip"] or np.inf, b
    f, g = (lambda v, name=name: FUNCTIONS[name](np.clip(v, -limit, limit)) for name in (names * 2)[:2])
    sums = [w[gate] @ x + r[gate] @ h + wb[gate] + rb[gate] for gate in range(len(w))]
    if op_type == "RNN":
        return f(sums[0]), c
    if op_type == "GRU":
        z, reset = f(sums[0]), f(sums[1])
        kept = reset * (r[2] @ h + rb[2]) if attrs["linear_before_reset"] else r[2] @ (reset * h) + rb[2]
        return (1 - z) * g(w[2] @ x + kept + wb[2]) + z * h, c
    i = f(sums[0] + p[0] * c)
    c = (1 - i if attrs["input_forget"] else f(sums[2] + p[2] * c)) * c + i * g(sums[3])
    return f(sums[1] + p[1] * c) * FUNCTIONS[names[2]](c), c


@node_test(*GATES, examples=2)
def test_recurrent(draw, form):
    op_type, gates, count = form.op_type, GATES[form.op_type], len(USUAL[form.op_type])
    steps, batch, features, size = (draw(st.integers(1, 3)) for _ in range(4))
    direction = draw(st.sampled_from([None, "forward", "reverse", "bidirectional"]))
    directions = 2 if direction == "bidirectional" else 1

    def tensor(*shape, is_optional=True):
        """Return an input or None, and its value in double precision."""
        if is_optional and draw(st.booleans()):
            return None, np.zeros(shape)
        array = (draw(tensors(np.float64, shape, kinds=["ordinary"])) / 4).astype(form.dtype)
        return array, array.astype(np.float64)

    inputs, (x, w, r, b, h0, c0, p) = zip(
        tensor(steps, batch, features, is_optional=False),
        tensor(directions, gates * size, features, is_optional=False),
        tensor(directions, gates * size, size, is_optional=False),
        tensor(directions, 2 * gates * size),
        tensor(directions, batch, size),
        tensor(directions, batch, size),
        tensor(directions, 3 * size),
        strict=True,
    )
    lengths = draw(st.none() | st.tuples(*[st.integers(0, steps)] * batch).map(np.int32))
    names = draw(st.none() | st.tuples(*[st.sampled_from(list(FUNCTIONS))] * count * directions))
    attrs = {"clip": draw(st.sampled_from([None, 0.25, 2.0])), "activations": names, "direction": direction}
    for flag in "layout", "linear_before_reset", "input_forget":
        attrs[flag] = draw(st.sampled_from([None, 0, 1])) if form.has(flag) else None
    if names:
        attrs |= {"activation_alpha": [ALPHA] * len(names), "activation_beta": [BETA] * len(names)}

    y, last = np.zeros((steps, directions, batch, size)), np.zeros((2, directions, batch, size))
    for way, row in np.ndindex(directions, batch):
        h, c, times = h0[way, row], c0[way, row], range(steps if lengths is None else lengths[row])
        own_names = names[way * count :][:count] if names else USUAL[op_type]
        weights = np.split(w[way], gates), np.split(r[way], gates), b[way].reshape(2, gates, size)
        for time in reversed(times) if way or direction == "reverse" else times:
            h, c = specified_step(
                op_type, attrs, own_names, x[time, row], h, c, *weights, np.split(p[way], 3)
            )
            y[time, way, row], last[:, way, row] = h, (h, c)

    inputs, wanted = [*inputs[:4], lengths, *inputs[4:]], [y, *last]
    if attrs["layout"]:
        wanted = [y.transpose(2, 0, 1, 3), *last.transpose(0, 2, 1, 3)]
        for position in 0, 5, 6:
            inputs[position] = None if inputs[position] is None else inputs[position].transpose(1, 0, 2)
    outputs = draw(st.integers(1, len(form.schema.outputs)))
    node = form.node(*inputs[: len(form.schema.inputs)], outputs=outputs, hidden_size=size, **attrs)
    departure = "it refuses this" if attrs["layout"] or form.dtype == np.float64 else None
    return node.giving(*(each.astype(form.dtype) for each in wanted[:outputs]), unlike_runtime=departure)


def run(nodes, x, **weights):
    proto = graphs.model_from(f"(float[t,n,1] x) => (float[] y, float[] h) {{ y, h = {nodes} }}", **weights)
    with od.open("cpu_ref", fallback="allow") as device:
        return opdock.onnx.load(proto, device).run({"x": x}).values(), proto


@pytest.mark.parametrize("op_type", GATES)
@pytest.mark.parametrize(("steps", "batch"), [(0, 1), (2, 0)])
def test_no_time_steps_give_no_outputs_and_a_zero_state(op_type, steps, batch):
    x, w = np.zeros((steps, batch, 1), np.float32), np.ones((2, GATES[op_type], 1), np.float32)
    (y, h), _ = run(f'{op_type}<hidden_size=1, direction="bidirectional">(x, w, w)', x, w=w)
    assert y.shape == (steps, 2, batch, 1)
    assert h.tolist() == [[[0.0]] * batch] * 2


@pytest.mark.parametrize(
    "activations",
    [
        '["HardSigmoid", "LeakyRelu", "Elu"]',
        '["Sigmoid", "LeakyRelu", "ScaledTanh"], activation_alpha=[0.3, 0.7], activation_beta=[1.5]',
    ],
)
def test_only_an_activation_with_parameters_takes_some_and_the_rest_are_defaults(activations):
    x = graphs.normal(4, 3, 1)
    (y, _), proto = run(
        f"LSTM<hidden_size=1, activations={activations}>(x, w, w)", x, w=graphs.normal(1, 4, 1)
    )
    np.testing.assert_allclose(y, graphs.oracle(proto)({"x": x})["y"], atol=1e-6)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ('RNN<hidden_size=1>(x, w, w, "", lengths)', "give 1 lengths from 0 to 2"),
        ("GRU<hidden_size=1>(x, w, w)", r"its W has the shape \[1, 1, 1\]; give \[1, 3, 1\]"),
        ('RNN<hidden_size=1, activations=["Gelu"]>(x, w, w)', "activation is 'Gelu'"),
    ],
)
def test_a_malformed_node_is_refused(node, message):
    with pytest.raises(od.Error, match=message):
        run(node, graphs.normal(2, 1, 1), w=graphs.normal(1, 1, 1), lengths=np.int32([3]))


@pytest.mark.parametrize(
    ("op_type", "variant"), [("LSTM", ""), ("GRU", ""), ("GRU", ", linear_before_reset=1")]
)
@pytest.mark.parametrize(("batch", "size"), [(1, 200), (5, 19), (53, 72)])
def test_a_layer_needs_no_fallback_at_any_length(real, op_type, variant, batch, size):
    rows = GATES[op_type] * size
    weights = {
        "w": graphs.normal(2, rows, 7),
        "r": graphs.normal(2, rows, size) / size,
        "b": graphs.normal(2, 2 * rows),
    }
    node = f'{op_type}<hidden_size={size}, direction="bidirectional"{variant}>(x, w, r, b, lengths)'
    text = f"(float[t,n,7] x, int32[n] lengths) => (float[] y, float[] h) {{ y, h = {node} }}"
    proto = graphs.model_from(text, **weights)
    with opdock.onnx.load(proto, real) as model:
        for steps in (9, 1, 4):
            inputs = {
                "x": graphs.normal(steps, batch, 7),
                "lengths": steps - np.arange(batch, dtype="i4") % steps,
            }
            wanted = graphs.oracle(proto)(inputs)
            for name, got in model.run(inputs).items():
                np.testing.assert_allclose(got, wanted[name], atol=1e-5)


@pytest.mark.parametrize("length", [-1, 3])
def test_a_length_out_of_range_fails_and_leaves_the_device_usable(real, length):
    x, r = real.ones((2, 1, 1, 3)), real.ones((1, 1, 3))
    with pytest.raises(od.Error, match=f"{length}.*lengths from 0 to 2"):
        od.ops.gru(x, r, real.tensor([length]))[0].numpy()
    assert od.ops.gru(x, r, real.tensor([0]))[0].numpy().tolist() == [[[[0.0]]]] * 2
