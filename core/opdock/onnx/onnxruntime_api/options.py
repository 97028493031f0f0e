"""Read ONNX Runtime's options by their attributes, and refuse those that would change results."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from opdock import backends
from opdock.plugin import ArgumentError, UnsupportedError
from opdock.runtime import device as devices
from opdock.runtime.support.call_sites import call_site
from opdock.runtime.support.interrupts import shielded

CPU_PROVIDER = "CPUExecutionProvider"
EXTERNAL_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_REFUSED_ENTRIES = {
    "session.set_denormal_as_zero": ("0", "flushes the smallest floats to zero"),
    "optimization.enable_gelu_approximation": ("0", "computes GELU by another formula"),
    "optimization.enable_cast_chain_elimination": ("0", "skips the rounding of casts"),
    "session.enable_quant_qdq_cleanup": ("0", "skips the rounding of quantised values"),
    "session.qdq_matmulnbits_accuracy_level": ("1", "rounds the activations of quantised products"),
    "mlas.enable_gemm_fastmath_arm64_bfloat16": ("0", "rounds the factors of products to bfloat16"),
    "session.gqa_value_layout": ("BNSH", "changes the layout of a decoder's cache"),
    "session.load_model_format": ("ONNX", "reads ONNX Runtime's own file format"),
}
"""For each key of the configuration, the value that agrees with opdock, and what any other value does."""
_UNWRITTEN_FILES = {
    "optimized_model_filepath": "`opdock build MODEL --output model.opdock` saves a compiled model",
    "enable_profiling": "give the session a device, and use its profile method",
}


@dataclass
class DefaultOptions:
    """The options of a session that was given none."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    use_deterministic_compute: bool = False
    enable_profiling: bool = False


def config_entry(options: Any, key: str) -> str | None:
    """Return what `add_session_config_entry` has set for a key, or None."""
    try:
        return str(options.get_session_config_entry(key))
    except (AttributeError, RuntimeError, KeyError):
        return None


def check_session_options(options: Any) -> None:
    """Refuse options that would change results, and warn of those that ask for a file."""
    if options is not None and not hasattr(options, "intra_op_num_threads"):
        raise ArgumentError(
            f"sess_options is {options!r}; give ONNX Runtime's SessionOptions, another object that has "
            "intra_op_num_threads, or None"
        )
    for key, (harmless, effect) in _REFUSED_ENTRIES.items():
        if (value := config_entry(options, key)) not in (None, "", harmless):
            raise UnsupportedError(
                f"sess_options sets {key} to {value!r}, which {effect}; opdock does not do that, "
                "so leave the entry out"
            )
    for name, advice in _UNWRITTEN_FILES.items():
        if getattr(options, name, None):
            _warn(f"sess_options sets {name}, but opdock writes no such file; {advice}")


def check_providers(providers: Any) -> None:
    """Refuse what is no list of providers, and warn if it does not allow the CPU's."""
    if providers is None:
        return
    is_list = isinstance(providers, Iterable) and not isinstance(providers, str | bytes)
    names = [x[0] if isinstance(x, tuple | list) and x else x for x in providers] if is_list else [None]
    if not all(isinstance(name, str) for name in names):
        raise ArgumentError(
            f"providers is {providers!r}; give a list of names, or of pairs of a name and its options, "
            f"such as [{CPU_PROVIDER!r}]"
        )
    if names and CPU_PROVIDER not in names:
        asked = ", ".join(map(str, names))
        _warn(f"providers asks for {asked}, but OPDOCK_BACKEND chooses where opdock runs a model")


def device_opener(options: Any) -> Callable[[], devices.Device]:
    """Return what opens a device of the chosen backend, with the options' threads and determinism."""
    threads = getattr(options, "intra_op_num_threads", 0)
    is_deterministic = bool(getattr(options, "use_deterministic_compute", False))
    is_default = isinstance(threads, int) and threads < 1
    if is_default or not shielded(backends.can_set_threads, backends.chosen_name()):
        threads = None
    return partial(devices.open, backends.chosen_name(), threads=threads, deterministic=is_deterministic)


def _warn(message: str) -> None:
    warnings.warn_explicit(message, UserWarning, *call_site())
