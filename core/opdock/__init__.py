"""An accelerator operator runtime with pluggable backends."""

from opdock import ops
from opdock.kernels import Block, In, InOut, Kernel, Out, kernel, lang
from opdock.operators.operator import Operator, operator
from opdock.operators.plan import Plan
from opdock.plugin import OpCall, OpImplMode, TensorSpec, Tiling
from opdock.plugin.errors import (
    ArgumentError,
    BackendError,
    CheckError,
    CompileError,
    Error,
    FallbackWarning,
    LaunchError,
    ModelError,
    OutOfMemoryError,
    UnsupportedError,
)
from opdock.runtime.device import Device, open
from opdock.runtime.stream import Event, Graph, Stream
from opdock.runtime.tensor import Tensor

__all__ = [
    "ArgumentError",
    "BackendError",
    "Block",
    "CheckError",
    "CompileError",
    "Device",
    "Error",
    "Event",
    "FallbackWarning",
    "Graph",
    "In",
    "InOut",
    "Kernel",
    "LaunchError",
    "ModelError",
    "OpCall",
    "OpImplMode",
    "Operator",
    "Out",
    "OutOfMemoryError",
    "Plan",
    "Stream",
    "Tensor",
    "TensorSpec",
    "Tiling",
    "UnsupportedError",
    "kernel",
    "lang",
    "open",
    "operator",
    "ops",
]
