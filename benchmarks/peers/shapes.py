"""Draw operator cases from a seed, so that no kernel can be tuned for the rows that are published."""

import itertools
import math
from collections.abc import Callable
from random import Random

from peers.operators import Case

PER_FAMILY = 6
ELEMENTS = 2**14, 2**23
"""The range of an input's size, for the operators that memory bounds."""
MULTIPLIES = 2**19, 2**30
"""The range of a product's work."""
SEPARABLE_MULTIPLIES = 2**17, 2**26
"""The same for depthwise and grouped convolutions, which do less with each element."""


def _extent(random: Random, low: int, high: int) -> int:
    """Draw an extent evenly on a logarithmic scale. Half are rounded up to a multiple of 8, as in models."""
    extent = round(math.exp(random.uniform(math.log(low), math.log(high))))
    return extent + -extent % 8 if extent > 8 and random.random() < 0.5 else extent


def _shape(random: Random, size: int) -> tuple[int, ...]:
    """Draw a shape of two or three axes, with about `size` elements."""
    shape = [_extent(random, 3, min(4096, size // 8))]
    if random.random() < 0.5:
        shape.insert(0, _extent(random, 2, min(512, size // shape[0] // 2)))
    return max(size // math.prod(shape), 2), *shape


def _text(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def _arithmetic(random: Random, size: int) -> Case:
    op, shape = random.choice(["add", "mul"]), _shape(random, size)
    other = random.choice([shape, shape[-1:], (*shape[:-1], 1)])
    return Case(f"{op} {_text(shape)} and {_text(other)}", op, [shape, other])


def _function(random: Random, size: int) -> Case:
    op = random.choice(["gelu", "exp", "tanh", "sigmoid"])
    return Case(f"{op} {size}", op, [(size,)])


def _softmax(random: Random, size: int) -> Case:
    shape = _shape(random, size)
    axis = random.choice([1, len(shape) - 1])
    return Case(f"softmax {_text(shape)} on axis {axis}", "softmax", [shape], {"axis": axis})


def _layer_norm(random: Random, size: int) -> Case:
    length = _extent(random, 16, 4096)
    shape = size // length, length
    return Case(f"layer norm {_text(shape)}", "layer_norm", [shape, (length,), (length,)])


def _sum(random: Random, size: int) -> Case:
    shape = _shape(random, size)
    axis = random.randrange(len(shape))
    return Case(f"sum {_text(shape)} on axis {axis}", "reduce_sum", [shape], {"axes": (axis,)})


def _transpose(random: Random, size: int) -> Case:
    shape = _shape(random, size)
    perm = random.choice([(0, 2, 1), (1, 0, 2), (2, 0, 1), (2, 1, 0)]) if len(shape) == 3 else (1, 0)
    return Case(f"transpose {_text(shape)} by {perm}", "transpose", [shape], {"perm": perm})


def _dense_layer(random: Random) -> Case:
    rows, depth, columns = _extent(random, 1, 4096), _extent(random, 16, 4096), _extent(random, 16, 4096)
    return Case(f"matmul {rows}x{depth}x{columns}", "matmul", [(rows, depth), (depth, columns)])


def _batched_product(random: Random) -> Case:
    count, (rows, depth, columns) = _extent(random, 2, 256), (_extent(random, 8, 512) for _ in range(3))
    shapes: list[tuple[int, ...]] = [(count, rows, depth), (count, depth, columns)]
    return Case(f"matmul {count} of {rows}x{depth}x{columns}", "matmul", shapes)


def _convolution(random: Random, channels: int, filters: int, groups: int, sizes: list[int]) -> Case:
    """Draw the image and the window. A quarter of the images are one line, as those of a 1-D convolution."""
    size, stride, batch = random.choice(sizes), random.choice([1, 1, 2]), random.choice([1, 1, 2, 4])
    if random.random() < 0.25:
        image, window = (1, _extent(random, 64, 8192)), (1, size)
    else:
        image, window = (_extent(random, 7, 160),) * 2, (size, size)
    x, w = (batch, channels, *image), (filters, channels // groups, *window)
    attrs = {"strides": (stride, stride), "pads": (window[0] // 2, size // 2) * 2, "groups": groups}
    return Case(f"conv {_text(x)} with {_text(w)} by {stride}", "conv2d", [x, w], attrs)


def _dense_convolution(random: Random) -> Case:
    return _convolution(random, _extent(random, 1, 512), _extent(random, 8, 512), 1, [1, 3, 3, 5, 7])


def _separable_convolution(random: Random) -> Case:
    per_group = random.choice([1, 1, 1, 4, 8, 16])
    groups = max(_extent(random, 16, 1024) // per_group, 2)
    return _convolution(random, groups * per_group, groups * per_group, groups, [3, 3, 5, 7])


Family = Callable[[Random, int, int], Case]
"""It draws a case whose size is between two bounds."""


def _by_elements(draw: Callable[[Random, int], Case]) -> Family:
    return lambda random, low, high: draw(random, _extent(random, low, high))


def _by_multiplies(draw: Callable[[Random], Case]) -> Family:
    def family(random: Random, low: int, high: int) -> Case:
        while not low <= (case := draw(random)).multiplies <= high:
            pass
        return case

    return family


FAMILIES: dict[str, tuple[Family, tuple[int, int]]] = {
    "add and mul": (_by_elements(_arithmetic), ELEMENTS),
    "gelu, exp, tanh and sigmoid": (_by_elements(_function), ELEMENTS),
    "softmax": (_by_elements(_softmax), ELEMENTS),
    "layer norm": (_by_elements(_layer_norm), ELEMENTS),
    "sum": (_by_elements(_sum), ELEMENTS),
    "transpose": (_by_elements(_transpose), ELEMENTS),
    "product with weights": (_by_multiplies(_dense_layer), MULTIPLIES),
    "batched product": (_by_multiplies(_batched_product), MULTIPLIES),
    "convolution": (_by_multiplies(_dense_convolution), MULTIPLIES),
    "depthwise and grouped convolution": (_by_multiplies(_separable_convolution), SEPARABLE_MULTIPLIES),
}


def drawn(seed: int, per_family: int = PER_FAMILY) -> dict[str, list[Case]]:
    """Return each family's cases. Its range of sizes is cut into equal ratios, and each part gets one."""
    cases = {}
    for name, (family, (low, high)) in FAMILIES.items():
        random = Random(f"{name} {seed}")
        bounds = [round(low * (high / low) ** (part / per_family)) for part in range(per_family + 1)]
        cases[name] = [family(random, *each) for each in itertools.pairwise(bounds)]
    return cases
