"""The digest of a kernel rests on reading its outer variables from the bytes, which differ by Python."""

import argparse
import dis
import inspect
from types import CodeType

from opdock.kernels.language import bytecode


def by_dis(code):
    found, line, in_path = [], code.co_firstlineno, False
    for instruction in dis.get_instructions(code):
        line = instruction.positions.lineno or line
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            found.append((line, [instruction.argval]))
            in_path = True
        elif in_path and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            found[-1][1].append(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            in_path = False
    return found


def nested_code(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def test_references_are_those_that_dis_shows():
    many_names = "def f():\n" + "".join(f"    name{i}.first{i}.second{i}()\n" for i in range(300))
    sources = many_names, inspect.getsource(argparse), inspect.getsource(inspect)
    codes = [code for source in sources for code in nested_code(compile(source, "sample", "exec"))]
    assert len(codes) > 300
    assert [bytecode.references(code) for code in codes] == [*map(by_dis, codes)]
