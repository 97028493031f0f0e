"""Tell cheaply that a function cannot read a buffer's shape, so that a warm start need not lower it."""

from collections.abc import Sequence

from opdock.kernels.language.blocks import BUFFER_ATTRIBUTES
from opdock.kernels.language.instructions import Action, Step

_POPS_AND_PUSHES = {
    **dict.fromkeys([Action.LOAD_LOCAL, Action.LOAD_GLOBAL, Action.LOAD_CONSTANT, Action.NEXT_ITEM], (0, 1)),
    **dict.fromkeys([Action.STORE_LOCAL, Action.POP, Action.JUMP_IF, Action.RETURN, Action.RAISE], (1, 0)),
    **dict.fromkeys([Action.LOAD_ATTRIBUTE, Action.UNARY, Action.ITERATE], (1, 1)),
    **dict.fromkeys([Action.LOAD_ITEM, Action.BINARY], (2, 1)),
    Action.STORE_ITEM: (3, 0),
    Action.JUMP: (0, 0),
}


def may_read_shapes(steps: Sequence[Step]) -> bool:
    """Return whether a function names `shape` or `ndim`, or writes a tuple where a buffer's index goes.

    In place of each value, the stack holds the step that made it. A call's result has its callee's step.
    """
    stack: list[Step] = []
    stacks_at_targets: dict[int, list[Step]] = {}
    register_tables: set[str] = set()
    for number, step in enumerate(steps):
        stack = stacks_at_targets.pop(number, stack)
        action, argument = step.action, step.argument
        if action is Action.LOAD_ATTRIBUTE and argument in ("shape", "ndim"):
            return True
        if action in (Action.LOAD_ITEM, Action.STORE_ITEM):
            if _is_tuple(stack[-1]) and stack[-2].argument not in register_tables:
                return True
        elif action is Action.STORE_LOCAL and stack[-1][:2] == (Action.LOAD_ATTRIBUTE, "registers"):
            register_tables.add(argument)
        elif action is Action.CALL and argument[0]:
            callee, first = stack[-argument[0] - 1], stack[-argument[0]]
            if _is_tuple(first) and callee.argument in BUFFER_ATTRIBUTES:
                return True
        if step.target is not None:
            stacks_at_targets[step.target] = stack[: None if action is Action.JUMP else -1]
        _apply(step, stack)
    return False


def _is_tuple(step: Step) -> bool:
    return step.action is Action.MAKE_TUPLE or isinstance(step.argument, tuple)


def _apply(step: Step, stack: list[Step]) -> None:
    action, argument = step.action, step.argument
    if action is Action.COPY:
        stack.append(stack[-argument])
    elif action is Action.SWAP:
        stack[-1], stack[-argument] = stack[-argument], stack[-1]
    elif action is Action.CALL:
        del stack[len(stack) - argument[0] :]
    else:
        variable = (1, argument) if action is Action.UNPACK else (argument, 1)
        pops, pushes = _POPS_AND_PUSHES.get(action, variable)
        stack[len(stack) - pops :] = [step] * pushes
