"""Which outputs a session carries to which inputs, and which of those grow."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from opdock.graph.interface import Interface
from opdock.graph.signature import ValueType
from opdock.plugin import ArgumentError

PRESENT, PAST = "present.", "past_key_values."
"""Exporters of decoders begin the names of a cache's output and input so."""
MASK = "attention_mask"
"""This input of a decoder has a column for each old and each new position."""


class Carried(NamedTuple):
    """An output that becomes an input of the next step."""

    output: str
    input: str
    type: ValueType
    growing_axis: int | None


def decoder_caches(interface: Interface) -> dict[str, str]:
    """Return the input for each output that is named as a decoder's cache is."""
    pairs = {
        name: PAST + name.removeprefix(PRESENT) for name in interface.outputs if name.startswith(PRESENT)
    }
    return {output: past for output, past in pairs.items() if past in interface.inputs}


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
        carried[name] = Carried(output, name, wanted, _growing_axis(name, wanted, made, has_capacity))
    return [*carried.values()]


def _growing_axis(name: str, before: ValueType, after: ValueType, has_capacity: bool) -> int | None:
    """Return the last dynamic axis whose size the model does not declare to stay the same, if any."""
    shape = () if before.containers else before.shape or ()
    dynamic = [axis for axis, size in enumerate(shape) if isinstance(size, str)]
    if name.startswith(PAST):
        return dynamic[-1] if dynamic and dynamic[-1] else None
    later = after.shape if after.shape and len(after.shape) == len(shape) else ("?",) * len(shape)
    may_change = [axis for axis in dynamic if later[axis] != shape[axis] or later[axis] == "?"]
    return may_change[-1] if may_change and has_capacity else None


def initial_shape(carried: Carried, interface: Interface, given: Mapping[str, Any]) -> tuple[int, ...]:
    """Return the shape of a state before the first step, from the sizes of that step's other inputs."""
    shapes = {name: value.shape for name, value in given.items() if hasattr(value, "shape")}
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
        return sizes.get(declared, batch if not axis and carried.input.startswith(PAST) else None)

    shape = [size_of(*each) for each in enumerate(carried.type.shape or ())]
    if None in shape or carried.type.shape is None or carried.type.containers:
        raise ArgumentError(
            f"the state {carried.input!r} is {carried.type}, and no other input tells its size; give it "
            "among the first step's inputs, or give the session a capacity if it starts empty and grows"
        )
    return tuple(size or 0 for size in shape)
