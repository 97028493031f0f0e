"""Real models against ONNX Runtime. Each is built, and run by ONNX Runtime, once for both backends."""

import numpy as np
import onnx
import pytest

import models
import opdock as od
import opdock.onnx
from support import assert_close, graphs


@pytest.fixture
def devices():
    """A device of each of the product's own backends, on which nothing may fall back."""
    with od.open("cpu_ref", fallback="error") as checked, od.open("numba_fast", fallback="error") as fast:
        yield checked, fast


def assert_agrees(loaded_models, oracle, cases):
    for inputs in cases:
        ((name, wanted),) = oracle(inputs).items()
        for model in loaded_models:
            assert_close(model.run(inputs)[name], wanted, 1e-4)


def load_on_each(devices, source):
    return [opdock.onnx.load(source, device) for device in devices]


def test_minilm_agrees_with_onnx_runtime_and_goes_on_after_bad_tokens(devices, minilm_path):
    loaded_models, oracle = load_on_each(devices, minilm_path), graphs.oracle(minilm_path)
    sizes = [(1, 1), (1, 16), (3, 7), (2, 33), (1, 128), (5, 50), (3, 7)]
    cases = [models.minilm_inputs(batch, length, padded=length > 1) for batch, length in sizes]
    inputs = models.minilm_inputs(1, 16)
    assert_agrees(loaded_models, oracle, [*cases, inputs])
    for model in loaded_models:
        before = model.run(inputs)["last_hidden_state"]
        with pytest.raises(opdock.ArgumentError, match=r"int64\[1, 513\].*512"):
            model.run(models.minilm_inputs(1, 513))
        with pytest.raises(opdock.LaunchError, match="index 40000 is out of range"):
            model.run(inputs | {"input_ids": inputs["input_ids"] * 0 + 40000})
        assert_close(model.run(inputs)["last_hidden_state"], before, 0)


@pytest.mark.slow
def test_minilm_at_its_longest_and_in_a_large_batch(devices, minilm_path):
    cases = [models.minilm_inputs(*size, padded=True) for size in [(2, 512), (32, 65)]]
    assert_agrees(load_on_each(devices, minilm_path), graphs.oracle(minilm_path), cases)


QUICK = "resnet50", "shufflenet", "squeezenet"


@pytest.mark.parametrize(
    "title",
    [each if each in QUICK else pytest.param(each, marks=pytest.mark.slow) for each in models.NETWORKS],
)
def test_networks_agree_with_onnx_runtime(devices, title):
    network = models.network(title)
    inputs = {network.graph.input[0].name: graphs.normal(1, 3, 224, 224)}
    assert_agrees(load_on_each(devices, network), graphs.oracle(network), [inputs])


KOKORO_PITCH = "/decoder/decoder/generator/Transpose_output_0"
KOKORO_SPECTRUM = "/decoder/decoder/generator/STFT_output_0"


def spectrogram_distance(got, wanted):
    """The root mean square difference of two sounds' spectrograms in decibels, down to 60 below the peak."""
    frames = np.lib.stride_tricks.sliding_window_view(np.concatenate([got, wanted]), 1024, axis=1)[:, ::256]
    magnitudes = np.abs(np.fft.rfft(frames * np.hanning(1024)))
    ours, theirs = 20 * np.log10(magnitudes + magnitudes[1].max() / 1000)
    return np.sqrt(np.mean((ours - theirs) ** 2))


@pytest.mark.slow
def test_kokoro_agrees_with_onnx_runtime_on_both_sides_of_its_phases(download):
    """Kokoro feeds its vocoder the phases of an STFT, which no two runtimes give alike.

    Where an imaginary part is zero but for rounding, the sign of that rounding chooses between pi and -pi.
    With a seeded style, one unit in its last place moves ONNX Runtime's own waveform by up to 0.6 of its
    norm. So the graph is cut at the spectrum, each side is compared closely, and the whole by its sound.
    """
    path = download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
    inputs = {
        "input_ids": np.int64([[0, 50, 83, 54, 156, 57, 135, 0]]),
        "style": graphs.normal(1, 256) / 10,
        "speed": np.float32([2]),
    }
    cut = onnx.load(path)
    cut.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, [KOKORO_PITCH, KOKORO_SPECTRUM]))
    wanted = graphs.oracle(cut)(inputs)
    (reader,) = (node for node in cut.graph.node if KOKORO_SPECTRUM in node.input)
    reader.input[0] = "spectrum"
    cut.graph.input.append(onnx.helper.make_tensor_value_info("spectrum", onnx.TensorProto.FLOAT, None))

    with od.open("numba_fast", fallback="allow") as device:
        with opdock.onnx.load(cut, device) as model:
            got = model.run(inputs | {"spectrum": wanted[KOKORO_SPECTRUM]})
            rejoined = model.run(inputs | {"spectrum": got[KOKORO_SPECTRUM]})
        whole = opdock.onnx.load(path, device).run(inputs)
        assert set(device.fallbacks) <= {"STFT", "Atan"}

    assert_close(got[KOKORO_PITCH], wanted[KOKORO_PITCH], 1e-4)
    # The pitch is summed into the angles of sines, which reach thousands of radians and magnify its error
    # as much: one of 3e-6 in the pitch was measured to give 7e-4 here, and 3e-3 on an input twice as long.
    assert_close(got[KOKORO_SPECTRUM], wanted[KOKORO_SPECTRUM], 1e-2)
    assert_close(got["waveform"], wanted["waveform"], 1e-4)
    assert_close(whole["waveform"], rejoined["waveform"], 1e-4)
    # Measured: 2.4 to 2.6 dB, where a unit in the style's last place moves ONNX Runtime by 1.3 to 1.9 dB, and
    # the phase -pi for a negative first bin gives over 5 dB.
    assert spectrogram_distance(whole["waveform"], wanted["waveform"]) < 3.5
