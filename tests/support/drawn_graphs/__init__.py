"""Whole ONNX graphs drawn by Hypothesis, rich in the patterns that runtimes fuse and in near misses of them.

`builder` keeps a graph valid at every size, `patterns` and `dynamic_patterns` add the nodes, and `rounding`
says how far two right results may be apart.
"""

from typing import NamedTuple

import onnx
from hypothesis import strategies as st

from support.drawn_graphs import dynamic_patterns, patterns
from support.drawn_graphs.builder import VARIABLES, Builder

PATTERNS = [*patterns.PATTERNS, *dynamic_patterns.PATTERNS]
MAX_CHOICES = 400
"""Any later choice takes its first option."""


class Run(NamedTuple):
    inputs: dict
    reuses_buffers: bool
    """Whether the caller fills the arrays of earlier runs again, where their shapes allow it."""


class Case(NamedTuple):
    model: onnx.ModelProto
    runs: list[Run]
    rounded: set[str]
    """The names of the values that an implementation may round differently."""

    def __repr__(self):
        shapes = [{name: list(x.shape) for name, x in run.inputs.items()} for run in self.runs]
        return "\n".join([onnx.printer.to_text(self.model), *map(str, shapes)])


def cases(dtypes, pattern=None, shape=None, twist=None):
    """Return a strategy for a model of one of these float dtypes, with the inputs of several runs.

    With a `pattern`, the model has that one alone, on an input of this `shape` and with this `twist`.
    """
    # All choices are drawn at once. Drawn one by one, most examples would be slight variants of another.
    all_choices = st.binary(min_size=MAX_CHOICES, max_size=MAX_CHOICES)
    return all_choices.map(lambda choices: _case(Builder(choices, dtypes, shape, twist), pattern))


def _case(graph, only_pattern):
    settings = [{name: graph.pick(*values) for name, values in VARIABLES.items()} for _ in range(2)]
    # The same sizes with other values that steer, and all sizes 1.
    settings.append(settings[0] | {name: settings[1][name] for name in ("count", "flag")})
    settings.append(dict.fromkeys(VARIABLES, 1))
    order = [0, *(graph.pick(1, 2, 3, 0) for _ in range(2)), 0]  # it ends with what was planned first
    reuses = [graph.chance(50) for _ in order]
    for _ in range(1 if only_pattern else graph.pick(1, 2, 3, 4, 5, 6)):
        x = graph.recent()
        pattern = only_pattern or graph.pick(*(each for each, ranks in PATTERNS if x.rank in ranks))
        graph.keep(pattern(graph, x))
    model = graph.model()
    runs = [Run(graph.inputs_for(settings[i]), reuse) for i, reuse in zip(order, reuses, strict=True)]
    return Case(model, runs, graph.rounded)
