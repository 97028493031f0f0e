"""The first phase of a call: check it, select its kernels, tile it, and remember the result."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from opdock.kernels import ShapeKind
from opdock.operators import commands
from opdock.operators.calls import Call, Preference, Verdict, in_short
from opdock.operators.definition import Definition
from opdock.operators.dispatch import PreparedCall
from opdock.operators.keys import NoExactKeyError, exact_key, key_bytes
from opdock.operators.on_copies import OnCopies, after_copies, original_call
from opdock.operators.registry import registry_of, uses_host_kernel
from opdock.plugin import ND, ArgumentError, LaunchConfig, OpImplMode, Status, UnsupportedError
from opdock.plugin.modes import checked_deterministic, checked_mode
from opdock.runtime.device import Device
from opdock.runtime.launching.arguments import DEFAULT_CONFIG, checked_config
from opdock.runtime.launching.host_launches import snapshot
from opdock.runtime.loading.handles import KernelHandle
from opdock.runtime.loading.loader import Loader
from opdock.runtime.support.call_sites import warn_of_fallback
from opdock.runtime.support.weak import WeakValues
from opdock.runtime.tensors.tensor import Tensor, owned

SETTINGS = "impl_mode", "deterministic", "config"
"""The keywords of a call that are no attributes."""


class Planner:
    """Prepares calls, through the device's cache.

    A model gives its `loader`, so that one handle holds all of its binaries, and its calls leave the cache
    when it does. Otherwise each prepared call has a handle of its own.
    """

    def __init__(self, device: Device, loader: Loader | None = None) -> None:
        self.device = device
        self.registry = registry_of(device)
        self.prepared_calls: WeakValues[int, PreparedCall] = WeakValues()
        """The calls that it has prepared, for as long as the cache or a model's program has them."""
        self._loader = loader
        self._with_user_code: dict[object, PreparedCall] = {}
        """For each combination of the user's functions, the first call that this planner prepared with it."""

    def prepare(
        self, definition: Definition, inputs: Sequence[Tensor | None], options: Mapping[str, Any]
    ) -> PreparedCall:
        """Return the call for these inputs, which are by position, and these attributes and settings."""
        calls, owner = self.device._context.calls, self if self._loader else None
        require_inputs(self.device, definition, inputs, options)
        as_written = None if owner else _cache_key(definition, inputs, dict(options))
        prepared: PreparedCall | None = calls.get(as_written)
        if prepared and prepared.is_current():
            return prepared

        # Calls that are spelt differently are equal once they are checked.
        tensors, attrs, preference, config = _checked_arguments(self.device, definition, inputs, options)
        key = _cache_key(definition, tensors, (attrs, preference, config))
        prepared = calls.get(key, owner)
        keys = [as_written]
        if not (prepared and prepared.is_current()):
            shape_rule = commands.versions_of(definition.user_shape_rule)
            call = _call_with_outputs(definition, tensors, attrs, preference)
            prepared = self.prepare_checked(call, shape_rule, config)
            prepared.nbytes += 2 * key_bytes(key)  # the call has a copy of the attributes
            keys.append(key)
        for each in filter(None, keys) if definition.shape_kind != ShapeKind.INPUT_VALUES else ():
            calls.put(each, prepared, owner)
        return prepared

    def prepare_checked(
        self, call: Call, shape_rule: commands.Versions, config: LaunchConfig = DEFAULT_CONFIG
    ) -> PreparedCall:
        """Prepare a call whose outputs are known, past the cache.

        `shape_rule` has the version of the user's shape rule, if any, that gave those outputs.
        """
        prepared = self._make(call, config)
        self.prepared_calls[id(prepared)] = prepared
        if shape_rule or prepared.user_functions:
            prepared.user_functions = (*shape_rule, *prepared.user_functions)
            functions = [function for function, _ in prepared.user_functions]
            kernels = [id(kernel) for kernel, _ in prepared.user_kernels]
            self._with_user_code.setdefault((*functions, *kernels), prepared)
        return prepared

    def is_current(self) -> bool:
        """Return whether every kernel, shape rule and tiling of the user's that it has used is unchanged.

        A model's programs do not check that. So it asks before each run, and starts afresh if not.
        """
        return all(map(PreparedCall.is_current, [*self._with_user_code.values()]))

    def forget(self) -> None:
        """Drop its cached calls, so that `is_current` speaks only of those that are prepared from now on."""
        self.device._context.calls.drop(self)
        self._with_user_code.clear()
        if self._loader and self._loader.loaded:
            self._loader.loaded.clear()

    def explain(self, call: Call) -> tuple[list[Verdict], str | None]:
        """Return the verdicts on all that could serve the call, and what happens if none does."""
        if _has_no_work(call) and call.definition.shape_kind == ShapeKind.INPUT_SHAPES:
            return [], "nothing runs, since every output is empty"
        verdicts = self.registry.verdicts(call)
        if any(verdict.is_chosen for verdict in verdicts):
            return verdicts, None
        if _is_packed(call):
            return verdicts, "no kernel fits: a packed tensor serves only the call that it was packed for"
        if call.definition.shape_kind != ShapeKind.INPUT_SHAPES:
            return verdicts, "its NumPy formula runs on the host, since its shapes depend on the data"
        if self.registry.has_formulas:
            return verdicts, f"{self.device.backend} runs its NumPy formula as a kernel"
        return (
            verdicts,
            "no kernel fits: the call falls back to its NumPy formula, unless fallback is 'error'",
        )

    def _make(self, call: Call, config: LaunchConfig) -> PreparedCall:
        device, definition, context = self.device, call.definition, self.device._context
        if config.block_offset or config.total_blocks:
            raise call.refusal(
                "got a block_offset or total_blocks; its tiling chooses the blocks, so leave those out"
            )
        if isinstance(definition, OnCopies):
            return after_copies(call, self._make(original_call(call), config))
        if _has_no_work(call):
            return commands.without_work(context, call, config)
        if choice := self.registry.select(call):
            return commands.tiled(context, call, config, choice, self._loader or Loader(KernelHandle(device)))
        if _is_packed(call):
            raise UnsupportedError(
                f"{self._lack(call)}; a packed tensor serves only the call that it was packed for",
                code=Status.NO_KERNEL,
            )
        if uses_host_kernel(call):
            return commands.on_host(context, call, config, definition.host_kernel)
        if definition.shape_kind != ShapeKind.INPUT_SHAPES:
            return commands.on_host(context, call, config)
        if self.registry.has_formulas:
            return commands.formula_as_kernel(context, call, config)
        self.permit_fallback(definition.op_type, lambda: self._lack(call), "its NumPy formula")
        return commands.on_host(context, call, config, is_fallback=True)

    def permit_fallback(self, op_type: str, lack: Callable[[], str], means: str) -> None:
        """Refuse a fallback, warn of it once, or let it pass, as the device says."""
        if self.device._fallback == "error":
            raise UnsupportedError(
                f"{lack()}, and fallback is 'error'; change the call, or allow {means} with fallback='allow'",
                code=Status.NO_KERNEL,
            )
        if self.device._fallback == "warn" and op_type not in self.registry.warned_of:
            self.registry.warned_of.add(op_type)
            warn_of_fallback(f"{lack()}, so {means} runs on the host")

    def _lack(self, call: Call) -> str:
        reasons = in_short(self.registry.verdicts(call))
        return f"backend {self.device.backend!r} has no kernel for {call} ({reasons})"


def device_of(definition: Definition, inputs: Sequence[object], options: Mapping[str, Any]) -> Device:
    """Return the device of a call's first tensor."""
    for tensor in inputs:
        if isinstance(tensor, Tensor):
            device: Device = tensor.device
            return device
    definition.bind(inputs, split_options(options)[1])  # it may know a better reason
    is_list = bool(inputs) and isinstance(inputs[0], list | tuple) and Tensor in map(type, inputs[0])
    step = "unpack the list with *" if is_list else "put arrays on a device first, with dev.tensor(array)"
    raise ArgumentError(
        f"{definition.op_type} got no tensor; {step}",
        code=Status.INVALID_OPERATOR_CALL,
    )


def require_inputs(
    device: Device, definition: Definition, inputs: Sequence[object], options: Mapping[str, Any]
) -> None:
    """Refuse a call with an input that is neither absent nor in this device's memory."""
    for position, tensor in enumerate(inputs):
        if position >= len(definition.input_names) and not isinstance(tensor, Tensor):
            definition.bind(inputs, split_options(options)[1])  # it knows that attributes go by keyword
        if tensor is not None:
            owned(device, tensor, f"input {position} of {definition.op_type}")


def split_options(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a call's settings, and its attributes."""
    attrs = dict(options)
    return {name: attrs.pop(name) for name in SETTINGS if name in attrs}, attrs


def call_on(
    device: Device, definition: Definition, inputs: Sequence[Tensor | None], options: Mapping[str, Any]
) -> Call:
    """Check a call's arguments, and infer its outputs."""
    return _call_with_outputs(definition, *_checked_arguments(device, definition, inputs, options)[:3])


def _checked_arguments(
    device: Device, definition: Definition, inputs: Sequence[Tensor | None], options: Mapping[str, Any]
) -> tuple[tuple[Tensor | None, ...], dict[str, Any], Preference, LaunchConfig]:
    """Return a call's inputs, attributes and settings in full. This uses up an iterator among them."""
    settings, attrs = split_options(options)
    tensors, attrs = definition.bind(inputs, attrs)
    preference = preference_of(device, settings.get("impl_mode"), settings.get("deterministic"))
    return tensors, attrs, preference, checked_config(settings.get("config"))


def _call_with_outputs(
    definition: Definition, tensors: Sequence[Tensor | None], attrs: Mapping[str, Any], preference: Preference
) -> Call:
    """Return the call for checked arguments, with a copy of its attributes and its outputs inferred."""
    kept = snapshot(definition.op_type, attrs)
    specs = tuple(None if tensor is None else tensor._spec for tensor in tensors)
    outputs = definition.infer(specs, kept, lambda: [None if x is None else x.numpy() for x in tensors])
    return Call(definition, specs, outputs, kept, preference)


def preference_of(
    device: Device, impl_mode: OpImplMode | str | None, deterministic: bool | None
) -> Preference:
    return Preference.of(
        device.impl_mode if impl_mode is None else checked_mode(impl_mode),
        device.deterministic if deterministic is None else checked_deterministic(deterministic),
    )


def _has_no_work(call: Call) -> bool:
    return call.definition.knows_shapes_beforehand and not call.has_work


def _is_packed(call: Call) -> bool:
    return any(spec and spec.format is not ND for spec in (*call.inputs, *call.outputs))


def _cache_key(definition: Definition, inputs: Sequence[Tensor | None], options: object) -> object:
    """Return a call's key, or None if it has none. `Operator.__call__` makes the same, inline."""
    with suppress(NoExactKeyError):
        signatures = [None if tensor is None else tensor._signature for tensor in inputs]
        return definition.revision, *signatures, *([exact_key(options)] if options else [])
    return None
