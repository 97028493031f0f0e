"""Where the binary of a kernel comes from: a package, a kernel store, or the backend's compiler."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from opdock.kernels.binaries.prebuilt import PrebuiltBinaries
from opdock.kernels.binaries.values import (
    BINARY_FORM,
    BinaryFunction,
    KernelBinary,
    plain_name,
    sha256,
    source_id,
)
from opdock.plugin import (
    PYTHON_FORM,
    ArgumentError,
    FunctionSource,
    KernelCode,
    LanguagePart,
    UnsupportedError,
)
from opdock.runtime.driver.connection import Connection
from opdock.runtime.support.interrupts import shielded
from opdock.runtime.support.weak import WeakValues

Found = tuple[KernelBinary, BinaryFunction]
OnMiss = Callable[[KernelCode], None]


class BinaryResolver:
    """Finds the binaries of one device's kernels among the prebuilt ones, or compiles them."""

    def __init__(self, connection: Connection) -> None:
        self._backend = connection.backend
        self._toolchain = connection.toolchain
        self._kernel_forms = connection.backend.load().kernel_forms
        self._language_parts = frozenset(connection.backend.load().language_parts)
        is_whole = self._language_parts >= {*LanguagePart}
        self._leaves_lowering_to_toolchain = is_whole and getattr(self._toolchain, "lowers_kernels", False)
        self._vector_width = connection.info.vector_width
        self._built: WeakValues[str, KernelBinary] = WeakValues()

    def takes(self, kernel: KernelCode) -> bool:
        return kernel.form in self._kernel_forms or (kernel.form == BINARY_FORM and bool(self._toolchain))

    def require_form(self, kernel: KernelCode) -> None:
        if not self.takes(kernel):
            raise UnsupportedError(
                f"backend {self._backend.name!r} cannot run kernel {kernel.name}, "
                f"whose form is {kernel.form!r}; it takes {list(self._kernel_forms)}. Choose another backend"
            )

    def require_source(self, kernel: KernelCode) -> None:
        self.require_form(kernel)
        if kernel.form == BINARY_FORM:
            raise ArgumentError(
                f"kernel {kernel.name} is compiled already; build the package from its source"
            )

    def find(
        self,
        sources: Mapping[int, FunctionSource],
        key: int,
        prebuilt: Sequence[PrebuiltBinaries],
        on_miss: OnMiss | None,
    ) -> Found:
        """Return a binary with the function `key`. If one must be compiled, it gets all of `sources`."""
        source = sources[key]
        self.require_form(source.kernel)
        if source.kernel.form == BINARY_FORM:
            return _compiled_already(source)
        for binaries in prebuilt:
            if found := binaries.find(source):
                return found
        if on_miss:
            on_miss(source.kernel)
        binary = self.build(sources[min(sources)].kernel.name, sources)
        return binary, binary.function(key)

    def build(self, name: str, sources: Mapping[int, FunctionSource]) -> KernelBinary:
        """Return one binary with these functions by tiling key. Its id is the name and a digest."""
        if not self._toolchain:  # nothing is compiled, so nothing can be specialised
            sources = {key: source._replace(constants=None) for key, source in sources.items()}
        functions = tuple(self._described(key, source) for key, source in sorted(sources.items()))
        by_symbol = {function.symbol: sources[function.tiling_key] for function in functions}
        content = name, [(f.symbol, f.source_id, by_symbol[f.symbol].kernel.place) for f in functions]
        digest = sha256(repr(content).encode())
        if binary := self._built.get(digest):
            return binary
        for source in sources.values():
            self._require_runnable(source)
        name, toolchain = plain_name(name), self._toolchain
        if toolchain:
            # An interrupt inside a compiler, or inside its imports, can break it for good.
            image = shielded(self._backend.guarded, "toolchain", toolchain.compile, by_symbol)
            binary = KernelBinary(
                # From the bytes too, since two compilations of one source need not give the same.
                id=f"{name}_{sha256(image + ''.join(f.source_id for f in functions).encode())[:16]}",
                image=image,
                functions=functions,
                target=toolchain.target,
                magic=toolchain.magic,
                metadata="; ".join(map(_signature, functions)),
                is_static=any(source.constants for source in sources.values()),
            )
        else:
            binary = KernelBinary(
                id=f"{name}_{digest[:16]}", image=b"", functions=functions, target=None, _sources=by_symbol
            )
        self._built[digest] = binary = self._built.get(digest) or binary  # another thread's may be first
        return binary

    @property
    def compiles_ahead(self) -> bool:
        """Whether the toolchain has the optional method `compile_ahead`."""
        return hasattr(self._toolchain, "compile_ahead")

    def compile_ahead(self, binaries: Iterable[Mapping[int, FunctionSource]]) -> AbstractContextManager[None]:
        """Return a context in which the toolchain works on binaries that `build` will soon be asked for."""
        toolchain: Any = self._toolchain
        by_symbol = [{_symbol(key, source): source for key, source in sorted(x.items())} for x in binaries]
        context: AbstractContextManager[None] = shielded(
            self._backend.guarded, "toolchain", toolchain.compile_ahead, by_symbol
        )
        return context

    def listing(self, source: FunctionSource, stage: str) -> str:
        """Return a kernel's IR as text, or what the toolchain makes of the kernel at a stage of its own."""
        kernel = source.kernel
        stages: Mapping[str, Callable[..., str]] = getattr(self._toolchain, "listings", dict)()
        if kernel.form != PYTHON_FORM:
            raise UnsupportedError(
                f"kernel {kernel.name} has the form {kernel.form!r}; inspect an @od.kernel"
            )
        if stage == "ir":
            return str(kernel.body.lower(source.dtypes, self._vector_width))
        if stage not in [*stages]:
            raise UnsupportedError(
                f"backend {self._backend.name!r} has no stage {stage!r}; "
                f"choose from {['ir', *stages]}, or open a backend that compiles kernels"
            )
        self._require_runnable(source)
        return str(shielded(self._backend.guarded, "toolchain", stages[stage], {_symbol(0, source): source}))

    def _require_runnable(self, source: FunctionSource) -> None:
        """Refuse an `@od.kernel` that is invalid, or that needs a part of the language which is lacking."""
        kernel = source.kernel
        if kernel.form != PYTHON_FORM or self._leaves_lowering_to_toolchain:
            return
        for part, location in kernel.body.summary(source.dtypes, self._vector_width).parts.items():
            if part not in self._language_parts:
                raise UnsupportedError(
                    f"{location}: kernel {kernel.name} needs the part {part.value!r} of the kernel language, "
                    f"which backend {self._backend.name!r} does not run; "
                    "write the kernel without it, or choose another backend"
                )

    def _described(self, key: int, source: FunctionSource) -> BinaryFunction:
        kernel = source.kernel
        return BinaryFunction(
            name=kernel.name,
            symbol=_symbol(key, source),
            tiling_key=int(key),
            parameters=kernel.parameters,
            dtypes=source.dtypes,
            atomic_clean=kernel.atomic_clean,
            defaults=kernel.defaults,
            source_id=source_id(source, self._vector_width),
        )


def _symbol(key: int, source: FunctionSource) -> str:
    return f"opdock_{plain_name(source.kernel.name)}_{int(key)}"


def _compiled_already(source: FunctionSource) -> Found:
    binary, function = source.kernel.body
    for (name, _), given, wanted in zip(function.parameters, source.dtypes, function.dtypes, strict=True):
        if given != wanted:
            raise ArgumentError(
                f"argument {name} of kernel {function.name} is {given}, "
                f"but {binary.origin or 'its binary'} was built for {wanted}; "
                f"give that, or build the kernel for {given} too"
            )
    return binary, function


def _signature(function: BinaryFunction) -> str:
    pairs = zip(function.parameters, function.dtypes, strict=True)
    return (
        f"{function.name}({', '.join(f'{name}: {dtype}' for (name, kind), dtype in pairs if kind.is_buffer)})"
    )
