"""Run ONNX models."""

from opdock.onnx.backend import Backend
from opdock.onnx.inputs import ModelInput
from opdock.onnx.model import Model, load

__all__ = ["Backend", "Model", "ModelInput", "load"]
