"""Lower a whole kernel, with each function that it calls once for each set of argument types."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opdock.kernels.ir.lowering import calls, helpers, vectors
from opdock.kernels.ir.lowering.builder import MAX_INSTRUCTIONS, Builder
from opdock.kernels.ir.lowering.flow import Flow
from opdock.kernels.ir.lowering.functions import Lowered, Request, lower_function
from opdock.kernels.ir.lowering.symbolic import BLOCK, NOT_PASSED, Buffer, Hole, Shape, Symbolic
from opdock.kernels.ir.lowering.templates import filled, template_of
from opdock.kernels.ir.modules import Module
from opdock.kernels.ir.nodes import Function, Location
from opdock.kernels.ir.operations import Op
from opdock.kernels.ir.types import Type
from opdock.kernels.ir.verification import verify
from opdock.kernels.language import vector_math
from opdock.kernels.language.blocks import MAX_REGISTERS
from opdock.kernels.language.freezing import LIBRARY_FILES, FrozenFunction
from opdock.plugin import CompileError, LanguagePart, Parameter, ParameterKind

MAX_LARGEST_TABLES = 8
"""Registers may lie on the stack, so a kernel's take at most the room of this many of the largest table."""
MAX_FUNCTIONS = 4096
"""A kernel has at most this many, if each counts once for every set of argument types and constants."""
_SCALAR_TYPES = {ParameterKind.INT: Type.INT, ParameterKind.FLOAT: Type.FLOAT, ParameterKind.BOOL: Type.BOOL}


def lower_kernel(
    source: FrozenFunction,
    parameters: Sequence[Parameter],
    dtypes: Sequence[np.dtype[Any]] | None,
    vector_width: int | None,
) -> Module:
    """Return a kernel's verified IR for these dtypes and this width, of which None leaves either open."""
    has_shapes = any(parameter.shape_of for parameter in parameters)
    shape = Shape(Hole(Type.INT64_BUFFER)) if has_shapes else NOT_PASSED
    arguments: list[Symbolic] = [BLOCK]
    for position, parameter in enumerate(parameters):
        if not parameter.kind.is_buffer:
            arguments.append(Hole(_SCALAR_TYPES[parameter.kind]))
        elif not parameter.shape_of:
            data = Hole(Type.buffer_of(None if dtypes is None else dtypes[position]))
            arguments.append(Buffer(data, shape, parameter.kind is not ParameterKind.IN))
    kernel = _Kernel(vector_width, has_open_dtypes=dtypes is None)
    entry = kernel.lowered(Request(source, tuple(arguments), is_kernel=True)).function
    if has_shapes:
        _move_shapes_last(entry)
    if any(parameter.kind is ParameterKind.BOOL for parameter in parameters):
        definition = Location(source.code.co_filename, source.code.co_firstlineno)
        entry.parts.setdefault(LanguagePart.EXTENDED_SYNTAX, definition)
    module = Module(tuple(_callees_first(entry, {})), vector_width)
    verify(module)
    return module


def _move_shapes_last(entry: Function) -> None:
    """Move each buffer's shape from right behind it to after all other parameters, where a launch has it."""
    own, shapes, values = [], [], iter(entry.parameters)
    for value in values:
        own.append(value)
        if value.type.is_buffer:
            shapes.append(next(values))
            shapes[-1].name += ".shape"
    entry.parameters[:] = own + shapes


def _callees_first(function: Function, found: dict[Function, None]) -> dict[Function, None]:
    for instruction in function.instructions():
        if instruction.op is Op.CALL and instruction.attribute not in found:
            _callees_first(instruction.attribute, found)
    found[function] = None
    return found


class _Kernel:
    """The `KernelContext` of one kernel, which remembers the functions that it has lowered."""

    def __init__(self, vector_width: int | None, *, has_open_dtypes: bool) -> None:
        self.vector_width = vector_width
        self.has_open_dtypes = has_open_dtypes
        self._flows: dict[FrozenFunction, Flow] = {}
        self._outcomes: dict[Request, Lowered | CompileError] = {}
        self._register_counts: dict[Function, int] = {}
        self._sizes: dict[Function, int] = {}

    def lowered(self, request: Request) -> Lowered:
        if (outcome := self._outcomes.get(request)) is None:
            source = request.source
            flow = self._flows[source] = self._flows.get(source) or Flow(source.steps)
            try:
                self._require_room_for(source)
                outcome = lower_function(self, request, flow)
                self._require_size(outcome.function, source)
                self._require_room_for_registers(outcome.function)
            except CompileError as error:
                outcome = error
            self._outcomes[request] = outcome
        if isinstance(outcome, CompileError):
            raise outcome.with_traceback(None)
        return outcome

    def call(
        self,
        builder: Builder,
        callee: FrozenFunction,
        arguments: Sequence[Symbolic],
        keywords: Mapping[str, Symbolic],
    ) -> Any:
        code = callee.code
        if keywords or code.co_kwonlyargcount or len(arguments) != code.co_argcount:
            arguments = calls.bound(code.co_name, _signature(callee), arguments, keywords)
        is_of_lang = code.co_filename in LIBRARY_FILES and builder.location.filename not in LIBRARY_FILES
        if is_of_lang:
            arguments = vectors.operands(builder, f"lang.{code.co_name}", *arguments, only=Type.VECTOR)
            if code.co_filename == vector_math.__file__:
                builder.need(LanguagePart.VECTOR_MATH)
        templates = tuple(map(template_of, arguments))
        # The call itself is refused in a parallel loop, since it has a vector. That names the caller's line.
        function, result = self.lowered(
            Request(callee, templates, builder.is_in_parallel_loop and not is_of_lang)
        )
        for part, location in function.parts.items() if code.co_filename != helpers.__file__ else ():
            builder.function.parts.setdefault(part, builder.location if is_of_lang else location)
        pairs = zip(templates, arguments, strict=True)
        operands = [operand for pair in pairs for operand in builder.operands_for(*pair)]
        results = builder.emit_many(Op.CALL, function.result_types, *operands, attribute=function)
        if result is None:
            builder.fail("this cannot be reached, since the call before it always fails")
        return filled(result, iter(results))

    def _require_room_for(self, source: FrozenFunction) -> None:
        if len(self._outcomes) >= MAX_FUNCTIONS:
            raise CompileError(
                f"{source.code.co_filename}:{source.code.co_firstlineno}: the kernel calls functions such as "
                f"{source.code.co_name} with too many different constants, and the most is "
                f"{MAX_FUNCTIONS:,}; make repeated calls in a loop"
            )

    def _require_room_for_registers(self, function: Function) -> None:
        most = MAX_LARGEST_TABLES * max(MAX_REGISTERS, self.vector_width or 0) ** 2
        callees = [self._register_counts[x.attribute] for x in function.instructions() if x.op is Op.CALL]
        count = max(callees, default=0)
        for instruction in function.instructions() if self.vector_width else ():
            if instruction.op is Op.REGISTERS and (count := count + instruction.attribute) > most:
                raise CompileError(
                    f"{instruction.location}: the tables of registers hold {count:,} vectors by now, and the "
                    f"most is {most:,}; give them constant sizes, or use block.local"
                )
        self._register_counts[function] = count

    def _require_size(self, function: Function, source: FrozenFunction) -> None:
        size = sum(self._sizes[x.attribute] if x.op is Op.CALL else 1 for x in function.instructions())
        self._sizes[function] = size + 1
        if size > MAX_INSTRUCTIONS:
            raise CompileError(
                f"{source.code.co_filename}:{source.code.co_firstlineno}: {function.name} has {size:,} "
                f"instructions, counting those of each call, and the most is {MAX_INSTRUCTIONS:,}; "
                "make repeated calls in a loop"
            )


def _signature(function: FrozenFunction) -> inspect.Signature:
    code, parameter = function.code, inspect.Parameter
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    with_defaults = names[code.co_argcount - len(function.defaults) : code.co_argcount]
    defaults = dict(zip(with_defaults, function.defaults, strict=True)) | function.keyword_defaults
    kinds = [
        *[parameter.POSITIONAL_ONLY] * code.co_posonlyargcount,
        *[parameter.POSITIONAL_OR_KEYWORD] * (code.co_argcount - code.co_posonlyargcount),
        *[parameter.KEYWORD_ONLY] * code.co_kwonlyargcount,
    ]
    pairs = zip(names, kinds, strict=True)
    return inspect.Signature(
        [parameter(x, kind, default=defaults.get(x, parameter.empty)) for x, kind in pairs]
    )
