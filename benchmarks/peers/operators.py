"""Single operators on float32. Outputs are allocated beforehand, wherever a library allows that."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from peers import libraries
from peers.contest import OURS, Run
from peers.libraries import NUMPY, ORT, TORCH

_WEIGHTS = {"matmul": "b", "conv2d": "w"}


@dataclass(frozen=True)
class Case:
    name: str
    op: str
    shapes: list[tuple[int, ...]]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    mode: str = "default"

    @property
    def peers(self) -> tuple[str, ...]:
        return (TORCH, ORT) if self.op in ("gelu", "conv2d") else (NUMPY, TORCH, ORT)  # NumPy lacks those

    @property
    def flops(self) -> int:
        """Of the direct method."""
        first, last = self.shapes[0], self.shapes[-1]
        depth = {"matmul": first[-1], "conv2d": math.prod(last[1:])}.get(self.op, 0)
        return int(2 * depth * self.expected().size) if depth else 0

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (*self.inputs(), self._blank_output()))

    def inputs(self) -> list[Any]:
        random = np.random.default_rng(0)
        arrays = [random.standard_normal(shape, np.float32) for shape in self.shapes]
        return [np.maximum(arrays[0], 0)] if self.op == "nonzero" else arrays

    def expected(self) -> Any:
        import opdock

        return getattr(opdock.ops, self.op).formula(
            *(x.astype(np.float64) for x in self.inputs()), **self.attrs
        )

    def _blank_output(self) -> Any:
        return np.zeros(self.expected().shape, np.int64 if self.op == "nonzero" else np.float32)

    def prepare(self, contender: str) -> Run:
        makers = {OURS: _on_opdock, NUMPY: _on_numpy, TORCH: _on_torch, ORT: _on_onnxruntime}
        return makers[contender](self, self.inputs(), self._blank_output())


def _on_opdock(case: Case, arrays: list[Any], out: Any) -> Run:
    import opdock

    device, op = libraries.device(case.mode), getattr(opdock.ops, case.op)
    tensors = [device.tensor(x) for x in arrays]
    if case.op in _WEIGHTS and len(case.shapes[1]) != 3:
        tensors[1] = op.prepack(_WEIGHTS[case.op], tensors[1], **case.attrs)
    plan = op.plan(*tensors, **case.attrs)
    with (stream := device.stream()).capture() as graph:
        result = None if case.op == "nonzero" else plan.run(stream=stream)

    def run() -> Any:
        found = plan.run(stream=stream) if result is None else graph.run(stream)
        stream.synchronize()
        return found if result is None else result

    return run


def _on_numpy(case: Case, arrays: list[Any], out: Any) -> Run:
    x, attrs = arrays[0], case.attrs

    def softmax() -> Any:
        np.exp(np.subtract(x, x.max(attrs["axis"], keepdims=True), out), out)
        return np.divide(out, out.sum(attrs["axis"], keepdims=True), out)

    def transpose() -> Any:
        np.copyto(out, x.transpose(attrs["perm"]))
        return out

    def layer_norm() -> Any:
        np.subtract(x, x.mean(-1, keepdims=True), out)
        np.divide(out, np.sqrt(np.vecdot(out, out)[..., None] / x.shape[-1] + 1e-5), out)
        return np.add(np.multiply(out, arrays[1], out), arrays[2], out)

    special: dict[str, Run] = {
        "softmax": softmax,
        "layer_norm": layer_norm,
        "mul": lambda: np.multiply(x, arrays[1], out),
        "reduce_sum": lambda: x.sum(attrs["axes"], out=out),
        "transpose": transpose,
        "nonzero": lambda: np.nonzero(x != 0),
    }
    return special.get(case.op) or partial(getattr(np, case.op), *arrays, out=out)


def _on_torch(case: Case, arrays: list[Any], blank: Any) -> Run:
    torch, attrs = libraries.torch(), case.attrs
    out, x, *others = (torch.from_numpy(array).clone() for array in (blank, *arrays))
    special: dict[str, Run] = {
        "softmax": lambda: torch.softmax(x, attrs["axis"], out=out),
        "layer_norm": lambda: torch.layer_norm(x, x.shape[-1:], *others),
        "gelu": lambda: torch.nn.functional.gelu(x, out=out),
        "reduce_sum": lambda: torch.sum(x, attrs["axes"], out=out),
        "transpose": lambda: out.copy_(x.permute(attrs["perm"])),
        "conv2d": lambda: torch.conv2d(x, *others, None, attrs["strides"], attrs["pads"][:2]),
        "nonzero": lambda: torch.nonzero(x).T,
    }
    return special.get(case.op) or partial(getattr(torch, case.op), x, *others, out=out)


_ONNX_NAMES = {
    "matmul": "MatMul",
    "conv2d": "Conv",
    "nonzero": "NonZero",
    "layer_norm": "LayerNormalization",
    "reduce_sum": "ReduceSum",
}


def _on_onnxruntime(case: Case, arrays: list[Any], out: Any) -> Run:
    attrs = dict(case.attrs)
    if case.op == "reduce_sum":
        arrays, attrs = [*arrays, np.array(attrs["axes"])], {"keepdims": 0}
    named = {f"x{i}": x for i, x in enumerate(arrays)}
    all_vary = case.op in ("add", "mul") or (len(case.shapes[-1]) == 3 and case.op == "matmul")
    inputs = named if all_vary else {"x0": arrays[0]}
    graph = helper.make_graph(
        [helper.make_node(_ONNX_NAMES.get(case.op, case.op.title()), [*named], ["y"], **attrs)],
        case.op,
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, x.shape) for name, x in inputs.items()],
        [helper.make_tensor_value_info("y", helper.np_dtype_to_tensor_dtype(out.dtype), out.shape)],
        [numpy_helper.from_array(x, name) for name, x in named.items() if name not in inputs],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
    return libraries.bound_run(model.SerializeToString(), inputs, out)


_SAME = {"strides": (1, 1), "pads": (1, 1, 1, 1)}
STANDARD = [
    Case("add 16M", "add", [(2**24,)] * 2),
    Case("softmax 4096x1024", "softmax", [(4096, 1024)], {"axis": -1}),
    Case("layer norm 4096x1024", "layer_norm", [(4096, 1024), (1024,), (1024,)]),
    Case("gelu 4M", "gelu", [(2**22,)]),
    Case("sum 4096x4096 on axis 0", "reduce_sum", [(4096, 4096)], {"axes": (0,)}),
    Case("sum 4096x4096 on axis 1", "reduce_sum", [(4096, 4096)], {"axes": (1,)}),
    Case("transpose 4096x4096", "transpose", [(4096, 4096)], {"perm": (1, 0)}),
    Case("matmul 1024x1024x1024", "matmul", [(1024, 1024)] * 2),
    Case("matmul 128x768x3072", "matmul", [(128, 768), (768, 3072)]),
    Case("matmul 1x768x3072", "matmul", [(1, 768), (768, 3072)]),
    Case(
        "conv 3x3 64x56x56 in high_performance",
        "conv2d",
        [(1, 64, 56, 56), (64, 64, 3, 3)],
        _SAME,
        "high_performance",
    ),
    Case("nonzero 16M", "nonzero", [(2**24,)]),
]
AWKWARD = [
    Case("add 1001x333x7 and 333x1", "add", [(1001, 333, 7), (333, 1)]),
    Case("mul 700001x3 and 3", "mul", [(700001, 3), (3,)]),
    Case("softmax 100003x10", "softmax", [(100003, 10)], {"axis": -1}),
    Case("softmax 37x301x129 on axis 1", "softmax", [(37, 301, 129)], {"axis": 1}),
    Case("layer norm 30011x50", "layer_norm", [(30011, 50), (50,), (50,)]),
    Case("gelu 333,333", "gelu", [(333333,)]),
    Case("sum 61x1021x67 on axis 1", "reduce_sum", [(61, 1021, 67)], {"axes": (1,)}),
    Case("sum 400009x9 on axis 1", "reduce_sum", [(400009, 9)], {"axes": (1,)}),
    Case("transpose 7x333x1001 to 7x1001x333", "transpose", [(7, 333, 1001)], {"perm": (0, 2, 1)}),
    Case("matmul 257x515x1001", "matmul", [(257, 515), (515, 1001)]),
    Case("matmul 48 of 77x40x77", "matmul", [(48, 77, 40), (48, 40, 77)]),
    Case(
        "conv 5x5 2x27x61x45 by 2",
        "conv2d",
        [(2, 27, 61, 45), (50, 27, 5, 5)],
        {"strides": (2, 2), "pads": (2,) * 4},
    ),
]
