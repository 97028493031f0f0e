"""GroupQueryAttention, alone and in a session."""

import copy
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import strategies as st
from onnx import TensorProto, helper

import opdock as od
import opdock.onnx
from support import assert_close, graphs
from support.node_draws import BACKENDS, FLAGS
from support.nodes import node_test


@node_test("com.microsoft.GroupQueryAttention", dtypes=["float32", "float16"], examples=4)
def test_one_node(draw, form):
    random = np.random.default_rng(draw(st.integers(0, 2**16)))
    (heads, shared_heads), depth = (
        draw(st.sampled_from([(4, 2), (1, 1), (3, 1)])),
        draw(st.sampled_from([16, 32])),
    )
    batch, old, new = draw(
        st.sampled_from([(1, 5, 1), (1, 0, 4), (2, 0, 3), (3, 6, 1), (1, 4, 3), (40, 2, 1)])
    )

    def floats(*shape):
        return (random.standard_normal(shape) / 2).astype(form.dtype)

    q, k, v = (floats(batch, new, count * depth) for count in (heads, shared_heads, shared_heads))
    if draw(st.booleans()):
        q, k, v = np.concatenate([q, k, v], 2), None, None
    room = old + draw(st.sampled_from([0, 0, 6]))
    past = [floats(batch, shared_heads, room, depth) if room or draw(st.booleans()) else None] * 2
    past[1] = None if past[0] is None else floats(*past[0].shape)
    is_ragged = old and draw(st.booleans())
    last_positions = np.int32(
        new - 1 + (random.integers(0, old + 1, batch) if is_ragged else np.full(batch, old))
    )
    tables, attrs = [], {"num_heads": heads, "kv_num_heads": shared_heads}
    if draw(st.booleans()):
        angles = random.uniform(0, 6, (20, draw(st.sampled_from([8, depth // 2]))))
        tables = [np.cos(angles).astype(form.dtype), np.sin(angles).astype(form.dtype)]
        tables += [random.integers(0, 16, (batch, new + draw(FLAGS.map(bool))))] * draw(st.booleans())
        attrs |= {"do_rotary": 1, "rotary_interleaved": draw(FLAGS)}
    attrs |= {
        "scale": draw(st.sampled_from([None, 0.0, 0.4])),
        "local_window_size": draw(st.sampled_from([None, -1, 2, 30])),
    }
    return form.node(
        q, k, v, *past, last_positions, np.array(old + new, np.int32), *tables, outputs=3, **attrs
    )


LAYERS, WIDTH = 2, 64


def decoder(window=-1, positions=32):
    """Return a model with the inputs and the mask's nodes of genai's builder. Its head size is open."""
    caches = [f"{layer}.{kind}" for layer in range(LAYERS) for kind in ("key", "value")]
    inputs = "".join(f', float[batch, 2, past, kv_cache_dim] "past_key_values.{name}"' for name in caches)
    outputs = "".join(f', float[batch, 2, total, kv_cache_dim] "present.{name}"' for name in caches)
    layers = "".join(
        f"""p{n} = MatMul(x{n}, w)
        x{n + 1}, "present.{n}.key", "present.{n}.value" = com.microsoft.GroupQueryAttention
            <num_heads=4, kv_num_heads=2, do_rotary=1, local_window_size={window}>
            (p{n}, "", "", "past_key_values.{n}.key", "past_key_values.{n}.value", lasts, total, cos, sin)
        """
        for n in range(LAYERS)
    )
    text = f"""(int64[batch, new] input_ids, int64[batch, total] attention_mask {inputs})
        => (float[batch, new, {WIDTH}] y {outputs}) {{
        sums = ReduceSum<keepdims=0>(attention_mask, ones)  less = Sub(sums, ones)  lasts = Cast<to=6>(less)
        shape = Shape(attention_mask)  length = Gather(shape, one)  total = Cast<to=6>(length)
        x0 = Gather(table, input_ids)  {layers}  y = Identity(x{LAYERS}) }}"""
    angles = graphs.normal(positions, 8)
    weights = {"w": graphs.normal(WIDTH, 2 * WIDTH) / 8, "table": graphs.normal(50, WIDTH)}
    model = graphs.model_from(text, ones=[1], one=1, cos=np.cos(angles), sin=np.sin(angles), **weights)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    for n in range(LAYERS):
        result = helper.make_tensor_value_info(f"x{n + 1}", TensorProto.FLOAT, ["batch", "new", WIDTH])
        model.graph.value_info.append(result)
    return model


def steps(counts, padding):
    """Yield the inputs of steps with so many new tokens. Each sequence's prompt ends with its padding."""
    mask = np.ones((len(padding), sum(counts)), np.int64)
    for row, pads in enumerate(padding):
        mask[row, counts[0] - pads : counts[0]] = 0
    tokens = np.random.default_rng(0).integers(0, 50, mask.shape)
    for stop, new in zip(np.cumsum(counts), counts, strict=True):
        yield {"input_ids": tokens[:, stop - new : stop], "attention_mask": mask[:, :stop]}


def by_runtime(model, all_inputs):
    run, batch = graphs.oracle(model), len(all_inputs[0]["input_ids"])
    past = {x.name: np.zeros((batch, 2, 0, 16), np.float32) for x in model.graph.input[2:]}
    for inputs in all_inputs:
        outputs = run(inputs | past)
        past = {name: outputs[name.replace("past_key_values", "present")] for name in past}
        yield outputs["y"]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("counts", "padding", "window"),
    [
        ([5, 1, 1, 4, 1, 1], [0], -1),
        ([1, 1, 1, 1], [0], -1),
        ([4, 1, 1, 1, 1], [0, 0], 6),
        ([5, 1, 1, 1], [0, 2, 3], -1),
        ([5, 1, 1, 1], [2], 3),
    ],
)
def test_a_session_agrees_with_onnx_runtime(backend, counts, padding, window):
    model, all_inputs = decoder(window), list(steps(counts, padding))
    with od.open(backend, fallback="error") as device:
        session = opdock.onnx.load(model, device).session(capacity=20)
        for _ in range(2):
            session.reset()
            for inputs, wanted in zip(all_inputs, by_runtime(model, all_inputs), strict=True):
                with device.profile() as profile:
                    got = session.run(inputs)["y"]
                is_valid = inputs["attention_mask"][:, -got.shape[1] :] == 1
                assert_close(got[is_valid], wanted[is_valid], 1e-5)
        assert session.length == sum(counts)
    ran = Counter(record.name for record in profile.records)
    assert ran["Attention"] == LAYERS
    assert any(padding) or not ran["Concat"], "the cache was copied"


def test_a_mask_that_does_not_fit_the_cache_is_refused_and_loses_nothing():
    prompt, token = steps([5, 1], [0])
    with od.open("cpu_ref", fallback="error") as device:
        session = opdock.onnx.load(decoder(), device).session(capacity=20)
        session.run(prompt)
        wanted = copy.copy(session).run(token)["y"]
        for mask in ([1] * 9, [1] * 6 + [0, 0], [0] * 6, [1], [1] * 5):
            with pytest.raises(od.ArgumentError, match=r"attention[ _]mask"):
                session.run(token | {"attention_mask": [mask]})
        assert_close(session.run(token)["y"], wanted, 0)


def test_an_open_head_size_need_not_be_given(real):
    model = opdock.onnx.load(decoder(), real)
    inputs = model.seeded_inputs(dims={"past": 3, "new": 1})
    assert inputs["past_key_values.0.key"].shape == (1, 2, 3, 16)
    assert_close(model.run(inputs)["y"], graphs.oracle(decoder())(inputs)["y"], 1e-5)


@pytest.mark.parametrize("change", ["declares no shapes", "went through the optimiser"])
def test_a_session_runs_a_model_that(change, real, tmp_path):
    model, all_inputs = decoder(), list(steps([3, 1], [0]))
    if change == "declares no shapes":
        del model.graph.value_info[:]
    else:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(tmp_path / "model.onnx")
        onnxruntime.InferenceSession(model.SerializeToString(), options)
        model = onnx.load(tmp_path / "model.onnx")
    session = opdock.onnx.load(model, real).session(capacity=9)
    for _ in range(2):
        for inputs, wanted in zip(all_inputs, by_runtime(decoder(), all_inputs), strict=True):
            assert_close(session.run(inputs)["y"], wanted, 1e-5)
        session.reset()


def test_a_decoder_is_compared_on_seeded_inputs_that_fit_each_other():
    with od.open("cpu_ref") as first, od.open("cpu_ref") as second:
        assert opdock.onnx.compare(decoder(positions=128), first, second) is None


@pytest.mark.slow
def test_a_compiled_session_needs_no_more_kernels_for_a_padded_batch():
    with od.open("numba_fast", fallback="error") as device:
        model = opdock.onnx.load(decoder(), device)
        session = model.session(capacity=12)
        session.compile({"batch": (1, 3), "new": (1, 5)})
        compiled = len(model.binaries)
        for padding in [0], [0, 2], [3, 0, 1]:
            session.reset()
            for inputs in steps([5, 1, 2, 1], padding):
                session.run(inputs)
        assert len(model.binaries) == compiled
