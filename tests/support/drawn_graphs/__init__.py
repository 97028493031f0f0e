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


@st.composite
def cases(draw, dtypes):
    """Draw a model of one of these float dtypes, and the inputs of several runs in a row."""
    graph = Builder(draw, draw(st.sampled_from(dtypes)))
    for _ in range(graph.pick(1, 2, 3, 3, 4, 5)):
        x = graph.recent()
        graph.keep(graph.pick(*(pattern for pattern, ranks in PATTERNS if x.rank in ranks))(graph, x))
    model = graph.model()
    settings = [{name: graph.pick(*values) for name, values in VARIABLES.items()} for _ in range(2)]
    # The same shapes with other values that steer, all sizes 1, and a return to what was planned first.
    settings.append(settings[0] | {name: settings[1][name] for name in ("count", "flag")})
    settings.append(dict.fromkeys(VARIABLES, 1))
    order = [0, *(graph.pick(1, 2, 3, 0) for _ in range(2)), 0]
    return Case(model, [Run(graph.inputs_for(settings[i]), graph.chance(50)) for i in order], graph.rounded)
