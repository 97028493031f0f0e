"""Decide whether a package's binaries may differ from what its Python file would compile to now.

A kernel's source id tells that, but it also differs between versions of Python and of opdock, which a
package is meant to outlive.
"""

import ast
import functools
import sys

import importlib_metadata

_CONSTANT_MODULES = frozenset({
    *("__future__", "collections", "dataclasses", "enum", "functools", "itertools", "math", "operator"),
    *("annotated_types", "ml_dtypes", "numpy", "opdock", "pydantic", "typing"),
})  # fmt: skip
"""The modules that give a file the same constants wherever it runs."""


@functools.cache
def builder() -> str:
    """Return the versions that a kernel's source id depends on."""
    return f"opdock {importlib_metadata.version('opdock')}, {sys.implementation.cache_tag}"


@functools.lru_cache(maxsize=16)
def is_self_contained(source: bytes) -> bool:
    """Return whether a Python file imports nothing that could give its kernels other constants or helpers."""
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'":
            continue
        for node in ast.walk(statement):
            if any(name.partition(".")[0] not in _CONSTANT_MODULES for name in _imported_by(node)):
                return False
    return True


def _imported_by(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    return [node.module or ""] if isinstance(node, ast.ImportFrom) else []
