"""Which outputs a session carries to which inputs, and which of those grow."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from opdock.graph.decoders import (
    MASK,
    PAST,
    PRESENT,
    TOKENS,
    USES_CACHE,
    decoder_caches,
    is_encoder_cache,
    length_axis,
    renamed_axes,
    tokens_shape,
)
from opdock.graph.interface import Interface
from opdock.graph.running.values import to_host
from opdock.graph.signature import ValueType
from opdock.plugin import ArgumentError, TensorSpec


class Carried(NamedTuple):
    """An output that becomes an input of the next step."""

    output: str
    input: str
    type: ValueType
    growing_axis: int | None
    possible_axis: int | None = None
    """An axis that could be a batch or a length. It counts as growing once a step has made it longer."""

    def after_step(self, before: TensorSpec | None, after: TensorSpec | None) -> "Carried":
        """Return itself, with a `growing_axis` if the state has grown along its `possible_axis`."""
        if (axis := self.possible_axis) is None or not before or not after:
            return self
        has_grown = after.shape[axis : axis + 1] > before.shape[axis : axis + 1]
        return self._replace(growing_axis=axis, possible_axis=None) if has_grown else self


def carried_values(interface: Interface, carry: Any, has_capacity: bool) -> list[Carried]:
    """Return what a session carries, given its `carry` argument, or raise `ArgumentError`."""
    if carry is None and not (carry := decoder_caches(interface)):
        raise ArgumentError(
            f"the model has no outputs named {PRESENT}* with inputs named {PAST}*; "
            "say what to carry, as in carry={'output name': 'input name'}"
        )
    if not isinstance(carry, Mapping) or not carry:
        raise ArgumentError(f"carry is {carry!r}; give a dict from the names of outputs to those of inputs")
    carried: dict[str, Carried] = {}
    for given_output, given_input in carry.items():
        (output,), name = interface.output_names([given_output]), interface.input_name(given_input)
        if name in carried:
            raise ArgumentError(f"carry leads two outputs to the input {name!r}; give each input only one")
        wanted, made = interface.inputs[name], interface.outputs[output]
        if made.dtype is not None and made.dtype != wanted.dtype:
            raise ArgumentError(
                f"carry leads {output!r}, which is {made}, to {name!r}, which is {wanted}; "
                "pair those of one dtype"
            )
        carried[name] = Carried(output, name, wanted, length_axis(interface, name))
    if not has_capacity:
        return [*carried.values()]
    other_sizes = {
        size for name, each in interface.inputs.items() if name not in carried for size in each.shape or ()
    } - {"?"}
    return [
        x if x.input.startswith(PAST) else _with_growing_axis(x, interface, other_sizes)
        for x in carried.values()
    ]


def _with_growing_axis(carried: Carried, interface: Interface, other_sizes: Collection[int | str]) -> Carried:
    """Let a state grow along the last dynamic axis that its output names differently.

    An axis that is named in `other_sizes`, which are those of the inputs that are not carried, could also be
    a batch. It is chosen only if there is no other, and then as the `possible_axis`.
    """
    shape = () if carried.type.containers else carried.type.shape or ()
    renamed = renamed_axes(shape, interface.outputs[carried.output].shape or ())
    if own := [axis for axis in renamed if shape[axis] not in other_sizes]:
        return carried._replace(growing_axis=own[-1])
    return carried._replace(possible_axis=renamed[-1] if renamed else None)


def initial_shape(carried: Carried, interface: Interface, given: Mapping[str, Any]) -> tuple[int, ...]:
    """Return the shape of a state before the first step, from the sizes of that step's other inputs."""
    if is_encoder_cache(carried.input) and np.any(to_host(given.get(USES_CACHE))):
        raise ArgumentError(
            f"{USES_CACHE} is true, but the session has no {carried.input!r} yet; make it false at first"
        )
    shapes = _shapes_of(given)
    sizes = {
        size_name: size
        for name, shape in shapes.items()
        for size_name, size in zip(interface.inputs[name].shape or (), shape, strict=False)
        if size_name != "?"
    }
    batch = next((shape[0] for shape in shapes.values() if shape), None)

    def size_of(axis: int, declared: int | str) -> int | None:
        if axis == carried.growing_axis or isinstance(declared, int):
            return declared if isinstance(declared, int) else 0
        if not axis and carried.input.startswith(PAST):
            return sizes.get(declared, batch)
        if carried.growing_axis is not None and carried.input.startswith(PAST):
            return sizes.get(declared, 0)  # the cache is empty, and the first step tells its head size
        return sizes.get(declared, 0 if is_encoder_cache(carried.input) and USES_CACHE in given else None)

    shape = [size_of(*each) for each in enumerate(carried.type.shape or ())]
    if None in shape or carried.type.shape is None or carried.type.containers:
        advice = (
            ". If it starts empty and grows, that takes a capacity and another name for the output's size"
        )
        may_grow = carried.growing_axis is None and not carried.input.startswith(PAST)
        raise ArgumentError(
            f"the state {carried.input!r} is {carried.type}, and no other input tells its size; give it "
            "among the first step's inputs" + advice * may_grow
        )
    return tuple(size or 0 for size in shape)


def _shapes_of(given: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    return {name: value.shape for name, value in given.items() if hasattr(value, "shape")}


def check_first_step(carried: Carried, zeros: TensorSpec, after: TensorSpec | None) -> None:
    """Raise `ArgumentError` if a state started as zeros of another input's size, and then grew."""
    for axis, (before, later) in enumerate(zip(zeros.shape, after.shape if after else (), strict=False)):
        if 0 < before < later and isinstance((carried.type.shape or ())[axis], str):
            raise ArgumentError(
                f"the state {carried.input!r} grows along axis {axis}, which is named as another input's, "
                "so it is unclear whether it starts empty; give it among the first step's inputs"
            )


def likely_mistake(
    carried: Carried, state: TensorSpec, interface: Interface, given: Mapping[str, Any]
) -> str:
    """Return how a failed step's inputs disagree with a decoder's cache, or else an empty string."""
    tokens = tokens_shape(_shapes_of(given))
    if not tokens or (axis := length_axis(interface, carried.input)) is None:
        return ""
    declared_batch = next((interface.inputs[x].shape or ("?",))[0] for x in TOKENS if x in given)
    batch, old, new = state.shape[0], state.shape[axis], tokens[1]
    if old and batch != tokens[0] and carried.type.shape and carried.type.shape[0] == declared_batch:
        return (
            f"this step has a batch of {tokens[0]}, and the cache one of {batch}; call reset() to change it"
        )
    if MASK in given and given[MASK].ndim == 2 and given[MASK].shape[1] != old + new:
        return _wrong_mask(given[MASK].shape, old, new)
    return ""


def check_mask(carried: Carried, old: int, interface: Interface, given: Mapping[str, Any]) -> None:
    """Raise `ArgumentError` if a decoder's mask is declared to be as long as its cache, and is shorter.

    A model that takes its length from the mask would run, and write the new positions over old ones.
    """
    if (axis := carried.growing_axis) is None or MASK not in given or not carried.input.startswith(PAST):
        return
    length_name = (interface.outputs[carried.output].shape or ())[axis : axis + 1]
    if length_name and length_name != ("?",) and length_name == (interface.inputs[MASK].shape or ())[1:]:
        tokens = tokens_shape(_shapes_of(given))
        if tokens and given[MASK].shape[1] < old + tokens[1]:
            raise ArgumentError(_wrong_mask(given[MASK].shape, old, tokens[1]))


def _wrong_mask(shape: tuple[int, ...], old: int, new: int) -> str:
    return (
        f"{MASK} has the shape {[*shape]}; give it a column for each of the {old} old and {new} new positions"
    )
