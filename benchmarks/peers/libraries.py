"""Each library, set to the same threads and to float32. None is imported until it is needed."""

import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from peers.contest import OURS, Run, threads

NUMPY, TORCH, ORT, OPENVINO = "NumPy", "torch", "ONNX Runtime", "OpenVINO"


def device() -> Any:
    import opdock

    return opdock.open(OURS, fallback="error")


def torch() -> Any:
    import torch

    torch.set_num_threads(threads())
    torch.set_grad_enabled(False)
    return torch


def session(model: Path | bytes) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads(), 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def bound_run(model: bytes, inputs: Mapping[str, Any], out: Any) -> Run:
    """ONNX Runtime at its fastest, with the inputs and the output "y" bound beforehand."""
    binding = (running := session(model)).io_binding()
    for name, array in inputs.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("y", "cpu", 0, out.dtype, out.shape, out.ctypes.data)
    return lambda: (running.run_with_iobinding(binding), inputs, out)[-1]


def loaded(contender: str, path: Path, inputs: Mapping[str, Any]) -> Callable[[], Any]:
    """A model, from NumPy inputs to a NumPy output."""
    if contender == OURS:
        import opdock.onnx

        model = opdock.onnx.load(path, device())
        return lambda: next(iter(model.run(inputs).values()))
    if contender == ORT:
        running = session(path)
        return lambda: running.run(None, inputs)[0]
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # else importing it reports home
    import openvino

    core = openvino.Core()
    graph = core.read_model(path)
    graph.reshape({name: array.shape for name, array in inputs.items()})
    settings = {
        "INFERENCE_NUM_THREADS": threads(),
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_HYPER_THREADING": True,
    }
    request = core.compile_model(graph, "CPU", settings).create_infer_request()
    return lambda: request.infer(dict(inputs))[0]
