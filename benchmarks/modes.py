"""Time numba_fast's impl modes against its default: python benchmarks/modes.py"""

import statistics
import time
from typing import Any

import numpy as np

import opdock as od

MODES = "default", "high_performance", "super_performance"
ROUNDS = 15
REPLAYED = 200
CASES: list[tuple[od.Operator, list[tuple[int, ...]], dict[str, Any]]] = [
    (od.ops.gelu, [(128, 1536)], {}),
    (od.ops.exp, [(128, 1536)], {}),
    (od.ops.softmax, [(1536, 128)], {}),
    (od.ops.layer_norm, [(128, 384), (384,)], {}),
    (od.ops.layer_norm, [(4096, 24), (24,)], {}),
    (od.ops.transpose, [(1, 128, 12, 32)], {"perm": (0, 2, 1, 3)}),
    (od.ops.max_pool2d, [(1, 112, 112, 64)], {"window": (3, 3), "strides": (2, 2), "layout": "NHWC"}),
    (od.ops.reduce_sum, [(200_000,)], {}),
]


def captured(plan: od.Plan, stream: od.Stream) -> od.Graph:
    with stream.capture() as graph:
        for _ in range(REPLAYED):
            plan.run(stream=stream)
    return graph


def seconds(graph: od.Graph, stream: od.Stream) -> float:
    start = time.perf_counter()
    graph.run(stream)
    stream.synchronize()
    return time.perf_counter() - start


def main() -> None:
    random = np.random.default_rng(0)
    with od.open("numba_fast", fallback="error") as device:
        stream = device.stream()
        print(f"{'speed-up':<32}", *MODES[1:])
        for op, shapes, attrs in CASES:
            inputs = [device.tensor(random.standard_normal(shape, np.float32)) for shape in shapes]
            graphs = [captured(op.plan(*inputs, impl_mode=mode, **attrs), stream) for mode in MODES]
            rounds = [[seconds(graph, stream) for graph in graphs] for _ in range(ROUNDS)]
            gains = (statistics.median(times[0] / times[i] for times in rounds) for i in (1, 2))
            print(f"{op.op_type + ' ' + str(shapes[0]):<32}", *(f"{gain:<16.1f}" for gain in gains))


if __name__ == "__main__":
    main()
