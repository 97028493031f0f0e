"""Load the model that a command names, from either kind of file."""

from pathlib import Path

from opdock.graph.file.container import is_model_file
from opdock.graph.model import Model
from opdock.kernels.binaries.files import checked_path
from opdock.model_files import load_model
from opdock.plugin import ArgumentError
from opdock.runtime.device import Device


def loaded_model(
    path: Path | None, device: Device, kernels: Path | None = None, progress: bool | None = None
) -> Model:
    """Return the saved model or the ONNX model at a path, or without one the built-in network."""
    if path and is_model_file(checked_path(path, "the model")):
        if kernels:
            raise ArgumentError(f"{path} is a saved model, which has its own kernels; leave --kernels out")
        return load_model(path, device, progress=progress)
    import opdock.onnx  # slow to import, and a saved model does without it
    from opdock.cli import sample

    return opdock.onnx.load(path or sample.sample_model(), device, kernels=kernels, progress=progress)
