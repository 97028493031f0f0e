"""Work out which binaries a package needs: one for each implementation and set of dtypes."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from opdock.operators.calls import Call
from opdock.operators.examples import DEFAULT_SHAPE, default_example
from opdock.operators.host_code import Offer
from opdock.operators.selection import by_mode, is_deterministic, preferred_modes
from opdock.operators.tiling import each_choice, tile
from opdock.plugin import ArgumentError, DeviceInfo, FunctionSource, Implementation, OpImplMode, dtype_of
from opdock.plugin.modes import each_mode

CORE_COUNTS = 1, 64
"""The core counts that are tiled for beside the device's own, since a package runs on other machines."""


@dataclass
class Variant:
    """One binary to be built."""

    implementation: Implementation
    number: int
    """The index of the implementation among those of the operator."""
    call: Call
    modes: OpImplMode
    sources: dict[int, FunctionSource] = field(default_factory=dict)
    deterministic_modes: OpImplMode | None = None
    """Further modes, which the variant serves only for deterministic calls."""

    @property
    def signature(self) -> tuple[object, ...]:
        return _signature(self.call)


def variants_of(offers: Sequence[Offer], device: DeviceInfo) -> list[Variant]:
    """Return the variants of one operator, in the order of preference."""
    variants = [
        variant
        for number, offer in reversed([*enumerate(offers)])
        for variant in _variants_reached(offer, number, device)
    ]
    # A config tries one mode for all dtypes, so each variant lists the modes in which it is the fallback.
    definition = offers[0].definition
    for mode in {mode for variant in variants for mode in each_mode(variant.modes)}:
        for variant in variants if not definition.formula_mode(mode) else ():
            alternatives = [
                other.implementation for other in variants if other.signature == variant.signature
            ]
            deterministic = [*filter(is_deterministic, alternatives)]
            if by_mode(alternatives, preferred_modes(mode)) is variant.implementation:
                variant.modes |= mode
            elif (
                mode not in variant.modes
                and by_mode(deterministic, preferred_modes(mode)) is variant.implementation
            ):
                variant.deterministic_modes = (variant.deterministic_modes or mode) | mode
    return variants


def _variants_reached(offer: Offer, number: int, device: DeviceInfo) -> list[Variant]:
    """Tile an implementation's examples, and collect the kernels that each set of dtypes reaches."""
    implementation, op_type = offer.implementation, offer.definition.op_type
    variants: dict[object, Variant] = {}
    for call in _example_calls(offer):
        variant = variants.setdefault(
            _signature(call), Variant(implementation, number, call, implementation.impl_mode)
        )
        for chosen, cores in itertools.product(
            each_choice(call, implementation), {device.cores, *CORE_COUNTS}
        ):
            for _, _, (sources, key, tail) in tile(chosen, implementation, replace(device, cores=cores))[0]:
                for reached, source in [(key, sources[key]), *filter(None, [tail])]:
                    known = variant.sources.setdefault(reached, source._replace(constants=None))
                    if known.dtypes != source.dtypes:
                        raise ArgumentError(
                            f"{call} gives key {reached} buffers of different dtypes in different launches, "
                            "and a binary has one function for each key; give each use a key of its own"
                        )
    reached_keys = {key for variant in variants.values() for key in variant.sources}
    if missed := set(implementation.kernels) - reached_keys:
        raise ArgumentError(
            f"no example of {op_type} reaches the tiling key(s) {sorted(map(int, missed))}, "
            "so their dtypes are unknown; give its implement() more examples=[od.Example(...)]"
        )
    first_dtypes = {next(spec for spec in variant.call.inputs if spec).dtype for variant in variants.values()}
    if left_out := [
        dtype_of(dtype).name for dtype in implementation.dtypes or () if dtype not in first_dtypes
    ]:
        raise ArgumentError(
            f"no example of {op_type} has a first input of {left_out[0]}; "
            "add one, or give shapes, which stand for all of its dtypes"
        )
    return list(variants.values())


def _example_calls(offer: Offer) -> Iterator[Call]:
    definition, implementation, examples = offer
    dtypes = [dtype_of(dtype) for dtype in implementation.dtypes or [np.float32]]
    for example in examples or [default_example(definition)]:
        try:
            calls = list(example._calls(definition, dtypes))
        except ArgumentError as error:
            what = (
                "one of its examples"
                if examples
                else f"the default example, with inputs of shape {DEFAULT_SHAPE}"
            )
            raise ArgumentError(
                f"{definition.op_type} refuses {what} ({error}); "
                "give its implement() examples=[od.Example(...)] that it takes"
            ) from error
        for call in calls:
            is_served = (
                implementation.dtypes is None or next(spec for spec in call.inputs if spec).dtype in dtypes
            )
            if not is_served or not call.has_work:
                raise ArgumentError(
                    f"the example {call} would never reach its implementation; "
                    "give it a first input of one of its dtypes, "
                    "and an output or updated input that is not empty"
                )
            yield call


def _signature(call: Call) -> tuple[object, ...]:
    """Return the dtypes by which a config tells calls apart. A list of inputs goes by its first."""
    inputs = call.inputs[: len(call.definition.input_names) + 1]
    return tuple(spec and spec.dtype.name for spec in (*inputs, *call.outputs))
