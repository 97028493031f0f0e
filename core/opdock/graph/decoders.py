"""The names that exporters give to a language model's inputs and outputs, and what follows from them."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from opdock.graph.interface import Interface

PRESENT, PAST = "present.", "past_key_values."
"""The names of a cache's output and input begin with these."""
MASK = "attention_mask"
"""This input has a column for each old and each new position."""
USES_CACHE = "use_cache_branch"
"""This input of a merged decoder says whether there are old positions."""
TOKENS = "input_ids", "inputs_embeds"
"""One of these inputs has the new positions, on axis 1."""


def decoder_caches(interface: Interface) -> dict[str, str]:
    """Return the input for each output that is named as a decoder's cache is."""
    pairs = {
        name: PAST + name.removeprefix(PRESENT) for name in interface.outputs if name.startswith(PRESENT)
    }
    return {output: past for output, past in pairs.items() if past in interface.inputs}


def is_encoder_cache(name: str) -> bool:
    """Return whether an input has the keys or values of an encoder, which only the first step computes."""
    return name.startswith(PAST) and ".encoder." in name


def length_axis(interface: Interface, name: str) -> int | None:
    """Return the axis along which a decoder's cache grows, or None for any other input."""
    declared = interface.inputs[name]
    if not name.startswith(PAST) or is_encoder_cache(name) or declared.containers:
        return None
    dynamic = [axis for axis, size in enumerate(declared.shape or ()) if axis and isinstance(size, str)]
    # A head size may be dynamic too, but then the output has it by the same name.
    output = interface.outputs.get(PRESENT + name.removeprefix(PAST))
    renamed = renamed_axes(declared.shape or (), (output and output.shape) or ())
    return max([axis for axis in renamed if axis] or dynamic, default=None)


def renamed_axes(before: tuple[int | str, ...], after: tuple[int | str, ...]) -> list[int]:
    """Return the dynamic axes of a state's input that its output does not declare by the same name."""
    return [
        axis
        for axis, size in enumerate(before)
        if isinstance(size, str) and (size == "?" or after[axis : axis + 1] != (size,))
    ]


def tokens_shape(shapes: Mapping[str, tuple[int, ...]]) -> tuple[int, ...]:
    """Return the shape of the input that has a decoder's new positions, or an empty one if none has."""
    return next((shapes[name] for name in TOKENS if len(shapes.get(name, ())) > 1), ())


def implied_inputs(interface: Interface) -> list[str]:
    """Return the inputs of a decoder that follow from the shapes of its tokens and its cache."""
    required = interface.required
    if not any(length_axis(interface, name) for name in required):
        return []
    has_tokens = any(name in required and len(required[name].shape or ()) > 1 for name in TOKENS)
    has_open_mask = MASK in required and [*map(type, required[MASK].shape or ())][1:] == [str]
    return [MASK] * (has_tokens and has_open_mask) + [USES_CACHE] * (USES_CACHE in required)


def implied_values(interface: Interface, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
    """Return an array, which may be read-only, for each of the `implied_inputs`, given all inputs' shapes."""
    values: dict[str, Any] = {}
    if any(len(shape) != len(interface.inputs[name].shape or shape) for name, shape in shapes.items()):
        return values  # a run will refuse that rank
    for name in implied_inputs(interface):
        old = next(shapes[x][axis] for x in interface.required if (axis := length_axis(interface, x)))
        dtype = interface.inputs[name].dtype
        if name == MASK:
            batch, new = tokens_shape(shapes)[:2]
            values[name] = np.broadcast_to(np.ones((), dtype), (batch, old + new))
        else:
            values[name] = np.full(shapes[name], old > 0, dtype)
    return values


def with_and_without_padding(
    interface: Interface, shapes: Mapping[str, tuple[int, ...]]
) -> Iterator[dict[str, Any]]:
    """Yield the `implied_values`, and then those of a batch with an old position that is padding."""
    yield (values := implied_values(interface, shapes))
    if MASK in values and len(values[MASK]) > 1 and values[MASK].shape[1] > tokens_shape(shapes)[1] + 1:
        mask = values[MASK].copy()
        mask[-1, 0] = 0
        yield values | {MASK: mask}
