"""A drawn call of an operator, and the means to draw one."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from hypothesis import strategies as st

from opdock.operators.definition import Array, spec_of
from opdock.operators.operator import Operator
from opdock.plugin import OpImplMode, kind_of
from opdock.testing import arrays, shapes

Shape = tuple[int, ...]
ROUGH_MODES = (
    OpImplMode.HIGH_PERFORMANCE
    | OpImplMode.SUPER_PERFORMANCE
    | OpImplMode.ENABLE_HI_FLOAT32_EXECUTION
    | OpImplMode.KEEP_FP16
)
SMALL = 1000
"""A limit on elements below this is for an interpreter, so images are kept tiny too."""

# Building a strategy costs more than a draw from it.
_cached_arrays = functools.lru_cache(maxsize=4096)(arrays)


@dataclass(frozen=True)
class Case:
    inputs: Sequence[Array | None]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    ulps: float | None = None
    """The error of numba_fast's kernels, in units of the result plus `magnitude`. None is for exact moves."""
    magnitude: Array | float = 0.0
    prepack: str | None = None
    """The second input's name, if it is to be packed."""
    has_rough_kernel: bool = False

    def shown(self, op_type: str, mode: OpImplMode) -> str:
        inputs = (
            "None" if x is None else f"{spec_of(x)}" + (f" = {x.ravel().tolist()}" if x.size <= 4 else "")
            for x in self.inputs
        )
        attrs = (f"{name}={value}" for name, value in self.attrs.items())
        notes = [f"impl_mode={mode.text}"] * (mode not in (OpImplMode.DEFAULT, OpImplMode.HIGH_PRECISION))
        return f"{op_type}({', '.join([*inputs, *attrs, *notes])})" + (
            f", {self.prepack} prepacked" if self.prepack else ""
        )


class Drawer:
    def __init__(self, draw: st.DrawFn, dtype: np.dtype[Any], most: int, mode: OpImplMode) -> None:
        self.draw, self.dtype, self.most, self.mode = draw, dtype, most, mode

    def one_of(self, *choices: Any) -> Any:
        return self.draw(st.sampled_from(choices))

    def shape(self, most: int | None = None, min_rank: int = 0, max_rank: int = 4) -> Shape:
        return self.draw(shapes(min_rank, max_rank, max_elements=max(most or self.most, 1)))

    def array(self, shape: Shape | None = None, special: bool = True) -> Array:
        return self.draw(
            _cached_arrays(self.shape() if shape is None else tuple(shape), self.dtype, special=special)
        )

    def generator(self) -> np.random.Generator:
        """Return NumPy's generator with a drawn seed, for values that `array` does not give."""
        return np.random.default_rng(self.draw(st.integers(0, 2**16)))

    def axis(self, rank: int) -> int:
        return self.draw(st.integers(-rank, rank - 1))

    def broadcast_part(self, shape: Shape) -> Shape:
        tail = shape[self.draw(st.integers(0, len(shape))) :] if self.draw(st.booleans()) else shape
        return tuple(self.one_of(size, size, 1) for size in tail)


class Family(NamedTuple):
    make: Callable[[Operator, Drawer], Case]
    op: Operator
    kinds: str
    effort: int = 1
    dtypes: Collection[str] | None = None
    """The only dtypes of those kinds that its first input may have, if it does not take them all."""

    def takes(self, dtype: np.dtype[Any]) -> bool:
        """Return whether the operator takes a first input of this dtype."""
        return kind_of(dtype) in self.kinds and (self.dtypes is None or dtype.name in self.dtypes)

    def draw(self, dtype: np.dtype[Any], most: int, mode: OpImplMode) -> st.SearchStrategy[Case]:
        return _cases(self, dtype, most, mode)


@st.composite
def _cases(draw: st.DrawFn, family: Family, dtype: np.dtype[Any], most: int, mode: OpImplMode) -> Case:
    with np.errstate(all="ignore"):
        return family.make(family.op, Drawer(draw, dtype, most, mode))


def sizes_of(x: Array) -> Array:
    return np.asarray(np.abs(x.astype(np.float64)))
