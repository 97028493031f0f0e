"""The long tail: a node that no operator of ours serves runs through `onnx.reference`."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from opdock.onnx.nodes import Deferred, Executor, Node
from opdock.onnx.values import LIST, Held, held_spec, plain
from opdock.plugin import TensorSpec, UnsupportedError


def type_of(spec: TensorSpec | None) -> onnx.TypeProto:
    if spec is None or spec is LIST:
        return onnx.TypeProto()
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(spec.dtype), spec.shape)


def by_reference(node: Node, reason: str) -> Deferred:
    evaluators: list[Any] = []

    def run(executor: Executor, held: Sequence[Held]) -> list[Held]:
        from opdock.onnx.reference_faults import refuse_what_it_ignores  # slow to import

        # Some of the reference's operators write to their inputs.
        feeds = {name: copy.copy(plain(each)) for name, each in zip(node.reads, held, strict=True) if name}
        refuse_what_it_ignores(node, [feeds.get(name) for name in node.inputs])
        if not evaluators:
            evaluators.append(_evaluator(node, feeds))

        def evaluate() -> list[Held]:
            with np.errstate(all="ignore"):
                results = iter(evaluators[0].run(None, feeds))
            return [_as_held(next(results)) if name else None for name in node.outputs]

        return executor.run_on_host(node, reason, evaluate)

    return Deferred(run)


def _evaluator(node: Node, feeds: dict[str, Any]) -> Any:
    from onnx.reference import ReferenceEvaluator  # slow to import

    from opdock.onnx.reference_faults import MENDED

    inputs = [helper.make_value_info(name, type_of(held_spec(value))) for name, value in feeds.items()]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.outputs if name]
    graph = helper.make_graph([node.proto()], "node", inputs, outputs)
    try:
        return ReferenceEvaluator(
            graph, opsets={"": onnx.defs.onnx_opset_version(), **node.opsets}, new_ops=MENDED
        )
    except Exception as error:
        problem = str(error).partition("\n")[0][:200]
        raise UnsupportedError(
            f"neither opdock nor onnx.reference can run {node} ({problem}); "
            "serve it with an operator of your own"
        ) from error


def _as_held(result: Any) -> Held:
    if result is None or isinstance(result, list):
        return result and [*map(_as_held, result)]
    array = np.asarray(result)
    return array.astype(object) if array.dtype.kind in "US" else array
