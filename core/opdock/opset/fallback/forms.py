"""The ways in which a node may run on the host: by a formula of ours, or by `onnx.reference`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opdock.opset.nodes import Node
from opdock.plugin import UnsupportedError

HostFormula = Callable[..., Any]
"""A function that computes a node with NumPy, from the node and a value for each of its inputs.

A tensor is a read-only array, a sequence is a list, and an absent input is None. It returns one such value,
or a tuple of them if the node has several outputs. It raises `UnsupportedError`, with a clause such as "its
mode is 'cubic'", to refuse a valid form, and `ValueError` or `IndexError` for an invalid one.
"""


@dataclass(frozen=True)
class RandomFormula:
    """A formula that draws random numbers. It takes a generator, and then what a `HostFormula` takes."""

    draw: Callable[..., Any]


ANY_VALUE = None
"""This stands for the values of an attribute that is trusted whatever its value."""


@dataclass(frozen=True)
class TrustedForms:
    """The forms of one op type that `onnx.reference` may run. It is wrong in too many to be trusted further.

    The differential tests fail unless they hold every version, dtype, rank and attribute that is listed
    here to the specification and to ONNX Runtime.
    """

    versions: Collection[int]
    """The versions of the op type, each named by the opset that introduced it."""
    dtypes: Collection[str]
    """The names of the dtypes that the first input may have. Strings are "object"."""
    ranks: Collection[int] | None = None
    """The ranks that the first input may have, or None if the reference treats all ranks alike."""
    attributes: Mapping[str, Collection[object] | None] = field(default_factory=dict)
    """The attributes that may be set, each with its trusted values or `ANY_VALUE`."""

    def check(self, node: Node, inputs: Sequence[Any]) -> None:
        """Raise `UnsupportedError`, with a clause that says why, unless the node is in one of these forms."""
        first = inputs[0]
        if node.version not in self.versions:
            raise UnsupportedError(f"it is the version of opset {node.version}")
        if not isinstance(first, np.ndarray):
            raise UnsupportedError("its first input is not a tensor")
        if first.dtype.name not in self.dtypes:
            raise UnsupportedError(f"its input is {first.dtype}")
        if self.ranks is not None and first.ndim not in self.ranks:
            raise UnsupportedError(f"its input has rank {first.ndim}")
        for name, value in node.attrs.items():
            trusted_values = self.attributes.get(name, ())
            if trusted_values is not ANY_VALUE and value not in trusted_values:
                raise UnsupportedError(f"its {name} is {value!r}")


Fallback = HostFormula | RandomFormula | TrustedForms
