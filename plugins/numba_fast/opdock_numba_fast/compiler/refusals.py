"""Say why a kernel does not compile, in the language's own terms."""

import operator
import re
from collections.abc import Callable
from typing import Any

from numba.core import ir, types

from opdock_numba_fast.compiler import extension
from opdock_numba_fast.compiler.kinds import MaskKind, RegistersKind

_REASONS = {
    f"{extension.REFUSAL_START}(.*?){extension.REFUSAL_END}": r"\1",
    r"Cannot unify (.*?) and (.*?) for '\$": r"this gives either \1 or \2; give it one type",
    r"Cannot unify (.*?) and (.*?) for '(\w+)": r"the variable \3 holds both \1 and \2; give it one type",
    r"Can't unify return type": "the returned value differs in type between paths; give it one type",
    r"Unknown attribute '(\w+)' of type (\S+)": r"\2 has no attribute \1; "
    "check that it is taken from the right value",
    r"(getitem\(|getiter with parameters \()Tuple": "a tuple that is looped over, or indexed by a variable, "
    "must hold values of one kind",
    r"Invalid use of dtype\[": "a dtype cannot be called; "
    "use float() or int(), and let the store round the value",
    r">>> (\w+\(.*\))": r"the operation \1 is outside the kernel language",
    r"Invalid use of (.*?) with": r"this use of \1 is outside the kernel language",
}


def reason(report: str) -> str:
    """One line out of Numba's report."""
    plain = re.sub(r"\x1b\[[0-9;]*m", "", report)
    plain = re.sub(r"(?<=[\w\]])<\d+>", "", re.sub(r"Literal\[int\]\(-?\d+\)", "int64", plain))
    plain = re.sub(r"Function\(<.*?>\)", "a function", plain)
    for pattern, wording in _REASONS.items():
        if match := re.search(pattern, plain):
            return match.expand(wording)
    return "this construct is outside the kernel language; write it with scalars, vectors and loops"


def mismatch(assignment: Any, kind_of: Callable[[str], Any]) -> str | None:
    """What is wrong with a statement that Numba accepts, but would not compute as Python does."""
    target, value = assignment.target, assignment.value
    if isinstance(value, ir.Var) and isinstance(kind_of(value.name), RegistersKind):
        is_renamed = not value.is_temp and value.unversioned_name != target.unversioned_name
        return "registers cannot go by a second name; copy their vectors one by one" if is_renamed else None
    if isinstance(value, ir.Var) and isinstance(kind_of(target.name), MaskKind):
        is_mask = isinstance(kind_of(value.name), MaskKind)
        return None if is_mask else "this gives either a bool or a mask; start a mask from block.mask"
    if not isinstance(value, ir.Expr):
        return None
    if value.op == "unary" and value.fn is operator.invert and kind_of(value.value.name) == types.boolean:
        return "~ on a comparison of scalars gives -1 or -2; use `not`"
    is_range = value.op == "call" and getattr(kind_of(value.func.name), "typing_key", None) is range
    if is_range and not all(extension.is_integer(kind_of(argument.name)) for argument in value.args):
        return "range takes integers; divide with //"
    return None
