"""Operators, as their users and authors see them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any

import numpy.typing as npt

from opdock.kernels import HostKernel, ShapeKind
from opdock.kernels.binaries.files import package_folders
from opdock.operators import host_code
from opdock.operators.calls import in_full
from opdock.operators.definition import Definition, ShapeRule, spec_of
from opdock.operators.dispatch import Outputs, input_bindings
from opdock.operators.examples import Example
from opdock.operators.keys import NoExactKeyError, exact_key
from opdock.operators.on_copies import OnCopies
from opdock.operators.op_types import OP_TYPES
from opdock.operators.plan import Plan
from opdock.operators.planner import Planner, call_on, device_of, require_inputs
from opdock.operators.registry import registry_of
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
from opdock.plugin.modes import checked_deterministic, checked_mode, each_mode
from opdock.plugin.operators import TilingFunction
from opdock.runtime.launching.binary import is_tiling_key
from opdock.runtime.streams.stream import Stream, timeline_of
from opdock.runtime.tensors.specs import checked_dtype, host_array
from opdock.runtime.tensors.tensor import Tensor

_MISS = object()
"""Stands in a key for an argument that no cached call can have."""


class Operator:
    """An operator. Call it to queue the operation, or `plan` it once and run the plan many times."""

    def __init__(self, definition: Definition, doc: str | None) -> None:
        self._definition = definition
        self.__doc__ = doc
        self._on_copies = Operator(OnCopies(definition), doc) if definition.updates else None
        """If it updates inputs, the operator that leaves them alone, and outputs their new values too."""

    @property
    def op_type(self) -> str:
        return self._definition.op_type

    def __repr__(self) -> str:
        return f"<operator {self.op_type}>"

    def __call__(
        self, *inputs: Tensor | None, out: Outputs | None = None, stream: Stream | None = None, **options: Any
    ) -> Any:
        """Do both phases in one call. It takes what `plan` takes, and returns what `Plan.run` returns."""
        # This is the path of every eager call: one look-up, and then an allocation and a submission.
        definition = self._definition
        device: Any = None
        if options:
            inputs = definition.by_position(inputs, options)
        key: list[object] = [definition.revision]
        bindings = []
        for tensor in inputs:
            if isinstance(tensor, Tensor) and (lease := tensor._allocation.lease):
                key.append(tensor._signature)
                bindings.append((lease.chunk.memory, tensor._offset, lease))
                device = tensor._device
            else:
                key.append(None if tensor is None else _MISS)
        if options:
            try:
                key.append(exact_key(options))
            except NoExactKeyError:
                key.append(_MISS)

        prepared: Any = device._context.calls.entries.get(tuple(key)) if device else None
        if not prepared or (prepared.user_functions and not prepared.is_current()):
            device = device_of(definition, inputs, options)
            prepared = Planner(device).prepare(definition, inputs, options)
            bindings = input_bindings(inputs)
        context, executable, signature = prepared.context, prepared.executable, prepared.only_output_signature
        prepared.last_used = context.calls.clock
        timeline = device._default_timeline if stream is None else timeline_of(device, stream)

        # The two usual cases take the steps of `PreparedCall.submit` right here, for their one output.
        if signature and out is None:
            allocation = context.allocate(prepared.sizes[-1], timeline)
            bindings.append((allocation.lease.chunk.memory, 0, allocation.lease))
            if timeline.submit(executable, bindings):
                context.pool.watch(allocation)
            elif context.hazards.captures:
                context.pool.watch(allocation)
                prepared.note_new_outputs(timeline, bindings[-1:])
            return Tensor(device, allocation, 0, prepared.specs[-1], signature)
        if isinstance(out, Tensor) and out._signature == signature:
            allocation, offset = out._allocation, out._offset
            if (lease := allocation.lease) and not allocation.read_only_because:
                is_apart = True
                for _, start, other in bindings:
                    if other is lease and not (start == offset and prepared.may_overwrite_any_input):
                        is_apart = False
                bindings.append((lease.chunk.memory, offset, lease))
                if not is_apart:
                    prepared.check_overlap(bindings)
                timeline.submit(executable, bindings)
                return out
        if prepared.updated_bindings:
            prepared.check_updated(inputs)
        return prepared.submit(device, bindings, out, timeline)

    def plan(
        self,
        *inputs: Tensor | None,
        out: Outputs | None = None,
        impl_mode: OpImplMode | str | None = None,
        deterministic: bool | None = None,
        config: LaunchConfig | None = None,
        **attrs: Any,
    ) -> Plan:
        """Check the call, select its kernels and tile it.

        Args:
            *inputs: The tensors, with None for an optional one that is absent.
            out: The tensor or tensors to write. Without it, they are allocated.
            impl_mode: Which kernels are preferred, by default as for the device.
            deterministic: Whether every run must give the same bits, by default as for the device.
            config: The options of each of its launches.
            **attrs: The operator's attributes, and inputs that are given by name.

        Returns:
            A plan that holds the tensors, and can run often.

        Raises:
            ArgumentError: If the operator does not take these inputs, attributes or outputs.
            UnsupportedError: If the backend has no kernel for the call, and fallback is "error".
        """
        settings = {"impl_mode": impl_mode, "deterministic": deterministic, "config": config}
        inputs = self._definition.by_position(inputs, attrs)
        options = attrs | {name: value for name, value in settings.items() if value is not None}
        device = device_of(self._definition, inputs, options)
        return Plan(device, Planner(device).prepare(self._definition, inputs, options), inputs, out)

    def explain(
        self,
        *inputs: Tensor | None,
        impl_mode: OpImplMode | str | None = None,
        deterministic: bool | None = None,
        **attrs: Any,
    ) -> str:
        """Return text that says which kernels this call would get, and why. Nothing is compiled or run.

        It takes the inputs, attributes and modes that `plan` takes, and raises `ArgumentError` as that does.
        """
        inputs = self._definition.by_position(inputs, attrs)
        device = device_of(self._definition, inputs, attrs)
        require_inputs(device, self._definition, inputs, attrs)
        options = attrs | {"impl_mode": impl_mode, "deterministic": deterministic}
        call = call_on(device, self._definition, inputs, options)
        return "\n".join(in_full(*Planner(device).explain(call)))

    def formula(
        self, *inputs: npt.ArrayLike | None, impl_mode: OpImplMode | str = OpImplMode.DEFAULT, **attrs: Any
    ) -> Any:
        """Return the reference result for NumPy arrays, computed on the host.

        Args:
            *inputs: An array for each input, with None for an optional one that is absent.
            impl_mode: The mode, which matters only if it has a formula of its own.
            **attrs: The operator's attributes.

        Returns:
            The output array, or a tuple of them. If the operator updates inputs, it works on copies of those,
            which follow the outputs. The given arrays then stay as they are.

        Raises:
            ArgumentError: If the operator does not take these inputs or attributes.
        """
        definition = (self._on_copies or self)._definition
        given, attrs = definition.bind(inputs, attrs)
        arrays = [None if value is None else host_array(value) for value in given]
        specs = [None if array is None else spec_of(array) for array in arrays]
        outputs = definition.infer(specs, attrs, lambda: arrays)
        results = definition.compute(arrays, attrs, outputs, checked_mode(impl_mode))
        return results[0] if len(results) == 1 else tuple(results)

    def prepack(self, name: str, weights: Tensor, **attrs: Any) -> Tensor:
        """Return input `name` in the format that the backend reads fastest, or itself if there is none.

        Args:
            name: The input's name in the formula.
            weights: The tensor that will be given as that input many times.
            **attrs: The attributes of those calls.

        Raises:
            ArgumentError: If the operator has no such input, or does not take these attributes.
        """
        if name not in self._definition.input_names or not isinstance(weights, Tensor):
            inputs = ", ".join(self._definition.input_names)
            raise ArgumentError(
                f"prepack got {name!r} and a {type(weights).__name__}; give one of {inputs}, and a tensor"
            )
        _, attrs = self._definition.bind([weights] * len(self._definition.input_names), attrs)
        formats = registry_of(weights.device).preferred_formats(self._definition, name, weights.dtype, attrs)
        format = next(each for each in formats if not each.holds_bfloat16)
        return converted(Planner(weights.device), weights, format)

    def implement(
        self,
        kernels: Mapping[int, Launchable],
        *,
        dtypes: Collection[npt.DTypeLike] | None = None,
        impl_mode: OpImplMode | str = OpImplMode.HIGH_PRECISION,
        deterministic: bool | None = None,
        examples: Sequence[Example] = (),
        choices: Sequence[Mapping[str, Any]] = (),
    ) -> Callable[[TilingFunction], TilingFunction]:
        """Decorate a tiling function, to serve the operator with these kernels, given by tiling key.

        Args:
            kernels: The kernels. They come before the backend's own, on every backend that can run them.
            dtypes: The dtypes of the first input that they serve, by default all.
            impl_mode: The modes that they serve.
            deterministic: Whether every run gives the same bits. By default it does if none uses atomics.
            examples: The calls that `opdock build` compiles them for.
            choices: Dicts of settings, such as tile sizes, of which the tiling gets one as `call.choice`.
                That is the first, until `od.autotune` has found a faster one for the kind of call.

        Returns:
            A decorator that registers the tiling function, and returns it.

        Raises:
            ArgumentError: If an argument is malformed, or the operator's shapes are known only afterwards.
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
        if not isinstance(examples, list | tuple) or not all(
            isinstance(example, Example) for example in examples
        ):
            raise ArgumentError(f"examples is {examples!r}; give a list of od.Example")
        modes = checked_mode(impl_mode)
        if OpImplMode.DEFAULT in modes:
            modes = modes ^ OpImplMode.DEFAULT | OpImplMode.HIGH_PRECISION
        served = None if dtypes is None else [checked_dtype(dtype) for dtype in dtypes]
        repeats = None if deterministic is None else checked_deterministic(deterministic)
        settings = _checked_choices(choices)

        def register(tiling: TilingFunction) -> TilingFunction:
            implementation = Implementation(
                op_type=self.op_type,
                kernels=dict(kernels),
                tiling=tiling,
                dtypes=served,
                impl_mode=modes,
                deterministic=repeats,
                choices=settings,
            )
            if package := host_code.collector():
                package.offers.append(host_code.Offer(self._definition, implementation, tuple(examples)))
            else:
                self._changing().implementations.append(implementation)
            return tiling

        return register

    def implement_on_host(self, kernel: HostKernel) -> HostKernel:
        """Serve the operator with a host kernel. Only the user's own device kernels come before it."""
        if not isinstance(kernel, HostKernel):
            raise ArgumentError(f"{kernel!r} is not a host kernel; put @od.host_kernel on its definition")
        self._changing().host_kernel = kernel
        return kernel

    def formula_in(self, impl_mode: OpImplMode | str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        """Decorate the formula of a mode that changes the result. Only kernels of that mode then serve it."""
        mode, *others = each_mode(checked_mode(impl_mode))
        if others or mode == OpImplMode.DEFAULT:
            raise ArgumentError(f"impl_mode is {impl_mode!r}; give one mode, other than the default")

        def register(formula: Callable[..., Any]) -> Callable[..., Any]:
            self._changing().formulas[mode] = formula
            return formula

        return register

    def _changing(self) -> Definition:
        package = host_code.collector()
        if package and package.operators.get(self.op_type) is not self:
            raise ArgumentError(
                f"a package can give {self.op_type}, which it does not define, nothing but device kernels"
            )
        self._definition.revision = object()
        return self._definition


def converted(planner: Planner, weights: Tensor, format: Format, stream: Stream | None = None) -> Tensor:
    """Return a tensor in another format. It is made on a stream that is idle, by default a new one."""
    if format is ND:
        return weights
    # On a stream of its own, so that the result is complete on return, as dev.tensor's is.
    weights._ready(ParameterKind.IN)
    stream = stream or weights.device.stream()
    prepared = planner.prepare(trans_data._definition, [weights], {"format": format})
    packed: Tensor = prepared.submit(weights.device, input_bindings([weights]), None, stream._timeline)
    stream.synchronize()
    return packed


def _checked_choices(choices: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Return a copy of an implementation's choices, if each is a dict that has an exact key."""
    if isinstance(choices, list | tuple) and all(isinstance(choice, Mapping) for choice in choices):
        plain = [dict(choice) for choice in choices]
        with suppress(NoExactKeyError):
            exact_key(plain)
            return deepcopy(plain)
    raise ArgumentError(
        f"choices is {choices!r}; give a list of dicts of plain values, "
        "such as [{'rows': 4}, {'rows': 8}]"
    )


def _is_entry(key: object, kernel: object) -> bool:
    return is_tiling_key(key) and hasattr(kernel, "code")


def operator(
    op_type: str,
    *,
    shape: ShapeRule,
    shape_kind: ShapeKind = ShapeKind.INPUT_SHAPES,
    in_place: bool = False,
    updates: Sequence[str] = (),
) -> Callable[[Callable[..., Any]], Operator]:
    """Define an operator from its NumPy formula.

    The formula's positional parameters are the inputs, optional if their default is None. Its
    keyword-only ones are the attributes, which pydantic checks against their annotations.

    Args:
        op_type: The operator's name.
        shape: A function of the same arguments, with a `TensorSpec` for each array, that gives the outputs'.
        shape_kind: With INPUT_VALUES, `shape` takes the arrays themselves. With BOUNDED it returns upper
            bounds, and with COMPUTED only its dtypes count.
        in_place: Whether an output may be the very tensor that an input is.
        updates: The names of the inputs that a call changes in place. The formula assigns to their elements,
            and kernels may write them. If that is all it does, `shape` returns an empty list.

    Returns:
        A decorator that turns the formula into an `Operator`.

    Raises:
        ArgumentError: If another module has defined the op type, a parameter has a reserved name, or
            `updates` names no input or comes with a shape kind of BOUNDED or COMPUTED.
    """
    if shape_kind not in list(ShapeKind):
        raise ArgumentError(f"shape_kind is {shape_kind!r}; give an od.ShapeKind")
    OP_TYPES.add(op_type)

    def define(formula: Callable[..., Any]) -> Operator:
        defined = Operator(
            Definition(op_type, formula, shape, in_place, ShapeKind(shape_kind), updates), formula.__doc__
        )
        package = host_code.collector()
        owner, _ = _defined.get(op_type, (formula.__module__, None))
        # A package may define what its user has imported too, but not what opdock itself has.
        if owner != formula.__module__ and (not package or owner.partition(".")[0] == "opdock"):
            raise ArgumentError(
                f"the op type {op_type!r} is already defined in {owner}; choose another name, "
                "or add kernels to that operator with its implement method"
            )
        if package:
            package.operators[op_type] = defined
        else:
            _defined[op_type] = owner, defined
        return defined

    return define


_defined: dict[str, tuple[str, Operator]] = {}
"""By op type, each with the module that defined it."""


def _known(op_type: str) -> Operator | None:
    if isinstance(op_type, str) and op_type in _defined:
        return _defined[op_type][1]
    for folder in package_folders():
        from opdock.operators.packages.package import Package  # slow to import

        package = Package(folder)
        if package.defines(op_type) and (found := package.host_code().operators.get(op_type)):
            assert isinstance(found, Operator)
            return found
    return None


def users_operator(op_type: str) -> Operator | None:
    """Return a user's or package's operator. Another domain may mean something else by a built-in name."""
    owner, _ = _defined.get(op_type, ("", None))
    return None if owner.partition(".")[0] == "opdock" else _known(op_type)


def find_operator(op_type: str) -> Operator:
    """Return the operator of an op type that the process or a package defines, or raise `ArgumentError`."""
    if found := _known(op_type):
        return found
    raise ArgumentError(
        f"no operator has the op type {op_type!r}; "
        "import its definition, add its package to OPDOCK_OPP_PATH, "
        f"or choose one of: {', '.join(sorted(_defined))}"
    )


def _reformatted(x: TensorSpec, *, format: Format) -> TensorSpec:
    return x._replace(format=format)


@operator("TransData", shape=_reformatted)
def trans_data(x: Any, *, format: Format) -> Any:
    """Convert a tensor to one of its backend's private formats."""
    raise UnsupportedError(f"the format {format} is private to a backend, so TransData has no formula")
