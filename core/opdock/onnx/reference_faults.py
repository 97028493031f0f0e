"""Where `onnx.reference` would give a wrong answer, the node is mended or refused."""

from collections.abc import Sequence
from typing import Any

from onnx.reference.op_run import OpRun
from onnx.reference.ops import op_max_pool

from opdock.onnx.nodes import Node
from opdock.plugin import UnsupportedError

_USUAL_ACTIVATIONS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
_SEQUENCE_LENS = 4


class MaxPool(op_max_pool.MaxPool):
    """Its shortcut for steps of 1 leaves the channel out of the indices."""

    def _run(self, x: Any, **attrs: Any) -> Any:  # type: ignore[override]
        return self._max_pool(x, **attrs)  # type: ignore[no-untyped-call]


class SequenceInsert(OpRun):
    """The original takes the position at the end for the start."""

    def _run(self, items: list[Any], item: Any, position: Any = None) -> Any:
        at = len(items) if position is None else position.item()
        if abs(at) > len(items):
            raise IndexError(f"the position is {at}; give one from {-len(items)} to {len(items)}")
        return ([*items[:at], item, *items[at:]],)


MENDED: list[type[OpRun]] = [MaxPool, SequenceInsert]


def refuse_what_it_ignores(node: Node, inputs: Sequence[Any]) -> None:
    if ignored := _ignored(node, inputs):
        raise UnsupportedError(
            f"opdock has no operator for {node}, and onnx.reference gets its {ignored} wrong; "
            "export the model without that, or serve the node with an operator of your own"
        )


def _ignored(node: Node, inputs: Sequence[Any]) -> str | None:
    attrs = node.attrs
    if node.op_type == "ConvTranspose" and attrs.get("group", 1) > 1:
        return "group"
    if not (usual := _USUAL_ACTIVATIONS.get(node.op_type)):
        return None
    lengths = inputs[_SEQUENCE_LENS] if len(inputs) > _SEQUENCE_LENS else None
    faults = {
        "sequence_lens": lengths is not None and (lengths != inputs[0].shape[attrs.get("layout", 0)]).any(),
        "activations": attrs.get("activations", usual) not in (usual, 2 * usual),
        "clip": "clip" in attrs,
        "input_forget": attrs.get("input_forget"),
    }
    return next((name for name, is_present in faults.items() if is_present), None)
