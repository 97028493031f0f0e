"""Run ONNX models."""

import pydantic.main  # noqa: F401 - every model needs it, so its first run need not wait for it

from opdock.onnx.backend import Backend
from opdock.onnx.comparison import Difference, compare
from opdock.onnx.inputs import ModelInput
from opdock.onnx.model import Model, load

__all__ = ["Backend", "Difference", "Model", "ModelInput", "compare", "load"]
