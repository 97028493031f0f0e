"""Freeze a function with the present values of all the globals, helpers and constants that it refers to."""

import builtins
import collections
import hashlib
import math
import struct
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from opdock.kernels.language import advice, bytecode, elementary, lang, scalars, vector_math
from opdock.kernels.language.instructions import Action, Step, decode
from opdock.plugin import DTYPES, CompileError

LIBRARY_FILES = frozenset({elementary.__file__, vector_math.__file__})
"""The functions of `od.lang` in these files are written in the kernel language."""

PRIMITIVES: frozenset[Any] = frozenset({
    *(abs, bool, divmod, len, max, min, range, reversed, print, breakpoint),
    *(math.copysign, math.erf, math.fabs, math.isfinite, math.isinf, math.isnan, math.tanh),
    *scalars.STAND_INS,
    *(
        function for function in vars(lang).values()
        if isinstance(function, FunctionType) and function.__code__.co_filename not in LIBRARY_FILES
    ),
})  # fmt: skip
"""The functions that the IR knows. Any other function that a kernel calls is part of its program."""

MAX_CALL_DEPTH = 32
_UNDEFINED = object()
_HARMLESS_METHODS = (
    "__repr__",
    "__str__",
    "__getnewargs__",
    "__replace__",
    "__annotate__",
    "__annotate_func__",
)
_USUAL_NAN = struct.pack("<d", math.nan)
_RULE = (
    "A kernel may use numbers, plain and named tuples of numbers, dtypes, its block and buffers, math, "
    "od.lang, other kernels, and plain functions that keep to the same rule"
)


class CallableKernel:
    """The base of `od.Kernel`. To another kernel that calls it, it is just its function."""

    def __init__(self, function: FunctionType) -> None:
        self._function = function


@dataclass(eq=False)
class FrozenFunction:
    """A function whose globals and closure variables are constants."""

    code: CodeType
    defaults: tuple[object, ...]
    keyword_defaults: dict[str, object]
    names: dict[str, object]

    @cached_property
    def steps(self) -> tuple[Step, ...]:
        """Its code as steps. Reading this raises `CompileError` for what the language lacks."""
        return _checked_steps(self.code)


@dataclass(eq=False)
class FrozenModule:
    """The attributes that a function takes from a module."""

    name: str
    names: dict[str, object]


class Snapshot:
    """A function and all that it calls, frozen. It raises `CompileError` for what a kernel may not name.

    If it `defers_decoding`, a construct that the language lacks is refused only once the steps are needed,
    which for a kernel that is compiled already is never.
    """

    def __init__(self, function: FunctionType, *, defers_decoding: bool = False) -> None:
        self._defers_decoding = defers_decoding
        self._frozen: dict[FunctionType, FrozenFunction] = {}
        self._call_stack: list[FunctionType] = []
        self._depths: dict[FunctionType, int] = {}
        """How deep the calls go from each function that makes any, counting itself."""
        self._bindings: list[tuple[Callable[[], object], object]] = []
        self._hash = hashlib.sha256(f"{sys.implementation.cache_tag}".encode())
        self.entry = self._freeze_function(function)
        self.functions = list(self._frozen.values())
        self.digest = self._hash.hexdigest()

    def is_current(self) -> bool:
        """Return whether every name that the program uses still has the value that was frozen."""
        for read, value in self._bindings:  # noqa: SIM110 - on the launch path, where all() is slower
            if read() is not value:
                return False
        return True

    def _freeze_function(self, function: FunctionType) -> FrozenFunction:
        if function in self._frozen:
            return self._frozen[function]
        code = function.__code__
        if not self._defers_decoding:
            _checked_steps(code)
        for attribute in ("__code__", "__defaults__", "__kwdefaults__"):  # reloaders replace these
            self._watch(partial(getattr, function, attribute))
        keyword_defaults = function.__kwdefaults__ or {}
        for name in keyword_defaults:
            self._watch(partial(keyword_defaults.get, name))
        default = partial(self._freeze, code.co_filename, code.co_firstlineno, "a default value")
        self._call_stack.append(function)
        frozen = FrozenFunction(
            code,
            tuple(map(default, function.__defaults__ or ())),
            {name: default(value) for name, value in keyword_defaults.items()},
            {},
        )
        for reference in bytecode.references(code):
            self._freeze_reference(function, reference, frozen.names)
        self._call_stack.pop()
        if 0 < len(keyword_defaults) < code.co_kwonlyargcount:  # their values alone do not say whose they are
            self._add_to_digest(*keyword_defaults)
        self._add_to_digest(*bytecode.meaning(code))
        self._frozen[function] = frozen
        return frozen

    def _freeze_reference(
        self, function: FunctionType, reference: bytecode.Reference, names: dict[str, object]
    ) -> None:
        filename, line = function.__code__.co_filename, reference.line
        name, *attributes = reference.path
        value = self._watch(_variable_reader(function, name))
        while isinstance(value, ModuleType) and attributes:
            module = names.setdefault(name, FrozenModule(value.__name__, {}))
            assert isinstance(module, FrozenModule)
            names, name = module.names, attributes.pop(0)
            if not hasattr(value, name):
                raise CompileError(f"{filename}:{line}: {advice.missing_from_module(value, name)}")
            value = self._watch(partial(getattr, value, name, _UNDEFINED))
        shown = ".".join(reference.path)
        names[name] = self._freeze(filename, line, shown, value)

    def _watch(self, read: Callable[[], object]) -> object:
        """Read a value, and remember it so that `is_current` notices a change."""
        value = read()
        self._bindings.append((read, value))
        return value

    def _freeze(self, filename: str, line: int, name: str, value: Any) -> object:
        if value is _UNDEFINED:
            raise CompileError(f"{filename}:{line}: {name} is not defined; define it before the launch")
        if isinstance(value, CallableKernel):
            value = value._function
        if _is_helper(value):
            if (
                value in self._call_stack
                or len(self._call_stack) + self._depths.get(value, 1) > MAX_CALL_DEPTH
            ):
                problem = f"{name} is recursive, or more than {MAX_CALL_DEPTH} calls deep"
                raise CompileError(f"{filename}:{line}: {problem}. {_RULE}")
            frozen, caller = self._freeze_function(value), self._call_stack[-1]
            self._depths[caller] = max(self._depths.get(caller, 1), self._depths.get(value, 1) + 1)
            self._add_to_digest(name, list(self._frozen).index(value))
            return frozen
        constant = _checked_constant(filename, line, name, value)
        self._add_to_digest(name, _stored_name(constant) if callable(constant) else constant)
        return constant

    def _add_to_digest(self, *content: object) -> None:
        self._hash.update(text := repr(content).encode())
        if b"nan" not in text:
            return
        # Every NaN has the same repr, but math.copysign reads its sign, and a store keeps its payload.
        nans = [struct.pack("<d", value) for value in _nans_in(content)]
        if any(bits != _USUAL_NAN for bits in nans):
            self._hash.update(b"".join(nans))


def _checked_steps(code: CodeType) -> tuple[Step, ...]:
    steps = decode(code)
    for action, literal, line, _ in steps:
        if action is Action.LOAD_CONSTANT:
            for item in literal if isinstance(literal, tuple) else [literal]:
                _checked_constant(code.co_filename, line, "a literal", item)
    return steps


def _stored_name(primitive: Any) -> tuple[str, str]:
    """Return the module and the name by which a digest knows a primitive.

    Kernel stores find their binaries by digest, so these are part of the stored format, and do not follow
    the folders of the source.
    """
    if is_named_tuple_class(primitive):
        return repr((primitive._fields, primitive._field_defaults)), primitive.__name__
    return primitive.__module__.replace("opdock.kernels.language.", "opdock.kernels."), primitive.__qualname__


def _nans_in(value: object) -> Iterator[float]:
    if isinstance(value, tuple):
        for item in value:
            yield from _nans_in(item)
    elif isinstance(value, float) and math.isnan(value):
        yield value


def _variable_reader(function: FunctionType, name: str) -> Callable[[], object]:
    free = function.__code__.co_freevars
    if function.__closure__ and name in free:
        return partial(_cell_value, function.__closure__[free.index(name)])
    return partial(function.__globals__.get, name, getattr(builtins, name, _UNDEFINED))


def _cell_value(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNDEFINED


def _is_helper(value: object) -> bool:
    """Return whether a value is a plain function that becomes part of the program."""
    if not isinstance(value, FunctionType) or value in PRIMITIVES:
        return False
    package = (value.__module__ or "").partition(".")[0]
    return package != "numpy" and package not in sys.stdlib_module_names


def _checked_constant(filename: str, line: int, name: str, value: object) -> Any:
    constant = _constant(value)
    if constant is _UNDEFINED and isinstance(value, int | np.integer):
        raise CompileError(
            f"{filename}:{line}: {name} is {value:#x}, but integers are int64; "
            "for a bit pattern from 2**63 on, subtract 2**64"
        )
    if isinstance(value, slice):
        raise advice.foreign_construct(filename, [(line, "BUILD_SLICE")])
    if constant is _UNDEFINED:
        problem = f"{name} ({type(value).__name__}) is outside the kernel language"
        raise CompileError(f"{filename}:{line}: {problem}. {advice.substitute_for(name, value)}{_RULE}")
    return constant


def _constant(value: Any) -> Any:
    """Return the plain value that a kernel sees, or `_UNDEFINED` if a kernel may not use this one."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool):
        return value
    # A subclass, such as an enum, may have a repr that hides its value, and operators of its own.
    if isinstance(value, float):
        return float.__float__(value)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        return int(value) if scalars.INT64_MIN <= value <= scalars.INT64_MAX else _UNDEFINED
    if type(value) is tuple:
        items = tuple(map(_constant, value))
        return items if all(isinstance(item, int | float | tuple) for item in items) else _UNDEFINED
    if is_named_tuple_class(type(value)):
        named, items = _plain_class(type(value)), _constant(tuple(value))
        return _UNDEFINED if named is _UNDEFINED or items is _UNDEFINED else named._make(items)
    if is_named_tuple_class(value):
        return _plain_class(value)
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        name = value.name if isinstance(value, np.dtype) else value.__name__
        return np.dtype(value) if name in DTYPES and np.dtype(value).isnative else _UNDEFINED
    is_exception = isinstance(value, type) and issubclass(value, Exception) and value.__module__ == "builtins"
    return value if is_exception or any(value is primitive for primitive in PRIMITIVES) else _UNDEFINED


def is_named_tuple_class(value: object) -> bool:
    """Return whether a value is a class that `typing.NamedTuple` or `collections.namedtuple` has made."""
    return isinstance(value, type) and issubclass(value, tuple) and hasattr(value, "_field_defaults")


def _plain_class(named: Any) -> Any:
    """Return a class with a named tuple's fields and defaults, and none of its methods."""
    defaults = _constant(tuple(named._field_defaults.values()))
    if defaults is _UNDEFINED or _overrides_anything(named):
        return _UNDEFINED
    return _named_tuple_class(named.__name__, named._fields, defaults, repr(defaults))


def _overrides_anything(named: Any) -> bool:
    """Return whether a named tuple computes otherwise than a plain one with its fields does."""
    for owner in named.__mro__[: named.__mro__.index(tuple)]:
        is_subclass = "_fields" not in vars(owner)
        for name, member in vars(owner).items():
            is_operator = (
                isinstance(member, FunctionType) and name[:2] == "__" and name not in _HARMLESS_METHODS
            )
            if is_operator or (is_subclass and name in ("__new__", *named._fields)):
                return True
    return False


@cache
def _named_tuple_class(
    name: str, fields: tuple[str, ...], defaults: tuple[object, ...], spelling: str
) -> Any:
    """Return the one class with these fields. The defaults' `spelling` makes the cache tell 1 from 1.0."""
    return collections.namedtuple(name, fields, rename=True, defaults=defaults)
