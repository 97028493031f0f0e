"""Run ONNX models."""

from opdock.graph.model import Model
from opdock.onnx.backend import Backend
from opdock.onnx.compare.search import Difference, compare
from opdock.onnx.loading import load
from opdock.onnx.onnxruntime_api.session import InferenceSession

__all__ = ["Backend", "Difference", "InferenceSession", "Model", "compare", "load"]
