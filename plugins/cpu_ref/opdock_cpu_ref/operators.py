"""Give `**` and `in` the kernel language's meaning, where Python's own differs for floats."""

import math
from typing import Any

from opdock import lang
from opdock.kernels import STAND_INS
from opdock_cpu_ref.integers import checked


class Operators:
    """Rewritten code computes `(a, b) ** Operators()` for `a ** b`, and likewise for `in`."""

    def __contains__(self, operands: tuple[Any, Any]) -> bool:
        """Search by `==` alone. Python would find a NaN that is the very same object."""
        value, items = operands
        if isinstance(items, tuple):
            return any(value == item for item in items)
        is_whole = not isinstance(value, float) or value.is_integer()
        return is_whole and int(value) in items  # Python would compare a float with every item

    def __rpow__(self, operands: tuple[Any, Any]) -> Any:
        """Raise to a power. On floats, Python would raise an error, or give a complex number."""
        base, exponent = operands
        if isinstance(base, lang.Vector):
            return base**exponent
        if not isinstance(base, float) and not isinstance(exponent, float):
            return checked(+base) ** checked(+exponent)  # the signs turn bools into integers
        base, exponent = float(base), float(exponent)
        return base * base if exponent == 2.0 else STAND_INS[math.pow](base, exponent)
