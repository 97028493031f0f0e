"""Selection among implementations that are Python objects: a user's, or a backend's."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from opdock.kernels.binaries.prebuilt import PrebuiltBinaries
from opdock.kernels.binaries.values import BINARY_FORM
from opdock.operators.calls import Call, Mismatch, Verdict
from opdock.operators.dependencies import FollowedFunction
from opdock.plugin import ND, PYTHON_FORM, Implementation, KernelCode, Launchable, OpImplMode
from opdock.plugin.dtypes import dtype_name
from opdock.plugin.modes import each_mode, mode_names


class Choice(NamedTuple):
    """The implementation that serves a call, with what is needed to load it and to know when it is stale."""

    implementation: Implementation
    prebuilt: Sequence[PrebuiltBinaries] = ()
    """Where the kernels of its atomic cleans may be found compiled."""
    user_kernels: Sequence[tuple[Launchable, KernelCode]] = ()
    """The kernels that may yet be changed, each with its code as it is now."""
    user_tiling: FollowedFunction | None = None
    """The tiling function of the user or package, through which the implementation's tiling goes."""
    vector_width: int | None = None
    """The vector width of its binaries, if they were built beforehand."""
    source: Implementation | None = None
    """The implementation as it was registered, if the one that serves the call wraps that."""
    is_backends: bool = False
    """Whether the backend registered the implementation."""


class Candidates:
    """Implementations of one operator, of which the first that fits a call in its best mode is chosen."""

    def __init__(
        self,
        owner: str,
        implementations: Sequence[Implementation],
        takes: Callable[[KernelCode], bool] | None = None,
    ) -> None:
        self._owner = owner
        self.implementations = implementations
        self._takes = takes
        self._required_attributes = [item for each in implementations for item in each.attrs.items()]
        self._chosen: dict[object, Implementation | None] = {}

    def choose(self, call: Call) -> Implementation | None:
        """Return the best implementation that fits, if any. No size decides that, so it is remembered."""
        key = (
            call.definition.revision,
            call.preference,
            *[spec and spec[1:] for spec in call.inputs],
            *[bool(call.attrs.get(name) != value) for name, value in self._required_attributes],
        )
        if key not in self._chosen:
            fitting = [i for i in self.implementations if not any(self._mismatches(i, call))]
            self._chosen[key] = by_mode(fitting, _modes_in_order(call))
        return self._chosen[key]

    def verdicts(self, call: Call) -> list[Verdict]:
        chosen, modes = self.choose(call), _modes_in_order(call)
        settled = next((mode for mode in modes if chosen and mode in chosen.impl_mode), None)
        acceptable = [settled] if settled else modes
        verdicts = []
        for implementation in self.implementations:
            mismatches = list(self._mismatches(implementation, call))
            if not by_mode([implementation], acceptable):
                wanted = " or ".join(mode.text for mode in acceptable)
                mismatches.append(Mismatch("impl_mode", mode_names(implementation.impl_mode), wanted))
            verdicts.append(Verdict(self._label(implementation), mismatches, implementation is chosen))
        return verdicts

    def serving(self, dtype: np.dtype[Any], attrs: Any) -> list[Implementation]:
        """Return those that serve this first input and these attributes, in whatever format and mode."""
        return [i for i in self.implementations if not any(self._basic_mismatches(i, dtype, attrs))]

    def _mismatches(self, implementation: Implementation, call: Call) -> Iterator[Mismatch]:
        first = next(spec for spec in call.inputs if spec)
        yield from self._basic_mismatches(implementation, first.dtype, call.attrs)
        for position, (name, spec) in enumerate(zip(call.definition.input_names, call.inputs, strict=False)):
            if (offered := implementation.formats.get(name, ND)) is not (
                given := spec.format if spec else ND
            ):
                yield Mismatch(f"inputs[{position}].format", str(offered), str(given))
        if call.preference.deterministic and not is_deterministic(implementation):
            yield Mismatch("deterministic", "false", "true")

    def _basic_mismatches(
        self, implementation: Implementation, dtype: np.dtype[Any], attrs: Any
    ) -> Iterator[Mismatch]:
        if implementation.dtypes is not None and dtype.name not in map(dtype_name, implementation.dtypes):
            offered = "/".join(sorted(map(dtype_name, implementation.dtypes)))
            yield Mismatch("inputs[0].dtype", offered or "none", dtype.name)
        for name, value in implementation.attrs.items():
            if attrs.get(name) != value:
                yield Mismatch(f"attribute {name}", repr(value), repr(attrs.get(name)))
        if self._takes:
            for code in (kernel.code() for kernel in implementation.kernels.values()):
                if not self._takes(code):
                    yield Mismatch(
                        "the backend", "one with that form", f"without the kernel form {code.form!r}"
                    )
                    break

    def _label(self, implementation: Implementation) -> str:
        keys: dict[str, list[str]] = {}
        for key, kernel in implementation.kernels.items():
            keys.setdefault(kernel.code().name, []).append(str(int(key)))
        kernels = ", ".join(f"{name}<{','.join(each)}>" for name, each in keys.items())
        return f"{self._owner} {kernels} for {mode_names(implementation.impl_mode)}"


def by_mode(implementations: Sequence[Implementation], modes: Sequence[OpImplMode]) -> Implementation | None:
    return next((i for mode in modes for i in implementations if mode in i.impl_mode), None)


def preferred_modes(requested: OpImplMode) -> list[OpImplMode]:
    """Return the modes asked for, the highest first, and then those that may stand in."""
    asked = [mode for mode in reversed(each_mode(requested)) if mode != OpImplMode.DEFAULT]
    return list(dict.fromkeys([*asked, OpImplMode.HIGH_PRECISION, OpImplMode.HIGH_PERFORMANCE]))


def is_deterministic(implementation: Implementation) -> bool:
    if implementation.deterministic is not None:
        return implementation.deterministic
    codes = [kernel.code() for kernel in implementation.kernels.values()]
    return not any(map(_may_use_atomics, codes))


def _may_use_atomics(code: KernelCode) -> bool:
    return bool(
        code.body.summary().uses_atomics
        if code.form == PYTHON_FORM
        else code.form == BINARY_FORM or code.atomic_clean
    )


def _modes_in_order(call: Call) -> list[OpImplMode]:
    required = call.required_mode
    return [required] if required else preferred_modes(call.preference.mode)
