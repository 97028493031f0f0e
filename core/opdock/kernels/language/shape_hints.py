"""Tell cheaply that a kernel cannot read a buffer's shape, so that a warm start need not lower it.

This follows only which values are tuples, through variables, arguments and results. Lowering refuses a tuple
that reaches an index by any other way, such as out of another tuple.
"""

from typing import Any, NamedTuple

from opdock.kernels.language.blocks import BUFFER_ATTRIBUTES
from opdock.kernels.language.freezing import FrozenFunction, FrozenModule, Snapshot, is_named_tuple_class
from opdock.kernels.language.instructions import Action, Step

_TUPLE, _REGISTERS, _BUFFER_METHOD, _MAKES_REGISTERS = (object() for _ in range(4))
"""The stack holds these, a frozen function or module, or None for any other value."""

_POPS_AND_PUSHES = {
    **dict.fromkeys([Action.POP, Action.JUMP_IF, Action.RAISE], (1, 0)),
    **dict.fromkeys([Action.UNARY, Action.ITERATE], (1, 1)),
    Action.LOAD_ITEM: (2, 1),
    Action.STORE_ITEM: (3, 0),
    Action.NEXT_ITEM: (0, 1),
    Action.JUMP: (0, 0),
}
_LOAD_LOCAL, _STORE_LOCAL, _BINARY = Action.LOAD_LOCAL, Action.STORE_LOCAL, Action.BINARY
"""Most steps are one of these, and reading a member from its enum is slow."""


class _Outcome(NamedTuple):
    may_read_shapes: bool
    result: object = None


def may_read_shapes(kernel: Snapshot) -> bool:
    """Return whether a kernel names `shape` or `ndim`, or has a tuple where a buffer's index goes."""
    scan = _Scan()
    # The kernel comes first. A function that it calls in a way which the scan does not follow is left over.
    unscanned = (function for function in reversed(kernel.functions) if function not in scan.functions)
    return any(scan.outcome(function, {}).may_read_shapes for function in unscanned)


class _Scan:
    def __init__(self) -> None:
        self.functions: set[FrozenFunction] = set()
        self._outcomes: dict[object, _Outcome] = {}

    def outcome(self, function: FrozenFunction, variables: dict[str, Any]) -> _Outcome:
        """Return what comes of a call in which some parameters are known to hold these."""
        if (key := (function, *variables.items())) not in self._outcomes:
            self.functions.add(function)
            self._outcomes[key] = self._run(function, variables)
        return self._outcomes[key]

    def _run(self, function: FrozenFunction, variables: dict[str, Any]) -> _Outcome:
        stack: list[Any] = []
        stacks_at_targets: dict[int, list[Any]] = {}
        result = None
        for number, step in enumerate(function.steps):
            stack = stacks_at_targets.pop(number, stack)
            action, argument = step.action, step.argument
            if action is _LOAD_LOCAL:
                stack.append(variables.get(argument))
            elif action is _BINARY:
                stack[-2:] = [_TUPLE if argument == "+" and _TUPLE in stack[-2:] else None]
            elif action is _STORE_LOCAL:
                variables[argument] = stack.pop() or variables.get(argument)
            elif action is Action.LOAD_GLOBAL or action is Action.LOAD_CONSTANT:
                stack.append(_known(function.names[argument] if action is Action.LOAD_GLOBAL else argument))
            elif action is Action.LOAD_ATTRIBUTE:
                if argument in ("shape", "ndim"):
                    return _Outcome(True)
                stack.append(_attribute(stack.pop(), argument))
            elif action is Action.CALL:
                count, keywords = argument
                callee, *arguments = stack[-count - 1 :]
                if (called := self._call(callee, arguments, keywords)).may_read_shapes:
                    return called
                stack[-count - 1 :] = [called.result]
            elif action is Action.RETURN:
                result = stack.pop() or result
            elif action in (Action.LOAD_ITEM, Action.STORE_ITEM) and _is_index_of_axes(*stack[-2:]):
                return _Outcome(True)
            else:
                if step.target is not None:
                    stacks_at_targets[step.target] = stack[: None if action is Action.JUMP else -1]
                _apply(step, stack)
        return _Outcome(False, result)

    def _call(self, callee: object, arguments: list[Any], keywords: tuple[str, ...]) -> _Outcome:
        if isinstance(callee, FrozenFunction):
            names = *callee.code.co_varnames[: len(arguments) - len(keywords)], *keywords
            pairs = zip(names, arguments, strict=False)
            return self.outcome(callee, {name: x for name, x in pairs if x in (_TUPLE, _REGISTERS)})
        if callee is _BUFFER_METHOD:
            return _Outcome(_TUPLE in arguments[:1])
        return _Outcome(False, _REGISTERS if callee is _MAKES_REGISTERS else callee)


def _known(value: object) -> object:
    """Return what stands for a constant. A function that gives a tuple counts as one."""
    if isinstance(value, tuple) or value is divmod or is_named_tuple_class(value):
        return _TUPLE
    return value if isinstance(value, FrozenFunction | FrozenModule) else None


def _attribute(owner: object, name: str) -> object:
    if isinstance(owner, FrozenModule):
        return _known(owner.names.get(name))
    return _MAKES_REGISTERS if name == "registers" else _BUFFER_METHOD if name in BUFFER_ATTRIBUTES else None


def _is_index_of_axes(container: object, index: object) -> bool:
    return index is _TUPLE and container is not _REGISTERS


def _apply(step: Step, stack: list[Any]) -> None:
    action, argument = step.action, step.argument
    if action is Action.COPY:
        stack.append(stack[-argument])
    elif action is Action.SWAP:
        stack[-1], stack[-argument] = stack[-argument], stack[-1]
    else:
        pops, pushes = _POPS_AND_PUSHES.get(
            action, (1, argument) if action is Action.UNPACK else (argument, 1)
        )
        stack[len(stack) - pops :] = [_TUPLE if action is Action.MAKE_TUPLE else None] * pushes
