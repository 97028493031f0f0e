"""Read the window of a convolution or a pooling from its node, for the rules and the host formulas alike."""

from collections.abc import Sequence

from opdock.ops.windows import Window
from opdock.opset.nodes import Node

_AUTO_PADS = "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"


def _for_each_axis(node: Node, name: str, rank: int, least: int, per_axis: int = 1) -> tuple[int, ...]:
    """Return an attribute that has items for each axis of an image. If absent or empty, all are `least`."""
    items = node.attrs.get(name) or [least] * (rank * per_axis)
    if len(items) != rank * per_axis or min(items) < least:
        raise ValueError(f"{name} is {items}, but needs {rank * per_axis} numbers of at least {least}")
    return tuple(items)


def explicit_window(node: Node, rank: int, size: Sequence[int] | None = None) -> Window:
    """Return the window that a node's attributes spell out, whatever its `auto_pad` and `ceil_mode`.

    `size` is the window's size where an input gives it, as a convolution's weights do.
    """
    if rank < 1:
        raise ValueError("its input has no axis to slide along; give [batch, channels, length, ...]")
    declared = node.attrs.get("kernel_shape")
    if size is None:
        size = declared or []
    elif declared and list(declared) != list(size):
        raise ValueError(f"kernel_shape is {declared}, but the weights have a window of {list(size)}")
    if len(size) != rank or min(size) < 1:
        raise ValueError(f"kernel_shape is {list(size)}, but needs {rank} numbers of at least 1")
    strides, dilations = (_for_each_axis(node, name, rank, least=1) for name in ("strides", "dilations"))
    return Window(tuple(size), strides, _for_each_axis(node, "pads", rank, least=0, per_axis=2), dilations)


def sliding_window(node: Node, image: Sequence[int], size: Sequence[int] | None = None) -> Window:
    """Return the window that a convolution or a pooling slides over an image of this shape."""
    window = explicit_window(node, len(image), size)
    auto_pad = node.choice("auto_pad", _AUTO_PADS)
    if auto_pad == "NOTSET":
        # Under automatic padding, the specification's sizes come out the same with ceil_mode as without.
        return window._replace(ceil_mode=bool(node.attrs.get("ceil_mode")))
    totals = [
        0 if auto_pad == "VALID" else max((-(-extent // stride) - 1) * stride + span - extent, 0)
        for extent, stride, span in zip(image, window.strides, window.spans, strict=True)
    ]
    return window._replace(pads=_split(totals, auto_pad))


def transposed_window(node: Node, image: Sequence[int], size: Sequence[int]) -> Window:
    """Return the window of a ConvTranspose. Its pads are cut from the full result, or added if negative."""
    window = explicit_window(node, len(image), size)
    auto_pad = node.choice("auto_pad", _AUTO_PADS)
    extra = _for_each_axis(node, "output_padding", window.rank, least=0)
    # Some exporters put the batch and the channels in output_shape too.
    wanted = node.attrs.get("output_shape", [])
    if len(wanted) not in (0, window.rank, window.rank + 2) or min(wanted, default=0) < 0:
        raise ValueError(f"output_shape is {wanted}, but needs {window.rank} sizes")
    if not wanted and auto_pad.startswith("SAME"):
        wanted = [extent * stride for extent, stride in zip(image, window.strides, strict=True)]
    if wanted:
        by_axis = zip(full_extents(window, image), extra, wanted[-window.rank :], strict=True)
        window = window._replace(pads=_split([full + more - kept for full, more, kept in by_axis], auto_pad))
    elif auto_pad == "VALID":
        window = window._replace(pads=(0,) * len(window.pads))
    after = (pad - more for pad, more in zip(window.after, extra, strict=True))
    return window._replace(pads=(*window.before, *after))


def full_extents(window: Window, positions: Sequence[int]) -> tuple[int, ...]:
    """Return the shape of the padded image that a window covers in so many positions along each axis."""
    by_axis = zip(positions, window.strides, window.spans, strict=True)
    return tuple((count - 1) * stride + span for count, stride, span in by_axis)


def _split(totals: Sequence[int], auto_pad: str) -> tuple[int, ...]:
    """Share each total between the two ends of its axis. A negative one goes wholly to the end."""
    before = [max(total // 2 if auto_pad == "SAME_UPPER" else total - total // 2, 0) for total in totals]
    return (*before, *(total - first for total, first in zip(totals, before, strict=True)))
