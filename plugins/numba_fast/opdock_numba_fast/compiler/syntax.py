"""Python that the kernel language has, and that Numba alone would refuse."""

import dis
import itertools
import operator
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from numba.core import interpreter, ir, types, untyped_passes
from numba.core.compiler_machinery import register_pass
from numba.core.typing import templates

from opdock_numba_fast.compiler import extension


class _Interpreter(interpreter.Interpreter):
    @cached_property
    def _assigns_in_an_expression(self) -> bool:
        names = (instruction.opname for instruction in dis.get_instructions(self.func_id.code))
        return any(a == "COPY" and b.startswith("STORE_FAST") for a, b in itertools.pairwise(names))

    def _remove_unused_temporaries(self) -> None:
        """Numba folds a temporary into the variable that it is assigned to, though `:=` goes on using it."""
        if not self._assigns_in_an_expression:
            super()._remove_unused_temporaries()
            return
        # The rest of Numba's work is still needed: `refusals.mismatch` knows registers by their variable.
        unused = self.assigner.unused_dests
        self.current_block.body = [
            statement
            for statement in self.current_block.body
            if not (
                isinstance(statement, ir.Assign)
                and statement.target.is_temp
                and statement.target.name in unused
            )
        ]
        _chain_assignments(self.current_block.body)


def _chain_assignments(statements: Sequence[Any]) -> None:
    """Turn `a = temporary; b = temporary` into `a = temporary; b = a`, unless `a` changes in between."""
    variables: dict[str, Any] = {}  # by the name of the temporary whose value each holds
    for statement in statements:
        if not isinstance(statement, ir.Assign):
            continue
        target, value = statement.target, statement.value
        variables = {name: held for name, held in variables.items() if held.name != target.name}
        if isinstance(value, ir.Var) and value.name in variables:
            statement.value = variables[value.name]
        elif isinstance(value, ir.Var) and value.is_temp and not target.is_temp:
            variables[value.name] = target


@register_pass(mutates_CFG=True, analysis_only=False)
class TranslateByteCode(untyped_passes.TranslateByteCode):
    """Numba's first pass, with assignment expressions."""

    _name = "opdock_translate_bytecode"

    def run_pass(self, state: Any) -> bool:
        state["func_ir"] = _Interpreter(state["func_id"]).interpret(state["bc"])
        return True


def _uniform_tuple(context: Any, kind: Any) -> Any:
    """Return the type that a mixed tuple is converted to, or None if no one variable could hold its items."""
    if not isinstance(kind, types.Tuple) or not kind.count:
        return None
    # Numba's rules are global, and the user's own Numba functions must not change.
    if context.callstack[0].func_id.func.__globals__.get("__name__") != "opdock_kernel":
        return None
    item = context.unify_types(*map(types.unliteral, kind))
    return None if item is None else types.UniTuple(item, kind.count)


def _type_loop(template: Any, arguments: Sequence[Any], keywords: object) -> Any:
    uniform = _uniform_tuple(template.context, arguments[0])
    return uniform and templates.signature(types.UniTupleIter(uniform), uniform)


def _type_index(template: Any, arguments: Sequence[Any], keywords: object) -> Any:
    items, index = arguments
    uniform = extension.is_integer(index) and _uniform_tuple(template.context, items)
    return templates.signature(uniform.dtype, uniform, types.int64) if uniform else None


def _type_membership(template: Any, arguments: Sequence[Any], keywords: object) -> Any:
    items, value = arguments
    uniform = extension.is_scalar(value) and _uniform_tuple(template.context, items)
    return templates.signature(types.boolean, uniform, types.unliteral(value)) if uniform else None


templates.infer(type("Template", (templates.AbstractTemplate,), {"key": "getiter", "generic": _type_loop}))
for _key, _typing in [(operator.getitem, _type_index), (operator.contains, _type_membership)]:
    templates.infer_global(_key, types.Function(extension.template(_key, _typing)))
