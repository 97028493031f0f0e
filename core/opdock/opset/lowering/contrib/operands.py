"""Check the operands of ONNX Runtime's own nodes, and choose the dtype in which to add to them."""

from opdock import ops
from opdock.graph.ir.building import widen
from opdock.graph.ir.nodes import Value
from opdock.ops.rules import FLOATS, common_dtype
from opdock.opset.nodes import Node, malformed

Pattern = tuple[int | str, ...]
"""A shape, in which a word stands for any size and says what that size means."""


def check_weights(node: Node, name: str, weights: Value | None, pattern: Pattern) -> None:
    """Raise ModelError unless weights are absent, or have the shape that the rest of the node implies."""
    if weights and not _fits(weights, pattern):
        raise malformed(node, f"its {name} is {weights.spec}, but must have the shape {_shown(pattern)}")


def check_input(name: str, x: Value | None, *patterns: Pattern) -> None:
    """Raise ValueError unless an input whose sizes a run decides is absent, or has one of these shapes."""
    if x and not any(_fits(x, pattern) for pattern in patterns):
        raise ValueError(f"its {name} is {x.spec}; give the shape {' or '.join(map(_shown, patterns))}")


def check_floats(*values: Value | None) -> None:
    """Raise ValueError unless the values have one float dtype, which widening them would hide."""
    common_dtype(FLOATS, *(value.spec for value in values if value))


def widen_unless_product(x: Value) -> Value:
    """Widen a value before adding to it, but leave a product, which can add before it rounds."""
    return x if x.op in (ops.matmul, ops.matmul_nbits) else widen(x)


def _fits(value: Value, pattern: Pattern) -> bool:
    pairs = zip(value.shape, pattern, strict=False)
    return value.rank == len(pattern) and all(isinstance(want, str) or size == want for size, want in pairs)


def _shown(pattern: Pattern) -> str:
    return f"[{', '.join(map(str, pattern))}]"
