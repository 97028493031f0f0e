"""Compile plain Python functions to unoptimised LLVM, once for each set of argument types."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from numba.core import codegen, compiler, typed_passes, untyped_passes
from numba.core.registry import cpu_target

from opdock_numba_fast.runtime.extension import Emitter, Resolved, function_type

Function = TypeVar("Function", bound=Callable[..., Any])

_NEEDLESS_PASSES = (
    untyped_passes.InlineClosureLikes,
    untyped_passes.InlineInlinables,
    typed_passes.InlineOverloads,
    typed_passes.NopythonRewrites,
)
"""These serve closures, arrays and Numba's own inlining. The runtime has none, yet each takes its time."""


def native(function: Function) -> Function:
    """Mark a function of integers as a part of the native runtime."""
    return cast(Function, _Compiled(function))


class _RawLibrary(codegen.JITCodeLibrary):
    """Numba would optimise and assemble every called function by itself; the object needs that only once."""

    def _optimize_functions(self, module: Any) -> None:
        pass

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _Pipeline(compiler.CompilerBase):
    def define_pipelines(self) -> list[Any]:
        pipeline = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        pipeline.passes = [(step, text) for step, text in pipeline.passes if step not in _NEEDLESS_PASSES]
        pipeline.finalize()
        return [pipeline]


class _Compiled:
    """A function that other compiled functions can call."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._results: dict[tuple[Any, ...], Any] = {}
        self._numba_type_ = function_type(self, self._rule)

    def specialised(self, kinds: Sequence[Any]) -> Any:
        """Return Numba's compile result for these argument types."""
        if (key := tuple(kinds)) not in self._results:
            self._results[key] = self._compile(key)
        return self._results[key]

    def _rule(self, *kinds: Any) -> Resolved:
        result = self.specialised(kinds)

        def call(emit: Emitter) -> Any:
            emit.context.add_linking_libs([result.library])
            return call_compiled(emit.builder, result, emit.values)

        return Resolved(result.signature.return_type, call)

    def _compile(self, kinds: tuple[Any, ...]) -> Any:
        flags = compiler.Flags()
        flags.nrt = False
        flags.error_model = "numpy"  # no division raises, so no function fails
        flags.forceinline = True
        flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
        typing, target = cpu_target.typing_context, cpu_target.target_context
        library = _RawLibrary(target.codegen(), self._function.__name__)
        return compiler.compile_extra(
            typing, target, self._function, kinds, None, flags, {}, library, _Pipeline
        )


def call_compiled(builder: Any, result: Any, values: Sequence[Any]) -> Any:
    """Emit a call of a compile result, and return its value."""
    context = cpu_target.target_context
    return context.call_internal_no_propagate(builder, result.fndesc, result.signature, values)[1]
