"""Basic indexing, as NumPy has it: integers, slices with any step, `...` and `None`."""

import operator
from typing import Any, NamedTuple

from opdock.plugin import ArgumentError, TensorSpec
from opdock.runtime.support.text import type_name
from opdock.runtime.tensors.specs import checked_shape


class IndexingError(ArgumentError, IndexError):
    """An index is out of range, or is of a kind that tensors do not take."""


class Selection(NamedTuple):
    """The elements that an index picks."""

    ranges: list[range]
    """The positions that it takes on each axis of the tensor."""
    shape: tuple[int, ...]

    def first_element(self, extents: tuple[int, ...]) -> int | None:
        """Return where the elements begin if they follow each other in memory, and else None."""
        if 0 in self.shape:
            return 0
        first, stride, contiguous_stride = 0, 1, 1
        for positions, extent in zip(reversed(self.ranges), reversed(extents), strict=True):
            if len(positions) > 1 and positions.step * stride != contiguous_stride:
                return None
            first += positions.start * stride
            stride *= extent
            contiguous_stride *= len(positions)
        return first

    def slice_attributes(self) -> dict[str, tuple[int, ...]]:
        """Return the attributes with which the operator Slice copies these elements."""
        ranges = [each if len(each) > 1 else range(each.start, each.start + 1) for each in self.ranges]
        return {
            "starts": tuple(each.start for each in ranges),
            # A negative stop counts from the end, so one before the beginning must lie far before it.
            "stops": tuple(each.stop if each.stop >= 0 else -(2**62) for each in ranges),
            "steps": tuple(each.step for each in ranges),
        }


def select(spec: TensorSpec, index: Any) -> Selection:
    """Return what an index picks from a tensor, or raise `IndexingError`."""
    items = list(index) if isinstance(index, tuple) else [index]
    ellipses = [at for at, item in enumerate(items) if item is ...]
    untouched = spec.ndim - sum(item is not None and item is not ... for item in items)
    if len(ellipses) > 1 or untouched < 0:
        raise IndexingError(
            f"cannot index {spec} with {len(items)} items; "
            f"give at most {spec.ndim} integers or slices, and one ..."
        )
    at = ellipses[0] if ellipses else len(items)
    items[at : at + 1] = [slice(None)] * untouched

    ranges: list[range] = []
    shape = []
    for item in items:
        picked = None if item is None else _on_axis(spec, len(ranges), item)
        if picked is not None:
            ranges.append(range(picked, picked + 1) if isinstance(picked, int) else picked)
        if not isinstance(picked, int):
            shape.append(1 if picked is None else len(picked))
    return Selection(ranges, checked_shape(shape) if len(shape) > spec.ndim else tuple(shape))


def _on_axis(spec: TensorSpec, axis: int, item: Any) -> int | range:
    positions = range(spec.shape[axis])
    is_integer = getattr(item, "shape", None) == () and getattr(item.dtype, "kind", None) in ("i", "u")
    if isinstance(item, bool) or not (is_integer or isinstance(item, int | slice)):
        raise IndexingError(
            f"cannot index {spec} by this {type_name(item)}; give integers, slices, ... or None. In od.ops, "
            "gather and compress read by positions and by a mask, and scatter_nd and where write so"
        )
    try:
        return positions[item] if isinstance(item, slice) else positions[operator.index(item)]
    except IndexError:
        raise IndexingError(
            f"index {item} is out of range for axis {axis} of {spec}, whose size is {len(positions)}; "
            "give one within it, which may count from the end"
        ) from None
    except ArgumentError:  # from reading a tensor's value
        raise
    except (TypeError, ValueError):
        raise IndexingError(
            f"cannot index {spec} with {item}; give integers, and a step other than 0"
        ) from None
