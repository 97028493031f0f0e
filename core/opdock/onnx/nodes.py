"""An ONNX node, as a lowering rule sees it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from opdock.kernels import DTYPES
from opdock.onnx.values import Value, evaluate
from opdock.plugin import UnsupportedError


class ValuesNeededError(Exception):
    """A node cannot be traced until these values have been computed."""

    def __init__(self, values: list[Value]) -> None:
        self.values = values


def require_constants(*values: Value) -> None:
    if unknown := [value for value in values if value.key is None]:
        raise ValuesNeededError(unknown)


@dataclass(frozen=True)
class Node:
    op_type: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    """Only those that we can make."""
    attrs: dict[str, Any]
    opset: int

    def __str__(self) -> str:
        return f"node {self.name!r} ({self.op_type})"

    def integers(self, name: str, given: Value | None) -> list[int] | None:
        """A list that is an attribute in older opsets, and an input in newer ones."""
        if given is None:
            return self.attrs.get(name)
        require_constants(given)
        if given.spec.dtype.kind == "f":
            raise ValueError(f"its {name} is {given.spec.dtype}, but must be integers")
        return [int(item) for item in evaluate([given])[0].flat]

    def require(self, name: str, supported: object) -> None:
        """Refuse an attribute that is not at its default."""
        if self.attrs.get(name, supported) != supported:
            raise UnsupportedError(f"{name} is {self.attrs[name]!r}; export the model with {supported!r}")


Rule = Callable[..., Value]
"""Takes the node and a value for each of its inputs, and returns the value of its first output."""


def supported_dtype(what: str, code: int) -> np.dtype[Any]:
    known = code in onnx.helper.get_all_tensor_dtypes()
    dtype = onnx.helper.tensor_dtype_to_np_dtype(code) if known else None
    if dtype is None or dtype not in DTYPES:
        shown = onnx.TensorProto.DataType.Name(code) if known else "not a tensor of a known type"
        raise UnsupportedError(
            f"{what} is {shown}; export the model with bool, integer and float tensors only"
        )
    return dtype


def floating(x: Value) -> Value:
    """For an operator that ONNX defines on integers too, and we do not."""
    if x.spec.dtype.kind != "f":
        raise UnsupportedError(
            f"its input is {x.spec.dtype}; export the model with a cast to float before it"
        )
    return x
