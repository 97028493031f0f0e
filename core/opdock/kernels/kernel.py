"""Define the `@od.kernel` decorator, which checks a kernel's signature."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Integral, Real
from types import FunctionType
from typing import Any, NoReturn, overload

from opdock.kernels.language.blocks import Block, In, InOut, Out
from opdock.kernels.language.freezing import CallableKernel
from opdock.kernels.program import Program
from opdock.plugin import PYTHON_FORM, ArgumentError, CompileError, KernelCode, Parameter, ParameterKind

_KINDS: dict[object, ParameterKind] = {
    In: ParameterKind.IN,
    Out: ParameterKind.OUT,
    InOut: ParameterKind.INOUT,
    int: ParameterKind.INT,
    float: ParameterKind.FLOAT,
    bool: ParameterKind.BOOL,
}
_DEFAULT_TYPES: dict[ParameterKind, type] = {
    ParameterKind.INT: Integral,
    ParameterKind.FLOAT: Real,
    ParameterKind.BOOL: bool,
}


class Kernel(CallableKernel):
    """A block-parallel function in the kernel language. Run it with `Device.launch`.

    Args:
        function: It takes an `od.Block`, and then parameters annotated `In`, `Out`, `InOut`, `int`,
            `float` or `bool`. The last three may have defaults.
        atomic_clean: The `Out` buffers that blocks accumulate into, each with the value that it is filled
            with before every launch.
        flat: A promise that the kernel reads no shape, and gives each buffer a single index. A process that
            finds its binary in a cache or a package then need not lower it to learn that.

    Raises:
        ArgumentError: If `function` is no Python function, or `atomic_clean` is wrong.
        CompileError: If a kernel may not have this signature.
    """

    def __init__(
        self,
        function: Callable[..., None],
        atomic_clean: Mapping[str, float] | None = None,
        flat: bool = False,
    ) -> None:
        if not isinstance(function, FunctionType):
            raise ArgumentError(f"@od.kernel got {function!r}; put it on a function made with def")
        self.name = function.__name__
        self.__doc__ = function.__doc__
        super().__init__(function)
        self._parameters, self._defaults = _signature(function)
        self._atomic_clean = checked_atomic_clean(
            self.name, self._parameters, {} if atomic_clean is None else atomic_clean
        )
        self._is_flat = flat
        self._code: KernelCode | None = None

    def code(self) -> KernelCode:
        """Check and freeze the kernel as it is now.

        Returns:
            The code for a backend. It is the same object until a global or a helper function changes.

        Raises:
            CompileError: If the kernel uses something outside the kernel language.
        """
        if self._code is None or not self._code.body.is_current():
            program = Program(self._function, self._parameters, self._is_flat)
            self._code = KernelCode(
                PYTHON_FORM,
                self.name,
                program.parameters,
                program,
                atomic_clean=self._atomic_clean,
                defaults=self._defaults,
                digest=program.digest,
                place=program.place,
            )
        return self._code

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise ArgumentError(
            f"a kernel is called only by another kernel; use dev.launch({self.name}, ..., block_dim=...)"
        )

    def __repr__(self) -> str:
        return f"<kernel {self.name}>"


@overload
def kernel(function: Callable[..., None], /) -> Kernel: ...
@overload
def kernel(
    *, atomic_clean: Mapping[str, float] | None = None, flat: bool = False
) -> Callable[[Callable[..., None]], Kernel]: ...
def kernel(
    function: Callable[..., None] | None = None,
    /,
    *,
    atomic_clean: Mapping[str, float] | None = None,
    flat: bool = False,
) -> Any:
    """Mark a function as a kernel.

    Args:
        function: It takes an `od.Block`, and then parameters annotated `In`, `Out`, `InOut`, `int`,
            `float` or `bool`. The last three may have defaults.
        atomic_clean: The `Out` buffers that blocks accumulate into, each with the value that it is filled
            with before every launch.
        flat: A promise that the kernel reads no shape, and gives each buffer a single index. A process that
            finds its binary in a cache or a package then need not lower it to learn that.

    Returns:
        The `Kernel`, or a decorator that makes one if no function is given.

    Raises:
        ArgumentError: If `function` is no Python function, or `atomic_clean` is wrong.
        CompileError: If a kernel may not have this signature.
    """
    decorator = partial(Kernel, atomic_clean=atomic_clean, flat=flat)
    return decorator if function is None else decorator(function)


def checked_atomic_clean(
    name: str, parameters: tuple[Parameter, ...], fills: Mapping[str, float]
) -> dict[str, float]:
    """Return a copy of `fills`, after checking that it maps names of `Out` parameters to numbers."""
    outputs = [parameter.name for parameter in parameters if parameter.kind is ParameterKind.OUT]
    if not isinstance(fills, Mapping) or not all(
        output in outputs and isinstance(value, int | float) and value == value
        for output, value in fills.items()
    ):
        raise ArgumentError(
            f"atomic_clean of kernel {name} is {fills!r}; "
            f"give a dict of numbers, not NaN, by the names of its od.Out parameters, which are {outputs}"
        )
    return dict(fills)


def _plain_parameters(function: FunctionType) -> tuple[Parameter, ...] | None:
    """Return the parameters of a valid signature that has only positional ones, with no default.

    Opening a device makes hundreds of such kernels, for which `inspect` would take most of that time.
    """
    code, annotations = function.__code__, function.__annotations__
    has_more = code.co_kwonlyargcount or code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    names = code.co_varnames[: code.co_argcount]
    is_decorated = bool(vars(function))  # it may then have a signature other than its code's
    takes_block = bool(names) and annotations.get(names[0]) is Block
    if has_more or is_decorated or function.__defaults__ or not takes_block:
        return None
    try:
        return tuple([Parameter(name, _KINDS[annotations[name]]) for name in names[1:]])
    except (KeyError, TypeError):
        return None


def _signature(function: FunctionType) -> tuple[tuple[Parameter, ...], dict[str, float]]:
    """Return the parameters after the block, and the defaults that they have."""
    place = f"{function.__code__.co_filename}:{function.__code__.co_firstlineno}: kernel {function.__name__}"
    try:
        if plain := _plain_parameters(function):
            return plain, {}
        declared = list(inspect.signature(function, eval_str=True).parameters.values())
    except NameError as error:
        raise CompileError(f"{place} has an annotation that cannot be read: {error}") from error
    if not declared or declared[0].annotation is not Block:
        raise CompileError(f"{place} must take `block: od.Block` first; add that parameter")
    parameters, defaults = [], {}
    for parameter in declared[1:]:
        kind = next((kind for annotation, kind in _KINDS.items() if parameter.annotation is annotation), None)
        if kind is None or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise CompileError(
                f"{place} has the parameter `{parameter}`; each must be a single one, "
                "annotated od.In, od.Out, od.InOut, int, float or bool"
            )
        parameters.append(Parameter(parameter.name, kind))
        if parameter.default is not parameter.empty:
            is_too_large = isinstance(parameter.default, int) and not -(2**63) <= parameter.default < 2**63
            if is_too_large or not isinstance(parameter.default, _DEFAULT_TYPES.get(kind, ())):
                raise CompileError(
                    f"{place} has the parameter `{parameter}`; only an int, a float or a bool may have "
                    "a default, which must be of that type, and fit 64 bits"
                )
            defaults[parameter.name] = parameter.annotation(parameter.default)
    return tuple(parameters), defaults
