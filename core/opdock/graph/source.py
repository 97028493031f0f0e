"""What a front end gives the compiler, to make a model of."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from opdock.graph.ir.nodes import Value
from opdock.graph.running.segments import EntryPoint
from opdock.graph.signature import ValueType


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
    mistaken_inputs: Mapping[type, str]
    """Types that people give in place of an array, each with how to convert it."""
