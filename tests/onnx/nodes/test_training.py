"""The optimisers. ONNX Runtime has no kernels for them, so the specification's steps are the oracle."""

import numpy as np
from hypothesis import strategies as st

from support.nodes import node_test, shapes, tensors

DOMAIN = "ai.onnx.preview.training"


def adagrad(r, t, x, g, h, *, norm_coefficient=0, decay_factor=0, epsilon=1e-6):
    g += norm_coefficient * x
    h += g * g
    return x - r / (1 + t * decay_factor) * g / (h**0.5 + epsilon), h


def adam(r, t, x, g, v, h, *, alpha, beta, norm_coefficient=0, norm_coefficient_post=0, epsilon=1e-6):
    g += norm_coefficient * x
    v, h = v + (1 - alpha) * (g - v), h + (1 - beta) * (g * g - h)
    r = r * (1 - beta**t) ** 0.5 / (1 - alpha**t) if t else r
    return (1 - norm_coefficient_post) * (x - r * v / (h**0.5 + epsilon)), v, h


def momentum(r, t, x, g, v, *, alpha, beta, norm_coefficient, mode):
    g += norm_coefficient * x
    v = alpha * v + (beta * g if t else g)
    return x - r * (v if mode == "standard" else g + alpha * v), v


OPTIMISERS = {
    f"{DOMAIN}.Adagrad": (adagrad, 3),
    f"{DOMAIN}.Adam": (adam, 4),
    f"{DOMAIN}.Momentum": (momentum, 3),
}


@node_test(*OPTIMISERS)
def test_optimisers(draw, form):
    (step, size), attrs = OPTIMISERS[form.op_type], {}
    for name, attribute in sorted(form.schema.attributes.items()):
        if attribute.required or draw(st.booleans()):
            attrs[name] = draw(st.sampled_from(["standard", "nesterov"] if name == "mode" else [0.125, 0.75]))
    settings = (
        {"alpha": float(np.float32(0.9)), "beta": float(np.float32(0.999))} if step is adam else {}
    ) | attrs
    if form.has("epsilon"):
        settings.setdefault("epsilon", float(np.float32(1e-6)))
    count, groups, results = draw(st.integers(0, 4)), [], []
    for shape in draw(st.lists(shapes(max_rank=2), min_size=1, max_size=3)):
        *others, squares = (draw(tensors(form.dtype, shape)) for _ in range(size))
        groups.append([*others, np.asarray(abs(squares))])
        stepped = step(0.25, count, *(each.astype(np.float64) for each in groups[-1]), **settings)
        results.append([np.asarray(each, form.dtype) for each in stepped])
    inputs, outputs = ([x for kind in zip(*lists, strict=True) for x in kind] for lists in (groups, results))
    node = form.node(np.array(0.25, form.dtype), np.array(count), *inputs, outputs=len(outputs), **attrs)
    return node.giving(*outputs, unlike_runtime="it does not know the domain")
