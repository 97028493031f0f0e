"""Notice when a user's function would give another result because something that it refers to has changed.

The results of tiling functions and shape rules are cached. Unlike kernels they are ordinary Python, so they
cannot be frozen. Instead, all that they can reach is recorded, and compared before a result is used again.
"""

import argparse
import array
import dis
import functools
import inspect
import operator
import site
import sys
import sysconfig
import weakref
from collections import UserList, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np

from opdock.kernels.language import bytecode

Check = Callable[[], bool]
"""Returns whether something is still as it was."""

_UNDEFINED = object()
_LEAF_TYPES = frozenset({int, float, bool, str, bytes, complex, type(None), *weakref.ProxyTypes})
"""The types that the scan does not look into. Even `isinstance` raises for a proxy whose object is gone."""
_WRITE_ONLY_METHODS = frozenset({"append", "extend", "add"})
"""A function that only calls these, as to keep a log, does not depend on the container's items."""
_ARRAY_LAYOUT = frozenset({"shape", "dtype", "size", "ndim", "nbytes"})
"""A function that only reads these does not depend on the array's elements."""
_WRAPPERS_OF_USERS_DATA = SimpleNamespace, argparse.Namespace, Mapping, UserList
"""Library types whose attributes hold what the user has put in, as a `ChainMap`'s do."""


class FollowedFunction:
    """A user's function, with a version that rises whenever something that it refers to has changed.

    That covers its globals, closure and defaults; the items and attributes of those, also when they are
    edited in place; and the same for each function that it reaches. Other installed libraries are taken
    to be constant.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._version = 0
        self._snapshot: _Snapshot | None = None

    def version(self) -> int:
        """Return a number that is the same for as long as the function's earlier results hold."""
        if self._snapshot is None or not self._snapshot.is_current():
            self._version += 1  # first, so that an interrupt cannot leave a new snapshot an old version
            self._snapshot = _Scanner(self.function).snapshot()
        return self._version

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the function. What it changes itself, such as a counter or a memo, outdates no result."""
        self.version()
        before = self._snapshot
        assert before
        try:
            return self.function(*args, **kwargs)
        finally:
            # A variable that it never assigns was changed by another thread, and that must count.
            if not _all_pass(before.writable) and _all_pass(before.read_only):
                self._snapshot = _Scanner(self.function).snapshot()


def is_built_in(value: object) -> bool:
    """Return whether a function or class is one of opdock's own."""
    return _package_of(value) == "opdock"


class _Snapshot(NamedTuple):
    """The checks that all pass for as long as nothing that a function can reach has changed."""

    read_only: list[Check]
    """The checks of the variables that the reached functions never assign."""
    writable: list[Check]
    """The checks of all that those functions might change themselves."""

    def is_current(self) -> bool:
        return _all_pass(self.read_only) and _all_pass(self.writable)


def _all_pass(checks: list[Check]) -> bool:
    return all(map(operator.call, checks))


class _Scanner:
    """Walks over all that a function can reach, and makes a check for each thing that could change."""

    def __init__(self, root: Callable[..., Any]) -> None:
        self._own_package = _package_of(root.func if isinstance(root, functools.partial) else root)
        self._pending: list[object] = [root]
        self._seen: dict[int, object] = {}  # it holds the objects, so that no id is reused
        self._seen_methods: set[tuple[object, int]] = set()
        self._variables: list[tuple[str, Check]] = []
        self._assigned: set[str] = set()
        self._contents: list[Check] = []

    def snapshot(self) -> _Snapshot:
        while self._pending:
            value = self._pending.pop()
            if type(value) not in _LEAF_TYPES and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._visit(value)
        return _Snapshot(
            [check for name, check in self._variables if name not in self._assigned],
            [check for name, check in self._variables if name in self._assigned] + self._contents,
        )

    def _visit(self, value: Any) -> None:
        if isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, ModuleType):
            if self._is_user_code(value):
                self._watch_items(lambda: _public_values(vars(value)))
        elif isinstance(value, type):
            for base in filter(self._is_user_code, value.__mro__):
                self._watch_items(vars(base).values)
        elif isinstance(value, functools.partial):
            self._pending += value.func, value.args, value.keywords
        elif isinstance(value, MethodType):
            self._visit_method(value.__func__, value.__self__)
        elif isinstance(value, property | functools.cached_property):
            self._pending.append(value.fget if isinstance(value, property) else value.func)
        else:
            self._visit_contents(value)
            self._visit_attributes(value)

    def _visit_contents(self, value: Any) -> None:
        if isinstance(value, dict | MappingProxyType):
            self._watch_items(value.keys)
            self._watch_items(value.values)
        elif isinstance(value, list | set | deque):
            self._watch_items(lambda: value)
        elif isinstance(value, tuple | frozenset):
            self._pending += value
        elif isinstance(value, np.ndarray | bytearray | array.array):
            recorded = _bytes_of(value)
            self._contents.append(lambda: _bytes_of(value) == recorded)
        elif isinstance(value, BuiltinMethodType) and not isinstance(value.__self__, ModuleType):
            self._pending.append(value.__self__)  # a method of a built-in type, such as a dict's get

    def _visit_attributes(self, value: Any) -> None:
        kind = type(value)
        if isinstance(value, staticmethod | classmethod) or "__wrapped__" in _attributes_of(value):
            self._pending.append(value.__wrapped__)
        if not (self._is_user_code(kind) or issubclass(kind, _WRAPPERS_OF_USERS_DATA)):
            return
        self._pending.append(kind)
        self._watch_items(lambda: _attributes_of(value).values())
        for base in filter(self._is_user_code, kind.__mro__):
            if "__slots__" not in vars(base):  # the fields of a compiled class give a new object each time
                continue
            for name, member in vars(base).items():
                if isinstance(member, MemberDescriptorType):
                    self._pending.append(self._watch_attribute(value, name))

    def _visit_function(self, function: FunctionType) -> None:
        self._pending.append(vars(function))  # this holds what a decorator wraps
        if not self._is_user_code(function):
            return
        for name in ("__code__", "__defaults__", "__kwdefaults__"):  # reloaders replace these
            self._pending.append(self._watch_attribute(function, name))
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for code in _with_nested_code(function.__code__):
            for instruction in dis.get_instructions(code):
                if instruction.opname in ("STORE_GLOBAL", "STORE_DEREF"):
                    self._assigned.add(instruction.argval)
                elif instruction.opname == "IMPORT_NAME":
                    self._pending.append(self._watch_variable(instruction.argval, sys.modules))
            for name, *attributes in {tuple(reference.path) for reference in bytecode.references(code)}:
                value = self._watch_variable(name, cells.get(name, function.__globals__))
                self._follow_attributes(value, attributes)
                if name == "globals":  # any of them may be read, by a name that is computed
                    self._watch_items(lambda: _public_values(function.__globals__))

    def _visit_method(self, function: object, owner: object) -> None:
        """Follow a method, and only what it reads of its object, which may hold large weights besides."""
        self._pending.append(function)
        if not (isinstance(function, FunctionType) and self._is_user_code(function)):
            self._pending.append(owner)
        elif (function, id(owner)) not in self._seen_methods:
            self._seen_methods.add((function, id(owner)))
            for attributes in _uses_of_self(function.__code__):
                self._follow_attributes(owner, attributes)

    def _follow_attributes(self, value: Any, names: Sequence[str]) -> None:
        """Watch only the attribute that `value.a.b` reads, if that is plain, and else all of the object."""
        for name in names:
            if type(value) in (list, set, deque) and name in _WRITE_ONLY_METHODS:
                return
            if isinstance(value, np.ndarray) and name in _ARRAY_LAYOUT:
                layout = value.shape, value.dtype
                self._contents.append(lambda: (value.shape, value.dtype) == layout)  # noqa: B023
                return
            if isinstance(value, type):
                break
            if name not in _attributes_of(value):
                method = inspect.getattr_static(type(value), name, None)
                if not isinstance(method, FunctionType):
                    break
                self._contents.append(_is_still(functools.partial(_attribute, value, name), _UNDEFINED))
                self._pending.append(type(value))
                self._visit_method(method, value)
                return
            owner, value = value, _attributes_of(value)[name]
            self._contents.append(_is_still(functools.partial(_attribute, owner, name), value))
        self._pending.append(value)

    def _watch_variable(self, name: str, scope: CellType | dict[str, Any]) -> object:
        read: Callable[[], object]
        if isinstance(scope, CellType):
            read = functools.partial(_cell_value, scope)
        else:
            read = functools.partial(scope.get, name, _UNDEFINED)
        value = read()
        self._variables.append((name, _is_still(read, value)))
        return value

    def _watch_attribute(self, owner: object, name: str) -> object:
        read = functools.partial(getattr, owner, name, _UNDEFINED)
        value = read()
        self._contents.append(_is_still(read, value))
        return value

    def _watch_items(self, read: Callable[[], Iterable[object]]) -> None:
        recorded = tuple(read())
        self._pending += recorded

        def has_same_items() -> bool:
            # By identity, since == takes 0.0 for -0.0 and 1 for True, and may be anything for an object.
            items = tuple(read())
            return len(items) == len(recorded) and all(map(operator.is_, items, recorded))

        self._contents.append(has_same_items)

    def _is_user_code(self, value: FunctionType | ModuleType | type) -> bool:
        """Return whether the code is neither opdock's, nor Python's, nor another installed library's."""
        if isinstance(value, FunctionType):
            # Not __module__, which a decorator's wrapper takes over from the function that it wraps.
            namespace = value.__globals__
        elif module := value if isinstance(value, ModuleType) else sys.modules.get(value.__module__):
            namespace = vars(module)
        else:
            return True
        package, path = str(namespace.get("__name__")).partition(".")[0], namespace.get("__file__")
        if package == "opdock":
            return False
        if package == self._own_package:
            return True
        if not path:  # a module that is built into Python, or one that was made at run time
            return package not in sys.stdlib_module_names
        return not path.startswith(_library_folders())


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()
    return tuple(f"{folder}/" for folder in folders)


def _package_of(value: object) -> str:
    return str(getattr(value, "__module__", None)).partition(".")[0]


def _with_nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yield the code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested_code(constant)


def _uses_of_self(code: CodeType) -> list[list[str]]:
    """Return the attributes that a method takes in a row from its object, for each use of that object."""
    if not code.co_argcount or "__class__" in code.co_freevars:  # *args and super() hide the object's name
        return [[]]
    uses: list[list[str]] = []
    in_path = False
    for instruction in dis.get_instructions(code):
        if in_path and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            uses[-1].append(instruction.argval)
            continue
        # From Python 3.13 on, one instruction may name two variables.
        names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
        is_variable = instruction.opcode in dis.haslocal or instruction.opcode in dis.hasfree
        is_use = is_variable and code.co_varnames[0] in names
        if is_use:
            uses.append([])
        in_path = is_use and len(names) == 1
    return uses


def _is_still(read: Callable[[], object], value: object) -> Check:
    return lambda: read() is value


def _cell_value(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNDEFINED


def _attributes_of(value: object) -> dict[str, Any]:
    """Return the object's own attributes, without running any `__getattr__` of its class."""
    try:
        attributes: dict[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return attributes


def _attribute(owner: object, name: str) -> object:
    return _attributes_of(owner).get(name, _UNDEFINED)


def _public_values(namespace: dict[str, Any]) -> list[object]:
    return [value for name, value in list(namespace.items()) if not name.startswith("__")]


def _bytes_of(value: "np.ndarray[Any, Any] | bytearray | array.array[Any]") -> object:
    return (value.shape, value.dtype, value.tobytes()) if isinstance(value, np.ndarray) else bytes(value)
