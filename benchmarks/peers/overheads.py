"""What a tiny operator costs. Each run does a thousand, so its milliseconds are microseconds for each."""

from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, helper

from peers import libraries
from peers.contest import OURS, Run

COUNT = 1000
X = np.arange(16, dtype=np.float32)


class Call(NamedTuple):
    name: str
    is_planned: bool = False
    allocates: bool = False
    peers: tuple[str, ...] = (libraries.TORCH,)

    def expected(self) -> Any:
        return 2.0 * X

    def prepare(self, contender: str) -> Run:
        if contender != OURS:
            torch = libraries.torch()
            out = None if self.allocates else torch.tensor(X)
            return _calls(torch.add, torch.tensor(X), torch.tensor(X), out, lambda: None)
        import opdock

        device = libraries.device()
        a, b, y = (device.tensor(X) for _ in "aby")
        if not self.is_planned:
            return _calls(opdock.ops.add, a, b, None if self.allocates else y, device.synchronize)
        plan = opdock.ops.add.plan(a, b, out=y)

        def run() -> Any:
            for _ in range(COUNT):
                plan.run()
            device.synchronize()
            return y

        return run


def _calls(add: Any, a: Any, b: Any, y: Any, wait: Run) -> Run:
    def run() -> Any:
        for _ in range(COUNT):
            total = add(a, b, out=y)
        wait()
        return total

    return run


class Replay(NamedTuple):
    """A chain of additions."""

    name: str
    peers: tuple[str, ...] = (libraries.ORT,)

    def expected(self) -> Any:
        return (COUNT + 1.0) * X

    def prepare(self, contender: str) -> Run:
        if contender != OURS:
            names = ["x", *map(str, range(1, COUNT)), "y"]
            nodes = [helper.make_node("Add", [names[i], "x"], [names[i + 1]]) for i in range(COUNT)]
            x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, X.shape) for name in "xy")
            opsets = [helper.make_opsetid("", 20)]
            model = helper.make_model(
                helper.make_graph(nodes, "chain", [x], [y]), opset_imports=opsets, ir_version=9
            )
            return libraries.bound_run(model.SerializeToString(), {"x": X}, X.copy())
        import opdock

        stream = libraries.device().stream()
        total = addend = stream.device.tensor(X)
        with stream.capture() as graph:
            for _ in range(COUNT):
                total = opdock.ops.add(total, addend, stream=stream)
        return lambda: (graph.run(stream), stream.synchronize(), total)[-1]


CASES: list[tuple[Call | Replay, float]] = [
    (Call("a whole cached call"), 0.5),
    (Call("a call with a new output", allocates=True), 0),
    (Call("plan.run", is_planned=True), 1.0),
    (Replay("a node of a replay"), 10.0),
]
