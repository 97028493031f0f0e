"""An accelerator operator runtime with pluggable backends."""

import importlib as _importlib
import typing as _typing

from opdock import ops
from opdock.kernels import (
    Block,
    HostKernel,
    HostTask,
    In,
    InOut,
    Kernel,
    Out,
    ShapeKind,
    host_kernel,
    kernel,
    lang,
)
from opdock.operators.autotuning import TuningReport, TuningTrial, autotune
from opdock.operators.examples import Example
from opdock.operators.operator import Operator, find_operator, operator
from opdock.operators.plan import Plan
from opdock.plugin import (
    CoreType,
    Engine,
    LaunchConfig,
    OpCall,
    OpExecMode,
    OpImplMode,
    PackageError,
    Placeholder,
    ScheduleMode,
    Status,
    TensorSpec,
    Tiling,
)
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
    TimeoutError,
    UnsupportedError,
)
from opdock.runtime.device import Device, open
from opdock.runtime.launching.binary import Binary
from opdock.runtime.launching.functions import Function, HostFunction
from opdock.runtime.loading.binary_store import Registration
from opdock.runtime.loading.handles import KernelHandle
from opdock.runtime.memory.pool import MemoryStats
from opdock.runtime.streams.events import Event, Notify
from opdock.runtime.streams.stream import Graph, Stream
from opdock.runtime.support.collector import without_collections as _without_collections
from opdock.runtime.tensors.tensor import Tensor
from opdock.runtime.tracing.profiles import Profile, ProfileRecord

__all__ = [
    "ArgumentError",
    "BackendError",
    "Binary",
    "Block",
    "CheckError",
    "CompileError",
    "CoreType",
    "Device",
    "Engine",
    "Error",
    "Event",
    "Example",
    "FallbackWarning",
    "Function",
    "Graph",
    "HostFunction",
    "HostKernel",
    "HostTask",
    "In",
    "InOut",
    "Kernel",
    "KernelHandle",
    "LaunchConfig",
    "LaunchError",
    "MemoryStats",
    "Model",
    "ModelError",
    "Notify",
    "OpCall",
    "OpExecMode",
    "OpImplMode",
    "Operator",
    "Out",
    "OutOfMemoryError",
    "PackageError",
    "Placeholder",
    "Plan",
    "Profile",
    "ProfileRecord",
    "Registration",
    "ScheduleMode",
    "Session",
    "ShapeKind",
    "Status",
    "Stream",
    "Tensor",
    "TensorSpec",
    "Tiling",
    "TimeoutError",
    "TuningReport",
    "TuningTrial",
    "UnsupportedError",
    "autotune",
    "find_operator",
    "host_kernel",
    "kernel",
    "lang",
    "load_model",
    "open",
    "operator",
    "ops",
]

__version__: str
"""The version of the installed distribution."""

_COMPILER_NAMES = {
    "Model": "opdock.graph.model",
    "Session": "opdock.graph.session",
    "load_model": "opdock.model_files",
}
"""These are imported on first use, so that programs without a model need not import the compiler."""

if _typing.TYPE_CHECKING:
    from opdock.graph.model import Model
    from opdock.graph.session import Session
    from opdock.model_files import load_model
else:  # a type checker would take this to allow any attribute

    def __getattr__(name: str) -> object:
        if module := _COMPILER_NAMES.get(name):
            return getattr(_without_collections(lambda: _importlib.import_module(module)), name)
        # Reading the distribution's metadata takes milliseconds, so that waits until the version is wanted.
        if name != "__version__":
            raise AttributeError(f"module 'opdock' has no attribute {name!r}")
        import importlib_metadata

        return importlib_metadata.version("opdock")
