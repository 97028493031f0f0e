"""Give `**` the kernel language's meaning. On floats, Python's own raises, or gives complex numbers."""

import math
from typing import Any

from opdock import lang
from opdock.kernels import STAND_INS
from opdock_cpu_ref.integers import checked


class Power:
    """Rewritten code computes `(base, exponent) ** Power()` where the source has `base ** exponent`."""

    def __rpow__(self, operands: tuple[Any, Any]) -> Any:
        base, exponent = operands
        if isinstance(base, lang.Vector):
            return base**exponent
        if not isinstance(base, float) and not isinstance(exponent, float):
            return checked(+base) ** checked(+exponent)  # the signs turn bools into integers
        base, exponent = float(base), float(exponent)
        return base * base if exponent == 2.0 else STAND_INS[math.pow](base, exponent)
