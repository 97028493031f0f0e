"""Real quantised models against ONNX Runtime.

A rounding that flips moves a value by a whole step, and later layers spread that. ONNX Runtime's fused and
unfused forms differ by as much, so a model is held to that, or to its quantisation's error.
"""

import numpy as np
import onnxruntime
import pytest

import exports
import models
import opdock as od
import opdock.onnx
import quantised_exports
from any_length_jobs import HEAD_SIZE
from support import assert_close, graphs

ALL_BACKENDS = [
    *(pytest.param(each, marks=pytest.mark.slow) for each in ("cpu_ref", "numba_fast")),
    *(pytest.param(each, marks=pytest.mark.extras) for each in ("my_backend", "opencl")),
]


def first_output(backend, path, inputs):
    with od.open(backend, fallback="error") as device:
        return next(iter(opdock.onnx.load(path, device).run(inputs).values()))


@pytest.mark.parametrize("backend", ALL_BACKENDS)
def test_int8_minilm(backend, minilm_path, download):
    path = download(models.MINILM_REPOSITORY, "onnx/model_quantized.onnx")
    inputs = models.minilm_inputs(2, 19, padded=True)
    (wanted,), (exact,) = graphs.oracle(path)(inputs).values(), graphs.oracle(minilm_path)(inputs).values()
    assert np.linalg.norm(first_output(backend, path, inputs) - wanted) < np.linalg.norm(exact - wanted) / 2


@pytest.mark.parametrize("backend", ALL_BACKENDS)
def test_resnet50_in_qdq(backend):
    path, inputs = quantised_exports.resnet50_in_qdq(), models.resnet50_inputs()
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")  # or it saturates without VNNI
    (fused,) = onnxruntime.InferenceSession(path, options).run(None, inputs)
    (unfused,) = graphs.oracle(path)(inputs).values()
    assert np.linalg.norm(first_output(backend, path, inputs) - fused) < 1.25 * np.linalg.norm(
        unfused - fused
    )


def decoder_inputs(names, tokens, start=0):
    """Return the inputs of a step from this position on, with an empty cache."""
    inputs = {
        "input_ids": tokens[:, start:],
        "attention_mask": np.ones_like(tokens),
        "position_ids": np.arange(start, tokens.shape[1])[None],
    }
    return {name: inputs.get(name, np.zeros((1, 3, 0, HEAD_SIZE), np.float32)) for name in names}


def logits_in_a_session(backend, path, tokens, stops):
    with od.open(backend, fallback="error") as device:
        model = opdock.onnx.load(path, device)
        session, names = model.session(capacity=64), [x for x in model.inputs if not x.startswith("past")]
        steps = (decoder_inputs(names, tokens[:, :stop], session.length) for stop in stops)
        return np.concatenate([session.run(inputs)["logits"] for inputs in steps], 1)


def logits_by_runtime(path, tokens):
    runtime = onnxruntime.InferenceSession(path)
    return runtime.run(["logits"], decoder_inputs([x.name for x in runtime.get_inputs()], tokens))[0]


TOKENS = np.array([[504, 3575, 282, 4649, 314, 7042, 30, 378, 3575, 282]])


@pytest.mark.extras
@pytest.mark.parametrize("backend", ["numba_fast", "my_backend", "opencl"])
def test_smollm_by_the_builder(backend):
    path = quantised_exports.smollm_by_builder()
    wanted, exact = logits_by_runtime(path, TOKENS), logits_by_runtime(exports.smollm_path(), TOKENS)
    got = logits_in_a_session(backend, path, TOKENS, [8, 9, 10])
    assert np.linalg.norm(got - wanted) < np.linalg.norm(exact - wanted) / 4


@pytest.mark.extras
def test_smollm_by_the_quantiser_is_as_close_as_floats_are():
    path = quantised_exports.smollm_by_quantiser()
    assert_close(
        logits_in_a_session("numba_fast", path, TOKENS, [8, 9, 10]), logits_by_runtime(path, TOKENS), 2e-5
    )
