"""What a front end gives the compiler, to make a model of."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from opdock.graph.file.container import ModelFile
from opdock.graph.file.kernels import StoredKernels
from opdock.graph.file.tensors import TensorTable
from opdock.graph.ir.nodes import Value
from opdock.graph.programs.weights import StoredWeights
from opdock.graph.running.segments import EntryPoint
from opdock.graph.signature import ValueType


class Savable(Protocol):
    """A front end's own graph, before any size is assumed, which is what a model file stores."""

    def require_savable(self) -> None:
        """Raise `UnsupportedError`, naming the node, if it is plain already that no file can hold it."""

    def described(self, tensors: TensorTable) -> dict[str, Any]:
        """Return its entries for the manifest, and add its tensors to the table. It may raise that too."""


class Prebuilt(NamedTuple):
    """What a model file holds beside its graph, to spare a device the packing and the compiling."""

    file: ModelFile
    weights: StoredWeights
    kernels: StoredKernels | None


class Source(NamedTuple):
    """A program in some model format, with its interface."""

    entry_point: Callable[[tuple[str, ...], frozenset[str]], EntryPoint]
    """It returns where a run starts that needs only these outputs, and overrides these defaults."""
    inputs: Mapping[str, ValueType]
    outputs: Mapping[str, ValueType]
    defaults: Mapping[str, Value]
    """The constant that each of these inputs is, unless a run gives it."""
    saved_inputs: Mapping[str, Any]
    """What is fed to each run that does not give it, and is no constant."""
    metadata: Mapping[str, str]
    is_repeatable: bool
    """Whether it draws no random numbers without a seed."""
    is_quantised: bool
    """Whether it may round what it computes to integers, so that a last bit can grow to a whole step."""
    graph: Savable
    prebuilt: Prebuilt | None = None
    mistaken_inputs: Mapping[type, str] = {}
    """Types that people give in place of an array, each with how to convert it."""
