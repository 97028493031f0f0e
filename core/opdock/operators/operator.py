"""Operators, as their users and authors see them."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy.typing as npt

from opdock.kernels import HostKernel, ShapeKind
from opdock.operators.definition import INVALID_PARAMETER, Definition, ShapeRule, spec_of
from opdock.operators.plan import Outputs, Plan
from opdock.operators.planner import planner_of
from opdock.operators.selection import checked_mode
from opdock.plugin import (
    ND,
    ArgumentError,
    Format,
    Implementation,
    Launchable,
    LaunchConfig,
    OpImplMode,
    ParameterKind,
    TensorSpec,
    UnsupportedError,
)
from opdock.plugin.operators import TilingFunction
from opdock.runtime.binary import is_tiling_key
from opdock.runtime.launch import checked_config
from opdock.runtime.stream import Stream
from opdock.runtime.tensor import Tensor, checked_dtype, host_array


class Operator:
    """Call it to queue the operation, or `plan` it once and run the plan many times."""

    def __init__(self, definition: Definition, doc: str | None) -> None:
        self._definition = definition
        self.__doc__ = doc

    @property
    def op_type(self) -> str:
        return self._definition.op_type

    def __repr__(self) -> str:
        return f"<operator {self.op_type}>"

    def __call__(self, *inputs: Tensor | None, stream: Stream | None = None, **options: Any) -> Any:
        """Both phases in one call. Takes what `plan` takes, and returns what `Plan.run` returns."""
        return self.plan(*inputs, **options).run(stream=stream)

    def plan(
        self,
        *inputs: Tensor | None,
        out: Outputs | None = None,
        impl_mode: OpImplMode | str = OpImplMode.DEFAULT,
        config: LaunchConfig | None = None,
        **attrs: Any,
    ) -> Plan:
        """Check the call, select its kernels and tile it. Without `out`, the outputs are allocated."""
        tensors, attrs = self._definition.bind(inputs, attrs)
        device = next((tensor.device for tensor in tensors if isinstance(tensor, Tensor)), None)
        if device is None:
            raise ArgumentError(
                f"{self.op_type} got no tensor; put arrays on a device first, with dev.tensor(array)",
                code=INVALID_PARAMETER,
            )
        planner = planner_of(device)
        for position, tensor in enumerate(tensors):
            if tensor is not None:
                device._own(tensor, f"input {position} of {self.op_type}")
        recipe = planner.recipe(device, self._definition, tensors, attrs, checked_mode(impl_mode))
        return Plan(device, recipe, tensors, out, checked_config(config))

    def formula(self, *inputs: npt.ArrayLike | None, **attrs: Any) -> Any:
        """The reference result for NumPy arrays, computed on the host."""
        given, attrs = self._definition.bind(inputs, attrs)
        arrays = [None if value is None else host_array(value) for value in given]
        specs = [None if array is None else spec_of(array) for array in arrays]
        outputs = self._definition.infer(specs, attrs, lambda: arrays)
        results = self._definition.compute(arrays, attrs, outputs)
        return results[0] if len(results) == 1 else tuple(results)

    def prepack(self, name: str, weights: Tensor, **attrs: Any) -> Tensor:
        """Input `name` in the format that the backend's kernels read fastest, or itself if there is none."""
        if name not in self._definition.input_names or not isinstance(weights, Tensor):
            inputs = ", ".join(self._definition.input_names)
            raise ArgumentError(
                f"prepack got {name!r} and a {type(weights).__name__}; give one of {inputs}, and a tensor"
            )
        _, attrs = self._definition.bind([weights] * len(self._definition.input_names), attrs)
        format = planner_of(weights.device).registry.preferred_format(
            self._definition, name, weights.dtype, attrs
        )
        if format is ND:
            return weights
        # On a stream of its own, so that the result is complete on return, as dev.tensor's is.
        weights._ready(ParameterKind.IN)
        stream = weights.device.stream()
        packed: Tensor = trans_data(weights, format=format, stream=stream)
        stream.synchronize()
        return packed

    def implement(
        self,
        kernels: Mapping[int, Launchable],
        *,
        dtypes: Collection[npt.DTypeLike] | None = None,
        impl_mode: OpImplMode | str = OpImplMode.HIGH_PRECISION,
    ) -> Callable[[TilingFunction], TilingFunction]:
        """Decorate a tiling function, to serve the operator with these kernels, given by tiling key.

        They come before the backend's own, on every backend that can run them.
        """
        if not self._definition.knows_shapes_beforehand:
            raise ArgumentError(
                f"the shapes of {self.op_type} are known only after it runs; use implement_on_host"
            )
        if not isinstance(kernels, Mapping) or not all(_is_entry(*entry) for entry in kernels.items()):
            raise ArgumentError(
                f"kernels is {kernels!r}; give a dict from unsigned 64-bit tiling keys to kernels"
            )
        if not isinstance(dtypes, list | tuple | set | frozenset | None):
            raise ArgumentError(f"dtypes is {dtypes!r}; give a list of them, such as [np.float32]")
        modes = impl_mode if isinstance(impl_mode, OpImplMode) else checked_mode(impl_mode)
        served = None if dtypes is None else [checked_dtype(dtype) for dtype in dtypes]

        def register(tiling: TilingFunction) -> TilingFunction:
            self._definition.implementations.append(
                Implementation(
                    op_type=self.op_type,
                    kernels=dict(kernels),
                    tiling=tiling,
                    dtypes=served,
                    impl_mode=modes,
                )
            )
            return tiling

        return register

    def implement_on_host(self, kernel: HostKernel) -> HostKernel:
        """Serve the operator with a host kernel. Only the user's own device kernels come before it."""
        if not isinstance(kernel, HostKernel):
            raise ArgumentError(f"{kernel!r} is not a host kernel; put @od.host_kernel on its definition")
        self._definition.host_kernel = kernel
        return kernel


def _is_entry(key: object, kernel: object) -> bool:
    return is_tiling_key(key) and hasattr(kernel, "code")


def operator(
    op_type: str, *, shape: ShapeRule, shape_kind: ShapeKind = ShapeKind.INPUT_SHAPES, in_place: bool = False
) -> Callable[[Callable[..., Any]], Operator]:
    """Define an operator from its NumPy formula.

    The formula's positional parameters are the inputs, optional if their default is None. Its
    keyword-only ones are the attributes, which pydantic checks against their annotations. `shape`
    takes the same arguments, with a `TensorSpec` for each array, and returns the output's. With
    `in_place`, an output may be the very tensor that an input is.

    With the `shape_kind` INPUT_VALUES, `shape` takes the arrays themselves. With BOUNDED it returns
    upper bounds, and with COMPUTED only its dtypes count.
    """
    if shape_kind not in list(ShapeKind):
        raise ArgumentError(f"shape_kind is {shape_kind!r}; give an od.ShapeKind")
    if not isinstance(op_type, str) or not op_type:
        raise ArgumentError(f"op_type is {op_type!r}; give the operator a name, such as 'RmsNorm'")
    return lambda formula: Operator(
        Definition(op_type, formula, shape, in_place, ShapeKind(shape_kind)), formula.__doc__
    )


def _reformatted(x: TensorSpec, *, format: Format) -> TensorSpec:
    return x._replace(format=format)


@operator("TransData", shape=_reformatted)
def trans_data(x: Any, *, format: Format) -> Any:
    """Convert a tensor to one of its backend's private formats."""
    raise UnsupportedError(f"the format {format} is private to a backend, so TransData has no formula")
