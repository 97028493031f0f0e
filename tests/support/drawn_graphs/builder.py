"""Build a graph whose dimensions are partly symbolic, so that it is valid at every size."""

import contextlib
import itertools
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

VARIABLES = {
    "batch": (2, 1, 3, 4),
    "height": (4, 1, 2, 3, 5, 18),
    "width": (4, 1, 3, 7),
    "keys": (4, 1, 2, 9),
    "count": (2, 1, 3, 0),
    "flag": (1, 0),
}
"""What changes from run to run. Sizes are often 4, since a wrong axis hides best among equal sizes."""

FIRST_SHAPES = [
    ("batch", "height", 4),
    ("batch", 4, "height", "width"),
    ("batch", 4, 4, 4),
    (4, 4, 4, 4),
    ("batch", "height", 8),
    ("batch", 12, "height", 4),
    ("batch", 3, "height", "width"),
    ("batch", 1, "height", 2),
    ("batch", 4, "width"),
    ("batch", 36),
    (4, 4),
]
_AXES_ARE_AN_INPUT_SINCE = {"Unsqueeze": 13, "ReduceSum": 13, "ReduceMean": 18, "ReduceMax": 18}


class Tensor(NamedTuple):
    """A float value. Each dimension is an integer, or the name of a size that depends on the run."""

    name: str
    shape: tuple

    @property
    def rank(self):
        return len(self.shape)


def broadcast(*shapes):
    """Return the shape that these broadcast to at every size, or None if they may not."""
    columns = [{*sizes} - {1} for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1)]
    return None if any(len(sizes) > 1 for sizes in columns) else tuple(max(s or {1}) for s in columns)[::-1]


def along(x, axis):
    """Return the shape of a vector that broadcasts along this axis of `x`."""
    return (x.shape[axis], *[1] * (x.rank - 1 - axis % x.rank))


def resized(shape, axis, size):
    return tuple(size if i == axis % len(shape) else old for i, old in enumerate(shape))


class Builder:
    def __init__(self, choices, dtypes, shape=None, twist=None):
        """Take a byte for each choice to be made, and the float dtypes of which the graph is to have one.

        A `shape` is that of the first input, and a `twist` is taken by every pattern that has it.
        """
        self._twist = twist
        self._choices = itertools.chain(choices, itertools.repeat(0))
        self.dtype = np.dtype(self.pick(*dtypes))
        self.element_type = helper.np_dtype_to_tensor_dtype(self.dtype)
        self.opset = self.pick(17, 11, 13, 18, 21)
        self.random = np.random.default_rng(next(self._choices))
        self.rounded = set()
        self.functions = []
        self.outputs = {}
        self._numbers = itertools.count()
        self._nodes, self._initializers, self._inputs = [], [], []
        self._makers, self._sizes = {}, {}
        self._depth = 0
        self._intermediates = []
        self._results = [self.input(shape or self.pick(*FIRST_SHAPES))]

    # Choices. As Hypothesis shrinks the bytes, each goes to its first option.

    def pick(self, *options):
        return options[next(self._choices) % len(options)]

    def chance(self, percent):
        return next(self._choices) >= 256 * (1 - percent / 100)

    def twist(self, *twists):
        """Return None for the pattern as exporters spell it, or else the one way in which it is to differ."""
        if self._twist:
            return self._twist if self._twist in twists else None
        return self.pick(*twists) if self.chance(55) else None

    def recent(self):
        """Return a tensor to go on from, which is mostly the last pattern's result."""
        earlier = [x for x in (*self._results, *self._intermediates) if x.rank > 1]
        return self.pick(*earlier) if self.chance(15) else self._results[-1]

    def same_shape(self, x):
        """Return an earlier tensor of this one's shape, which may be itself, or a new operand."""
        earlier = [each for each in (*self._results, *self._intermediates) if each.shape == x.shape]
        return self.pick(*earlier) if earlier and self.chance(70) else self.operand(x.shape)

    # Sizes

    def dimension(self, rule, *dimensions):
        """Return the dimension that a function makes of the sizes of others, or of a run's variables."""
        if all(isinstance(each, int) for each in dimensions):
            return rule(*dimensions)
        name = self.name("size")
        self._sizes[name] = lambda setting: rule(*self.sizes(dimensions, setting))
        return name

    def sizes(self, shape, setting):
        return [
            each
            if isinstance(each, int)
            else setting[each]
            if each in setting
            else self._sizes[each](setting)
            for each in shape
        ]

    # Inputs and constants

    def name(self, stem):
        return f"{stem}_{next(self._numbers)}"

    def fed(self, dtype, shape, make):
        """Add an input, and return its name. `make` takes its shape and the run's variables."""
        name = self.name("input")
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self._inputs.append(helper.make_tensor_value_info(name, kind, shape))
        self._makers[name] = lambda setting: np.asarray(make(self.sizes(shape, setting), setting), dtype)
        return name

    def input(self, shape, sample=None):
        sample = sample or self.random.standard_normal
        return self._data(self.fed(self.dtype, shape, lambda sizes, _: sample(sizes)), shape)

    def constant(self, data, dtype=np.int64):
        """Add an initializer or a Constant node, and return its name."""
        tensor = numpy_helper.from_array(np.asarray(data, dtype), self.name("constant"))
        if self.random.random() < 0.3:
            return self.untracked("Constant", value=tensor)
        self._initializers.append(tensor)
        return tensor.name

    def scalar(self, number, rank=0):
        """Return a float constant of one element, which counts as exact."""
        return Tensor(self.constant(np.full((1,) * rank, number), self.dtype), (1,) * rank)

    def operand(self, shape, sample=None):
        """Return random weights: a constant, one that is computed from constants, an input, or a default."""
        sample, shape = sample or self.random.standard_normal, tuple(shape)
        is_static = all(isinstance(size, int) for size in shape)
        kind = self.pick("input", "computed", "default") if self.chance(20) else "constant"
        if kind == "input" or not is_static:
            return self.input(shape, sample)
        if kind == "computed":
            stored = self.constant(np.transpose(sample(shape)), self.dtype)
            return self._data(self.untracked("Transpose" if len(shape) > 1 else "Identity", stored), shape)
        if kind == "constant":
            return self._data(self.constant(sample(shape), self.dtype), shape)
        x = self.input(shape, sample)
        self._initializers.append(numpy_helper.from_array(np.asarray(sample(shape), self.dtype), x.name))
        make = self._makers[x.name]
        self._makers[x.name] = lambda setting: make(setting) if setting["flag"] else None
        return x

    def weights(self, shape, terms):
        """Return an operand that keeps the size of the values in a sum of so many products."""
        return self.operand(shape, lambda sizes: self.random.standard_normal(sizes) / np.sqrt(terms))

    def positive(self, shape):
        return self.operand(shape, lambda sizes: self.random.uniform(0.5, 2, sizes))

    def _data(self, name, shape):
        self.rounded.add(name)
        return Tensor(name, tuple(shape))

    # Nodes

    def untracked(self, op_type, *inputs, outputs=1, **attrs):
        """Add a node whose results no other pattern may use, and return their names."""
        names = [self.name(op_type.lower()) for _ in range(outputs)]
        given = [each if isinstance(each, str) else each.name for each in inputs]
        self._nodes.append(helper.make_node(op_type, given, names, **attrs))
        return names[0] if outputs == 1 else names

    def track(self, name, shape):
        """Let other patterns use this value, and let it be an output."""
        self._intermediates.append(x := self._data(name, shape))
        return x

    def node(self, op_type, *inputs, shape=None, **attrs):
        """Add a node with one float result, which by default has the shape of its first input."""
        return self.track(
            self.untracked(op_type, *inputs, **attrs), inputs[0].shape if shape is None else shape
        )

    def binary(self, op_type, a, b):
        """Add a node that broadcasts. If it commutes, its operands come in either order."""
        if op_type in ("Add", "Mul", "Sum", "Max") and self.chance(35):
            a, b = b, a
        return self.node(op_type, a, b, shape=broadcast(a.shape, b.shape))

    def with_axes(self, op_type, x, axes, **attrs):
        """Add a node whose axes are an attribute or an input, as the opset has it, and return its name."""
        if self.opset < _AXES_ARE_AN_INPUT_SINCE[op_type]:
            return self.untracked(op_type, x, axes=axes, **attrs)
        return self.untracked(op_type, x, self.constant(axes), **attrs)

    def reduce(self, op_type, x, axes, keepdims=1):
        gone = [axis % x.rank for axis in axes]
        shape = [1 if i in gone else size for i, size in enumerate(x.shape) if keepdims or i not in gone]
        return self.track(self.with_axes(op_type, x, axes, keepdims=keepdims), shape)

    def transpose(self, x, perm):
        return self.node("Transpose", x, shape=[x.shape[axis] for axis in perm], perm=list(perm))

    # Graphs

    @contextlib.contextmanager
    def scope(self):
        """Collect the nodes of an inner graph, whose values are unknown outside it."""
        outer, visible = self._nodes, len(self._intermediates)
        self._nodes, self._depth = [], self._depth + 1
        yield self._nodes
        self._nodes, self._depth = outer, self._depth - 1
        del self._intermediates[visible:]

    @contextlib.contextmanager
    def unshared(self):
        """Keep the values made inside from other patterns, which could not bear their size or their NaN."""
        visible = len(self._intermediates)
        yield
        for x in self._intermediates[visible:]:
            if self.chance(10):
                self.output(x.name)
        del self._intermediates[visible:]

    @property
    def depth(self):
        return self._depth

    def declare(self, name, element_type=None, shape=None):
        return helper.make_tensor_value_info(name, element_type or self.element_type, shape)

    def keep(self, result):
        self._results.append(result)

    def output(self, name, element_type=None):
        if not self._depth:
            self.outputs[name] = self.declare(name, element_type)

    def model(self):
        """Return the model. Its outputs are the patterns' unused results, and a few intermediate values."""
        used = {name for node in self._nodes for name in node.input}
        for x in self._results[1:]:
            if x.name not in used or x is self._results[-1]:
                self.output(x.name)
        for _ in range(self.pick(0, 0, 1, 1, 3)):
            self.output(self.pick(*self._intermediates, *self._results).name)
        graph = helper.make_graph(
            self._nodes, "drawn", self._inputs, self.outputs.values(), self._initializers
        )
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("local", 1)]
        return helper.make_model(
            graph, opset_imports=opsets, functions=self.functions, ir_version=onnx.IR_VERSION_2024_3_25
        )

    def inputs_for(self, setting):
        """Return new inputs for one value of each variable. One that has a default may be left out."""
        made = {name: make(setting) for name, make in self._makers.items()}
        return {name: array for name, array in made.items() if array is not None}
