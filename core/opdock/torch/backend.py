"""The function that `torch.compile(module, backend="opdock")` finds by its entry point."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._guards import TracingContext
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

from opdock.operators.registry import registry_of
from opdock.plugin import ArgumentError
from opdock.runtime.device import Device
from opdock.torch import devices
from opdock.torch.fallbacks import with_fallbacks
from opdock.torch.layouts import layouts_of_results
from opdock.torch.lowering.table import decompositions
from opdock.torch.partitioning import partitioned
from opdock.torch.subgraphs import Subgraph, shared_executor_of

_GRADIENTS = {
    "autograd": "this graph needs gradients, which opdock does not compute, so all of it stays with torch. "
    "For inference, call the module under torch.no_grad()"
}
_OVERLAP = {"overlapping inputs": "this graph writes to an input that shares memory with another"}


def compile_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Return a function that runs one of Dynamo's graphs, with all that opdock can run on opdock.

    Args:
        module: The graph.
        example_inputs: The inputs of the call that it was traced from. They are neither read nor changed.
        options: Either "fallback", with a policy as for `od.open`, or "device", with a device to run on.
        mode: One of Inductor's modes, which mean nothing here.

    Raises:
        ArgumentError: If an option is wrong. torch raises its own error from that.
    """
    device = _device_for(options or {})

    def whole_on_torch(run: Callable[..., Any], reasons: Mapping[str, str]) -> Callable[..., Any]:
        return with_fallbacks(run, device, dict.fromkeys(reasons, 1), reasons)

    with_gradients = whole_on_torch(module.forward, _GRADIENTS)
    if _needs_gradients(module):
        return with_gradients
    compiler = _FunctionalCompiler(
        device, [*map(_is_weight, module.graph.find_nodes(op="placeholder"), example_inputs)]
    )
    layouts = layouts_of_results(module)
    compiled: Callable[..., Any] = aot_autograd(
        inference_compiler=compiler.compile,
        fw_compiler=lambda graph, inputs: make_boxed_func(whole_on_torch(graph.forward, _GRADIENTS)),
        bw_compiler=lambda graph, inputs: make_boxed_func(graph.forward),
        decompositions=decompositions(),
    )(module, example_inputs)
    writes = compiler.writes
    in_order, is_writing = whole_on_torch(module.forward, _OVERLAP), any(writes)
    if is_writing and len(writes) != len(example_inputs):  # torch has merged some inputs that overlap
        return in_order

    def run(*args: Any) -> Any:
        # torch's guards see neither of these. It has turned each write into a copy at the end.
        if forward_ad._current_level >= 0:
            return with_gradients(*args)
        if is_writing and _has_overlap(args, writes):
            return in_order(*args)
        return [layout(result, args) for layout, result in zip(layouts, compiled(*args), strict=True)]

    return run


def _device_for(options: Mapping[str, Any]) -> Device:
    if {*options} == {"device"} and isinstance(device := options["device"], Device):
        return device
    if not {*options} <= {"fallback"}:
        raise ArgumentError(
            f"options is {options!r}; give either 'fallback', with 'allow', 'warn' or 'error', "
            "or 'device', with one from od.open()"
        )
    return devices.device(**options)


def _needs_gradients(module: fx.GraphModule) -> bool:
    made = (node.meta.get("example_value") for node in module.graph.nodes if node.op != "placeholder")
    return any(isinstance(x, torch.Tensor) and x.grad_fn is not None for x in tree_leaves([*made]))


def _is_weight(node: fx.Node, example: Any) -> bool:
    """Return whether one of Dynamo's inputs is a parameter or a registered buffer."""
    source = getattr(node, "_dynamo_source", None)
    return isinstance(example, torch.nn.Parameter) or (source is not None and "._buffers[" in source.name)


class _FunctionalCompiler:
    """Compiles the form of one graph that has only ATen's operators, and changes no input."""

    def __init__(self, device: Device, are_weights: Sequence[bool]) -> None:
        self._device = device
        self._are_weights = are_weights
        self.writes: list[bool] = []
        """Whether the original graph writes to each input, once it is compiled."""

    def compile(self, module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        """Return a function of a list of the graph's inputs."""
        device, inputs = self._device, module.graph.find_nodes(op="placeholder")
        self.writes = [info.mutates_data for info in TracingContext.get().fw_metadata.input_info]
        # Effect tokens may come before the inputs. Nodes go by name, since partitioning makes new ones.
        roles = zip(reversed(inputs), reversed(self._are_weights), reversed(self.writes), strict=False)
        weights = {node.name for node, is_weight, is_written in roles if is_weight and not is_written}
        weights.update(node.name for node in module.graph.find_nodes(op="get_attr"))
        module, counts, reasons = partitioned(module, registry_of(device))
        for node in module.graph.find_nodes(op="call_module"):
            positions = [position for position, given in enumerate(node.args) if given.name in weights]
            graph = module.get_submodule(node.target).graph
            setattr(module, node.target, Subgraph(graph, positions, shared_executor_of(device)))
        module.recompile()
        boxed: Callable[..., Any] = make_boxed_func(with_fallbacks(module, device, counts, reasons))
        return boxed


def _has_overlap(args: Sequence[Any], writes: Sequence[bool]) -> bool:
    """Return whether the stretch of memory of an input that is written meets that of another input."""
    spans = sorted(
        (start := x.data_ptr(), start + _span_bytes(x), is_written)
        for x, is_written in zip(args, writes, strict=True)
        if isinstance(x, torch.Tensor) and x.layout == torch.strided and x.numel()
    )
    for number, (_, stop, is_written) in enumerate(spans):
        later = itertools.takewhile(lambda span: span[0] < stop, itertools.islice(spans, number + 1, None))  # noqa: B023
        if any(is_written or is_other_written for _, _, is_other_written in later):
            return True
    return False


def _span_bytes(x: torch.Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return int((last + 1) * x.element_size())
