"""A small language model with seeded weights, spelt as torch's exporter spells one, and a way to feed it."""

import numpy as np

from support import graphs

VOCABULARY, DEPTH, LAYERS = 50, 8, 2

_PRELUDE = """
    h0 = Gather(embedding, input_ids)
    ids_shape = Shape(input_ids)  batch = Shape<end=1>(input_ids)  new = Shape<start=1>(input_ids)
    old = Shape<start=2, end=3>(past_0_key)  total = Add(old, new)
    old_count = Squeeze(old)  total_count = Squeeze(total)
    rows = Range(old_count, total_count, one_count)  columns = Range(zero_count, total_count, one_count)
    row_column = Unsqueeze(rows, one)  causal = LessOrEqual(columns, row_column)
    kept = Cast<to=9>(attention_mask)  kept4 = Unsqueeze(kept, one_two)  seen = And(causal, kept4)
    bias = Where(seen, zero, hidden)
    at = Cast<to=1>(position_ids)  at3 = Unsqueeze(at, two)  half = Mul(at3, frequencies)
    angles = Concat<axis=-1>(half, half)  cos3 = Cos(angles)  sin3 = Sin(angles)
    cos = Unsqueeze(cos3, one)  sin = Unsqueeze(sin3, one)
    by_heads = Concat<axis=0>(ids_shape, any, depth)  flat = Concat<axis=0>(ids_shape, any)
    spread = Concat<axis=0>(batch, shared, group, total, depth)
    repeated = Concat<axis=0>(batch, heads, total, depth)
"""
_ROTATED = """
    X_low# = Slice(X_t#, zeros, half_depth, three)  X_high# = Slice(X_t#, half_depth, depth, three)
    X_neg# = Neg(X_high#)  X_turned# = Concat<axis=-1>(X_neg#, X_low#)
    X_a# = Mul(X_t#, cos)  X_b# = Mul(X_turned#, sin)  X_r# = Add(X_a#, X_b#)
"""
_PROJECTED = (
    "X_m# = MatMul(n#, wX#)  X_h# = Reshape(X_m#, by_heads)  X_t# = Transpose<perm=[0,2,1,3]>(X_h#)\n"
)
_REPEATED = "X_u# = Unsqueeze(X, two)  X_e# = Expand(X_u#, spread)  X_all# = Reshape(X_e#, repeated)\n"
_LAYER = (
    """sq# = Pow(h#, square)  ms# = ReduceMean<axes=[-1]>(sq#)  e# = Add(ms#, epsilon)  root# = Sqrt(e#)
    inverse# = Reciprocal(root#)  unit# = Mul(h#, inverse#)  n# = Mul(gain#, unit#)\n"""
    + "".join(_PROJECTED.replace("X", x) for x in "qkv")
    + "".join(_ROTATED.replace("X", x) for x in "qk")
    + "present_#_key = Concat<axis=-2>(past_#_key, k_r#)\n"
    + "present_#_value = Concat<axis=-2>(past_#_value, v_t#)\n"
    + "".join(_REPEATED.replace("X", f"present_#_{x}") for x in ("key", "value"))
    + """kt# = Transpose<perm=[0,1,3,2]>(present_#_key_all#)  qs# = Mul(q_r#, scale)  ks# = Mul(kt#, scale)
    s# = MatMul(qs#, ks#)  masked# = Add(s#, bias)  p# = Softmax<axis=-1>(masked#)
    bad# = IsNaN(p#)  safe# = Where(bad#, zero, p#)  a# = MatMul(safe#, present_#_value_all#)
    a_t# = Transpose<perm=[0,2,1,3]>(a#)  a_f# = Reshape(a_t#, flat)  o# = MatMul(a_f#, wo#)
    gate# = Sigmoid(o#)  silu# = Mul(o#, gate#)  h@ = Add(h#, silu#)\n"""
)


def decoder(heads=4, shared_heads=2, *, names_its_lengths=True):
    """Return the model. Without `names_its_lengths`, each cache's length has a name of its own."""
    random, width = np.random.default_rng(heads), heads * DEPTH
    caches = [(layer, kind) for layer in range(LAYERS) for kind in ("key", "value")]

    def matrix(rows, columns):
        return (random.standard_normal((rows, columns)) / rows**0.5).astype("f4")

    def length(layer, kind):
        return "past" if names_its_lengths else f"s{layer}{kind}"

    inputs = "int64[batch,sequence] input_ids, int64[batch,total] attention_mask"
    inputs += ", int64[batch,sequence] position_ids"
    inputs += "".join(f", float[batch,{shared_heads},{length(i, x)},{DEPTH}] past_{i}_{x}" for i, x in caches)
    outputs = "".join(f", float[batch,{shared_heads},total,{DEPTH}] present_{i}_{x}" for i, x in caches)
    layers = "".join(_LAYER.replace("#", str(i)).replace("@", str(i + 1)) for i in range(LAYERS))
    integers = {
        "zeros": 0,
        "one": 1,
        "two": 2,
        "three": 3,
        "any": -1,
        "depth": DEPTH,
        "half_depth": DEPTH // 2,
    }
    integers |= {"heads": heads, "shared": shared_heads, "group": heads // shared_heads}
    floats = {"zero": 0, "hidden": -np.inf, "square": 2, "epsilon": 1e-5, "scale": DEPTH**-0.25}
    weights = {name: np.array([number]) for name, number in integers.items()}
    weights |= {name: np.float32(number) for name, number in floats.items()}
    for i in range(LAYERS):
        weights |= {f"w{x}{i}": matrix(width, width) for x in "qo"}
        weights |= {f"w{x}{i}": matrix(width, shared_heads * DEPTH) for x in "kv"}
        weights[f"gain{i}"] = 1 + matrix(1, width)[0] / 9
    model = graphs.model_from(
        f"({inputs}) => (float[batch,sequence,{VOCABULARY}] logits{outputs}) "
        f"{{ {_PRELUDE} {layers} logits = MatMul(h{LAYERS}, head) }}",
        embedding=7 * matrix(VOCABULARY, width),
        head=matrix(width, VOCABULARY),
        frequencies=(100.0 ** -np.linspace(0, 1, DEPTH // 2)).astype("f4"),
        zero_count=np.array(0),
        one_count=np.array(1),
        one_two=np.array([1, 2]),
        **weights,
    )
    # The text form has no dots in its names.
    names = {f"past_{i}_{x}": f"past_key_values.{i}.{x}" for i, x in caches}
    names |= {f"present_{i}_{x}": f"present.{i}.{x}" for i, x in caches}
    for item in (*model.graph.input, *model.graph.output):
        item.name = names.get(item.name, item.name)
    for node in model.graph.node:
        node.input[:], node.output[:] = (
            [names.get(x, x) for x in side] for side in (node.input, node.output)
        )
    return model


def step(old, new, batch=1, padding=None):
    """Return the inputs for `new` tokens after `old` ones. Each row's first `padding` are masked."""
    positions = np.tile(np.arange(old, old + new), (batch, 1))
    mask = np.arange(old + new) >= np.reshape(padding or [0] * batch, (batch, 1))
    tokens = (7 * positions + 13 * np.arange(batch)[:, None]) % VOCABULARY
    return {"input_ids": tokens, "attention_mask": mask.astype(np.int64), "position_ids": positions}


def feeding_back(run, proto, batch=1):
    """Return a function that runs one step by `run`, and feeds the caches back as ONNX Runtime's users do."""
    shapes = {x.name: [size.dim_value for size in x.type.tensor_type.shape.dim] for x in proto.graph.input}
    past = {
        name: np.zeros((batch, *shape[1:]), "f4") for name, shape in shapes.items() if name.startswith("past")
    }

    def run_step(inputs):
        outputs = run(inputs | past)
        past.update({name: outputs[name.replace("past_key_values", "present")] for name in past})
        return outputs

    return run_step
