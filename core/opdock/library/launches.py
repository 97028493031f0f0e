"""Help tilings to choose the blocks and the arguments of their launches."""

from collections.abc import Callable

from opdock.kernels import Kernel
from opdock.plugin import DeviceInfo, Operand

ELEMENTS_PER_BLOCK = 8192
"""Less work than this is done sooner than another core joins in."""

MOVES_PER_ELEMENT = 3
"""So many elements are copied, added or compared in the time that one takes in a function such as `exp`."""

BLOCKS_PER_CORE = 4
"""Each core gets several blocks, so that one which starts late or runs slowly can be helped."""


def block_count(device: DeviceInfo, elements: int, units: int | None = None) -> int:
    """Return how many blocks should share the work on so many elements, which has at most `units` parts."""
    blocks = min(elements // ELEMENTS_PER_BLOCK, device.cores * BLOCKS_PER_CORE)
    if blocks > device.cores:
        blocks -= blocks % device.cores  # a spare block would keep one core busy while the others wait
    return max(min(blocks, device.max_block_dim, elements if units is None else units), 1)


def light_block_count(device: DeviceInfo, elements: int, units: int | None = None) -> int:
    """Return `block_count` for a kernel that does little more with each element than move it."""
    return block_count(device, elements // MOVES_PER_ELEMENT, units)


def nothing(like: Operand) -> Operand:
    """Return an empty buffer of an operand's dtype, to stand for an absent input."""
    return Operand(like.io_type, like.position, (0,), like.dtype, like.format, 0, like.offset)


def as_integers(operand: Operand) -> Operand:
    """Return an operand's bytes as integers of the same size. Moving those keeps every bit of a NaN."""
    return operand.view(f"i{operand.dtype.itemsize}")


def named(name: str, function: Callable[..., None]) -> Kernel:
    """Return a function as a flat kernel, with the name that profiles and errors should show."""
    function.__name__ = name
    return Kernel(function, flat=True)
