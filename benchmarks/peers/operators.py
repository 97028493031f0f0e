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


def _aligned_zeros(shape: tuple[int, ...]) -> Any:
    """Return an array that starts on a cache line, as the tensors of opdock and torch do."""
    spacious = np.zeros(math.prod(shape) + 16, np.float32)
    return spacious[-spacious.ctypes.data % 64 // 4 :][: math.prod(shape)].reshape(shape)


@dataclass(frozen=True)
class Case:
    name: str
    op: str
    shapes: list[tuple[int, ...]]
    attrs: Mapping[str, Any] = field(default_factory=dict)

    @property
    def peers(self) -> tuple[str, ...]:
        is_in_numpy = self.op not in ("gelu", "sigmoid", "conv2d")
        return (NUMPY, TORCH, ORT) if is_in_numpy else (TORCH, ORT)

    @property
    def multiplies(self) -> int:
        """How many a product or a convolution takes by the direct method. Other operators have 0."""
        first, last = self.shapes[0], self.shapes[-1]
        if self.op == "conv2d":  # its padding keeps the image's size, but for the strides
            sides = (-(-side // step) for side, step in zip(first[2:], self.attrs["strides"], strict=True))
            return int(first[0] * math.prod(sides) * math.prod(last))
        return math.prod(first) * last[-1] if self.op == "matmul" else 0

    def inputs(self) -> list[Any]:
        random = np.random.default_rng(0)
        return [random.standard_normal(dtype=np.float32, out=_aligned_zeros(shape)) for shape in self.shapes]

    def expected(self) -> Any:
        import opdock

        return getattr(opdock.ops, self.op).formula(
            *(x.astype(np.float64) for x in self.inputs()), **self.attrs
        )

    def prepare(self, contender: str) -> Run:
        makers = {OURS: _on_opdock, NUMPY: _on_numpy, TORCH: _on_torch, ORT: _on_onnxruntime}
        return makers[contender](self, self.inputs(), _aligned_zeros(self.expected().shape))


def _on_opdock(case: Case, arrays: list[Any], out: Any) -> Run:
    import opdock

    device, op = libraries.device(), getattr(opdock.ops, case.op)
    tensors = [device.tensor(x) for x in arrays]
    if case.op in _WEIGHTS and len(case.shapes[1]) != 3:
        tensors[1] = op.prepack(_WEIGHTS[case.op], tensors[1], **case.attrs)
    plan, stream = op.plan(*tensors, **case.attrs), device.stream()

    def run() -> Any:
        result = plan.run(stream=stream)
        stream.synchronize()
        return result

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
        "conv2d": lambda: torch.conv2d(
            x, *others, None, attrs["strides"], attrs["pads"][:2], 1, attrs["groups"]
        ),
    }
    return special.get(case.op) or partial(getattr(torch, case.op), x, *others, out=out)


_ONNX_NAMES = {
    "matmul": "MatMul",
    "conv2d": "Conv",
    "layer_norm": "LayerNormalization",
    "reduce_sum": "ReduceSum",
}


def _on_onnxruntime(case: Case, arrays: list[Any], out: Any) -> Run:
    attrs = dict(case.attrs)
    if case.op == "reduce_sum":
        arrays, attrs = [*arrays, np.array(attrs["axes"])], {"keepdims": 0}
    if case.op == "conv2d":
        attrs["group"] = attrs.pop("groups")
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
