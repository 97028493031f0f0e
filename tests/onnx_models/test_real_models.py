import numpy as np
import pytest

import models
import opdock.onnx
from support import assert_close, graphs


def assert_agrees(device, model, cases):
    ours, theirs = opdock.onnx.load(model, device), graphs.oracle(model)
    for inputs in cases:
        ((name, wanted),) = theirs(inputs).items()
        assert_close(ours.run(inputs)[name], wanted, 1e-4)
    assert device.fallbacks == {}


def test_minilm_agrees_with_onnx_runtime(real, minilm_path):
    sizes = [(1, 1), (1, 16), (3, 7), (2, 33), (1, 128), (5, 50), (3, 7)]
    cases = [models.minilm_inputs(batch, length, padded=length > 1) for batch, length in sizes]
    assert_agrees(real, minilm_path, [*cases, models.minilm_inputs(1, 16)])


@pytest.mark.slow
def test_minilm_at_its_longest_and_in_a_large_batch(real, minilm_path):
    assert_agrees(
        real, minilm_path, [models.minilm_inputs(*size, padded=True) for size in [(2, 512), (32, 65)]]
    )


def test_minilm_refuses_too_many_tokens_and_unknown_ones_and_goes_on(real, minilm_path):
    model, inputs = opdock.onnx.load(minilm_path, real), models.minilm_inputs(1, 8)
    before = model.run(inputs)["last_hidden_state"]
    with pytest.raises(opdock.ArgumentError, match=r"int64\[1, 513\].*512"):
        model.run(models.minilm_inputs(1, 513))
    with pytest.raises(opdock.LaunchError, match="index 40000 is out of range"):
        model.run(inputs | {"input_ids": inputs["input_ids"] * 0 + 40000})
    assert_close(model.run(inputs)["last_hidden_state"], before, 0)


QUICK = "resnet50", "shufflenet", "squeezenet"


@pytest.mark.parametrize(
    "title",
    [each if each in QUICK else pytest.param(each, marks=pytest.mark.slow) for each in models.NETWORKS],
)
def test_networks_agree_with_onnx_runtime(real, title):
    network = models.network(title)
    assert_agrees(real, network, [{network.graph.input[0].name: graphs.normal(1, 3, 224, 224)}])


@pytest.mark.slow
def test_quantised_minilm_agrees_with_onnx_runtime(real, minilm_path):
    """A rounding that flips moves a value by a whole step, so the two agree only as well as the steps."""
    path, inputs = models.minilm_path("model_quantized.onnx"), models.minilm_inputs(2, 19, padded=True)
    (got,), (wanted,) = (
        opdock.onnx.load(path, real).run(inputs).values(),
        graphs.oracle(path)(inputs).values(),
    )
    (exact,) = graphs.oracle(minilm_path)(inputs).values()
    assert np.linalg.norm(got - wanted) < np.linalg.norm(exact - wanted) / 2
