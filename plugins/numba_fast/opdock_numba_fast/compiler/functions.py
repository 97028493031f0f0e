"""Compile plain Python functions to unoptimised LLVM, once for each set of argument types."""

import inspect
from collections.abc import Sequence
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from numba import typeof
from numba.core import callconv, codegen, compiler, errors, ir, lowering, typed_passes, types, untyped_passes
from numba.core.compiler_machinery import register_pass
from numba.core.registry import cpu_target
from numba.core.typing import templates

from opdock import lang
from opdock.plugin import CompileError
from opdock_numba_fast.compiler import extension, syntax
from opdock_numba_fast.compiler.kinds import DtypeConstant, RegistersKind, VectorKind
from opdock_numba_fast.compiler.refusals import mismatch, reason
from opdock_numba_fast.compiler.scalars import interpreter_only

_NEEDLESS_PASSES = (
    untyped_passes.InlineClosureLikes,
    untyped_passes.InlineInlinables,
    typed_passes.InlineOverloads,
    typed_passes.NopythonRewrites,
)
"""These serve closures, arrays and Numba's own inlining. Kernels have none, yet each pass takes its time."""

_FROM_CALLEE = "from a callee: "
"""Marks a refusal that names its own file and line."""


class _RawLibrary(codegen.JITCodeLibrary):
    """Numba would optimise and assemble every called function by itself; the kernel needs that only once."""

    def _optimize_functions(self, module: Any) -> None:
        pass

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _ErrorModel(callconv.PythonErrorModel):
    def fp_zero_division(self, builder: Any, exc_args: Any = None, loc: Any = None) -> Any:
        return super().fp_zero_division(builder, exc_args, loc or getattr(builder, "location", None))


class _Lower(lowering.Lower):
    """Gives every failure its line, which Numba does only for `raise` and `assert`."""

    def lower_inst(self, statement: Any) -> None:
        if isinstance(statement, ir.Assign) and (problem := mismatch(statement, self.typeof)):
            raise CompileError(f"{self.loc.filename}:{self.loc.line}: {problem}")
        self.builder.location = self.loc
        self.context.error_model = _ErrorModel(self.call_conv)
        super().lower_inst(statement)


@register_pass(mutates_CFG=True, analysis_only=False)
class _Lowering(typed_passes.BaseNativeLowering):
    _name = "opdock_lowering"
    lowering_class = _Lower


class _Pipeline(compiler.CompilerBase):
    def define_pipelines(self) -> list[Any]:
        pipeline = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        ours = {
            typed_passes.NativeLowering: _Lowering,
            untyped_passes.TranslateByteCode: syntax.TranslateByteCode,
        }
        pipeline.passes = [
            (ours.get(step, step), text) for step, text in pipeline.passes if step not in _NEEDLESS_PASSES
        ]
        pipeline.finalize()
        return [pipeline]


class Compiled:
    """A function that other compiled functions can call."""

    def __init__(self, function: FunctionType) -> None:
        self._function = function
        self._signature = inspect.signature(function)
        # Inlined into a large kernel, a register tile competes with all else and is spilled to memory.
        self._is_inlined = "registers" not in function.__code__.co_names
        self._results: dict[tuple[Any, ...], Any] = {}
        self._numba_type_ = types.Function(extension.template(self, lambda _, *call: self._type_call(*call)))
        extension.lower(self, self._rule)

    def specialised(self, kinds: Sequence[Any]) -> Any:
        """Return Numba's compile result for these argument types. A refusal is remembered by its message."""
        if (key := tuple(kinds)) not in self._results:
            try:
                self._results[key] = self._compile(key)
            except CompileError as error:
                self._results[key] = str(error)
                raise
        if isinstance(result := self._results[key], str):
            raise CompileError(result)
        return result

    def _type_call(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        try:
            given = self._signature.bind(*arguments, **keywords).arguments
        except TypeError as error:
            raise extension.refuse(f"the call of {self._function.__name__} is wrong: {error}") from None
        parameters = self._signature.parameters.values()
        kinds = [types.unliteral(given[p.name] if p.name in given else typeof(p.default)) for p in parameters]
        # Numba mishandles keyword-only parameters, and the call has been checked against them already.
        plain = [p.replace(kind=min(p.kind, p.POSITIONAL_OR_KEYWORD)) for p in parameters]
        pysig = inspect.Signature(plain, __validate_parameters__=False)
        return templates.signature(self._rule(*kinds).result, *kinds).replace(pysig=pysig)

    def _rule(self, *kinds: Any) -> extension.Resolved:
        name, code = self._function.__name__, self._function.__code__
        if code.co_filename == lang.exp.__code__.co_filename and not isinstance(kinds[0], VectorKind):
            raise extension.refuse(f"lang.{name} needs a vector; for a scalar use math.{name}")
        try:
            result = self.specialised(kinds)
        except CompileError as error:
            # The caller's types may not be final: in a loop, a scalar can still turn into a vector.
            raise extension.refuse(f"{_FROM_CALLEE}{error}") from error
        if isinstance(result.signature.return_type, types.Optional):
            raise extension.refuse(f"{name} must return a value on every path, even after block.fail")

        if isinstance(result.signature.return_type, RegistersKind) and not self._is_inlined:
            raise extension.refuse("registers cannot be returned; make them in the caller and pass them in")

        def call(emit: extension.Emitter) -> Any:
            context, builder = emit.context, emit.builder
            context.add_linking_libs([result.library])
            callee = context.declare_function(builder.module, result.fndesc)
            attributes = () if self._is_inlined else ("noinline",)
            status, value = context.call_conv.call_function(
                builder, callee, result.signature.return_type, kinds, emit.values, attributes
            )
            with builder.if_then(status.is_error, likely=False):
                context.call_conv.return_status_propagate(builder, status)
            return value

        return extension.Resolved(result.signature.return_type, call)

    def _compile(self, kinds: tuple[Any, ...]) -> Any:
        flags = compiler.Flags()
        flags.nrt = False
        flags.error_model = "python"
        flags.forceinline = self._is_inlined
        flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
        typing, target = cpu_target.typing_context, cpu_target.target_context
        library = _RawLibrary(target.codegen(), self._function.__name__)
        try:
            return compiler.compile_extra(
                typing, target, self._function, kinds, None, flags, {}, library, _Pipeline
            )
        except CompileError:
            raise
        except (errors.NumbaError, errors.UnsupportedBytecodeError) as error:
            raise self._explained(error) from None
        except Exception as error:  # Numba reports some constructs that it lacks by failing an assertion
            raise self._explained(error) from error

    def _explained(self, error: Exception) -> CompileError:
        code, place = self._function.__code__, getattr(error, "loc", None)
        line = place.line if place and place.filename == code.co_filename else code.co_firstlineno
        if (problem := reason(str(error))).startswith(_FROM_CALLEE):
            return CompileError(problem.removeprefix(_FROM_CALLEE))
        return CompileError(f"{code.co_filename}:{line}: in {code.co_name}, {problem}")


def kernel_function(function: FunctionType) -> Compiled:
    """Compile a function of a `Program`. It is a private copy, so its names can be changed."""
    _adapt_names(function.__globals__)
    for cell in function.__closure__ or ():
        cell.cell_contents = _adapted(cell.cell_contents)
    return Compiled(function)


def _adapt_names(namespace: dict[str, Any]) -> None:
    namespace.update({name: _adapted(value) for name, value in namespace.items() if name != "__builtins__"})


def _adapted(value: object) -> object:
    if isinstance(value, ModuleType):
        _adapt_names(vars(value))
    if isinstance(value, np.dtype):
        return DtypeConstant(value)
    return interpreter_only if value is print or value is breakpoint else value
