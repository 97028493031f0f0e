"""The types of inputs and outputs, as a model file's manifest spells them."""

from collections.abc import Mapping
from typing import Any

from opdock.graph.ir.dtypes import dtype_named
from opdock.graph.signature import ValueType


def type_record(kind: ValueType) -> dict[str, Any]:
    """Return a type as JSON."""
    record = {"dtype": None if kind.dtype is None else kind.dtype.name, "shape": kind.shape}
    return {**record, "containers": kind.containers} if kind.containers else record


def stored_type(record: Mapping[str, Any]) -> ValueType:
    """Return the type that `type_record` has described, or raise ValueError if it is malformed."""
    dtype, shape, containers = record["dtype"], record["shape"], tuple(record.get("containers", ()))
    if not {*map(type, shape or ())} <= {int, str} or not {*containers} <= {"sequence", "optional"}:
        raise ValueError(f"{record} is no type")
    return ValueType(
        None if dtype is None else dtype_named(dtype), None if shape is None else (*shape,), containers
    )
