"""The `@od.kernel` decorator."""

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import NoReturn

from opdock.kernels.blocks import Block, In, InOut, Out
from opdock.kernels.program import Program
from opdock.plugin import PYTHON_FORM, ArgumentError, CompileError, KernelCode, Parameter, ParameterKind

_KINDS: dict[object, ParameterKind] = {
    In: ParameterKind.IN,
    Out: ParameterKind.OUT,
    InOut: ParameterKind.INOUT,
    int: ParameterKind.INT,
    float: ParameterKind.FLOAT,
}


class Kernel:
    """A block-parallel function in the kernel language. Run it with `Device.launch`."""

    def __init__(self, function: Callable[..., None]) -> None:
        if not isinstance(function, FunctionType):
            raise ArgumentError(f"@od.kernel got {function!r}; put it on a function made with def")
        self.name = function.__name__
        self.__doc__ = function.__doc__
        self._function = function
        self._parameters = _parameters(function)
        self._code: KernelCode | None = None

    def code(self) -> KernelCode:
        """The kernel as it stands now: a changed global or helper gives new code."""
        if self._code is None or not self._code.body.is_current():
            self._code = KernelCode(PYTHON_FORM, self.name, self._parameters, Program(self._function))
        return self._code

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise ArgumentError(
            f"a kernel is not called directly; use dev.launch({self.name}, ..., block_dim=...)"
        )

    def __repr__(self) -> str:
        return f"<kernel {self.name}>"


def kernel(function: Callable[..., None]) -> Kernel:
    """Mark a function as a kernel. It takes an `od.Block`, then `In`, `Out`, `InOut`, `int` or `float`."""
    return Kernel(function)


def _parameters(function: FunctionType) -> tuple[Parameter, ...]:
    place = f"{function.__code__.co_filename}:{function.__code__.co_firstlineno}: kernel {function.__name__}"
    try:
        declared = list(inspect.signature(function, eval_str=True).parameters.values())
    except NameError as error:
        raise CompileError(f"{place} has an annotation that cannot be read: {error}") from error
    if not declared or declared[0].annotation is not Block:
        raise CompileError(f"{place} must take `block: od.Block` first; add that parameter")
    for parameter in declared[1:]:
        is_plain = parameter.kind <= parameter.POSITIONAL_OR_KEYWORD and parameter.default is parameter.empty
        if not is_plain or not any(parameter.annotation is annotation for annotation in _KINDS):
            raise CompileError(
                f"{place} has the parameter `{parameter}`; each must be positional, have no default, "
                "and be annotated od.In, od.Out, od.InOut, int or float"
            )
    return tuple(Parameter(parameter.name, _KINDS[parameter.annotation]) for parameter in declared[1:])
