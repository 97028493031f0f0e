"""Choose what serves a call: the user's own kernels, then the packages', then the backend's."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from opdock.kernels import ShapeKind
from opdock.library.elementwise import chains
from opdock.operators.calls import Call, Mismatch, Verdict
from opdock.operators.definition import Definition
from opdock.operators.on_copies import OnCopies
from opdock.operators.op_types import OP_TYPES
from opdock.operators.selection import Candidates, Choice, by_mode, preferred_modes
from opdock.plugin import (
    ND,
    ArgumentError,
    Format,
    Implementation,
    KernelCode,
    Launchable,
    OpImplMode,
    dtype_of,
)
from opdock.runtime.device import Device
from opdock.runtime.support.call_sites import warn_of_fallback

if TYPE_CHECKING:
    from opdock.operators.packages.package import Package


class _FrozenOnce:
    """A kernel of the backend's. Unlike a user's, it is not checked for changes at each tiling."""

    def __init__(self, kernel: Launchable) -> None:
        self._kernel = kernel
        self._code: KernelCode | None = None

    def code(self) -> KernelCode:
        self._code = self._code or self._kernel.code()
        return self._code


class Registry:
    """The implementations that one device has."""

    def __init__(self, device: Device) -> None:
        context = device._context
        self.has_formulas = False
        self.warned_of: set[str] = set()
        self._backend = device.backend
        self._info = device.info
        self._asks_for_channels_last = False
        self._library: Collection[Implementation] = ()
        self._own: list[Implementation] = []
        self._takes = context.binaries.resolver.takes
        self._backends_choices: dict[Implementation, Choice] = {}
        self._packages = _packages_for(device)
        context.call("opdock_register_ops", registry=self)
        by_type: dict[int, list[Implementation]] = {}
        for each in self.implementations:
            by_type.setdefault(OP_TYPES.add(each.op_type), []).append(each)
        by_type |= {
            OP_TYPES.add(fused): by_type.get(OP_TYPES.add(plain), [])
            for fused, plain in chains.PRODUCT_OP_TYPES.items()
        }
        self._candidates = {key: Candidates(f"{self._backend}'s", each) for key, each in by_type.items()}

    def add(self, implementation: Implementation) -> None:
        if not isinstance(implementation, Implementation):
            raise TypeError(f"registry.add takes a plugin.Implementation, not {implementation!r}")
        self._own.append(implementation)

    def add_library(self) -> None:
        self._library = dict.fromkeys(self._portable_implementations())

    def from_library(self, op_type: str, dtype: npt.DTypeLike, **attrs: Any) -> Implementation:
        of_type = [each for each in self._portable_implementations() if each.op_type == op_type]
        if not (serving := Candidates("the library's", of_type).serving(dtype_of(dtype), attrs)):
            needed = sorted({name for each in of_type for name in each.attrs} - {*attrs})
            raise ArgumentError(
                f"the library has no {op_type!r} for {dtype_of(dtype)}{f' with {attrs}' if attrs else ''}; "
                + (
                    f"also give {needed[0]}="
                    if needed
                    else "give a built-in op type, and a dtype that it takes"
                )
            )
        # The result is a plain one, since a chain could not be fused into the kernels that its user adds.
        plain = Implementation(
            **{each.name: getattr(serving[0], each.name) for each in fields(Implementation)}
        )
        return replace(plain, dtypes=[dtype], attrs={**plain.attrs, **attrs}, traceable=False)

    def _portable_implementations(self) -> Sequence[Implementation]:
        from opdock.library import access, catalogue  # slow to import

        return catalogue.implementations(access.access_for(self._info))

    @property
    def implementations(self) -> list[Implementation]:
        """The backend's implementations, with its own before the library's."""
        return [*self._own, *self._library]

    def add_formulas(self) -> None:
        self.has_formulas = True

    def prefer_channels_last(self) -> None:
        self._asks_for_channels_last = True

    @property
    def prefers_channels_last(self) -> bool:
        """Whether the backend has asked for NHWC images, or has its convolutions from the library."""
        return self._asks_for_channels_last or (
            bool(self._library) and all(each.op_type != "Conv2D" for each in self._own)
        )

    def select(self, call: Call) -> Choice | None:
        """Return what serves the call, or None to leave it to the operator's host kernel or formula."""
        definition = call.definition
        if not definition.knows_shapes_beforehand:
            bounded = (
                _may_have_kernels(call)
                and not uses_host_kernel(call)
                and self._backends(definition).choose(call)
            )
            return Choice(bounded) if bounded else None
        shared = [package.shared for package in self._packages]
        if definition.implementations and (implementation := self._users(definition).choose(call)):
            return self._users_choice(call, implementation)._replace(prebuilt=shared)
        if uses_host_kernel(call):
            return None
        for package in self._packages:
            if choice := package.choice_for(call):
                return choice._replace(prebuilt=shared)
        if fused := self._fused(call):
            return Choice(fused, shared, source=fused, is_backends=True)
        implementation = self._backends(definition).choose(call)
        if not implementation:
            return None
        if definition.op_type in chains.PRODUCT_OP_TYPES:
            implementation = self._with_chain(implementation, call.attrs["chain"])
        if implementation not in self._backends_choices:
            kernels = {key: _FrozenOnce(kernel) for key, kernel in implementation.kernels.items()}
            frozen = replace(implementation, kernels=kernels)
            self._backends_choices[implementation] = Choice(
                frozen, shared, source=implementation, is_backends=True
            )
        return self._backends_choices[implementation]

    def _fused(self, call: Call) -> Implementation | None:
        """Return the library's implementation of a call of the fused operator, and None for any other."""
        if not self._fuses(call.definition):
            return None
        from opdock.library.elementwise.fusion import fused_implementation  # slow to import

        dtypes = tuple(spec.dtype.name for spec in call.inputs if spec)
        return fused_implementation(call.attrs["chain"], dtypes, self._info)

    def _with_chain(self, plain: Implementation, chain: str) -> Implementation:
        from opdock.library import access  # these are slow to import
        from opdock.library.epilogue_chains import with_chain

        return with_chain(plain, chain, access.access_for(self._info))

    def takes_chain(
        self, product: Definition, attrs: Mapping[str, Any], steps: Sequence[chains.Step]
    ) -> bool:
        """Return whether all that may serve a float32 product can do these elementwise steps after it."""
        from opdock.library.epilogue_chains import can_take  # slow to import

        serving = self._backends(product).serving(np.dtype(np.float32), attrs)
        return bool(serving) and can_take(serving, steps)

    def _fuses(self, definition: Definition) -> bool:
        return definition.op_type == chains.OP_TYPE and bool(self._library)

    def _users_choice(self, call: Call, implementation: Implementation) -> Choice:
        """Return the user's implementation, with a package's binary if that was built from its kernels."""
        tiling = call.definition.followed(implementation.tiling)
        followed = replace(implementation, tiling=tiling)
        kernels = [(kernel, kernel.code()) for kernel in implementation.kernels.values()]
        choice = Choice(followed, user_kernels=kernels, user_tiling=tiling, source=implementation)
        for package in self._packages:
            if compiled := package.compiled(call, followed):
                return choice._replace(implementation=compiled, vector_width=package.vector_width)
        return choice

    def verdicts(self, call: Call) -> list[Verdict]:
        """Return a verdict on everything that `select` could choose, in its order. This loads no code."""
        definition = call.definition
        verdicts = self._users(definition).verdicts(call)
        if definition.host_kernel:
            required = call.formula_mode
            mismatches = [Mismatch("impl_mode", "default", required.text)] if required else []
            verdicts.append(
                Verdict(f"your host kernel {definition.host_kernel.name}", mismatches, not required)
            )
        if definition.knows_shapes_beforehand:
            verdicts += (verdict for package in self._packages for verdict in package.verdicts(call))
        if definition.knows_shapes_beforehand or _may_have_kernels(call):
            fused = self._fused(call)
            candidates = Candidates(f"{self._backend}'s", [fused]) if fused else self._backends(definition)
            verdicts += candidates.verdicts(call)
        first = next((verdict for verdict in verdicts if verdict.is_chosen), None)
        return [verdict._replace(is_chosen=verdict is first) for verdict in verdicts]

    def is_overridden(self, definition: Definition, dtype: np.dtype[Any]) -> bool:
        """Return whether the user or a package has a kernel that may serve this operator at this dtype."""
        return bool(
            definition.host_kernel
            or self._users(definition).serving(dtype, {})
            or any(package.serves(definition.op_type, dtype) for package in self._packages)
        )

    def is_chosen_by_size(self, definition: Definition, open_attributes: Collection[str]) -> bool:
        """Return whether other sizes, in a call's shapes or these attributes, may get other kernels."""
        required = (name for each in self._backends(definition).implementations for name in each.attrs)
        return bool(self._packages) or any(name in open_attributes for name in required)

    def has_kernel(self, definition: Definition, dtype: np.dtype[Any], attrs: Mapping[str, Any]) -> bool:
        """Return whether calls with this first input and these attributes can run with no fallback."""
        is_served = self.has_formulas or self._fuses(definition) or self.is_overridden(definition, dtype)
        return is_served or bool(self._backends(definition).serving(dtype, attrs))

    def is_served_by_library(
        self, definition: Definition, dtype: np.dtype[Any], attrs: Mapping[str, Any], mode: OpImplMode
    ) -> bool:
        """Return whether, of the backend's implementations, the library's is chosen for such calls."""
        return (
            by_mode(self._backends(definition).serving(dtype, attrs), preferred_modes(mode)) in self._library
        )

    def preferred_formats(
        self, definition: Definition, name: str, dtype: np.dtype[Any], attrs: Mapping[str, Any]
    ) -> list[Format]:
        """Return the formats that are worth converting an input to if it never changes, the best first."""
        if self.is_overridden(definition, dtype):
            return [ND]  # packing would steer the call away from those kernels
        if isinstance(definition, OnCopies):
            return [ND]  # a copy that is updated becomes an output, and those are plain
        serving = self._backends(definition).serving(dtype, attrs)
        # Packing for the library's kernel would steer the call away from the backend's own.
        candidates = [each for each in serving if each not in self._library] or serving
        return [*(i.formats[name] for i in candidates if list(i.formats) == [name]), ND]

    def _users(self, definition: Definition) -> Candidates:
        return Candidates("your", definition.implementations[::-1], self._takes)

    def _backends(self, definition: Definition) -> Candidates:
        return self._candidates.get(definition.type_id) or Candidates(f"{self._backend}'s", ())


def _may_have_kernels(call: Call) -> bool:
    """Return whether a backend may serve a call whose shapes depend on the data, as it may a bounded one."""
    return call.definition.shape_kind == ShapeKind.BOUNDED and all(spec.size for spec in call.outputs)


def uses_host_kernel(call: Call) -> bool:
    return bool(call.definition.host_kernel) and not call.formula_mode


def registry_of(device: Device) -> Registry:
    """Return the device's implementations, which its backend registers at the first call of this."""
    context = device._context
    context.check_open()
    with context.lock:
        registry: Registry = context.registry or Registry(device)
        context.registry = registry
        return registry


def _packages_for(device: Device) -> list["Package"]:
    if not device._package_folders:
        return []
    from opdock.operators.packages.package import Package  # slow to import

    usable = []
    for package in map(Package, dict.fromkeys(device._package_folders)):
        if package.backend == device.backend:
            package.attach(device._context)
            usable.append(package)
        else:
            warn_of_fallback(
                f"the package {package.root} is for backend {package.backend!r}, "
                f"so {device.backend!r} runs its own kernels instead"
            )
    return usable
