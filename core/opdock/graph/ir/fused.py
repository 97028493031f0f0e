"""Define the operator that stands for a chain of elementwise ones. Only the portable library runs it."""

from typing import Any

from opdock import ops
from opdock.library.elementwise import chains
from opdock.operators.definition import Array
from opdock.operators.operator import Operator, operator
from opdock.ops import activations, elementwise, functions
from opdock.ops.rules import broadcast
from opdock.plugin import TensorSpec, dtype_of

ELEMENTWISE = {
    op
    for module in (activations, elementwise, functions)
    for op in vars(module).values()
    if isinstance(op, Operator)
}
"""The built-in operators that compute each element from the same one of their broadcast inputs."""
_BY_OP_TYPE = {op.op_type: op for op in ELEMENTWISE}


def _last_result(*inputs: TensorSpec, chain: str) -> TensorSpec:
    return TensorSpec(broadcast(*(x.shape for x in inputs)), dtype_of(chains.steps_of(chain)[-1].dtype))


@operator(chains.OP_TYPE, shape=_last_result)
def fused_elementwise(*inputs: Array, chain: str) -> Any:
    """Apply the steps of a chain in turn. Each rounds its result to its own dtype."""
    results: dict[str, Any] = {}
    for name, dtype, op_type, operands, attributes in chains.steps_of(chain):
        op = _BY_OP_TYPE[op_type]
        values = [dtype] if op is ops.cast else attributes
        attrs: dict[str, Any] = dict(zip(op._definition.attribute_names, values, strict=False))
        arrays = (results[each] if each in results else inputs[int(each[1:])] for each in operands)
        results[name] = op.formula(*arrays, **attrs)
    return results[name]
