"""Run ONNX models."""

from opdock.onnx.model import Model, load
from opdock.onnx.network import ModelInput

__all__ = ["Model", "ModelInput", "load"]
