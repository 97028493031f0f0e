"""Check that a model's load time and memory grow no faster than its nodes."""

import concurrent.futures
import multiprocessing
import resource
import sys
import time

import numpy as np
import onnx
from onnx import helper, numpy_helper

import opdock as od
import opdock.onnx

SMALL, LARGE, LIMIT = 2_000, 20_000, 1.5
FORMS = "chain", "fan", "split"


def graph(form: str, count: int) -> onnx.ModelProto:
    """In a chain each value dies at once, in a fan all live to the end, and a split one has graph breaks."""
    nodes, weights = [], []
    for i in range(count):
        if form == "split" and i % 20 == 0:
            nodes.append(helper.make_node("Compress", [f"t{i}", "all"], [f"t{i + 1}"]))
        else:
            weights.append(numpy_helper.from_array(np.full(16, i, np.float32), f"w{i}"))
            nodes.append(
                helper.make_node("Add", ["t0" if form == "fan" else f"t{i}", f"w{i}"], [f"t{i + 1}"])
            )
    weights.append(numpy_helper.from_array(np.ones(16, bool), "all"))
    names = [f"t{i + 1}" for i in range(0 if form == "fan" else count - 1, count)]
    x, *outputs = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [16]) for name in ["t0", *names]
    )
    return helper.make_model(helper.make_graph(nodes, form, [x], outputs, weights))


def cost_per_node(form: str, count: int) -> tuple[float, float]:
    """Seconds and bytes, from `load` to the first result."""
    device, inputs, model = od.open("numba_fast"), {"t0": np.zeros(16, np.float32)}, graph(form, count)
    opdock.onnx.load(graph(form, 40), device).run(inputs)
    start, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    opdock.onnx.load(model, device).run(inputs)
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return (time.perf_counter() - start) / count, max(grown, 1) * 1024 / count


def main() -> None:
    worst = 0.0
    fresh = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, fresh, max_tasks_per_child=1) as processes:
        for form in FORMS:
            _, small, large = processes.map(
                cost_per_node, [form] * 3, [40, SMALL, LARGE]
            )  # the first compiles
            time_ratio, memory_ratio = np.divide(large, small)
            worst = max(worst, time_ratio, memory_ratio)
            print(
                f"{form}: {large[0] * 1e3:.2f} ms and {large[1] / 1e3:.1f} kB a node at {LARGE:,}; "
                f"{time_ratio:.2f} and {memory_ratio:.2f} times the cost at {SMALL:,}"
            )
    sys.exit(f"a ratio is above {LIMIT}" if worst > LIMIT else 0)


if __name__ == "__main__":
    main()
