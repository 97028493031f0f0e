"""Run ONNX models."""

from opdock.graph.model import Model
from opdock.onnx.backend import Backend
from opdock.onnx.compare.search import Difference, compare
from opdock.onnx.loading import load

__all__ = ["Backend", "Difference", "Model", "compare", "load"]
