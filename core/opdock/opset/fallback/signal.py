"""Fourier transforms. A signal's last axis holds a real number, or a real and an imaginary part."""

import numpy as np

from opdock.operators.definition import Array
from opdock.opset.fallback.forms import Fallback
from opdock.opset.nodes import Node


def _as_numbers(signal: Array) -> Array:
    """Return a signal's real or complex numbers, in single precision at least, without the axis of parts."""
    if signal.ndim < 2 or signal.shape[-1] not in (1, 2):
        raise ValueError(
            f"its signal has the shape {list(signal.shape)}; "
            "add a last axis of 1 for real numbers, or of 2 for complex ones"
        )
    # ONNX's node cases expect the rounding errors of an inverse transform in single precision.
    real, complex_ = (np.float64, np.complex128) if signal.dtype == np.float64 else (np.float32, np.complex64)
    parts = np.ascontiguousarray(signal, real)
    return (parts.view(complex_) if signal.shape[-1] == 2 else parts)[..., 0]


def _as_parts(numbers: Array, like: Array) -> Array:
    parts = [numbers.real, numbers.imag] if np.iscomplexobj(numbers) else [numbers]
    return np.stack(parts, -1).astype(like.dtype)


def _forward(numbers: Array, length: int | None, axis: int, is_onesided: bool) -> Array:
    if is_onesided and np.iscomplexobj(numbers):
        raise ValueError("its signal is complex, so its spectrum has two sides; set onesided to 0")
    return np.fft.rfft(numbers, length, axis) if is_onesided else np.fft.fft(numbers, length, axis)


def _dft(
    node: Node, signal: Array, dft_length: Array | None = None, given_axis: Array | None = None
) -> Array:
    numbers = _as_numbers(signal)
    length = None if dft_length is None else dft_length.item()
    if node.opset < 20:
        axis = node.attrs.get("axis", 1)
    elif given_axis is not None:
        axis = given_axis.item()
    else:
        axis = -2
    if axis == -1 or not -signal.ndim <= axis < numbers.ndim:
        raise ValueError(f"its axis is {axis}; give any of its {signal.ndim} axes but the last")
    axis, is_onesided = axis % signal.ndim, bool(node.attrs.get("onesided"))
    if node.attrs.get("inverse"):
        return _as_parts((np.fft.irfft if is_onesided else np.fft.ifft)(numbers, length, axis), signal)
    return _as_parts(_forward(numbers, length, axis, is_onesided), signal)


def _stft(
    node: Node,
    signal: Array,
    frame_step: Array,
    window: Array | None = None,
    frame_length: Array | None = None,
) -> Array:
    if signal.ndim not in (2, 3):
        raise ValueError(f"its signal has the shape {list(signal.shape)}; give [batch, length, 1 or 2]")
    # torch exports a real signal without the axis of its parts.
    numbers = _as_numbers(signal[..., None] if signal.ndim == 2 else signal)
    samples, step = numbers.shape[1], frame_step.item()
    if frame_length is not None:
        length = frame_length.item()
    elif window is not None:
        length = window.size
    else:
        length = samples
    if step < 1 or not 1 <= length <= samples:
        raise ValueError(
            f"its frames have {length} samples and a step of {step}; "
            f"give a length from 1 to the signal's {samples}, and a step from 1"
        )
    frames = np.lib.stride_tricks.sliding_window_view(numbers, length, axis=1)[:, ::step]
    if window is not None:
        if window.shape != (length,):
            raise ValueError(f"its window has the shape {list(window.shape)}; give [{length}], as its frames")
        frames = frames * window.astype(np.float64)
    spectra = _forward(frames, length, -1, bool(node.attrs.get("onesided", 1)))
    is_power_of_two = length.bit_count() == 1
    if not np.iscomplexobj(frames) and not is_power_of_two:
        _lift_negative_means(spectra)
    return _as_parts(spectra, signal)


def _lift_negative_means(spectra: Array) -> None:
    """Put a negative first bin just above the real axis, by far less than a rounding error.

    torch gives such a bin the phase pi, but exports `angle` as a test of whether the imaginary part is above
    zero, which gives -pi for the exact zero. ONNX Runtime rounds it to above zero at every length but a power
    of two, and vocoders such as Kokoro's sound right only with that.
    """
    means = spectra[..., 0]
    means.imag = np.where((means.real < 0) & np.isfinite(means), means.real * -(2.0**-60), means.imag)


FALLBACKS: dict[str, Fallback] = {"DFT": _dft, "STFT": _stft}
