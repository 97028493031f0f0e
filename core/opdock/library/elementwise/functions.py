"""Define what an elementwise operator is to the library: one function of elements, for some dtypes."""

from typing import NamedTuple

from opdock.library.dtypes import Dtypes, Function


class ElementFunction(NamedTuple):
    """What an operator computes from one element of each input. Plain and fused kernels both call it."""

    op_type: str
    dtypes: Dtypes
    """The dtypes of the first input that it serves."""
    compute: Function
    """It takes the inputs' elements, and then the operator's attributes in their order."""
    is_on_vectors: bool = False
    """Whether it takes and gives vectors of floats, and not scalars."""
