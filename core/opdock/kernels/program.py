"""Define the body of an `@od.kernel`, which a backend takes as IR or as a Python function."""

import builtins
import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, reduce
from pathlib import Path
from types import CellType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from opdock.kernels.language import bytecode, scalars
from opdock.kernels.language.freezing import (
    LIBRARY_FILES,
    FrozenFunction,
    FrozenModule,
    Snapshot,
    is_named_tuple_class,
)
from opdock.kernels.language.instructions import Action
from opdock.plugin import ArgumentError, CompileError, LanguagePart, Parameter, ParameterKind, dtype_of

if TYPE_CHECKING:
    from opdock.kernels import ir

Dtypes = Sequence[np.dtype[Any]]
_VECTOR_WIDTHS = 4, 8, 16, 32, 64, 128, 256


class Program:
    """The body of an `@od.kernel`, with its globals and closure variables frozen at their current values.

    Args:
        function: The kernel's Python function.
        parameters: Its parameters after the block.
        is_flat: Whether the kernel promises to read no shape.

    Raises:
        CompileError: If it, or a function that it calls, names something outside the kernel language.
    """

    def __init__(
        self, function: FunctionType, parameters: tuple[Parameter, ...], is_flat: bool = False
    ) -> None:
        self._snapshot = snapshot = Snapshot(function, defers_decoding=is_flat)
        self._name = function.__name__
        self._summaries: dict[object, ir.Summary] = {}
        codes = [frozen.code for frozen in snapshot.functions]
        self.is_current = snapshot.is_current
        """Returns whether every name that the program uses still has the value that was frozen."""
        self.filenames = {code.co_filename for code in codes} - LIBRARY_FILES
        """The source files of the kernel and of the functions that it calls, the language's own aside."""
        self.digest = snapshot.digest
        """A hash that changes whenever the kernel, a function that it calls or a constant changes."""
        self.place = hashlib.sha256(repr([*map(bytecode.location, codes)]).encode()).hexdigest()
        """A hash that changes whenever one of the program's lines moves."""
        self.parameters = parameters
        """What a launch passes: the kernel's parameters, and then each buffer's shape if it reads any."""
        if not is_flat and any(map(_may_read_shapes, snapshot.functions)):
            shapes = [
                Parameter(f"{name}.shape", ParameterKind.IN) for name, kind in parameters if kind.is_buffer
            ]
            self.parameters = (*parameters, *shapes)
            with suppress(CompileError):  # it is raised once the kernel is loaded, and its dtypes are known
                if LanguagePart.SHAPES not in self.summary().parts:
                    self.parameters = parameters

    def lower(self, dtypes: Dtypes | None, vector_width: int | None) -> "ir.Module":
        """Translate the kernel to the typed IR, and verify that.

        Args:
            dtypes: The dtype of each of `parameters`, or None to leave them open.
            vector_width: The lanes of a vector, or None to leave that open.

        Returns:
            The module. It can be compiled only if nothing was left open.

        Raises:
            CompileError: If the kernel is outside the kernel language, with its file and line.
            ArgumentError: If there is not one dtype for each parameter.
        """
        from opdock.kernels.ir.lowering.kernels import lower_kernel  # a warm start needs none of this

        if dtypes is not None and len(dtypes := [*map(dtype_of, dtypes)]) != len(self.parameters):
            raise ArgumentError(
                f"kernel {self._name} has the parameters {[name for name, _ in self.parameters]}, but got "
                f"{len(dtypes)} dtypes; give one for each, with int64 for an int and float64 for a float"
            )
        module = lower_kernel(self._snapshot.entry, self.parameters, dtypes, vector_width)
        module.entry.name = self._name
        return module

    def summary(self, dtypes: Dtypes | None = None, vector_width: int | None = None) -> "ir.Summary":
        """Return what the kernel's IR uses. It takes what `lower` takes, and raises what that raises."""
        key = None if dtypes is None else tuple(dtypes), vector_width
        if key not in self._summaries:
            try:
                self._summaries[key] = self.lower(dtypes, vector_width).summary()
            except CompileError:
                # A kernel may need the width as a constant, or be valid only at some.
                if vector_width or not (summaries := self._summaries_by_width(dtypes)):
                    raise
                self._summaries[key] = reduce(type(summaries[0]).joined, summaries)
        return self._summaries[key]

    def _summaries_by_width(self, dtypes: Dtypes | None) -> list["ir.Summary"]:
        summaries = []
        for width in _VECTOR_WIDTHS:
            with suppress(CompileError):
                summaries.append(self.lower(dtypes, width).summary())
        return summaries

    def build(self, wrap: Callable[[FunctionType], Any] | None = None) -> Any:
        """Make a private copy of the kernel's function, which sees only the frozen values.

        Args:
            wrap: A decorator, such as a JIT compiler, for the copy and for each helper function that it
                calls.

        Returns:
            The copy, or what `wrap` made of it. It takes the block and the kernel's own parameters, all by
            position.
        """
        entry = self._snapshot.entry
        built: dict[FrozenFunction, object] = {}

        def thaw(value: object) -> object:
            if isinstance(value, FrozenModule):
                module = ModuleType(value.name)
                vars(module).update({name: thaw(item) for name, item in value.names.items()})
                return module
            if isinstance(value, FrozenFunction):
                if value not in built:
                    copy = _rebuild_function(value, thaw, is_entry=value is entry)
                    built[value] = wrap(copy) if wrap else copy
                return built[value]
            return scalars.STAND_INS.get(value, value) if callable(value) else value

        return thaw(entry)


def _may_read_shapes(function: FrozenFunction) -> bool:
    """Return False only if a function has no shape and no tuple, which an index of several axes would be."""

    def gives_a_tuple(value: object) -> bool:
        if isinstance(value, FrozenModule):
            return any(map(gives_a_tuple, value.names.values()))
        return isinstance(value, tuple) or value is divmod or is_named_tuple_class(value)

    values = *function.names.values(), *function.defaults, *function.keyword_defaults.values()
    return any(map(gives_a_tuple, values)) or any(
        action is Action.MAKE_TUPLE
        or (action is Action.LOAD_CONSTANT and isinstance(argument, tuple))
        or (action is Action.LOAD_ATTRIBUTE and argument in ("shape", "ndim"))
        for action, argument, _, _ in function.steps
    )


@cache
def lowering_digest() -> str:
    """Return a hash that changes whenever the same kernel may lower to other IR, for a compiler's cache."""
    folder = Path(__file__).parent
    paths = sorted([*folder.glob("ir/**/*.py"), *folder.glob("language/*.py")])
    return hashlib.sha256(b"".join(map(Path.read_bytes, paths))).hexdigest()


def _rebuild_function(
    function: FrozenFunction, thaw: Callable[[object], object], *, is_entry: bool
) -> FunctionType:
    code, names = function.code, {name: thaw(item) for name, item in function.names.items()}
    cells = tuple(CellType(names[name]) for name in code.co_freevars)
    namespace = {"__name__": "opdock_kernel", "__builtins__": builtins, **names}
    if is_entry:  # a launch has filled in the defaults already
        code = code.replace(co_argcount=code.co_argcount + code.co_kwonlyargcount, co_kwonlyargcount=0)
        return FunctionType(code, namespace, None, None, cells)
    copy = FunctionType(code, namespace, None, tuple(map(thaw, function.defaults)) or None, cells)
    copy.__kwdefaults__ = {name: thaw(item) for name, item in function.keyword_defaults.items()} or None
    return copy
